"""Gives a value that leads to a decision one set of bits, in every region and in both passes of training.

Regions are compiled apart, and a cheap value is computed again in each that needs it. If each chose its own FMAs,
approximations and skipped roundings, the backward pass could find that no element equals the maximum that the forward
pass saved. So those choices are *pinned* on the whole graph, before it is cut.
"""

from __future__ import annotations

import operator
from collections.abc import Container
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.internals import OpOverload, tree_leaves
from fusion.frontend.dynamo.nodes import example, first, is_attention, is_loss_gemm, is_plain_matmul
from fusion.frontend.dynamo.ops import TABLE
from fusion.frontend.dynamo.passes.gathered_rows import GATHERED_GROUPED_MM
from fusion.ir import Tensor
from fusion.ir.ops import OPS
from fusion.ir.passes.precision import pin, upstream

_JUMPS = {name for name, op in OPS.items() if not op.continuous} | set(
    "amax amin aminmax max min median nanmedian scatter_reduce index_reduce segment_reduce max_pool2d max_pool3d "  # noqa: SIM905
    "frac sgn floor_divide heaviside copysign threshold threshold_backward hardtanh_backward "
    "leaky_relu_backward".split()
)
"""The ops that choose or jump: the discontinuous rows of the op table, and ATen's other such ops on floats."""
_SUMS = ("sum", "mean", "var", "var_mean", "std", "std_mean", "prod", "cumsum", "cumprod", "logcumsumexp")
_MATMULS = frozenset({"mv", "dot", "convolution", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm"})


def mark_pinned(graph: fx.Graph) -> None:
    """Marks each node that leads to a decision as exact or approximate. Marks from the joint graph are kept."""
    nodes, operands = list(graph.nodes), operator.attrgetter("all_input_nodes")
    deciding = set(filter(_decides, nodes))
    compared = upstream(nodes, operands, starts=deciding.__contains__, stops=accumulates)
    exact = upstream(
        nodes, operands, starts=lambda node: node in deciding or not _is_in_kernels(node), stops=_is_narrow
    )
    for node in deciding | compared:
        node.meta.setdefault("pinned", "exact" if node in exact else "approximate")


def is_pinned(node: fx.Node) -> bool:
    return "pinned" in node.meta


def with_pins(node: fx.Node, made: Any, operands: Container[Tensor]) -> Any:
    """The node's value in the IR, or the list of them, pinned if the node is."""
    if not is_pinned(node):
        return made
    results = [x for x in tree_leaves(made) if isinstance(x, Tensor)]
    pinned = dict(zip(results, pin(results, operands, exact=node.meta["pinned"] == "exact"), strict=True))
    return [pinned.get(x, x) for x in made] if isinstance(made, list) else pinned[made]


def accumulates(node: fx.Node) -> bool:
    """Whether the node adds up terms in an order that its kernel chooses. One graph computes such a value once."""
    name = _name(node)
    if name in ("sum", "mean", "prod", "var_mean", "std_mean"):  # Over one term, these give that term.
        return len({str(x.numel()) for x in _floats([example(node), example(first(node))])}) > 1
    return name in _SUMS or is_matmul(node) or node.target is torch.ops.fusion.tuple_scan.default


def is_matmul(node: fx.Node) -> bool:
    """Whether the node is a matmul, or an op made of matmuls, such as a convolution or attention."""
    is_own = node.target is GATHERED_GROUPED_MM or is_attention(node) or is_loss_gemm(node)
    return is_own or is_plain_matmul(node) or _name(node) in _MATMULS or "attention" in _name(node)


def jumps(node: fx.Node) -> bool:
    """Whether the node decides, and is not just an extreme, which moves no further than its operands do."""
    return _decides(node) and _name(node) not in ("amax", "amin", "aminmax")


def _decides(node: fx.Node) -> bool:
    """Whether an error in the last bit of an operand can change a result by more than a rounding error."""
    if not _name(node) or not _floats(map(example, node.all_input_nodes[:2])) or accumulates(node):
        return False
    if _name(node).startswith("new_") or _name(node).endswith("_like"):
        return False
    results = [x for x in tree_leaves(example(node)) if isinstance(x, torch.Tensor)]
    return len(_floats(results)) < len(results) or _name(node) in _JUMPS or bool(node.kwargs.get("rounding_mode"))


def _is_in_kernels(node: fx.Node) -> bool:
    return node.op == "call_function" and (
        not isinstance(node.target, OpOverload) or node.target.overloadpacket in TABLE or is_attention(node)
    )


def _is_narrow(node: fx.Node) -> bool:
    return isinstance(x := example(node), torch.Tensor) and x.is_floating_point() and x.itemsize < 4


def _name(node: fx.Node) -> str:
    return node.target._opname if isinstance(node.target, OpOverload) and node.target.namespace != "fusion" else ""


def _floats(values: Any) -> list[torch.Tensor]:
    """The tensors among the values that hold floats, or pairs of them."""
    tensors = (x for x in tree_leaves(list(values)) if isinstance(x, torch.Tensor))
    return [x for x in tensors if x.is_floating_point() or x.is_complex()]
