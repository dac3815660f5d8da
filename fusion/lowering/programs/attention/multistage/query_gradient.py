"""The queries' gradient by itself, with the same bits in every run. It computes the scores a second time for that.

A CTA holds a tile of queries and of the output's gradient. It reads each tile of values once and then each tile of keys
twice, so they alternate as in the forward pass, but the other way round.
"""

from __future__ import annotations

from fusion.ir.scalar import FALSE, ZERO
from fusion.lowering.programs.attention.multistage.copies import CopiedScoreData, CopiedTiles
from fusion.lowering.programs.attention.multistage.visit_loops import AlternatingLoop
from fusion.lowering.programs.attention.results import MatrixResult
from fusion.lowering.programs.attention.score_gradients import ScoreGradientTile
from fusion.lowering.programs.attention.scores import ScoreTile
from fusion.lowering.programs.attention.visits import visits_of
from fusion.lowering.programs.attention.work import Work
from fusion.lowering.simt.kernel import Kernel
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import ElementFunction
from fusion.lowering.tile.multistage import multistage_kernel
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.config import AttentionConfig, AttentionSchedule
from fusion.scheduler.attention.formulas import D_QUERY
from fusion.scheduler.attention.softmax import mul


def build_multistage_query_gradient(schedule: AttentionSchedule, config: AttentionConfig) -> Kernel:
    f, cta = schedule.formulas, Cta(config.atoms, config.warps)
    data, mma = CopiedScoreData(cta, f, config), cta.warp_tiled_mma(config.warps, config.mma_tiles)
    work = Work(f, config, holds_keys=False)
    q, d_output = (CopiedTiles(cta, f, matrix, config.tile_queries, 1) for matrix in (f.queries, f.outputs))
    k, v = (CopiedTiles(cta, f, matrix, config.tile_keys, config.stages) for matrix in (f.keys, f.values))

    def query_gradient(tile: WorkTile) -> ElementFunction:
        q.load(tile.origin)
        d_output.load(tile.origin)
        visits = visits_of(cta, f, tile, config.stages)
        loop = AlternatingLoop(cta, data, visits, (v, k), config.stages, clears_first=True)
        scores, dq = ScoreTile(cta, mma, data, tile, config.tile_keys), cta.fragment("dq", mma, k.columns)
        gradients = ScoreGradientTile(cta, mma, f, scores, captures=False)
        for visit, stage, column_stage in loop:
            scores.prefetch(visit)
            products, d_weights = (cta.fragment(name, mma, config.tile_keys) for name in ("products", "d_weights"))
            cta.mma(d_weights, d_output[ZERO], v[stage], accumulate=FALSE)
            loop.wait_for_second()
            cta.mma(products, q[ZERO], k[stage], accumulate=FALSE)
            _, d_products = gradients.compute(visit, column_stage, products, d_weights)
            cta.mma(dq, cta.as_operand("d_products", d_products, f.dtype), k[stage].T)
        return lambda e: mul(dq[e], f.scale)

    def program() -> None:
        result = MatrixResult(cta, mma, work.scheduler.grid, f, config, D_QUERY, f.queries, k.columns, q.tiles.buffer)
        for tile in work.tiles(cta):
            result.store(tile, query_gradient(tile))

    return multistage_kernel(cta, schedule, work.scheduler, program)
