"""Rearrangements that take several movement primitives, such as interleaving and padding to whole blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusion.ir import index
from fusion.ir.functions import maximum, where
from fusion.ir.index import ceil_divide
from fusion.ir.primitives import broadcast, cat, gather, narrow, pad, permute, reshape
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, constant
from fusion.ir.tensor import Gather, Tensor, with_extent


def transposed(x: Tensor) -> Tensor:
    """Swaps the last two dims."""
    return permute(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def pad_to_multiples(x: Tensor, sides: Sequence[int], fill: float = 0.0) -> Tensor:
    """Pads the end of each dim with `fill`, up to a multiple of its entry in `sides`."""
    after = [ceil_divide(extent, side) * side - extent for extent, side in zip(x.shape, sides, strict=True)]
    return x if all(width is ZERO for width in after) else pad(x, [ZERO] * x.rank, after, constant(fill, x.dtype))


def strided_parts(x: Tensor, dim: int, count: int) -> list[Tensor]:
    """The slices `x[0::count]`, `x[1::count]` and so on along `dim`, whose extent `count` must divide."""
    dim %= x.rank
    length = x.shape[dim] // count
    grouped = reshape(x, with_extent(x.shape, dim, length, as_index(count)))
    starts = (with_extent((ZERO,) * x.rank, dim, ZERO, as_index(place)) for place in range(count))
    columns = (narrow(grouped, start, with_extent(x.shape, dim, length, ONE)) for start in starts)
    return [reshape(column, with_extent(x.shape, dim, length)) for column in columns]


def split_pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x[..., 0]` and `x[..., 1]`, such as the parts of complex numbers."""
    shape = x.shape[:-1]
    first, second = (narrow(x, (*[ZERO] * len(shape), start), (*shape, ONE)) for start in (ZERO, ONE))
    return reshape(first, shape), reshape(second, shape)


def join_pairs(first: Tensor, second: Tensor) -> Tensor:
    """Undoes `split_pairs`."""
    return cat([reshape(each, (*each.shape, ONE)) for each in (first, second)], first.rank)


def deinterleave(x: Tensor, block_size: int) -> list[Tensor]:
    """Splits the last dim into blocks, and returns the even blocks and the odd blocks as two tensors."""
    *outer, length = x.shape
    blocks = reshape(x, (*outer, length // block_size, as_index(block_size)))
    return [reshape(each, (*outer, length // 2)) for each in strided_parts(blocks, -2, 2)]


def interleave(parts: Sequence[Tensor], block_size: int) -> Tensor:
    """Undoes `deinterleave`."""
    *outer, length = parts[0].shape
    blocks = [reshape(each, (*outer, length // block_size, ONE, as_index(block_size))) for each in parts]
    return reshape(cat(blocks, len(outer) + 1), (*outer, 2 * length))


def repeat_interleave(x: Tensor, dim: int, count: int, extent: Scalar) -> Tensor:
    """A view that repeats each element `count` times along `dim`, cropped to `extent`."""
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    kept = [each + (each > dim) for each in range(x.rank)]
    repeated = broadcast(x, (*before, x.shape[dim], as_index(count), *after), kept)
    flat = reshape(repeated, (*before, x.shape[dim] * count, *after))
    return narrow(flat, [ZERO] * x.rank, (*before, extent, *after))


def take_or_zero(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """Selects slices of `x` along `dim`, with zeros for a negative position. No position may lie beyond the end."""
    shape = with_extent(x.shape, dim, positions.shape[0])
    at = broadcast(positions, shape, [dim])
    if (missing := index.maximum(x.shape[dim], ONE) - x.shape[dim]) is not ZERO:  # Even an empty one is read at 0.
        after = [missing if each == dim else ZERO for each in range(x.rank)]
        x = pad(x, [ZERO] * x.rank, after, constant(0, x.dtype))
    found = gather(x, maximum(at, 0), dim)
    assert isinstance(found, Gather)
    found = replace(found, in_range=True)
    return where(at >= 0, found, 0)
