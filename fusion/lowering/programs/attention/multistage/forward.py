"""Attention's forward pass, after FlashAttention-2. It also decodes, with query heads packed and keys split.

A CTA holds a tile of queries, and streams keys and values past it. Each warp has 16 or 32 of the queries. The values
arrive while it computes the scores, and the next keys while it does the softmax and weighs the values.
"""

from __future__ import annotations

from fusion.ir.index import less
from fusion.ir.scalar import FALSE, TRUE, ZERO, Scalar
from fusion.lowering.programs.attention.multistage.copies import CopiedScoreData, CopiedTiles
from fusion.lowering.programs.attention.multistage.visit_loops import AlternatingLoop
from fusion.lowering.programs.attention.packed_queries import PackedQueries
from fusion.lowering.programs.attention.results import MatrixResult, store_row_result
from fusion.lowering.programs.attention.score_weights import ScoreWeightTile
from fusion.lowering.programs.attention.scores import ScoreTile
from fusion.lowering.programs.attention.visits import visits_of
from fusion.lowering.programs.attention.work import Work
from fusion.lowering.simt.kernel import Kernel
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import ElementFunction
from fusion.lowering.tile.multistage import multistage_kernel
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.config import AttentionSchedule, ForwardConfig, split_axis
from fusion.scheduler.attention.formulas import LOG_SUM, OUTPUT, ROW_MAX


def build_multistage_forward(schedule: AttentionSchedule, config: ForwardConfig) -> Kernel:
    f, cta = schedule.formulas, Cta(config.atoms, config.warps)
    data, mma = CopiedScoreData(cta, f, config), cta.warp_tiled_mma(config.warps, config.mma_tiles)
    work = Work(f, config, holds_keys=False, splits=config.splits)
    packed = PackedQueries(cta, mma, f, config.tile_queries) if config.packs_heads else None
    q = packed or CopiedTiles(cta, f, f.queries, config.tile_queries, 1)
    k, v = (CopiedTiles(cta, f, matrix, config.tile_keys, config.stages) for matrix in (f.keys, f.values))

    def attend(tile: WorkTile) -> dict[Scalar, ElementFunction]:
        q.load(tile.origin)
        visits = visits_of(cta, f, tile, config.stages, tile.origin[split_axis(config.splits)], config.splits)
        loop = AlternatingLoop(cta, data, visits, (k, v), config.stages)
        queries = q.fill(tile) if isinstance(q, PackedQueries) else q[ZERO]
        score_tile = ScoreTile(cta, mma, data, tile, config.tile_keys)
        weighing, total = ScoreWeightTile(cta, mma, f, score_tile), cta.fragment("total", mma, v.columns)
        # With few queries, a warp that has none only copies, which leaves shared memory's bandwidth to the others.
        has_queries = less(tile.origin[f.query] + mma.warp_row(ZERO), f.query.extent) if packed else TRUE
        for visit, stage, column_stage in loop:
            score_tile.prefetch(visit)
            scores = cta.fragment("scores", mma, config.tile_keys)
            with cta.when(has_queries):
                cta.mma(scores, queries, k[stage], accumulate=FALSE)
            loop.wait_for_second()
            with cta.when(has_queries):
                rescale = weighing.compute(visit, column_stage, scores)
                weighing.softmax.rescale(total, rescale, skips=config.skips_rescaling)
                cta.mma(total, cta.as_operand("weights", scores, f.dtype), v[stage].T)
        return weighing.softmax.results(total, f.keep_scale)

    def program() -> None:
        output = MatrixResult(cta, mma, work.scheduler.grid, f, config, OUTPUT, f.outputs, v.columns, q.tiles.buffer)
        for tile in work.tiles(cta):
            results = attend(tile)
            output.store(tile, results[OUTPUT])
            for result in (ROW_MAX, LOG_SUM):
                store_row_result(cta, mma, f, tile, result, results[result])

    return multistage_kernel(cta, schedule, work.scheduler, program)
