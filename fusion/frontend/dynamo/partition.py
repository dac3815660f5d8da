"""Splits a training graph in two with PyTorch's min-cut partitioner, which recomputes what is cheaper than saving."""

from __future__ import annotations

from typing import Any

from torch import fx

from fusion.frontend.dynamo.internals import min_cut_rematerialization_partition
from fusion.frontend.dynamo.nodes import example
from fusion.frontend.dynamo.ops.table import aten


def partition(joint: fx.GraphModule, *arguments: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    _respell_views(joint.graph)
    return min_cut_rematerialization_partition(joint, *arguments, **options)


def _respell_views(graph: fx.Graph) -> None:
    """The partitioner saves the result of any op that it does not know to be cheap, and knows only some views."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        node.target = aten.alias.default
    for node in graph.find_nodes(op="call_function", target=aten.transpose.int):
        source, first, second = node.args
        if dims := list(range(example(node).dim())):
            dims[first], dims[second] = dims[second], dims[first]
        node.target, node.args = aten.permute.default, (source, dims)
