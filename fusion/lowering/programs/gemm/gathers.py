"""The producer warps that load an operand whose rows a table picks."""

from __future__ import annotations

import functools

from fusion.ir.scalar import ZERO, Scalar, as_index
from fusion.ir.tensor import GroupedBy
from fusion.lowering.programs.gemm.operands import Operands
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.gathered_loads import GatheredLoader
from fusion.lowering.tile.pipeline import Pipeline
from fusion.lowering.tile.schedulers import TileScheduler
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.contraction import span_along
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.buffers import Buffer, load

AHEAD = 2
"""Rows along K are looked up this many k-tiles before their copies, as a look-up takes longer than a k-tile."""


def gathering_warp(
    cta: Cta, problem: GemmProblem, scheduler: TileScheduler, operands: Operands, pipeline: Pipeline, *share: int
) -> None:
    """`share` is the warp's number and the number of such warps. Rows along M or N are looked up once for a tile."""
    grid, write = scheduler.grid, pipeline.state()
    sides = {grid.m: grid.tile_m, grid.n: grid.tile_n, grid.k: grid.tile_k}
    loaders = [GatheredLoader(cta, x, sides[x.gathered.axis], *share) for x in (*problem.a, *problem.b) if x.gathered]
    along_k = [each for each in loaders if each.axis == grid.k]
    for tile in scheduler.tiles(cta):
        look_up = functools.partial(_look_up, problem, operands, tile)
        own = {each: each.spread(look_up(each, ZERO)) for each in loaders if each not in along_k}
        queues = {each: [load(look_up(each, as_index(n)), ZERO) for n in range(AHEAD)] for each in along_k}
        for k_tile in cta.loop("k_tile", tile.k_tiles, unroll=AHEAD if along_k else 1):
            for each, queue in queues.items():
                own[each] = each.spread(queue[0].attr)
                for place, later in zip(queue, [*queue[1:], load(look_up(each, k_tile + AHEAD), ZERO)], strict=True):
                    cta.assign(place, later)
            with pipeline.produce_with_cp_async(write) as stage:
                for each in loaders:
                    each.load(operands.targets(stage)[each.view], operands.position(tile.at(k_tile)), own[each])


def _look_up(
    problem: GemmProblem, operands: Operands, tile: WorkTile, loader: GatheredLoader, k_tile: Scalar
) -> Buffer:
    """Looks up only the rows that the tile's results depend on."""
    along_k = span_along(problem.k) if problem.contraction.grouped_by is GroupedBy.K else (ZERO, problem.k.extent)
    spans = {problem.m: (ZERO, tile.row_end), problem.n: (ZERO, problem.n.extent), problem.k: along_k}
    return loader.look_up(operands.position(tile.at(k_tile)), spans[loader.axis])
