"""The epilogue's broadcast vectors, such as a bias, where K is short. They come with a tile's first k-tile."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from fusion.ir.index import less
from fusion.ir.scalar import ZERO, Scalar
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.fragments import Element
from fusion.lowering.tile.pipeline import AcquiredStage
from fusion.lowering.tile.vectors import SharedVector, allocate_vectors, column_value
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.gemm.vectors import VectorTile
from fusion.scheduler.schedule.buffers import Buffer


class EpilogueVectors:
    """One role's view of the ring of slots that hold each tile's vectors.

    The ring needs no barriers of its own. The pipeline's `full` barrier covers the loads. And with one slot more than
    the pipeline has stages, the producer can only return to a slot after the consumers have released a stage of a later
    tile, by when they have finished this slot's epilogue.
    """

    def __init__(self, cta: Cta, problem: GemmProblem, config: GemmConfig) -> None:
        self._cta, self._slots, shapes = cta, config.stages + 1, problem.staged_vectors(config)
        self._memory = {shape: allocate_vectors(f"vector{n}", shape, self._slots) for n, shape in enumerate(shapes)}
        self._slot = cta.counter("vector_slot") if shapes else ZERO

    def declare_registers(self) -> dict[VectorTile, Buffer]:
        """Registers for the vectors with a value for each column. A consumer keeps them while its columns stay."""
        return {
            shape: self._cta.declare(f"{memory.name}_columns", memory.dtype, shape.registers)
            for shape, memory in self._memory.items()
            if shape.is_per_column
        }

    def tma_load(self, tile: WorkTile, acquired: AcquiredStage) -> None:
        """The producer calls this for every k-tile, but TMA is only used for vectors if K is one k-tile."""
        for vector in self._vectors(tile):
            vector.tma_load(acquired.barrier)

    def cp_async(self, tile: WorkTile) -> None:
        with self._cta.when(less(tile.k_tile, 1)):
            with self._cta.when(tile.has_new_columns):
                for vector in (each for each in self._vectors(tile) if each.shape.is_per_column):
                    vector.cp_async()
            for vector in (each for each in self._vectors(tile) if not each.shape.is_per_column):
                vector.cp_async()

    def provide(self, output: OutputTile, registers: Mapping[VectorTile, Buffer]) -> None:
        """Makes the epilogue's formulas read the vectors from registers or from shared memory."""

        def value(vector: SharedVector, element: Element) -> Scalar:
            if vector.shape in registers:
                return column_value(vector.shape, registers[vector.shape], element)
            return vector[output.mma.column(element) if vector.shape.vector.along_n else output.mma.row(element)]

        vectors = self._vectors(output.tile)
        with self._cta.when(output.tile.has_new_columns):
            for vector in (each for each in vectors if each.shape in registers):
                vector.read_columns(registers[vector.shape])
        for vector in vectors:
            output.provide(vector.shape.vector.loads[0], functools.partial(value, vector))

    def next_tile(self) -> None:
        if self._memory:
            self._cta.call(f"advance_stage<{self._slots}>", self._slot.attr)

    def release(self) -> None:
        """A consumer's `next_tile`. All lanes must have read the slot before one of them releases another stage."""
        if self._memory:
            self._cta.sync_warp()
        self.next_tile()

    def _vectors(self, tile: WorkTile) -> list[SharedVector]:
        return [SharedVector(self._cta, tile, shape, memory, self._slot) for shape, memory in self._memory.items()]
