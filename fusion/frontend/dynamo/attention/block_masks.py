"""Turns the lists of a `BlockMask` into the summary of an attention node, as IR that runs on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fusion.frontend.dynamo.ops.table import filled, positions_along, reshaped
from fusion.ir import DataType, Tensor, primitives
from fusion.ir.attention import EMPTY, FULL, PARTIAL, SUMMARY_TILE
from fusion.ir.functions import broadcast_to, eq, minimum, ne, reduce_max, reduce_min, trunc_div, unreduce, where
from fusion.ir.index import ceil_divide
from fusion.ir.reshaping import repeat_interleave
from fusion.ir.scalar import ZERO, Scalar, as_index
from fusion.ir.tensor import Gather, Shape, with_extent

WORD = DataType.Int32


@dataclass(frozen=True)
class BlockLists:
    """The key blocks that each block of queries sees. Layers that have equal lists share one summary."""

    lists: Sequence[tuple[Tensor, Tensor]]
    """The counts and the indices of the partial blocks, and then those of the full ones if there are any."""
    block: tuple[int, int]
    lengths: tuple[Scalar, Scalar]

    @cached_property
    def kinds(self) -> Tensor:
        """The kind of each block. One scatter writes them, and sends the unused entries to a spare column."""
        columns = ceil_divide(self.lengths[1], self.block[1])
        places, kinds = [], []
        for (counts, indices), kind in zip(self.lists, (PARTIAL, FULL), strict=False):
            at, listed = (primitives.cast(x, DataType.Int) for x in (indices, unreduce(counts, indices.shape, -1)))
            is_used = (positions_along(at.shape, 3) < listed) & (at >= 0) & (at < columns)
            places.append(where(is_used, at, columns))
            kinds.append(filled(at.shape, kind, WORD))
        rows = places[0].shape[:3]
        empty = filled((*rows, columns + 1), EMPTY, WORD)
        positions, updates = (primitives.cat(parts, 3) if len(parts) > 1 else parts[0] for parts in (places, kinds))
        return primitives.narrow(primitives.scatter(empty, positions, updates, 3), (ZERO,) * 4, (*rows, columns))

    @cached_property
    def summary(self) -> Tensor:
        """A tile is empty or full if all the blocks that it overlaps are."""
        if self.block == (SUMMARY_TILE, SUMMARY_TILE):
            return self.kinds
        overlapped = self._by_tile(self._by_tile(self.kinds, 3, 1), 2, 0)
        least, most = reduce_min(overlapped, (3, 5)), reduce_max(overlapped, (3, 5))
        return primitives.copy(where(eq(least, most), least, PARTIAL), boundary=True)

    def mask(self, allowed: Tensor) -> Tensor:
        """The mask of the tiles that are partial, given the value of `mask_mod` for every score.

        A kernel also evaluates it in a full tile that overhangs the end of the queries or the keys.
        """
        is_aligned = all(side % SUMMARY_TILE == 0 for side in self.block)
        if is_aligned and all(length % SUMMARY_TILE is ZERO for length in self.lengths):
            return allowed
        kinds = self.kinds
        for dim, (side, length) in enumerate(zip(self.block, self.lengths, strict=True), 2):
            kinds = repeat_interleave(kinds, dim, side, length)
        kinds = broadcast_to(kinds, allowed.shape)
        allowed |= eq(kinds, FULL)
        return allowed if is_aligned else allowed & ne(kinds, EMPTY)

    def _by_tile(self, kinds: Tensor, dim: int, axis: int) -> Tensor:
        """Replaces a dim of blocks by a dim of tiles, and a dim of the blocks that each tile overlaps."""
        side, length = self.block[axis], self.lengths[axis]
        is_aligned = side % SUMMARY_TILE == 0 or SUMMARY_TILE % side == 0
        shape: Shape = ceil_divide(length, SUMMARY_TILE), as_index((SUMMARY_TILE - 1) // side + 2 - is_aligned)
        start = positions_along(shape, 0) * SUMMARY_TILE
        last = trunc_div(minimum(start + SUMMARY_TILE, length) - 1, side)
        blocks = minimum(trunc_div(start, side) + positions_along(shape, 1), last)
        return reshaped(_picked(kinds, dim, reshaped(blocks, [blocks.numel])), with_extent(kinds.shape, dim, *shape))


def _picked(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    spread = primitives.broadcast(positions, with_extent(x.shape, dim, positions.numel), [dim])
    return Gather((x, spread), spread.shape, x.dtype, dim, in_range=True)
