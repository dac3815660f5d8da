"""Summarises a mask into empty, partial and full tiles, as ordinary IR that runs on the device."""

from __future__ import annotations

import math

from fusion.ir import primitives
from fusion.ir.attention import EMPTY, FULL, PARTIAL, SUMMARY_TILE
from fusion.ir.dtypes import DataType
from fusion.ir.functions import broadcast_to, eq, reduce_max, reduce_sum, where
from fusion.ir.index import ceil_divide, flatten
from fusion.ir.movement import Index
from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar, as_index, constant, variable
from fusion.ir.tensor import (
    Copy,
    ExternCall,
    Input,
    Matmul,
    Reduce,
    ResultOf,
    Scan,
    Scatter,
    SegmentedReduce,
    Shape,
    Tensor,
)
from fusion.scheduler.attention.bands import as_bool, band_of, narrowed
from fusion.scheduler.inline import Inliner
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load

WORD = DataType.Int32
NEGLIGIBLE = -6e4
"""An added mask hides a key if it is this far below its row's largest, as the lowest number of every float type is."""
_NOT_FULL = 2 * SUMMARY_TILE**2
"""One sum counts both a tile's visible scores, in its low bits, and its masked ones, in units of this."""


class Summaries:
    """The summaries of one graph's masks. Layers whose masks have the same formula share one summary."""

    def __init__(self) -> None:
        self._buffers: dict[Tensor, Buffer] = {}
        self._made: dict[tuple[Scalar, Shape], Tensor] = {}
        self._inliner = Inliner(self._leaf, lambda x: x, math.inf)

    def of(self, mask: Tensor, shape: Shape) -> Tensor | None:
        """The summary of a mask on scores of this shape, or None if the mask is a band and needs none."""
        mask, index = broadcast_to(mask, shape), tuple(variable(f"i{dim}", x) for dim, x in enumerate(shape))
        formula = as_bool(narrowed(self._inliner.element(mask, index)))
        if formula.dtype is DataType.Bool and band_of(formula, index[2:]).rest is TRUE:
            return None
        distinct = tuple(extent if i.variables & formula.variables else ONE for extent, i in zip(shape, index))
        if (formula, distinct) not in self._made:
            self._made[formula, distinct] = summarize(primitives.narrow(mask, (ZERO,) * len(shape), distinct))
        return self._made[formula, distinct]

    def _leaf(self, x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        is_stored = isinstance(x, Input | Reduce | SegmentedReduce | Scan | Scatter | Matmul | ExternCall | ResultOf)
        if not (is_stored or (isinstance(x, Copy) and x.boundary)):
            return None
        buffer = self._buffers.setdefault(x, Buffer(f"in{len(self._buffers)}", x.dtype, GLOBAL))
        return load(buffer, flatten(index, x.shape), guard)


def summarize(mask: Tensor) -> Tensor:
    """The kind of each tile of a Bool or an added mask. A dim of extent 1 stays so."""
    if mask.dtype is DataType.Bool:
        counts = where(mask, constant(1, WORD), _NOT_FULL)
    else:
        is_hidden = eq(mask, -math.inf) | (mask - reduce_max(mask, -1, keepdim=True) < NEGLIGIBLE)
        counts = where(is_hidden, constant(0, WORD), 1) + where(eq(mask, 0), constant(0, WORD), _NOT_FULL)
    total = reduce_sum(_in_tiles(counts), (3, 5))
    kinds = where(eq(total & (_NOT_FULL - 1), 0), EMPTY, where(total < _NOT_FULL, constant(FULL, WORD), PARTIAL))
    return primitives.copy(kinds, boundary=True)


def _in_tiles(x: Tensor) -> Tensor:
    """[batch, heads, queries, keys] as [batch, heads, query tiles, queries, key tiles, keys], padded with zeros."""
    tiled, after = list(x.shape[:2]), [ZERO, ZERO]
    for extent in x.shape[2:]:
        side = as_index(min(extent.value, SUMMARY_TILE) if extent.is_constant else SUMMARY_TILE)
        tiled += ceil_divide(extent, side), side
        after.append(tiled[-2] * side - extent)
    return primitives.reshape(primitives.pad(x, [ZERO] * x.rank, after, constant(0, x.dtype)), tiled)
