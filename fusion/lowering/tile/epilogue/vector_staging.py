"""Stages an epilogue's subtiles without TMA, so that threads move whole 16-byte vectors of whole cache lines.

input:  cp.async -> slot -> ldmatrix -> registers        result:  registers -> slot -> registers -> global memory
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from fusion.ir.arithmetic import all_of
from fusion.ir.index import is_multiple, less
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ZERO, Scalar
from fusion.lowering.simt.kernel import Move
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.epilogue.staging import Subtiles, store_directly
from fusion.lowering.tile.fragments import Fragment
from fusion.lowering.tile.shared_tiles import SharedTile, allocate_stages
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import Buffer, load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.intrinsics import intrinsic
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import TensorMap


class VectorStaging:
    """Each warp has `stages` slots for each tensor, which may lie in the room of `scratch`.

    The mainloop may still use that room, so the inputs' copies start only with the epilogue.
    """

    def __init__(
        self,
        subtiles: Subtiles,
        staged: Mapping[Scalar | Store, TensorMap],
        stages: int,
        name: str,
        scratch: Buffer | None,
    ) -> None:
        self._cta, self._subtiles, self._stages = subtiles.cta, subtiles, stages
        shapes = [subtiles.slot_shape(each.view) for each in staged.values()]
        slots = allocate_stages(name, self._cta.consumer_warps * stages, *shapes, overlays=scratch) if shapes else []
        self.inputs = {x: each for x, each in zip(staged, slots, strict=True) if isinstance(x, Scalar)}
        self.outputs = {x: each for x, each in zip(staged, slots, strict=True) if isinstance(x, Store)}

    def prefetch(self, output: OutputTile) -> None:
        pass

    def receive(self, output: OutputTile, subtile: Scalar) -> None:
        cta, inputs = self._cta, {x: each for x, each in self.inputs.items() if _has_whole_vectors(output, each)}
        if not inputs:
            return
        with cta.when(less(subtile, 1)):
            for early in cta.unrolled("early", self._stages):
                self._request(output, early, inputs)
        cta.call(f"cp_async_wait<{self._stages - 1}>")
        cta.sync_warp()
        for number, (x, slots) in enumerate(inputs.items()):
            fragment = self._subtiles.fragment(f"input{number}", subtile, x.dtype)
            cta.copy(cta.atoms.ldmatrix, self._slot(slots, subtile), self._late(fragment))
            output.provide(x, fragment.__getitem__)
        cta.sync_warp()
        self._request(output, subtile + self._stages, inputs)

    def store(self, output: OutputTile, subtile: Scalar, results: Mapping[Store, Fragment]) -> None:
        cta = self._cta
        staged = {x: self._slot(each, subtile) for x, each in self.outputs.items() if _has_whole_vectors(output, each)}
        store_directly(output, {x: each for x, each in results.items() if x not in staged})
        if not staged:
            return
        cta.sync_warp()  # All lanes have read the slot's previous subtile.
        for store, slot in staged.items():
            cta.copy(cta.atoms.stmatrix, self._late(results[store]), slot)
        cta.sync_warp()
        for store, slot in staged.items():
            for place, at, is_real in self._vectors(output, subtile, slot):
                vector = load(cta.declare("vector", slot.dtype, width := _width(slot)), ZERO)
                cta.emit(Move(vector, place, width))
                with cta.when(is_real):
                    cta.emit(Move(load(store.buffer, output.tile.evaluate(store.offset, at)), vector, width))

    @contextmanager
    def tile(self) -> Iterator[None]:
        """Hides the lane's index until here. The slots' addresses would otherwise take registers from the mainloop."""
        if self.inputs or self.outputs:
            self._lane = self._cta.let("late_lane", intrinsic("hidden", self._cta.lane), WARP)
        yield

    def drain(self) -> None:
        pass

    def _request(self, output: OutputTile, subtile: Scalar, inputs: Mapping[Scalar, SharedTile]) -> None:
        """Commits the copies of a subtile of each input. Past the last subtile, that group is empty."""
        cta = self._cta
        with cta.when(less(subtile, self._subtiles.count)):
            for x, slots in inputs.items():
                for place, at, is_real in self._vectors(output, subtile, self._slot(slots, subtile)):
                    source = load(x.attr, output.tile.evaluate(x.args[0], at), is_real)
                    cta.copy(cta.atoms.cp_async_vector, source, place)
        cta.call("cp_async_commit")

    def _vectors(
        self, output: OutputTile, subtile: Scalar, slot: SharedTile
    ) -> Iterator[tuple[Scalar, dict[Axis, Scalar], Scalar]]:
        """A loop over the lane's vectors: each one's place in the slot, its position, and whether the tile has it."""
        cta, tile, grid = self._cta, output.tile, output.tile.grid
        width, corner = _width(slot), output.warp_corner(self._subtiles.first(subtile))
        count, in_line = slot.rows * slot.columns // width, (slot.swizzle_rows or slot.columns) // width
        for lap in cta.unrolled("lap", max(count // WARP, 1)):
            number = lap * WARP + self._lane
            row, column = (number // in_line, number % in_line * width)[:: -1 if slot.swizzle_rows else 1]
            at = corner | {grid.m: corner[grid.m] + row, grid.n: corner[grid.n] + column}
            is_real = all_of((less(at[grid.m], tile.row_end), less(at[grid.n], grid.n.extent)))
            with cta.when(less(number, count)):
                yield load(slot.buffer, slot.vector_at(row, column)), at, is_real

    def _late(self, fragment: Fragment) -> Fragment:
        return replace(fragment, mma=replace(fragment.mma, lane=self._lane))

    def _slot(self, slots: SharedTile, subtile: Scalar) -> SharedTile:
        return slots[self._cta.warp * self._stages + subtile % self._stages]


def _width(slot: SharedTile) -> int:
    return VECTOR_BYTES // slot.dtype.itemsize


def _has_whole_vectors(output: OutputTile, slot: SharedTile) -> bool:
    """False if the tensor, or the tile's group, may end inside a vector."""
    return is_multiple(output.tile.row_end if slot.swizzle_rows else output.tile.grid.n.extent, _width(slot))
