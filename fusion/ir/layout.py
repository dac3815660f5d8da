"""How values lie in memory: the order of their dims, their strides, and when a chain of movements is only a view."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fusion.ir import index
from fusion.ir.extern import sdpfa
from fusion.ir.movement import reshape_groups, source_index
from fusion.ir.scalar import ONE, ZERO, Scalar, variable
from fusion.ir.tensor import (
    Broadcast,
    Copy,
    ExternCall,
    Gather,
    Input,
    Matmul,
    Membership,
    MultiResult,
    Permute,
    Reduce,
    Reshape,
    ResultOf,
    Scan,
    Scatter,
    Search,
    SegmentedReduce,
    Tensor,
)

VECTOR_BYTES = 16
"""The widest access to memory, and the alignment of every tensor that a plan allocates."""


@dataclass(frozen=True)
class Layout:
    """Where the elements of a stored value are. Strides count elements."""

    strides: tuple[Scalar, ...]
    misalignment: int = 0
    """The offset of the first element from the 16-byte boundary before it, in elements."""


def order_of_strides(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dims from outermost to innermost. A dim of size 1 or stride 0 has no such order, and keeps its place."""
    real = [dim for dim, size in enumerate(sizes) if size > 1 and strides[dim]]
    return _placed(sorted(real, key=lambda dim: -strides[dim]), len(sizes))


def _placed(ordered: Sequence[int], rank: int) -> tuple[int, ...]:
    """A permutation of all dims, in which the `ordered` dims come in that order and the others keep their places."""
    moved = iter(ordered)
    return tuple(next(moved) if dim in ordered else dim for dim in range(rank))


class Layouts:
    """The layout that each value of a specialised graph has, or would have if it were stored.

    A computed value follows the order of its operands, so that one loop nest reads and writes in step.
    """

    def __init__(self, nodes: Iterable[Tensor]) -> None:
        self._known_dims: dict[Tensor, tuple[int, ...]] = {}
        self.add(nodes)

    def __contains__(self, x: object) -> bool:
        return x in self._known_dims

    def add(self, nodes: Iterable[Tensor]) -> None:
        """Infers the layouts of more nodes, which must come after their operands."""
        for each in nodes:
            self._known_dims[each] = tuple(dim for dim in self._infer(each) if each.shape[dim] is not ONE)

    def order(self, x: Tensor) -> tuple[int, ...]:
        """The order of the dims of `x` in memory, outermost first."""
        if isinstance(x, Copy) and x.order is not None:
            return x.order
        return _placed(self._known_dims[x], x.rank)

    def update_order(self, x: Scatter) -> tuple[int, ...]:
        """The order in which to visit a scatter's updates: that of the operand whose layout orders the most dims."""
        source, positions, updates = x.tensors
        known = (
            [dim for dim in self._known_dims[each] if updates.shape[dim] is not ONE]
            for each in (updates, positions, source)
        )
        return _placed(max(known, key=len), x.rank)

    def __getitem__(self, x: Tensor) -> Layout:
        if isinstance(x, Scatter):  # It takes the memory of its source.
            return self[x.source]
        if isinstance(x, Input):
            return Layout(x.scalars, x.misalignment)
        return Layout(index.dense_strides(x.shape, self.order(x)))

    def _infer(self, x: Tensor) -> Sequence[int]:
        """The dims along which the value really varies in memory, outermost first."""
        if isinstance(x, Input):
            return [dim for dim in x.order if not x.scalars or x.scalars[dim] is not ZERO]
        if isinstance(x, Copy | ResultOf) and x.order is not None:
            return x.order
        if (like := sdpfa.laid_out_like(x)) is not None:  # Attention's kernels keep the head dim innermost.
            return [*(dim for dim in self.order(like) if dim != x.rank - 1), x.rank - 1]
        if isinstance(x, ExternCall | Gather | Matmul | Membership | MultiResult | ResultOf | SegmentedReduce):
            return range(x.rank)
        if not x.tensors:
            return ()
        source = self._known_dims[x.source]
        match x:
            case Scatter():
                return source
            case Search():
                return self._known_dims[x.tensors[1]]
            case Scan():
                return [dim for dim in self.order(x.source) if dim in source or dim == x.dim]
            case Broadcast():
                return [x.dims[dim] for dim in source]
            case Permute():
                return [x.dims.index(dim) for dim in source]
            case Reduce():
                return [dim - sum(gone < dim for gone in x.dims) for dim in source if dim not in x.dims]
            case Reshape():
                groups = list(reshape_groups(x.source.shape, x.shape))
                # A dim that only repeats elements has no place in memory, so it goes with the dims that it joins.
                varying = [([dim for dim in old if dim in source], new) for old, new in groups]
                if all(old for old, _ in varying):
                    return _through_reshape(x, varying, source)
                return _through_reshape(
                    x, groups, [dim for dim in self.order(x.source) if x.source.shape[dim] is not ONE]
                )
        return max((self._known_dims[operand] for operand in x.tensors), key=len)


def _through_reshape(x: Reshape, groups: list[tuple[list[int], list[int]]], order: Sequence[int]) -> Sequence[int]:
    """The memory order of a reshape whose source has `order`. It is row-major if the reshape cannot be a view."""
    if any(order.index(a) + 1 != order.index(b) for old, _ in groups for a, b in itertools.pairwise(old)):
        return range(x.rank)
    return [dim for _, new in sorted(groups, key=lambda group: [*map(order.index, group[0])]) for dim in new]


def as_view(x: Tensor, base: Tensor, layout: Layout) -> tuple[tuple[Scalar, ...], Scalar] | None:
    """The strides and the offset of `x` in the memory of `base`, or None if the movements between them are no view."""
    position = axes = tuple(variable(f"i{dim}", extent) for dim, extent in enumerate(x.shape))
    while x is not base:
        x, position = x.source, source_index(x, position)
    offset = index.dot(position, layout.strides)
    strides = [index.stride_of(offset, axis) for axis in axes]
    linear = tuple(stride for stride in strides if stride is not None and not stride.variables)
    return (linear, offset - index.dot(axes, linear)) if len(linear) == len(axes) else None
