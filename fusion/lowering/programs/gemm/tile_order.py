"""Chooses the tile scheduler of a GEMM by its groups."""

from __future__ import annotations

from fusion.ir.tensor import GroupedBy
from fusion.lowering.tile.even_shares import EvenShareScheduler
from fusion.lowering.tile.grouped_schedulers import KGroupedScheduler, MGroupedScheduler, RowIdScheduler
from fusion.lowering.tile.schedulers import TileScheduler
from fusion.lowering.tile.work_tiles import TileGrid
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem


def tile_scheduler_of(problem: GemmProblem, config: GemmConfig) -> TileScheduler:
    grid = TileGrid(
        *(problem.contraction.batch, problem.m, problem.n, problem.k),
        *(config.tile_m, config.tile_n, problem.tile_k),
        *(config.cluster_m, config.cluster_n, config.split_k),
        persistent_clusters=config.persistent_clusters,
        raster_swizzle=config.raster_swizzle,
        m_tiles_per_cta=config.m_tiles_per_cta,
        partitions=config.partitions,
        tiles_in_flight=config.tiles_in_flight,
    )
    if (groups := problem.contraction.groups) is None:
        return TileScheduler(grid)
    match groups.grouping.by:
        case GroupedBy.ROW_IDS:
            return RowIdScheduler(grid, groups)
        case GroupedBy.K:
            return KGroupedScheduler(grid, groups)
        case GroupedBy.M:
            skips, has_vectors = bool(problem.padding_tile_stores), bool(problem.staged_vectors(config))
            kind = EvenShareScheduler if config.even_shares else MGroupedScheduler
            return kind(grid, groups, skips_padding_tiles=skips, least_k_tiles=int(has_vectors))
