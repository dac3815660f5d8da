"""Rewrites that a graph needs before nvFuser sees it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir import primitives
from fusion.ir.arithmetic import cast
from fusion.ir.dtypes import DataType
from fusion.ir.graph import Graph
from fusion.ir.scalar import ZERO, constant
from fusion.ir.simplify import fold_empty
from fusion.ir.tensor import Call, Gather, Scatter, Tensor


def is_empty(x: Tensor) -> bool:
    return ZERO in x.shape


def without_empty_operands(graph: Graph) -> Graph:
    """The graph with no value computed from an empty one."""
    return graph.rewritten(_skip_empty_operands)


def _skip_empty_operands(x: Tensor) -> Tensor:
    if (folded := fold_empty(x)) is not None:
        return folded
    if not any(map(is_empty, x.tensors)):
        return x
    match x:
        case Call(operands=(_, _, Tensor() as bias)):
            return primitives.copy(primitives.broadcast(bias, x.shape, range(x.rank - bias.rank, x.rank)))
        case Call():
            return primitives.full(x.shape, constant(0, x.dtype))
    raise RuntimeError(f"every index is out of range: {x} reads {x.source}, which is empty")


@dataclass(frozen=True)
class IndexCheck:
    access: Gather | Scatter
    violations: Tensor
    """How many of its indices are out of range."""


def with_checked_indices(graph: Graph) -> tuple[Graph, list[IndexCheck]]:
    """nvFuser trusts indices. So bad ones are replaced by 0, and counted for the caller to report."""
    checks = []

    def check(x: Tensor) -> Tensor:
        if not isinstance(x, Gather | Scatter):
            return x
        zero, size = constant(0, DataType.Int), cast(x.source.shape[x.dim], DataType.Int)
        positions = primitives.cast(x.tensors[1], DataType.Int)
        below, above = primitives.pointwise("lt", positions, zero), primitives.pointwise("ge", positions, size)
        outside = primitives.pointwise("logical_or", below, above)
        checks.append(IndexCheck(x, primitives.reduce("sum", primitives.cast(outside, DataType.Int), range(x.rank))))
        return replace(x, operands=(x.source, primitives.pointwise("where", outside, zero, positions), *x.tensors[2:]))

    return graph.rewritten(check), checks
