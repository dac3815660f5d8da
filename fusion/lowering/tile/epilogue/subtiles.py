"""The elementwise part of an epilogue, which computes and stores a tile one subtile at a time.

A tensor that TMA can address may be staged in shared memory. Threads load and store any other tensor themselves.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from fusion.ir.scalar import Scalar
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.epilogue.blockwise import SubtileReductions
from fusion.lowering.tile.epilogue.column_sums import PartialColumnSums
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.epilogue.staging import Staging, Subtiles, store_directly
from fusion.lowering.tile.epilogue.tma_staging import TmaStaging
from fusion.lowering.tile.epilogue.vector_staging import VectorStaging
from fusion.lowering.tile.fragments import Element, Fragment, TiledMma
from fusion.lowering.tile.instructions import before_rounding
from fusion.lowering.tile.work_tiles import TileGrid
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.tma import TensorMap


class SubtileEpilogue:
    """`staged` has a tensor map, with boxes of one subtile, for each `load` and each `Store` to stage.

    Without TMA, the slots may take the room of `scratch`.
    """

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
        scratch: Buffer | None = None,
    ) -> None:
        self._cta, self._stores, self._subtiles = cta, stores, Subtiles(cta, grid, mma, subtile_n)
        self._staging: Staging
        if cta.atoms.has_tma:
            self._staging = TmaStaging(self._subtiles, staged, stages, name)
        else:
            self._staging = VectorStaging(self._subtiles, staged, stages, name, scratch)

    def prefetch(self, output: OutputTile) -> None:
        """Before the mainloop, starts to load the inputs."""
        self._staging.prefetch(output)

    def run(self, output: OutputTile, *sums: PartialColumnSums | SubtileReductions) -> None:
        cta, staging, summed = self._cta, self._staging, [partial for each in sums for partial in each.partials]
        if not (self._stores or summed):
            return
        with staging.tile():
            for subtile in cta.unrolled("subtile", self._subtiles.count):
                staging.receive(output, subtile)
                results = self._compute(output, subtile, summed)
                for each in sums:
                    each.add(results)
                store_directly(output, {x: results[x] for x in self._stores if x not in staging.outputs})
                staging.store(output, subtile, {x: results[x] for x in staging.outputs})
                # Without a wait for inputs between them, ptxas would overlap the subtiles and run out of registers.
                if len(results) > 1 and not staging.inputs:
                    cta.call("scheduling_fence")

    def drain(self) -> None:
        self._staging.drain()

    def _compute(self, output: OutputTile, subtile: Scalar, summed: Sequence[Store]) -> dict[Store, Fragment]:
        """Leaves each store's values in a fragment. A last rounding is left to the store, which does two at a time."""
        formulas = {store: before_rounding(store.value) for store in self._stores} | {x: x.value for x in summed}
        results = {
            x: self._subtiles.fragment(f"result{number}", subtile, formulas[x].dtype)
            for number, x in enumerate(formulas)
        }
        delayed, at = output.delay_random_draws(formulas.values()), functools.cache(output.at)

        def value(store: Store, element: Element) -> Scalar:
            return delayed(at(element)(formulas[store]))

        self._cta.map_all({each: functools.partial(value, store) for store, each in results.items()}, vectorize=True)
        return results
