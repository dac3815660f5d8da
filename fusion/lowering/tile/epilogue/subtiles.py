"""The elementwise part of an epilogue, which computes and stores a tile one subtile at a time.

A subtile is one warp's 16 rows by `subtile_n` columns. Each warp works alone, so the epilogue has no CTA-wide barrier.
A tensor that TMA can address is staged in a few slots of shared memory that belong to the warp:

    input:  TMA load -> slot -> ldmatrix -> registers        result:  registers -> stmatrix -> slot -> TMA store

Threads load and store any other tensor themselves.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusion.ir.arithmetic import all_of
from fusion.ir.dtypes import DataType
from fusion.ir.index import less
from fusion.ir.scalar import FALSE, TRUE, Scalar
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.epilogue.blockwise import SubtileReductions
from fusion.lowering.tile.epilogue.column_sums import PartialColumnSums
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.fragments import Element, Fragment, TiledMma
from fusion.lowering.tile.instructions import before_rounding
from fusion.lowering.tile.mbarriers import Mbarriers
from fusion.lowering.tile.shared_tiles import SharedTile, TileShape, allocate_stages
from fusion.lowering.tile.statements import Box
from fusion.lowering.tile.work_tiles import TileGrid
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.tma import TensorMap


class _Staging(NamedTuple):
    """The slots of all warps for one tensor."""

    tensor_map: TensorMap
    slots: SharedTile


class SubtileEpilogue:
    """`staged` has a tensor map, with boxes of one subtile, for each `load` and each `Store` that TMA moves."""

    def __init__(
        self,
        cta: Cta,
        grid: TileGrid,
        mma: TiledMma,
        stores: Sequence[Store],
        staged: Mapping[Scalar | Store, TensorMap],
        *,
        subtile_n: int,
        stages: int,
        name: str = "epilogue",
    ) -> None:
        self._cta, self._mma, self._stores, self._subtile_n, self._stages = cta, mma, stores, subtile_n, stages
        self._count = mma.mma_tiles * grid.tile_n // subtile_n
        staging = {x: self._allocate(f"{name}{n}", each, grid) for n, (x, each) in enumerate(staged.items())}
        self._inputs = {x: each for x, each in staging.items() if isinstance(x, Scalar)}
        self._outputs = {x: each for x, each in staging.items() if isinstance(x, Store)}
        if self._inputs:
            self._tiles_done = cta.counter("tiles_done")
            self._input_full = Mbarriers(cta, "input_full", cta.consumer_warps * stages, arrivals=1)

    def prefetch(self, output: OutputTile) -> None:
        """Before the mainloop, starts to load the inputs' first subtiles into their slots, and the others into L2."""
        cta = self._cta
        if not self._inputs:
            return
        with cta.elect_one():
            for subtile in cta.unrolled("subtile", self._stages):
                self._load_inputs(output, subtile)
            for later in cta.unrolled("later", self._count - self._stages) if self._count > self._stages else ():
                for each in self._inputs.values():
                    box = self._box(output, each, later + self._stages)
                    cta.call("tma_prefetch", box.tensor_map, *box.coordinates)

    def run(self, output: OutputTile, *sums: PartialColumnSums | SubtileReductions) -> None:
        cta, summed = self._cta, [partial for each in sums for partial in each.partials]
        if not (self._stores or summed):
            return
        for subtile in cta.unrolled("subtile", self._count):
            self._receive_inputs(output, subtile)
            results = self._compute(output, subtile, summed)
            for each in sums:
                each.add(results)
            self._store_directly(output, {x: results[x] for x in self._stores if x not in self._outputs})
            self._store_by_tma(output, subtile, {x: results[x] for x in self._outputs})
            # Without a wait for inputs between them, ptxas would overlap the subtiles and run out of registers.
            if len(results) > 1 and not self._inputs:
                cta.call("scheduling_fence")
        if self._inputs:
            cta.assign(self._tiles_done, self._tiles_done + 1)

    def drain(self) -> None:
        """Waits for the last TMA stores, as a CTA must not exit while they read its shared memory."""
        if self._outputs:
            with self._cta.elect_one():
                self._cta.call("tma_store_wait<0>")

    def _load_inputs(self, output: OutputTile, subtile: Scalar) -> None:
        cta, slot = self._cta, self._slot(subtile)
        with self._input_full[slot].expecting() as barrier:
            for each in self._inputs.values():
                cta.copy(cta.atoms.tma_load, self._box(output, each, subtile), each.slots[slot], barrier)

    def _receive_inputs(self, output: OutputTile, subtile: Scalar) -> None:
        """Moves a subtile of each input into registers, and starts to load a later subtile into the freed slot."""
        cta, slot = self._cta, self._slot(subtile)
        if not self._inputs:
            return
        earlier_uses = self._tiles_done * (self._count // self._stages) + subtile // self._stages
        self._input_full[slot].wait(earlier_uses % 2)
        for number, (x, each) in enumerate(self._inputs.items()):
            fragment = self._fragment(f"input{number}", subtile, x.dtype)
            cta.copy(cta.atoms.ldmatrix, each.slots[slot], fragment)
            output.provide(x, fragment.__getitem__)
        self._hand_slots_to_tma()
        with cta.when(less(subtile + self._stages, self._count)), cta.elect_one():
            self._load_inputs(output, subtile + self._stages)

    def _compute(self, output: OutputTile, subtile: Scalar, summed: Sequence[Store]) -> dict[Store, Fragment]:
        """Leaves each store's values in a fragment. A last rounding is left to the store, which does two at a time."""
        formulas = {store: before_rounding(store.value) for store in self._stores} | {x: x.value for x in summed}
        results = {
            x: self._fragment(f"result{number}", subtile, formulas[x].dtype) for number, x in enumerate(formulas)
        }
        delayed, at = output.delay_random_draws(formulas.values()), functools.cache(output.at)

        def value(store: Store, element: Element) -> Scalar:
            return delayed(at(element)(formulas[store]))

        self._cta.map_all({each: functools.partial(value, store) for store, each in results.items()}, vectorize=True)
        return results

    def _store_directly(self, output: OutputTile, results: Mapping[Store, Fragment]) -> None:
        for store, fragment in results.items():
            for element in self._cta.elements(fragment, vectorize=True):
                output.store(store, element, fragment[element])

    def _store_by_tma(self, output: OutputTile, subtile: Scalar, results: Mapping[Store, Fragment]) -> None:
        cta, slot = self._cta, self._slot(subtile)
        if not results:
            return
        with cta.elect_one():
            cta.call(f"tma_store_wait<{self._stages - 1}>")  # The slot's previous store has read it.
        cta.sync_warp()
        for store, each in self._outputs.items():
            cta.copy(cta.atoms.stmatrix, results[store], each.slots[slot])
        self._hand_slots_to_tma()
        is_whole, is_cut = self._against_group_end(output, subtile)
        with cta.elect_one():
            with cta.when(is_whole):
                for each in self._outputs.values():
                    cta.copy(cta.atoms.tma_store, each.slots[slot], self._box(output, each, subtile))
            cta.call("tma_store_commit")
        with cta.when(is_cut):
            self._store_directly(output, results)

    def _hand_slots_to_tma(self) -> None:
        """Orders all lanes' accesses to the slots before the TMA instruction that one lane issues next."""
        self._cta.call("fence_proxy_async")
        self._cta.sync_warp()

    def _against_group_end(self, output: OutputTile, subtile: Scalar) -> tuple[Scalar, Scalar]:
        """Two tests: that TMA may store the subtile, and that its group ends inside it, so that threads must.

        TMA clips a box at the end of the tensor by itself, but knows nothing of the end of a group.
        """
        tile, rows = output.tile, self._mma.layout.rows
        if tile.row_end is tile.grid.m.extent:
            return TRUE, FALSE
        top = output.warp_corner(self._first(subtile))[tile.grid.m]
        if tile.row_alignment % rows == 0:
            return less(top, tile.row_end), FALSE
        return less(top + rows - 1, tile.row_end), all_of((less(top, tile.row_end), less(tile.row_end, top + rows)))

    def _first(self, subtile: Scalar) -> Element:
        """Subtiles go down before they go across, so that a column's values, such as its bias, die early."""
        mma_tiles = self._mma.mma_tiles
        return Element(subtile % mma_tiles, subtile // mma_tiles * (self._subtile_n // self._mma.layout.block_columns))

    def _fragment(self, name: str, subtile: Scalar, dtype: DataType) -> Fragment:
        return self._cta.subtile_fragment(name, self._mma, self._first(subtile), self._subtile_n, dtype)

    def _box(self, output: OutputTile, staging: _Staging, subtile: Scalar) -> Box:
        return Box(staging.tensor_map, staging.tensor_map.coordinates(output.warp_corner(self._first(subtile))))

    def _slot(self, subtile: Scalar) -> Scalar:
        return self._cta.warp * self._stages + subtile % self._stages

    def _allocate(self, name: str, tensor_map: TensorMap, grid: TileGrid) -> _Staging:
        view, rows = tensor_map.view, self._mma.layout.rows
        shape = TileShape(view.buffer.dtype, rows, self._subtile_n, swizzle_rows=0 if view.inner == grid.n else rows)
        (slots,) = allocate_stages(name, self._cta.consumer_warps * self._stages, shape)
        return _Staging(tensor_map, slots)
