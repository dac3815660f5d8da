"""Streams the weights' codes and scales through shared memory, by `cp.async`.

An SM returns its loads in order, so an ordinary load of a scale would wait for all the copies in flight.
"""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir.arithmetic import apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import is_multiple, less, minimum
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import Scalar, as_index
from fusion.lowering.programs.gemv.work import GemvCta
from fusion.lowering.tile.codes import reinterpreted
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.vectors import VECTOR_WORDS, WORD_BYTES
from fusion.scheduler.gemv.problem import MMA
from fusion.scheduler.gemv.weights import LINE_BYTES, scales_in_k_tile
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load

LAYOUT = MMA.accumulator
LINE_VECTORS = LINE_BYTES // VECTOR_BYTES
RUN_VECTORS = LINE_VECTORS // LAYOUT.lanes_per_row
RUN_WORDS = RUN_VECTORS * VECTOR_WORDS
"""A lane multiplies a run of this many adjacent words from each of its two columns of a k-tile."""
INTEGERS = {1: DataType.Byte, 2: DataType.Short, 4: DataType.Int32}


class Runs(NamedTuple):
    """The registers with a lane's part of one weight's k-tile. Each has its first column, and then its second."""

    codes: Buffer
    scales: dict[Scalar, Buffer]


class _Scale(NamedTuple):
    weight: int
    load: Scalar
    groups: int
    """The number of its values in each column of a k-tile."""
    start: int
    """The first word of those in a stage."""


