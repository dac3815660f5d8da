"""Movement as indexing: where in its source each element of a broadcast, permute, reshape or slice lies."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from fusion.ir.index import flatten, unflatten
from fusion.ir.scalar import ONE, ZERO, Scalar
from fusion.ir.tensor import Broadcast, Cat, Copy, Permute, Pointwise, Reshape, Shape, Slice, Tensor

Index: TypeAlias = tuple[Scalar, ...]

VIEWS = (Broadcast, Permute, Reshape, Slice)


def source_index(x: Tensor, index: Index) -> Index:
    """Maps an index into the view `x` to the index of the same element in `x.source`."""
    match x:
        case Broadcast():
            return tuple(
                ZERO if extent is ONE else index[dim] for extent, dim in zip(x.source.shape, x.dims, strict=True)
            )
        case Permute():
            return tuple(index[x.dims.index(dim)] for dim in range(x.rank))
        case Slice():
            return tuple(position + start for position, start in zip(index, x.scalars, strict=True))
    return reshape_index(index, x.shape, x.source.shape)


@functools.lru_cache(maxsize=1 << 12)
def reshape_index(index: Index, shape: Shape, new_shape: Shape) -> Index:
    """Maps an index into `shape` to the index of the same element in `new_shape`."""
    result = [ZERO] * len(new_shape)
    for old, new in reshape_groups(shape, new_shape):
        position = flatten([index[dim] for dim in old], [shape[dim] for dim in old])
        for dim, part in zip(new, unflatten(position, [new_shape[dim] for dim in new]), strict=True):
            result[dim] = part
    return tuple(result)


def reshape_groups(shape: Sequence[Scalar], new_shape: Sequence[Scalar]) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs the shortest sequences of old and of new dims that hold the same elements. It skips dims of extent 1."""
    old = [dim for dim, extent in enumerate(shape) if extent is not ONE]
    new = [dim for dim, extent in enumerate(new_shape) if extent is not ONE]
    while old or new:
        ends: dict[Scalar, int] = {}
        size = ONE
        for count, dim in enumerate(new, 1):
            size *= new_shape[dim]
            ends[size] = count
        size, old_count, new_count = ONE, len(old), len(new)
        for count, dim in enumerate(old, 1):
            size *= shape[dim]
            if size in ends and (count < len(old)) == (ends[size] < len(new)):
                old_count, new_count = count, ends[size]
                break
        yield old[:old_count], new[:new_count]
        old, new = old[old_count:], new[new_count:]


def stretches(x: Broadcast) -> bool:
    """Whether the result has more elements than the source."""
    kept = {dim for dim, extent in zip(x.dims, x.source.shape, strict=True) if extent is not ONE}
    return any(extent is not ONE for dim, extent in enumerate(x.shape) if dim not in kept)


def view_base(x: Tensor) -> Tensor:
    """The first value behind `x` that is not a view."""
    while isinstance(x, VIEWS):
        x = x.source
    return x


def elementwise_ancestors(x: Tensor) -> Iterator[Tensor]:
    """`x`, and the values that elementwise ops and movements make it from, nearest first."""
    found = [x]
    for each in found:
        yield each
        if isinstance(each, (Pointwise, Cat, Copy, *VIEWS)):
            found += (operand for operand in dict.fromkeys(each.tensors) if operand not in found)
