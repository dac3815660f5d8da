"""Broadcast vectors: 32-bit values with one element for each row or each column of a tile, such as scales or a bias.

The producer warps bring them into shared memory ahead of their use. A contiguous vector comes as TMA boxes. Any other
is gathered with `cp.async`, which takes any strides but stalls the tensor cores a little.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from fusion.ir.scalar import Scalar
from fusion.scheduler.access import round_up
from fusion.scheduler.atoms import ACCUMULATOR
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import MAX_BOX_SIDE, TmaView

WORD_BYTES = 4
VECTOR_WORDS = 4
"""The words in 16 bytes, which is both the widest read of shared memory and the alignment of a TMA box's start."""
LINE_WORDS = 32


@dataclass(frozen=True)
class BroadcastVector:
    loads: tuple[Scalar, ...]
    """One load, or for the scales of two matmuls, one for each. A tile has their values one after the other."""
    axis: Axis
    along_n: bool
    granularity: int
    """The number of adjacent rows or columns that share one value."""
    tma_slack: int | None
    """The words by which a box is lengthened, so that it can start early, at an aligned address. None if strided."""
    paged: TmaView | None = None
    """Its view, if it lies in pages that TMA can load one by one."""


@dataclass(frozen=True)
class VectorTile:
    """The part of a broadcast vector that one tile needs, as it lies in shared memory."""

    vector: BroadcastVector
    length: int
    """The number of rows or columns in the tile."""
    granularity: int
    """The number of adjacent rows or columns that share one value in every tile."""
    count: int
    """The number of distinct values."""
    boxes: tuple[int, ...]
    """The lengths of the TMA boxes that bring each load. It is empty if `cp.async` brings them."""
    words: int
    """The room that it takes in shared memory."""

    @property
    def is_per_column(self) -> bool:
        return self.vector.along_n and self.granularity == 1

    @property
    def registers(self) -> int:
        """The registers that a thread needs to hold the values of all its columns."""
        return self.count // ACCUMULATOR.lanes_per_row if self.granularity == 1 else self.words


@functools.lru_cache(maxsize=1024)
def tile_of(vector: BroadcastVector, length: int) -> VectorTile:
    # A thread has columns in each block of the accumulator, so only whole blocks are known to share a value.
    common = math.gcd(vector.granularity, length)
    granularity = common if common >= ACCUMULATOR.block_columns else 1
    count, boxes = len(vector.loads) * length // granularity, _boxes(vector, length)
    words = len(vector.loads) * round_up(sum(boxes), LINE_WORDS) or round_up(count, VECTOR_WORDS)
    return VectorTile(vector, length, granularity, count, boxes, words)


def _boxes(vector: BroadcastVector, length: int) -> tuple[int, ...]:
    """A box that fits in 128 bytes would be swizzled, so a vector that short is left to `cp.async`."""
    if vector.paged and vector.paged.pages:
        box = math.gcd(length, vector.paged.pages.size)
        return (box,) * (length // box) if box >= LINE_WORDS else ()
    if vector.tma_slack is None or length <= LINE_WORDS:
        return ()
    length += vector.tma_slack
    return (length,) if length <= MAX_BOX_SIDE else (round_up(length // 2, LINE_WORDS),) * 2
