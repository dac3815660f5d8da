"""The producer warps that load an operand whose rows a table picks."""

from __future__ import annotations

from fusion.ir.scalar import ZERO, Scalar
from fusion.ir.tensor import GroupedBy
from fusion.lowering.programs.gemm.operands import Operands
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.gathered_loads import GatheredLoader
from fusion.lowering.tile.pipeline import Pipeline
from fusion.lowering.tile.schedulers import TileScheduler
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.contraction import span_along
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.nest import Axis

GATHERING_WARPS = 2
"""The number of warps that share the rows of each tile. A k-tile then has one row for each lane."""


def gathering_warp(
    cta: Cta, problem: GemmProblem, scheduler: TileScheduler, operands: Operands, pipeline: Pipeline, warp: int
) -> None:
    """Rows along M or N are looked up once for a tile. Rows along K are looked up one k-tile ahead of their copies."""
    grid, write = scheduler.grid, pipeline.state()
    shares = {grid.m: grid.tile_m, grid.n: grid.tile_n, grid.k: grid.tile_k}
    shares = {axis: side // GATHERING_WARPS for axis, side in shares.items()}
    gathered = {view: shares[view.gathered.axis] for view in (*problem.a, *problem.b) if view.gathered}
    loaders = [GatheredLoader(cta, view, warp * share, share) for view, share in gathered.items()]
    for tile in scheduler.tiles(cta):
        spans = _spans(problem, tile)
        positions = {each: each.look_up(operands.position(tile), spans[each.axis]) for each in loaders}
        for k_tile in cta.loop("k_tile", tile.k_tiles):
            following = operands.position(tile.at(k_tile + 1))
            ahead = {each: each.look_up(following, spans[grid.k]) for each in loaders if each.axis == grid.k}
            with pipeline.produce_with_cp_async(write) as stage:
                for each in loaders:
                    each.load(operands.targets(stage)[each.view], operands.position(tile.at(k_tile)), positions[each])
            for each, registers in ahead.items():
                cta.assign(load(positions[each], ZERO), load(registers, ZERO))


def _spans(problem: GemmProblem, tile: WorkTile) -> dict[Axis, tuple[Scalar, Scalar]]:
    """The start and the end, along each axis, of what the tile's results depend on."""
    m, n, k = problem.m, problem.n, problem.k
    along_k = span_along(k) if problem.contraction.grouped_by is GroupedBy.K else (ZERO, k.extent)
    return {m: (ZERO, tile.row_end), n: (ZERO, n.extent), k: along_k}
