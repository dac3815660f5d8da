"""A tile's part of a broadcast vector, such as scales or a bias, on its way from global memory to registers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusion.ir.arithmetic import apply
from fusion.ir.index import less, minimum
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ZERO, Scalar, as_index
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element
from fusion.lowering.tile.statements import Box
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.access import ceil_div
from fusion.scheduler.atoms import ACCUMULATOR
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.vectors import VECTOR_WORDS, VectorTile
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load
from fusion.scheduler.tma import SWIZZLE_BYTES, TensorMap, flat_map


def allocate_vectors(name: str, shape: VectorTile, count: int) -> Buffer:
    """Shared memory for the vectors of `count` tiles."""
    alignment = SWIZZLE_BYTES if shape.boxes else VECTOR_BYTES
    return Buffer(name, shape.vector.loads[0].dtype, SHARED, as_index(shape.words * count), alignment=alignment)


@dataclass(frozen=True)
class SharedVector:
    """The values of one tile, in slot `slot` of `memory`.

    A position counts the tile's rows or columns, and carries on through the second load if the vector has two.
    Each read of shared memory stalls the tensor cores a little. So where `cp.async` is free to place each word, the
    words that one thread needs are put side by side, and the thread reads them at once.
    """

    cta: Cta
    tile: WorkTile
    shape: VectorTile
    memory: Buffer
    slot: Scalar
    k_offset: Scalar = ZERO
    """For scales, the distance along K from the start of the k-tile to the block that they scale."""

    def __getitem__(self, position: Scalar) -> Scalar:
        shape, layout = self.shape, ACCUMULATOR
        if shape.boxes:
            number, skipped = position // shape.length, self._skipped(0)
            for later in range(1, len(shape.vector.loads)):
                skipped = apply("where", less(number, later), skipped, self._skipped(later))
            return self._word(number * self._load_stride + position % shape.length + skipped)
        if shape.granularity > 1 or not self._is_interleaved:
            return self._word(position // shape.granularity)
        # In each 16 positions, a thread has 2 rows that are 8 apart, or 2 pairs of columns that are 8 apart.
        start, half = position // layout.rows * layout.rows, position // 8 % 2
        if shape.vector.along_n:
            return self._word(start + position // 2 % layout.lanes_per_row * 4 + half * 2 + position % 2)
        return self._word(start + position % 8 * 2 + half)

    def tma_load(self, barrier: Scalar) -> None:
        """Starts the loads, if TMA makes them. Past the end of the axis, they bring whatever follows in memory."""
        for number in range(len(self.shape.vector.loads)):
            for box, length in enumerate(self.shape.boxes):
                target = self._word(as_index(number * self._load_stride + box * length))
                self.cta.copy(self.cta.atoms.tma_load, self._box(number, box * length, length), target, barrier)

    def cp_async(self) -> None:
        """Starts the copies of single words, if `cp.async` makes them. A producer warp calls it, or else all do."""
        cta, shape = self.cta, self.shape
        thread, threads = (cta.lane, WARP) if cta.warps > cta.consumer_warps else (cta.thread, cta.warps * WARP)
        for number, x in enumerate(() if shape.boxes else shape.vector.loads):
            for lap in cta.unrolled("lap", ceil_div(shape.length, threads * shape.granularity)):
                position = (lap * threads + thread) * shape.granularity
                source, target = load(x.attr, self._source(number, position)), self[position + number * shape.length]
                with cta.when(less(position, shape.length)):
                    cta.copy(cta.atoms.cp_async, source, target)

    def read_columns(self, registers: Buffer) -> None:
        """Reads the values of all the thread's columns into registers, where `column_value` finds them."""
        cta, shape, quad = self.cta, self.shape, ACCUMULATOR.lanes_per_row
        if shape.granularity > 1:  # Every lane needs every value.
            width = math.gcd(shape.count, VECTOR_WORDS)
            reads, lane, lanes = shape.count // width, ZERO, 1
        else:
            width = VECTOR_WORDS if self._is_interleaved else ACCUMULATOR.columns_per_lane
            reads, lane, lanes = shape.count // (quad * width), cta.lane % quad, quad
        for read in cta.unrolled("read", reads):
            first = (read * lanes + lane) * width
            if shape.boxes:
                first += read // (shape.length // ACCUMULATOR.block_columns) * (self._load_stride - shape.length)
            for word in cta.vectorized("word", width):
                cta.assign(load(registers, read * width + word), self._word(first + word))

    def load_columns(self, registers: Buffer) -> None:
        """Like `read_columns`, but straight from global memory, for a vector of very few values."""
        for at in range(self.shape.count):
            number, position = divmod(at * self.shape.granularity, self.shape.length)
            value = load(self.shape.vector.loads[number].attr, self._source(number, as_index(position)))
            self.cta.assign(load(registers, as_index(at)), value)

    def write_columns(self, registers: Buffer) -> None:
        """Stores the values that `load_columns` has loaded, for other threads' `read_columns`."""
        for at in self.cta.vectorized("word", self.shape.count):
            self.cta.assign(self._word(at), load(registers, at))

    @property
    def _is_interleaved(self) -> bool:
        return not self.shape.boxes and len(self.shape.vector.loads) * self.shape.length % ACCUMULATOR.rows == 0

    @property
    def _load_stride(self) -> int:
        """The words from the boxes of one load to those of the next."""
        return self.shape.words // len(self.shape.vector.loads)

    def _box(self, number: int, position: int, length: int) -> Box:
        """The box of a load's values from this position of the tile."""
        vector, view = self.shape.vector, self.shape.vector.paged
        if view is None or view.pages is None:
            start = self._source(number) - self._skipped(number) + position
            return Box(flat_map(vector.loads[number].attr, length), (start,))
        first = self.tile.origin[vector.axis] + position
        page = self.tile.evaluate(view.pages.number, {vector.axis: minimum(first, vector.axis.extent - 1)})
        return Box(TensorMap(view, (length, 1), is_swizzled=False), (first % view.pages.size, page))

    def _word(self, offset: Scalar) -> Scalar:
        return load(self.memory, self.slot * self.shape.words + offset)

    def _source(self, number: int, position: Scalar | None = None) -> Scalar:
        """The offset in global memory of a load's first value, or of that at a position, clamped to the tensor."""
        origin, moves = self.tile.origin, {self.shape.vector.axis: position, self.tile.grid.k: self.k_offset}
        at = {axis: minimum(origin[axis] + by, axis.extent - 1) for axis, by in moves.items() if by is not None}
        return self.tile.evaluate(self.shape.vector.loads[number].args[0], at)

    def _skipped(self, number: int) -> Scalar:
        """The words by which a load's boxes start before the tile, so that they start at an aligned address."""
        slack = self.shape.vector.tma_slack
        return self._source(number) % slack if slack else ZERO


def column_value(shape: VectorTile, registers: Buffer, element: Element) -> Scalar:
    """The value for an element's column, among the registers that `read_columns` has filled."""
    if shape.granularity > 1:
        return load(registers, element.n * ACCUMULATOR.block_columns // shape.granularity)
    return load(registers, element.n * ACCUMULATOR.columns_per_lane + element.j)
