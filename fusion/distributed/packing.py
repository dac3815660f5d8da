"""Packs a shard into the buffer of a collective, whose chunks are equal and consecutive, and unpacks it again.

This is ordinary IR on constant extents, so it fuses into the kernels on either side.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusion.distributed.sharding import Shard, Sizes
from fusion.ir import primitives
from fusion.ir.scalar import ZERO, as_index, constant
from fusion.ir.tensor import Input, Reshape, Shape, Tensor


def extents(sizes: Sequence[int]) -> Shape:
    return tuple(map(as_index, sizes))


def sizes_of(x: Tensor) -> Sizes:
    return tuple(extent.value for extent in x.shape)


def in_memory(like: Tensor, sizes: Sequence[int]) -> Input:
    """A new contiguous input, with these sizes and the dtype of `like`."""
    return Input((), extents(sizes), like.dtype, tuple(range(len(sizes))))


def reshaped(x: Tensor, sizes: Sequence[int]) -> Tensor:
    x = x.source if isinstance(x, Reshape) else x
    return x if sizes_of(x) == tuple(sizes) else primitives.reshape(x, extents(sizes))


def regrouped(x: Tensor, dim: int, count: int, *sizes: int) -> Tensor:
    """Reshapes `x`, replacing the `count` dims from `dim` on with `sizes`."""
    return reshaped(x, (*sizes_of(x)[:dim], *sizes, *sizes_of(x)[dim + count :]))


def narrow_or_pad(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` positions along `dim`, from `start` on. Those past the end are zero."""
    size = sizes_of(x)[dim]
    if (start, length) == (0, size):
        return x
    zeros, shape = [ZERO] * x.rank, (*x.shape[:dim], as_index(length), *x.shape[dim + 1 :])
    if start + length <= size:
        return primitives.narrow(x, [*zeros[:dim], as_index(start), *zeros[dim + 1 :]], shape)
    assert start == 0
    return primitives.pad(x, zeros, [new - old for new, old in zip(shape, x.shape)], constant(0, x.dtype))


def in_each_block(x: Tensor, dim: int, blocks: int, start: int, length: int) -> Tensor:
    """Applies `narrow_or_pad` to each of the equal blocks along `dim`."""
    if blocks == 1:
        return narrow_or_pad(x, dim, start, length)
    apart = regrouped(x, dim, 1, blocks, sizes_of(x)[dim] // blocks)
    return regrouped(narrow_or_pad(apart, dim + 1, start, length), dim, 2, blocks * length)


def own_chunk(x: Tensor, shard: Shard, num_ranks: int, coordinate: int) -> Tensor:
    """The shard of a replicated `x` that belongs to the rank at `coordinate`."""
    span = shard.span(sizes_of(x)[shard.dim], num_ranks, coordinate)
    return in_each_block(x, shard.dim, shard.blocks, span.start if span else 0, len(span))


def resized(x: Tensor, shard: Shard, extent: int) -> Tensor:
    """Pads or trims each block, so that the dim has this extent."""
    return in_each_block(x, shard.dim, shard.blocks, 0, extent // shard.blocks)


def padded(x: Tensor, shard: Shard, num_ranks: int, whole: int) -> Tensor:
    """Pads a rank's shard to the size of the first rank's. `whole` is the dim's size before sharding."""
    return resized(x, shard, shard.blocks * shard.chunk_size(whole, num_ranks))


def stack_chunks(x: Tensor, shard: Shard, num_ranks: int) -> Tensor:
    """Every rank's padded shard of `x`, stacked along a new first dim."""
    dim, blocks, chunk = shard.dim, shard.blocks, shard.chunk_size(sizes_of(x)[shard.dim], num_ranks)
    apart = regrouped(resized(x, shard, blocks * num_ranks * chunk), dim, 1, blocks, num_ranks, chunk)
    return regrouped(_moved(apart, dim + 1, 0), dim + 1, 2, blocks * chunk)


def unstack_chunks(x: Tensor, shard: Shard, whole: int) -> Tensor:
    """Undoes `stack_chunks`, and trims the sharded dim to the size `whole`."""
    dim, num_ranks, length = shard.dim, sizes_of(x)[0], sizes_of(x)[shard.dim + 1]
    apart = _moved(regrouped(x, dim + 1, 1, shard.blocks, length // shard.blocks), 0, dim + 1)
    return resized(regrouped(apart, dim, 3, num_ranks * length), shard, whole)


def _moved(x: Tensor, old: int, new: int) -> Tensor:
    """`x` with one dim moved. If the elements keep their order, that is a reshape and needs no copy."""
    dims, sizes = [dim for dim in range(x.rank) if dim != old], sizes_of(x)
    dims.insert(new, old)
    real = [dim for dim in dims if sizes[dim] != 1]
    return reshaped(x, [sizes[dim] for dim in dims]) if real == sorted(real) else primitives.permute(x, dims)
