"""The tiles of A and B in the pipeline's stages, and the TMA loads that fill them."""

from __future__ import annotations

from collections.abc import Sequence

from fusion.ir.scalar import Scalar
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.group_maps import GroupMaps
from fusion.lowering.tile.pipeline import AcquiredStage
from fusion.lowering.tile.shared_tiles import TileShape, allocate_stages
from fusion.lowering.tile.statements import Box
from fusion.lowering.tile.tile_loads import TileLoader
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile
from fusion.scheduler.contraction import span_along
from fusion.scheduler.gemm.config import WIDEST_SWIZZLE, GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import TmaView, window_start


class Operands:
    """A stage holds a tile of each A, and then a tile of each B. Two Bs form one tile, so that one MMA serves both."""

    def __init__(self, cta: Cta, grid: TileGrid, problem: GemmProblem, config: GemmConfig) -> None:
        def shape(views: Sequence[TmaView], rows: int, swizzle_rows: int) -> TileShape:
            swizzle_rows = 0 if problem.is_k_major(views[0]) else swizzle_rows
            return TileShape(views[0].buffer.dtype, rows, problem.tile_k, swizzle_rows)

        a_shapes = [shape(problem.a, config.tile_m, WIDEST_SWIZZLE)] * len(problem.a)
        b_shape = shape(problem.b, len(problem.b) * problem.loaded_n(config), config.b_swizzle_width)
        *self.a, self.b = allocate_stages("operand_tiles", config.stages, *a_shapes, b_shape)
        self.stage_buffer = self.a[0].buffer

        # The CTAs along N need the same A, and those along M need the same B.
        a_maps, b_maps = (list(filter(None, each)) for each in (problem.a_maps(config), problem.b_maps(config)))
        self._a_loaders = [TileLoader(cta, each, grid.m, grid.k, grid.cluster_n, grid.rank_n) for each in a_maps]
        self._b_loaders = [TileLoader(cta, each, grid.n, grid.k, grid.cluster_m, grid.rank_m) for each in b_maps]

        groups, self._group_maps = problem.contraction.groups, None
        self._slides = bool(groups and groups.grouping.splits_k_tiles(problem.tile_k))
        if groups and not self._slides and (groups.grouping.packed or groups.grouping.ragged):
            self._group_maps = GroupMaps(cta, grid, [*a_maps, *b_maps], is_packed=groups.grouping.packed)

    def prepare(self, tile: WorkTile) -> None:
        """What the producer does before a tile's first load."""
        if self._group_maps:
            self._group_maps.write(tile)

    def tma_load(self, tile: WorkTile, acquired: AcquiredStage) -> None:
        def adjust(box: Box) -> Box:
            return self._group_maps.redirect(tile, box) if self._group_maps else box

        origin = _origin_in_span(tile) if self._slides else tile.origin
        for loader, a in zip(self._a_loaders, self.a, strict=True):
            loader.load(a[acquired.stage], origin, acquired.barrier, adjust=adjust)
        for number, loader in enumerate(self._b_loaders):
            b = self.b[acquired.stage].window(number * tile.grid.tile_n, rows=tile.grid.tile_n)
            loader.load(b, origin, acquired.barrier, is_shared=tile.shares_b, adjust=adjust)


def _origin_in_span(tile: WorkTile) -> dict[Axis, Scalar]:
    """The k-tile's place in views that slide to its group's start. The last k-tile ends where the group does.

    So the first one may have a negative position, and TMA gives zeros in place of the previous group's elements.
    """
    k = tile.grid.k
    start, end = span_along(k)
    return tile.origin | {window_start(k): start, k: end - start - (tile.k_tiles - tile.k_tile) * tile.grid.tile_k}
