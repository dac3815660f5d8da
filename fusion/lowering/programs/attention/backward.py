"""Attention's backward pass, after FlashAttention-3.

A CTA holds a tile of keys and values, with their gradients in registers, and streams past it the queries of all the
heads that share them. Scores are computed transposed, with keys as rows, so that the weights and their gradient feed
the next MMAs from registers. Only the queries' gradient needs the latter in shared memory.

With large heads, two gradients of 64 keys would not fit a warpgroup's registers. Both warpgroups then share 64 keys:
each computes half of the scores and half of the gradients' columns, and all scores pass through shared memory.
The queries' gradient is then left to a kernel of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from fusion.ir.scalar import FALSE, TRUE, ZERO
from fusion.lowering.programs.attention.query_adds import QueryAdds
from fusion.lowering.programs.attention.results import MatrixResult
from fusion.lowering.programs.attention.score_gradients import ScoreGradientTile
from fusion.lowering.programs.attention.score_operand import ScoreOperand
from fusion.lowering.programs.attention.score_producers import ProducedScoreData
from fusion.lowering.programs.attention.scores import ScoreTile
from fusion.lowering.programs.attention.streams import Stream
from fusion.lowering.programs.attention.visits import Visits, visits_of
from fusion.lowering.programs.attention.work import Work
from fusion.lowering.simt.kernel import Kernel
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Fragment
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.lowering.tile.warp_specialization import warp_specialized
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.config import MMA_M, AttentionSchedule, BackwardConfig
from fusion.scheduler.attention.formulas import D_KEY, D_VALUE
from fusion.scheduler.attention.softmax import mul


def build_backward(schedule: AttentionSchedule, config: BackwardConfig) -> Kernel:
    f, data = schedule.formulas, ProducedScoreData(schedule.formulas, config)
    cta = Cta(config.atoms, 4 * config.warpgroups, producer_warps=2 + data.warps)
    mma = cta.tiled_mma(config.tile_keys // MMA_M)
    work = Work(f, config, holds_keys=True, splits=config.head_splits)
    parts, part = config.parts, cta.warpgroup if config.shares_keys else ZERO
    own_queries, adds_dq = config.tile_queries // parts, config.adds_dq
    dq_parts = 2 if adds_dq and config.tile_queries == MMA_M else 1  # With 64 queries, each has half of dQ's columns.
    k = Stream(cta, f, f.keys, config.tile_keys, 1, parts=dq_parts)
    v = Stream(cta, f, f.values, config.tile_keys, 1)
    q = Stream(
        cta, f, f.queries, config.tile_queries, config.stages, parts=parts, has_second_producer=data.writes_stages
    )
    d_output = Stream(cta, f, f.outputs, config.tile_queries, config.stages, parts=parts)

    def kv_warp() -> None:
        k.start_producing()
        v.start_producing()
        for tile in work.tiles(cta):
            for stream in (k, v):
                stream.load(tile.origin, clears_dead_rows=TRUE)

    def q_warp() -> None:
        q.start_producing()
        d_output.start_producing()
        for visits in all_visits():
            for visit in visits:
                q.load(visit.tile.origin)
                d_output.load(visit.tile.origin)

    def all_visits() -> Iterator[Visits]:
        return (
            visits_of(cta, f, in_head, config.stages)
            for tile in work.tiles(cta)
            for in_head in work.query_heads(cta, tile)
        )

    def consumer() -> None:
        result = functools.partial(MatrixResult, cta, mma, work.scheduler.grid, f, config)
        dk_result, dv_result = result(D_KEY, f.keys, q.part_columns), result(D_VALUE, f.values, d_output.part_columns)
        query_adds = QueryAdds(cta, f, config, k) if adds_dq else None
        operand = functools.partial(ScoreOperand, cta, mma, f.dtype, config, part)
        weights, d_products = operand("weights", is_shared=False), operand("d_products", is_shared=adds_dq)
        for stream in (k, v, q, d_output, data):
            stream.start_consuming()

        def start_products(name: str, held: SharedTile, streamed: SharedTile) -> Fragment:
            products = cta.fragment(name, mma, own_queries)
            with cta.mma_group():
                cta.mma(products, held, streamed.window(part * own_queries, rows=own_queries), accumulate=FALSE)
            return products

        def accumulate(tile: WorkTile, visits: Visits, dk: Fragment, dv: Fragment) -> None:
            scores = ScoreTile(cta, mma, data, tile, own_queries, part * own_queries, sums_rows=True)
            gradients = ScoreGradientTile(cta, mma, f, scores, captures=True)
            for number in cta.loop("visit", visits.count()):
                products = start_products("products", k[ZERO], q[q_stage := q.wait()])
                d_weights = start_products("d_weights", v[ZERO], d_output[d_stage := d_output.wait()])
                scores.prefetch(visit := visits.receive(number, q_stage))
                results = gradients.compute(visit, q_stage, products, d_weights)
                for operand, values in zip((weights, d_products), results):
                    operand.set(values)
                if config.shares_keys:
                    d_products.publish()
                weights.multiply(dv, d_output.part(d_stage, part).T)
                if query_adds:
                    d_products.publish()
                    query_adds.start(d_products.shared.T)
                d_products.multiply(dk, q.part(q_stage, part).T)
                cta.mma_wait(pending=1)  # dV and dQ are done, and dK is still running.
                d_output.release(d_stage)
                if query_adds:
                    query_adds.add(visit.tile)
                cta.mma_wait(pending=0)
                q.release(q_stage)
                for each in (weights, d_products):
                    each.finish()
            gradients.finish(tile)

        def run(tile: WorkTile) -> None:
            dk, dv = cta.fragment("dk", mma, q.part_columns), cta.fragment("dv", mma, d_output.part_columns)
            k.wait()
            v.wait()
            for in_head in work.query_heads(cta, tile):
                accumulate(in_head, visits_of(cta, f, in_head, config.stages), dk, dv)
            for stream, total in ((k, dk), (v, dv)):
                cta.fence_operand(total)
                stream.release(ZERO)
            dv_result.store(tile, lambda e: mul(dv[e], f.keep_scale), part * dv.columns)
            dk_result.store(tile, lambda e: mul(dk[e], f.scale), part * dk.columns)

        for tile in work.tiles(cta):
            run(tile)
        dk_result.drain()
        dv_result.drain()
        if query_adds:
            query_adds.drain()

    producers = [q_warp, kv_warp, *data.producers(cta, q.pipeline, all_visits)]
    return warp_specialized(
        cta, schedule, work.scheduler, consumer=consumer, producers=producers, registers=schedule.registers
    )
