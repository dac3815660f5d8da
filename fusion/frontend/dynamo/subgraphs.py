"""Finds the subgraphs of higher-order ops, such as the branches of a `torch.cond`, that are compiled by themselves."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from fusion.frontend.dynamo.internals import HigherOrderOperator
from fusion.frontend.dynamo.nodes import example, traced_op
from fusion.frontend.inlining import EFFECTS

NESTED_REGION = "invoke_subgraph"
READING_PREDICATES = ("cond", "while_loop", "while_loop_stack_output")
"""The higher-order ops that read a predicate on the host."""
_COMPILED = (*READING_PREDICATES, NESTED_REGION, "scan", "map_impl", "foreach_map", "invoke_quant")


def higher_order_name(node: fx.Node) -> str | None:
    """The name of the higher-order op that a node calls. Tracing wraps one that writes in place in another."""
    ops = [each.__name__ for each in (node.target, *node.args) if isinstance(each, HigherOrderOperator)]
    return ops[-1] if ops else None


def subgraphs_of(node: fx.Node) -> list[fx.GraphModule]:
    """The subgraphs of a node, in the order of its arguments, if they are compiled."""
    if higher_order_name(node) not in _COMPILED:
        return []
    attributes = (example(each) for each in node.all_input_nodes if each.op == "get_attr")
    found = [each for each in attributes if isinstance(each, fx.GraphModule)]
    return [] if any(map(has_host_effects, found)) else found


def called_by(graph: fx.Graph) -> list[fx.GraphModule]:
    """The distinct compiled subgraphs of the graph's own nodes."""
    return list(dict.fromkeys(each for node in graph.nodes for each in subgraphs_of(node)))


def with_subgraphs(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """The module, and then its compiled subgraphs at any depth."""
    yield module
    for subgraph in called_by(module.graph):
        yield from with_subgraphs(subgraph)


def has_host_effects(module: fx.GraphModule) -> bool:
    """Whether it calls an op of `fusion.nn`, whose work on the host is done only before a whole graph runs."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    schemas = (getattr(traced_op(node), "_schema", None) for graph in graphs for node in graph.nodes)
    return any(schema is not None and schema.name in EFFECTS for schema in schemas)
