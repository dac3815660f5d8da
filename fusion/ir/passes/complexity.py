"""Bounds the size of a kernel's index expressions, by cutting long chains of reshapes and very wide `Cat` nodes."""

from __future__ import annotations

from dataclasses import replace

from fusion.ir import primitives
from fusion.ir.graph import Graph
from fusion.ir.tensor import (
    Cat,
    Copy,
    ExternCall,
    Matmul,
    MultiResult,
    Reduce,
    Reshape,
    ResultOf,
    Scan,
    Scatter,
    Tensor,
)

MAX_RESHAPES = 32
"""The longest chain of reshapes in a kernel. Each reshape nests an index in another quotient and remainder."""
MAX_PARTS = 64
"""The most operands of one `Cat`. Each operand costs every element another branch."""
PARTS_IN_GROUP = 16


def bound_complexity(graph: Graph) -> Graph:
    """Inserts segment boundaries, so that no kernel exceeds `MAX_RESHAPES` or `MAX_PARTS`."""
    reshapes: dict[Tensor, int] = {}

    def rule(x: Tensor) -> Tensor:
        if isinstance(x, Cat) and len(x.tensors) > MAX_PARTS:
            return replace(_joined_in_groups(x.tensors, x.dim), shape=x.shape)
        is_root = isinstance(x, Reduce | Scan | Scatter | Matmul | ExternCall | MultiResult | ResultOf)
        if is_root or (isinstance(x, Copy) and x.boundary):
            return x
        reshapes[x] = max((reshapes.get(operand, 0) for operand in x.tensors), default=0) + isinstance(x, Reshape)
        return primitives.copy(x, boundary=True) if reshapes[x] >= MAX_RESHAPES else x

    return graph.rewritten(rule)


def _joined_in_groups(parts: tuple[Tensor, ...], dim: int) -> Tensor:
    while len(parts) > MAX_PARTS:
        groups = (parts[start : start + PARTS_IN_GROUP] for start in range(0, len(parts), PARTS_IN_GROUP))
        parts = tuple(primitives.copy(primitives.cat(group, dim), boundary=True) for group in groups)
    return primitives.cat(parts, dim)
