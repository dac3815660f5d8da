"""Drops the copies and repeats that tracing leaves in a graph."""

from __future__ import annotations

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusion.frontend.dynamo.internals import fx_graph_cse
from fusion.frontend.dynamo.nodes import base, example, first, mutates, returned_bases
from fusion.frontend.dynamo.ops.table import aten


def drop_idle_copies(graph: fx.Graph) -> None:
    """Such as those of a dropout that is off. A copy stays if the caller holds either side, and could change it."""
    held = returned_bases(graph)
    if any(mutates(node) and node.target is not aten.copy_.default for node in graph.nodes):
        return
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = first(node)
        is_private = node not in held and base(source) not in held and base(source).op == "call_function"
        copied, original = example(node), example(source)
        layouts = ((each.stride(), each.storage_offset()) for each in (copied, original))
        if is_private and statically_known_true(sym_eq(*layouts)):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def without_repeats(module: fx.GraphModule) -> fx.Graph:
    """Computes once what each layer would compute again, such as a mask. The partitioner does so for training."""
    graph: fx.Graph = fx_graph_cse(module.graph)
    graph.owning_module = module
    return graph
