"""Stages an epilogue's results without TMA, so that threads store whole 16-byte vectors of whole cache lines.

    registers -> slot -> registers -> global memory

Threads load the inputs themselves, as L1 keeps the rest of each line for the next load.
"""

from __future__ import annotations

from collections.abc import Mapping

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
from fusion.scheduler.tma import TensorMap


class VectorStaging:
    """Each warp has one slot for each result, which may lie in the room of `scratch`."""

    inputs = ()

    def __init__(
        self, subtiles: Subtiles, staged: Mapping[Scalar | Store, TensorMap], name: str, scratch: Buffer | None
    ) -> None:
        self._cta, self._subtiles = subtiles.cta, subtiles
        shapes = {x: subtiles.slot_shape(each.view) for x, each in staged.items() if isinstance(x, Store)}
        slots = allocate_stages(name, self._cta.consumer_warps, *shapes.values(), overlays=scratch) if shapes else []
        self.outputs = {x: each[self._cta.warp] for x, each in zip(shapes, slots, strict=True)}

    def prefetch(self, output: OutputTile) -> None:
        pass

    def receive(self, output: OutputTile, subtile: Scalar) -> None:
        pass

    def store(self, output: OutputTile, subtile: Scalar, results: Mapping[Store, Fragment]) -> None:
        cta = self._cta
        staged = {x: slot for x, slot in self.outputs.items() if _has_whole_vectors(output, slot)}
        store_directly(output, {x: each for x, each in results.items() if x not in staged})
        if not staged:
            return
        cta.sync_warp()  # All lanes have read the previous subtile.
        for store, slot in staged.items():
            cta.copy(cta.atoms.stmatrix, results[store], slot)
        cta.sync_warp()
        for store, slot in staged.items():
            self._store_vectors(output, subtile, store, slot)

    def end_tile(self) -> None:
        pass

    def drain(self) -> None:
        pass

    def _store_vectors(self, output: OutputTile, subtile: Scalar, store: Store, slot: SharedTile) -> None:
        cta, tile, grid = self._cta, output.tile, output.tile.grid
        width, corner = VECTOR_BYTES // slot.dtype.itemsize, output.warp_corner(self._subtiles.first(subtile))
        count, in_line = slot.rows * slot.columns // width, (slot.swizzle_rows or slot.columns) // width
        for lap in cta.unrolled("lap", max(count // WARP, 1)):
            number = lap * WARP + cta.lane
            row, column = (number // in_line, number % in_line * width)[:: -1 if slot.swizzle_rows else 1]
            at = corner | {grid.m: corner[grid.m] + row, grid.n: corner[grid.n] + column}
            vector = load(cta.declare("vector", slot.dtype, width), ZERO)
            with cta.when(less(number, count)):
                cta.emit(Move(vector, load(slot.buffer, slot.vector_at(row, column)), width))
                with cta.when(all_of((less(at[grid.m], tile.row_end), less(at[grid.n], grid.n.extent)))):
                    cta.emit(Move(load(store.buffer, tile.evaluate(store.offset, at)), vector, width))


def _has_whole_vectors(output: OutputTile, slot: SharedTile) -> bool:
    """False if the tensor, or the tile's group, may end inside a vector."""
    end = output.tile.row_end if slot.swizzle_rows else output.tile.grid.n.extent
    return is_multiple(end, VECTOR_BYTES // slot.dtype.itemsize)
