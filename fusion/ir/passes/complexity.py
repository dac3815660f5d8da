"""Bounds the work that a kernel does for one element, by cutting long chains of reshapes, wide cats and searches."""

from __future__ import annotations

from dataclasses import replace

from fusion.ir import primitives
from fusion.ir.graph import Graph
from fusion.ir.movement import VIEWS, stretches
from fusion.ir.tensor import (
    Broadcast,
    Cat,
    Copy,
    ExternCall,
    Input,
    Matmul,
    MultiResult,
    Pointwise,
    Reduce,
    Reshape,
    ResultOf,
    Scan,
    Scatter,
    Search,
    SegmentedReduce,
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
        if _is_root(x):
            return x
        reshapes[x] = max((reshapes.get(operand, 0) for operand in x.tensors), default=0) + isinstance(x, Reshape)
        return primitives.copy(x, boundary=True) if reshapes[x] >= MAX_RESHAPES else x

    return graph.rewritten(rule)


def store_around_searches(graph: Graph) -> Graph:
    """Stores computed boundaries, which each probe would compute again, and any result that is to be broadcast."""
    searched: set[Tensor] = set()

    def rule(x: Tensor) -> Tensor:
        is_repeated = isinstance(x, Broadcast) and stretches(x) and x.source in searched
        if is_repeated or (isinstance(x, Search) and not _is_loaded(x.source)):
            x = replace(x, operands=(primitives.copy(x.source, boundary=True), *x.operands[1:]))
        if isinstance(x, Search) or not (_is_root(x) or searched.isdisjoint(x.tensors)):
            searched.add(x)
        return x

    return graph.rewritten(rule) if any(isinstance(x, Search) for x in graph.nodes) else graph


def _is_root(x: Tensor) -> bool:
    is_boundary = isinstance(x, Copy) and x.boundary
    kinds = Reduce | SegmentedReduce | Scan | Scatter | Matmul | ExternCall | MultiResult | ResultOf
    return is_boundary or isinstance(x, kinds)


def _is_loaded(x: Tensor) -> bool:
    """Whether an element costs only a load and a cast."""
    while isinstance(x, VIEWS) or (isinstance(x, Pointwise) and x.op == "cast"):
        x = x.source
    return isinstance(x, Input) or _is_root(x)


def _joined_in_groups(parts: tuple[Tensor, ...], dim: int) -> Tensor:
    while len(parts) > MAX_PARTS:
        groups = (parts[start : start + PARTS_IN_GROUP] for start in range(0, len(parts), PARTS_IN_GROUP))
        parts = tuple(primitives.copy(primitives.cat(group, dim), boundary=True) for group in groups)
    return primitives.cat(parts, dim)
