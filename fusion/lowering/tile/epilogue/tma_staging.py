"""Stages an epilogue's subtiles for TMA.

input:  TMA load -> slot -> ldmatrix -> registers        result:  registers -> stmatrix -> slot -> TMA store
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from fusion.ir.arithmetic import all_of
from fusion.ir.index import less
from fusion.ir.scalar import FALSE, TRUE, Scalar
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.epilogue.staging import Subtiles, store_directly
from fusion.lowering.tile.fragments import Fragment
from fusion.lowering.tile.mbarriers import Mbarriers
from fusion.lowering.tile.shared_tiles import SharedTile, allocate_stages
from fusion.lowering.tile.statements import Box
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.tma import TensorMap


class _Slots(NamedTuple):
    """The slots of all warps for one tensor."""

    tensor_map: TensorMap
    slots: SharedTile


class TmaStaging:
    """Each warp has `stages` slots for each tensor."""

    def __init__(self, subtiles: Subtiles, staged: Mapping[Scalar | Store, TensorMap], stages: int, name: str) -> None:
        cta = self._cta = subtiles.cta
        self._subtiles, self._count, self._stages = subtiles, subtiles.count, stages
        slots = {x: self._allocate(f"{name}{n}", each) for n, (x, each) in enumerate(staged.items())}
        self.inputs = {x: each for x, each in slots.items() if isinstance(x, Scalar)}
        self.outputs = {x: each for x, each in slots.items() if isinstance(x, Store)}
        if self.inputs:
            self._tiles_done = cta.counter("tiles_done")
            self._input_full = Mbarriers(cta, "input_full", cta.consumer_warps * stages, arrivals=1)

    def prefetch(self, output: OutputTile) -> None:
        """Before the mainloop, starts to load the inputs' first subtiles into their slots, and the others into L2."""
        cta = self._cta
        if not self.inputs:
            return
        with cta.elect_one():
            for subtile in cta.unrolled("subtile", self._stages):
                self._load_inputs(output, subtile)
            for later in cta.unrolled("later", self._count - self._stages) if self._count > self._stages else ():
                for each in self.inputs.values():
                    box = self._box(output, each, later + self._stages)
                    cta.call("tma_prefetch", box.tensor_map, *box.coordinates)

    @contextmanager
    def tile(self) -> Iterator[None]:
        yield
        if self.inputs:
            self._cta.assign(self._tiles_done, self._tiles_done + 1)

    def drain(self) -> None:
        """Waits for the last TMA stores, as a CTA must not exit while they read its shared memory."""
        if self.outputs:
            with self._cta.elect_one():
                self._cta.call("tma_store_wait<0>")

    def _load_inputs(self, output: OutputTile, subtile: Scalar) -> None:
        cta, slot = self._cta, self._slot(subtile)
        with self._input_full[slot].expecting() as barrier:
            for each in self.inputs.values():
                cta.copy(cta.atoms.tma_load, self._box(output, each, subtile), each.slots[slot], barrier)

    def receive(self, output: OutputTile, subtile: Scalar) -> None:
        """Moves a subtile of each input into registers, and starts to load a later subtile into the freed slot."""
        cta, slot = self._cta, self._slot(subtile)
        if not self.inputs:
            return
        earlier_uses = self._tiles_done * (self._count // self._stages) + subtile // self._stages
        self._input_full[slot].wait(earlier_uses % 2)
        for number, (x, each) in enumerate(self.inputs.items()):
            fragment = self._subtiles.fragment(f"input{number}", subtile, x.dtype)
            cta.copy(cta.atoms.ldmatrix, each.slots[slot], fragment)
            output.provide(x, fragment.__getitem__)
        self._hand_slots_to_tma()
        with cta.when(less(subtile + self._stages, self._count)), cta.elect_one():
            self._load_inputs(output, subtile + self._stages)

    def store(self, output: OutputTile, subtile: Scalar, results: Mapping[Store, Fragment]) -> None:
        cta, slot = self._cta, self._slot(subtile)
        if not results:
            return
        with cta.elect_one():
            cta.call(f"tma_store_wait<{self._stages - 1}>")  # The slot's previous store has read it.
        cta.sync_warp()
        for store, each in self.outputs.items():
            cta.copy(cta.atoms.stmatrix, results[store], each.slots[slot])
        self._hand_slots_to_tma()
        is_whole, is_cut = self._against_group_end(output, subtile)
        with cta.elect_one():
            with cta.when(is_whole):
                for each in self.outputs.values():
                    cta.copy(cta.atoms.tma_store, each.slots[slot], self._box(output, each, subtile))
            cta.call("tma_store_commit")
        with cta.when(is_cut):
            store_directly(output, results)

    def _hand_slots_to_tma(self) -> None:
        """Orders all lanes' accesses to the slots before the TMA instruction that one lane issues next."""
        self._cta.call("fence_proxy_async")
        self._cta.sync_warp()

    def _against_group_end(self, output: OutputTile, subtile: Scalar) -> tuple[Scalar, Scalar]:
        """Two tests: that TMA may store the subtile, and that its group ends inside it, so that threads must.

        TMA clips a box at the end of the tensor by itself, but knows nothing of the end of a group.
        """
        tile, rows = output.tile, self._subtiles.mma.layout.rows
        if tile.row_end is tile.grid.m.extent:
            return TRUE, FALSE
        top = output.warp_corner(self._subtiles.first(subtile))[tile.grid.m]
        if tile.row_alignment % rows == 0:
            return less(top, tile.row_end), FALSE
        return less(top + rows - 1, tile.row_end), all_of((less(top, tile.row_end), less(tile.row_end, top + rows)))

    def _box(self, output: OutputTile, staging: _Slots, subtile: Scalar) -> Box:
        return Box(
            staging.tensor_map, staging.tensor_map.coordinates(output.warp_corner(self._subtiles.first(subtile)))
        )

    def _slot(self, subtile: Scalar) -> Scalar:
        return self._cta.warp * self._stages + subtile % self._stages

    def _allocate(self, name: str, tensor_map: TensorMap) -> _Slots:
        shape = self._subtiles.slot_shape(tensor_map.view)
        return _Slots(tensor_map, *allocate_stages(name, self._cta.consumer_warps * self._stages, shape))
