"""How an epilogue cuts a tile into subtiles, and what any way of staging them in shared memory offers.

A subtile is one warp's 16 rows by `subtile_n` columns. Each warp has slots of its own, so no warp waits for another.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.fragments import Element, Fragment, TiledMma
from fusion.lowering.tile.shared_tiles import TileShape
from fusion.lowering.tile.work_tiles import TileGrid
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.tma import TmaView


@dataclass(frozen=True)
class Subtiles:
    cta: Cta
    grid: TileGrid
    mma: TiledMma
    columns: int

    @property
    def count(self) -> int:
        return self.mma.mma_tiles * self.grid.tile_n // self.columns

    def first(self, subtile: Scalar) -> Element:
        """Subtiles go down before they go across, so that a column's values, such as its bias, die early."""
        mma_tiles = self.mma.mma_tiles
        return Element(subtile % mma_tiles, subtile // mma_tiles * (self.columns // self.mma.layout.block_columns))

    def fragment(self, name: str, subtile: Scalar, dtype: DataType) -> Fragment:
        return self.cta.subtile_fragment(name, self.mma, self.first(subtile), self.columns, dtype)

    def slot_shape(self, view: TmaView) -> TileShape:
        rows = self.mma.layout.rows
        return TileShape(view.buffer.dtype, rows, self.columns, swizzle_rows=0 if view.inner == self.grid.n else rows)


class Staging(Protocol):
    @property
    def inputs(self) -> Collection[Scalar]:
        """The loads that it stages."""

    @property
    def outputs(self) -> Collection[Store]:
        """The stores that it stages."""

    def prefetch(self, output: OutputTile) -> None:
        """Starts what it can before the mainloop."""

    def receive(self, output: OutputTile, subtile: Scalar) -> None:
        """Moves a subtile of each input into registers, and provides those to `output`."""

    def store(self, output: OutputTile, subtile: Scalar, results: Mapping[Store, Fragment]) -> None:
        """Stores a subtile of each of its outputs."""

    def tile(self) -> AbstractContextManager[None]:
        """Surrounds the loop over one tile's subtiles."""

    def drain(self) -> None:
        """What a CTA must do before it exits."""


def store_directly(output: OutputTile, results: Mapping[Store, Fragment]) -> None:
    """Has each thread write its own elements to global memory."""
    for store, fragment in results.items():
        for element in output.cta.elements(fragment, vectorize=True):
            output.store(store, element, fragment[element])
