"""The tiles of A and B in the pipeline's stages, and the TMA loads that fill those that are not gathered."""

from __future__ import annotations

from collections.abc import Sequence

from fusion.ir.scalar import TRUE, Scalar
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.group_maps import GroupMaps
from fusion.lowering.tile.pipeline import AcquiredStage
from fusion.lowering.tile.shared_tiles import SharedTile, TileShape, allocate_stages
from fusion.lowering.tile.statements import Box
from fusion.lowering.tile.tile_loads import TileLoader
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile
from fusion.scheduler.contraction import span_along
from fusion.scheduler.gemm.config import WIDEST_SWIZZLE, GemmConfig
from fusion.scheduler.gemm.problem import RESIDENT_B_STAGES, GemmProblem
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import TmaView, window_start


class OperandTiles:
    """A stage holds a tile of each A, and then a tile of each B. Two Bs form one tile, so that one MMA serves both."""

    def __init__(self, problem: GemmProblem, config: GemmConfig) -> None:
        def shape(views: Sequence[TmaView], rows: int, columns: int, swizzle_rows: int) -> TileShape:
            swizzle_rows = 0 if problem.is_k_major(views[0]) else swizzle_rows
            return TileShape(views[0].buffer.dtype, rows, columns, swizzle_rows)

        a_shapes = [shape(problem.a, config.tile_m, problem.a_columns, WIDEST_SWIZZLE)] * len(problem.a)
        b_shape = shape(problem.b, len(problem.b) * problem.loaded_n(config), problem.tile_k, config.b_swizzle_width)
        if problem.keeps_b(config):
            self.a = allocate_stages("a_tiles", config.stages, *a_shapes)
            (self.b,) = allocate_stages("b_tiles", RESIDENT_B_STAGES, b_shape)
        else:
            *self.a, self.b = allocate_stages("operand_tiles", config.stages, *a_shapes, b_shape)
        self.stage_buffer, self._problem, self._tile_n = self.a[0].buffer, problem, config.tile_n

    def position(self, tile: WorkTile) -> dict[Axis, Scalar]:
        """Where the k-tile starts. If groups start inside k-tiles, the last one ends where its group does."""
        if not self._problem.slides:
            return tile.origin
        k, remaining = tile.grid.k, tile.k_tiles - tile.k_tile
        return tile.origin | {k: span_along(k)[1] - remaining * tile.grid.tile_k}

    def targets(self, stage: Scalar) -> dict[TmaView, SharedTile]:
        """The part of a stage that each operand fills."""
        return dict(zip((*self._problem.a, *self._problem.b), self.in_stage(stage), strict=True))

    def in_stage(self, stage: Scalar) -> list[SharedTile]:
        """The tile of each A, and then that of each B."""
        rows, b = self._tile_n, self.b[stage]
        return [*(a[stage] for a in self.a), *(b.window(n * rows, rows=rows) for n in range(len(self._problem.b)))]


class Operands(OperandTiles):
    """The tiles, with their TMA loads."""

    def __init__(self, cta: Cta, grid: TileGrid, problem: GemmProblem, config: GemmConfig) -> None:
        super().__init__(problem, config)
        maps = problem.a_maps(config), problem.b_maps(config)
        a_maps, b_maps = ([x for x in each if x and not x.view.gathered] for each in maps)
        a_k = problem.a[0].inner if problem.quantized else grid.k
        self._a_loaders = [TileLoader(cta, each, grid.m, a_k, grid.sharing_a) for each in a_maps]
        self._b_loaders = [TileLoader(cta, each, grid.n, grid.k, grid.sharing_b) for each in b_maps]

        groups, self._group_maps = problem.contraction.groups, None
        if groups and not problem.slides and (groups.grouping.packed or groups.grouping.ragged):
            self._group_maps = GroupMaps(cta, grid, [*a_maps, *b_maps], is_packed=groups.grouping.packed)

    def prepare(self, tile: WorkTile) -> None:
        """What the producer does before a tile's first load."""
        if self._group_maps:
            self._group_maps.write(tile)

    def tma_load_a(self, tile: WorkTile, acquired: AcquiredStage) -> None:
        self._tma_load(self._a_loaders, TRUE, tile, acquired)

    def tma_load_b(self, tile: WorkTile, acquired: AcquiredStage) -> None:
        self._tma_load(self._b_loaders, tile.shares_b, tile, acquired)

    def _tma_load(
        self, loaders: Sequence[TileLoader], is_shared: Scalar, tile: WorkTile, acquired: AcquiredStage
    ) -> None:
        def adjust(box: Box) -> Box:
            return self._group_maps.redirect(tile, box) if self._group_maps else box

        origin, targets = self.position(tile), self.targets(acquired.stage)
        if self._problem.slides:  # Positions count from the group's start, and TMA gives zeros for negative ones.
            k, (start, _) = tile.grid.k, span_along(tile.grid.k)
            origin |= {window_start(k): start, k: origin[k] - start}
        origin |= {x.view.inner: origin[tile.grid.k] // x.codes_per_element for x in self._problem.quantized}
        for loader in loaders:
            loader.load(targets[loader.tensor_map.view], origin, acquired.barrier, is_shared=is_shared, adjust=adjust)
