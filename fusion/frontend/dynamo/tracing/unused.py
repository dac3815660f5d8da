"""Keeps an op that checks its data in the graph when nothing uses its result, as eager would still refuse."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.ops.checks import REQUIRE
from fusion.frontend.dynamo.ops.table import aten

_INDEXING = """
    _embedding_bag _embedding_bag_forward_only embedding gather index index_add index_copy index_fill index_put
    index_reduce index_select masked_scatter max_unpool2d max_unpool3d nll_loss2d_forward nll_loss_forward put scatter
    scatter_add scatter_reduce take
"""
INDEXING = frozenset(getattr(aten, name) for name in _INDEXING.split())
DIVISIONS = frozenset({aten.div, aten.floor_divide, aten.fmod, aten.remainder})
_OF_VALUES = {
    aten.bernoulli,
    aten.binary_cross_entropy,
    aten.masked_fill,
    aten.multinomial,
    aten.repeat_interleave,
    REQUIRE,
}
CHECKING = INDEXING | DIVISIONS | _OF_VALUES
"""The ops that refuse some values of their tensors."""


def checks_data(op: OpOverload, arguments: tuple[Any, ...]) -> bool:
    """Whether eager's kernel for this call refuses some values of its tensors."""
    if op.overloadpacket in DIVISIONS:
        return isinstance(divisor := arguments[1], torch.Tensor) and divisor.is_cpu and not divisor.is_floating_point()
    return op.overloadpacket in CHECKING and op is not aten.masked_fill.Scalar


@torch.library.custom_op("fusion::keep", mutates_args=())
def _keep(x: torch.Tensor) -> None:
    """Does nothing. Torch takes it for an effect, and so keeps the op that made `x` in the graph."""


_keep.register_fake(lambda x: None)
KEEP: Any = fx.has_side_effect(torch.ops.fusion.keep.default)


def keep_only_unused(module: fx.GraphModule) -> None:
    """Drops each `keep` of a result that the graph's outputs need anyway, and each in the body of another op."""
    used = {module.graph.output_node()}
    for node in reversed(module.graph.nodes):
        if node in used or (node.op == "call_function" and node.target is not KEEP and node.is_impure(False)):
            used.update(node.all_input_nodes)
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            kept = each.graph.find_nodes(op="call_function", target=KEEP)
            for node in kept:
                if each is not module or node.args[0] in used:
                    each.graph.erase_node(node)
            if kept and each is not module:  # Only a body is run as code.
                each.recompile()


def keep_nothing(graph: fx.Graph) -> None:
    """Drops every `keep` from a backward graph, into which the partitioner copies effects whose operands are there."""
    if kept := graph.find_nodes(op="call_function", target=KEEP):
        for node in kept:
            graph.erase_node(node)
        graph.eliminate_dead_code()
