"""Moves a reduction of the backward pass into the forward pass, if that pass reduces the same tensor anyway.

FP8 training is the usual case. Its forward pass takes the maxima of a matrix's rows, and its backward pass those of the
columns. One kernel can take both, and the few results are saved, so the matrix is read once less.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.nodes import example, first, has_memory, is_view, mutates
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.draws import is_backward
from fusion.frontend.dynamo.tracing.unused import KEEP

_REDUCTIONS = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default, aten.sum.dim_IntList)
LEAST_LENGTH = 16
"""A reduction of fewer elements has results that cost too much to save."""


def reduce_early(joint: fx.Graph) -> None:
    """Puts each such reduction beside its sibling, with the unary ops after it, such as those that make a scale."""
    siblings: dict[fx.Node, fx.Node] = {}
    for node in [each for each in joint.nodes if each.target in _REDUCTIONS and has_memory(each)]:
        *chain, source = _chain(node)
        if not is_backward(node):
            if "recompute" not in node.meta:  # A checkpoint asks for less to be saved.
                siblings.setdefault(source, node)
        elif source in siblings and statically_known_true(_size(node) * LEAST_LENGTH <= _size(source)):
            results = [node]
            for each in results:
                results += filter(_is_unary, each.users)
            _move_forward([*reversed(chain[1:]), *results], siblings[source])
            for each in results:
                if not all(map(_is_unary, each.users)):
                    _save(each)


def _move_forward(nodes: list[fx.Node], last: fx.Node) -> None:
    """Makes the nodes part of the forward pass. Those that come later than `last` move to just after it."""
    for node in nodes:
        node.meta["partitioner_tag"] = "is_forward"
        if node > last:
            last.append(node)
            last = node


def _save(node: fx.Node) -> None:
    """The partitioner heeds the tag only of what the forward pass needs, so a `keep` at the graph's end needs it."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    with node.graph.inserting_before(node.graph.output_node()):
        node.graph.call_function(KEEP, (node,)).meta.update(partitioner_tag="is_forward", val=None)


def _chain(reduction: fx.Node) -> list[fx.Node]:
    """The reduction, the unary ops that lead to it, and last the tensor that they start from."""
    chain = [reduction, first(reduction)]
    while _is_unary(chain[-1]):
        chain.append(first(chain[-1]))
    return chain


def _is_unary(node: fx.Node) -> bool:
    """Whether the node is a pure elementwise op, or a view, with one element for each of its only operand's."""
    op = node.target
    if not (isinstance(op, OpOverload) and node.all_input_nodes == list(node.args[:1]) and has_memory(node)):
        return False
    is_elementwise = torch.Tag.pointwise in op.tags or op is aten._to_copy.default
    is_pure = not (mutates(node) or torch.Tag.nondeterministic_seeded in op.tags)
    return (is_view(node) or is_elementwise) and is_pure and statically_known_true(_size(node) == _size(first(node)))


def _size(node: fx.Node) -> Any:
    return example(node).numel()
