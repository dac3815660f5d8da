"""Streams the weights' codes through shared memory, by `cp.async`."""

from __future__ import annotations

from fusion.ir.dtypes import DataType
from fusion.ir.index import less, minimum
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import Scalar, as_index
from fusion.lowering.programs.gemv.work import GemvCta
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.vectors import VECTOR_WORDS, WORD_BYTES
from fusion.scheduler.gemv.problem import LINE_BYTES, MMA
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load

LINE_VECTORS = LINE_BYTES // VECTOR_BYTES
RUN_VECTORS = LINE_VECTORS // MMA.accumulator.lanes_per_row
RUN_WORDS = RUN_VECTORS * VECTOR_WORDS
"""A lane multiplies a run of this many adjacent words from each of its two columns of a k-tile."""


class WeightStream:
    """Each warp has a ring of stages to itself, so it needs no barrier, and runs ahead across the ends of tiles."""

    def __init__(self, cta: GemvCta) -> None:
        self._cta, config = cta, cta.config
        words = config.warps * config.stages * cta.problem.k_tile_bytes // WORD_BYTES
        self._rings = Buffer("rings", DataType.Int32, SHARED, as_index(words), alignment=LINE_BYTES)

    @property
    def is_copied_at_once(self) -> Scalar:
        """True if the rings hold all of the CTA's weights, so that the next kernel need not wait for a later copy."""
        return less(self._cta.turns * self._cta.k_steps, self._cta.config.stages + 1)

    def fill(self) -> None:
        for step in self._cta.loop("step", self._cta.config.stages):
            with self._cta.when(self._cta.has_tile(step // self._cta.k_steps)):
                self._copy(step)
            self._cta.call("cp_async_commit")

    def take(self, step: Scalar) -> list[Buffer]:
        """Gives the lane's runs of each weight for this step, and starts the copy that reuses their stage.

        Once a CTA has nothing left to copy, it lets the next kernel start, whose stream then takes over from this one.
        """
        cta, layout = self._cta, MMA.accumulator
        cta.call(f"cp_async_wait<{cta.config.stages - 1}>")
        cta.call("sync_warp")
        runs = [cta.declare("codes", DataType.Int32, layout.rows_per_lane * RUN_WORDS) for _ in cta.problem.weights]
        for number, words in enumerate(runs):
            for vector in cta.unrolled("vector", layout.rows_per_lane * RUN_VECTORS):
                in_line = cta.lane % layout.lanes_per_row * RUN_VECTORS + vector % RUN_VECTORS
                place = self._place(step, number, layout.row(cta.lane, vector // RUN_VECTORS), in_line)
                for word in cta.vectorized("word", VECTOR_WORDS):
                    cta.assign(load(words, vector * VECTOR_WORDS + word), load(self._rings, place + word))
        cta.call("sync_warp")
        later = step + cta.config.stages
        with cta.when(cta.has_tile(later // cta.k_steps), otherwise=lambda: cta.call("launch_dependents")):
            self._copy(later)
        cta.call("cp_async_commit")
        return runs

    def _copy(self, step: Scalar) -> None:
        """Eight lanes copy each line. The last column stands in for those past it, and zeros for codes past K."""
        cta, problem, lines = self._cta, self._cta.problem, WARP // LINE_VECTORS
        k_tile, in_line, vector_k = cta.k_tile(step), cta.lane % LINE_VECTORS, problem.tile_k // LINE_VECTORS
        vector, vectors = k_tile.number * LINE_VECTORS + in_line, as_index(problem.k // vector_k)
        k = cta.let("vector", minimum(vector, vectors - 1), vectors) * vector_k
        for copy in cta.unrolled("copy", MMA.m // lines):
            line = copy * lines + cta.lane // LINE_VECTORS
            at = cta.at(column=minimum(k_tile.column + line, cta.columns - 1), k=k)
            for number, weight in enumerate(problem.weights):
                place, source = self._place(step, number, line, in_line), at(weight.codes)
                cta.call("cp_async_streaming", self._rings, place, source.attr, source.args[0], less(vector, vectors))

    def _place(self, step: Scalar, weight: int, line: Scalar, vector: Scalar) -> Scalar:
        """The offset of a vector. Odd lines swap the vectors of each run, so that no read has a bank conflict."""
        cta, stages = self._cta, self._cta.config.stages
        first_line = ((cta.warp * stages + step % stages) * len(cta.problem.weights) + weight) * MMA.m
        swizzled = vector // RUN_VECTORS * RUN_VECTORS + (vector + line) % RUN_VECTORS
        return ((first_line + line) * LINE_VECTORS + swizzled) * VECTOR_WORDS
