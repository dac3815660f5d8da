"""Inlines the calls of a `nested_compile_region` that would be slower, or wrong, as calls of a compiled subgraph.

The others stay calls, so that their subgraph is traced, partitioned and planned once. Inlined calls are traced one by
one, and share their plans and kernels as any equal layers do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from torch import fx

from fusion.frontend.dynamo.nodes import example, first
from fusion.frontend.dynamo.subgraphs import NESTED_REGION, has_host_effects, higher_order_name
from fusion.frontend.dynamo.tracing.identities import storage_of


def inline_nested_regions(module: fx.GraphModule) -> None:
    """Rewrites Dynamo's graph and its subgraphs.

    A call inside another subgraph is always inlined. Torch would not partition it there, and a checkpoint could not
    repeat its draws.
    """
    arguments = set(map(storage_of, module.graph.find_nodes(op="placeholder"))) - {None}
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            regions = defaultdict(list)
            for node in each.graph.nodes:
                if higher_order_name(node) == NESTED_REGION:
                    regions[example(first(node))].append(node)
            for body, calls in regions.items():
                if each is not module or not _stays_a_call(body, calls, arguments):
                    for call in calls:
                        call.target = inlined
            if regions:
                each.recompile()


def _stays_a_call(body: fx.GraphModule, calls: Sequence[fx.Node], arguments: Container[object]) -> bool:
    """Whether a region has several calls, no work for the host, and no operand that is a written argument.

    Tracing would copy all of such an argument, and the partitioner could save it although it is overwritten.
    """
    given = (x for call in calls for x in call.all_input_nodes if storage_of(x) in arguments)
    return len(calls) > 1 and not has_host_effects(body) and not any(x.meta["example_value"]._version for x in given)


def inlined(body: fx.GraphModule, _name: str, *operands: Any) -> Any:
    """Runs the body through an interpreter, which hands the notes on its nodes on to the ops that are traced."""
    return fx.Interpreter(body).run(*operands)
