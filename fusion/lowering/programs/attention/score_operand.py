"""A tile of transposed scores, rounded, as the A operand of the backward pass's MMAs."""

from __future__ import annotations

from fusion.ir.arithmetic import cast
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import ZERO, Scalar, as_index
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element, Fragment, TiledMma
from fusion.lowering.tile.shared_tiles import SharedTile, TileShape, allocate_stages
from fusion.scheduler.attention.config import BackwardConfig, panel_of

BARRIER = 1
"""The named barrier at which the two warpgroups meet."""


class ScoreOperand:
    """It stays in registers, unless the warpgroups share their keys. With `is_shared`, it is in shared memory as well.

    That has room for two tiles, so one barrier a tile is enough: a warpgroup that has passed it knows that the other
    has finished with the tile before.
    """

    def __init__(
        self,
        cta: Cta,
        mma: TiledMma,
        dtype: DataType,
        config: BackwardConfig,
        part: Scalar,
        name: str,
        *,
        is_shared: bool,
    ) -> None:
        self._cta, self._mma, self._name, self._dtype = cta, mma, name, dtype
        self._in_registers, self._is_shared = not config.shares_keys, is_shared or config.shares_keys
        columns = config.tile_queries // config.parts
        self._first_column, self._panel = part * columns, panel_of(columns)
        shape = TileShape(dtype, config.tile_keys, config.tile_queries, panel=self._panel)
        (self._tiles,) = allocate_stages(f"{name}_tiles", 2, shape)
        self._parity = cta.counter(f"{name}_parity") if self._is_shared else ZERO

    def set(self, values: Fragment) -> None:
        """Rounds the values, one panel at a time. If they go to shared memory too, `shared` is then their tile."""
        cta, self._panels = self._cta, {}
        self.shared = self._tiles[cta.let(f"{self._name}_stage", self._parity, 2)] if self._is_shared else self._tiles
        for column in range(0, values.columns, self._panel):
            first = Element(n=as_index(column // self._mma.layout.block_columns))
            panel = self._panels[column] = cta.subtile_fragment(self._name, self._mma, first, self._panel, self._dtype)
            cta.map(panel, lambda e: cast(values[e], self._dtype), vectorize=True)
            if self._is_shared:
                place = self.shared.window(self._mma.warp_row(ZERO), self._first_column + column)
                cta.copy(cta.atoms.stmatrix, panel, place)

    def publish(self) -> None:
        """Waits until all that both warpgroups have put in shared memory is there for MMAs to read."""
        self._cta.call("fence_proxy_async")
        self._cta.named_barrier(BARRIER, self._cta.consumer_warps)

    def multiply(self, total: Fragment, b: SharedTile) -> None:
        """Starts `total += self @ b.T`."""
        cta = self._cta
        self._fence()
        with cta.mma_group():
            if self._in_registers:
                for column, panel in self._panels.items():
                    cta.mma(total, panel, b.window(column=column, columns=self._panel))
            else:
                cta.mma(total, self.shared, b)

    def finish(self) -> None:
        """Comes after the wait for its MMAs."""
        self._fence()
        if self._is_shared:
            self._cta.assign(self._parity, 1 - self._parity)

    def _fence(self) -> None:
        for panel in self._panels.values() if self._in_registers else ():
            self._cta.fence_operand(panel)