class WeightStream:
    """Each warp has a ring of stages to itself, so it needs no barrier, and runs ahead across the ends of tiles."""

    def __init__(self, cta: GemvCta) -> None:
        self._cta, self._stage_words = cta, cta.problem.k_tile_bytes // WORD_BYTES
        words = cta.config.warps * cta.config.stages * self._stage_words
        self._rings = Buffer("rings", DataType.Int32, SHARED, as_index(words), alignment=LINE_BYTES)
        self._scales: list[_Scale] = []
        start = len(cta.problem.weights) * MMA.m * LINE_BYTES // WORD_BYTES
        for number, weight in enumerate(cta.problem.weights):
            for x, count in scales_in_k_tile(weight).items():
                self._scales.append(_Scale(number, x, count, start))
                start += count * MMA.m

    def fill(self, stages: range) -> None:
        """Starts the first copy into each of these stages."""
        for number in self._cta.loop("stage", len(stages)) if stages else ():
            self._start(stages.start + number)

    def take(self, step: Scalar) -> list[Runs]:
        """Gives the lane's runs of each weight for this step, and starts the copy that reuses their stage."""
        cta = self._cta
        cta.call(f"cp_async_wait<{cta.config.stages - 1}>")
        cta.call("sync_warp")
        runs = [Runs(self._read_codes(step, number), {}) for number in range(len(cta.problem.weights))]
        for scale in self._scales:
            runs[scale.weight].scales[scale.load] = self._read_scales(step, scale)
        cta.call("sync_warp")
        self._start(step + cta.config.stages)
        return runs

    def _start(self, step: Scalar) -> None:
        cta = self._cta
        with cta.when(cta.has_tile(step // cta.k_steps)):
            self._copy_codes(step)
            for scale in self._scales:
                self._copy_scales(step, scale)
        cta.call("cp_async_commit")

    def _copy_codes(self, step: Scalar) -> None:
        """Eight lanes copy each line. Zeros stand in for the codes past the end of K."""
        cta, problem, lines = self._cta, self._cta.problem, WARP // LINE_VECTORS
        k_tile, in_line, vector_k = cta.k_tile(step), cta.lane % LINE_VECTORS, problem.tile_k // LINE_VECTORS
        vector, vectors = k_tile.number * LINE_VECTORS + in_line, as_index(problem.k // vector_k)
        k = cta.let("vector", minimum(vector, vectors - 1), vectors) * vector_k
        for copy in cta.unrolled("copy", MMA.m // lines):
            line = copy * lines + cta.lane // LINE_VECTORS
            at = cta.at(column=cta.column(step, line), k=k)
            for number, weight in enumerate(problem.weights):
                place, source = self._vector_place(step, number, line, in_line), at(weight.codes)
                tensor, is_real = source.attr, less(vector, vectors)
                cta.call("cp_async_streaming", self._rings, place, tensor, source.args[0], is_real, reads=tensor)

    def _read_codes(self, step: Scalar, weight: int) -> Buffer:
        cta = self._cta
        words = cta.declare("codes", DataType.Int32, LAYOUT.rows_per_lane * RUN_WORDS)
        for vector in cta.unrolled("vector", LAYOUT.rows_per_lane * RUN_VECTORS):
            in_line = cta.lane % LAYOUT.lanes_per_row * RUN_VECTORS + vector % RUN_VECTORS
            place = self._vector_place(step, weight, LAYOUT.row(cta.lane, vector // RUN_VECTORS), in_line)
            for word in cta.vectorized("word", VECTOR_WORDS):
                cta.assign(load(words, vector * VECTOR_WORDS + word), load(self._rings, place + word))
        return words

    def _copy_scales(self, step: Scalar, scale: _Scale) -> None:
        """Copies the word that holds each scale. If such a word could leave the tensor, threads load the scales."""
        cta, count, tensor = self._cta, scale.groups * MMA.m, scale.load.attr
        for copy in cta.unrolled("copy", ceil_div(count, WARP)):
            number = copy * WARP + cta.lane
            with cta.when(less(number, count)):
                source = self._scale(step, scale, number // scale.groups, number % scale.groups)
                place = self._stage(step) + scale.start + number
                if _is_whole_words(tensor):
                    cta.call("cp_async_element", self._rings, place, tensor, source.args[0], reads=tensor)
                else:
                    word = cast(reinterpreted(source, INTEGERS[tensor.dtype.itemsize]), DataType.Int32)
                    cta.assign(load(self._rings, place), word)

    def _read_scales(self, step: Scalar, scale: _Scale) -> Buffer:
        cta, dtype, in_run = self._cta, scale.load.dtype, ceil_div(scale.groups, LAYOUT.lanes_per_row)
        values = cta.declare("scales", dtype, LAYOUT.rows_per_lane * in_run)
        for number in cta.unrolled("scale", LAYOUT.rows_per_lane * in_run):
            line = LAYOUT.row(cta.lane, number // in_run)
            group = cta.lane % LAYOUT.lanes_per_row * scale.groups // LAYOUT.lanes_per_row + number % in_run
            word = load(self._rings, self._stage(step) + scale.start + line * scale.groups + group)
            if _is_whole_words(scale.load.attr):
                byte = self._scale(step, scale, line, group).args[0] % (WORD_BYTES // dtype.itemsize) * dtype.itemsize
                word = apply("bitwise_right_shift", word, cast(byte * 8, word.dtype))
            cta.assign(load(values, number), reinterpreted(cast(word, INTEGERS[dtype.itemsize]), dtype))
        return values

    def _scale(self, step: Scalar, scale: _Scale, line: Scalar, group: Scalar) -> Scalar:
        """The load of a scale. The last group stands in for those past the end of K."""
        cta, group_k = self._cta, self._cta.problem.tile_k // scale.groups
        group = minimum(cta.k_tile(step).number * scale.groups + group, as_index((cta.problem.k - 1) // group_k))
        return cta.at(column=cta.column(step, line), k=group * group_k)(scale.load)

    def _stage(self, step: Scalar) -> Scalar:
        return (self._cta.warp * self._cta.config.stages + step % self._cta.config.stages) * self._stage_words

    def _vector_place(self, step: Scalar, weight: int, line: Scalar, vector: Scalar) -> Scalar:
        """Odd lines swap the vectors of each run, so that no read has a bank conflict."""
        swizzled = vector // RUN_VECTORS * RUN_VECTORS + (vector + line) % RUN_VECTORS
        return self._stage(step) + ((weight * MMA.m + line) * LINE_VECTORS + swizzled) * VECTOR_WORDS


def _is_whole_words(tensor: Buffer) -> bool:
    """True if the tensor is sure to start and to end at a multiple of 4 bytes."""
    ends = as_index(tensor.misalignment), tensor.size
    return all(is_multiple(each * tensor.dtype.itemsize, WORD_BYTES) for each in ends)
