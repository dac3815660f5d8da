"""The queries' gradient by itself, with the same bits in every run. It computes the scores a second time for that.

As in the forward pass, a CTA holds a tile of queries, 64 for each warpgroup, and streams keys and values past it.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusion.ir.scalar import FALSE, ZERO, Scalar
from fusion.lowering.programs.attention.results import MatrixResult
from fusion.lowering.programs.attention.score_gradients import ScoreGradientTile
from fusion.lowering.programs.attention.score_producers import ProducedScoreData
from fusion.lowering.programs.attention.scores import ScoreTile
from fusion.lowering.programs.attention.streams import Stream
from fusion.lowering.programs.attention.visits import Visits, visits_of
from fusion.lowering.programs.attention.work import Work
from fusion.lowering.simt.kernel import Kernel
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import ElementFunction, Fragment
from fusion.lowering.tile.warp_specialization import warp_specialized
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.config import AttentionConfig, AttentionSchedule
from fusion.scheduler.attention.formulas import D_QUERY
from fusion.scheduler.attention.softmax import mul


def build_query_gradient(schedule: AttentionSchedule, config: AttentionConfig) -> Kernel:
    f, data, warpgroups = schedule.formulas, ProducedScoreData(schedule.formulas, config), config.warpgroups
    cta = Cta(config.atoms, 4 * warpgroups, producer_warps=1 + data.warps)
    mma, work = cta.tiled_mma(warpgroups), Work(f, config, holds_keys=False)
    q, d_output = (Stream(cta, f, matrix, config.tile_queries, 1) for matrix in (f.queries, f.outputs))
    k = Stream(cta, f, f.keys, config.tile_keys, config.stages, has_second_producer=data.writes_stages)
    v = Stream(cta, f, f.values, config.tile_keys, config.stages)

    def tma_warp() -> None:
        for stream in (q, d_output, k, v):
            stream.start_producing()
        for tile in work.tiles(cta):
            q.load(tile.origin)
            d_output.load(tile.origin)
            for visit in visits_of(cta, f, tile, config.stages):
                for stream in (k, v):
                    stream.load(visit.tile.origin, clears_dead_rows=visit.is_partial)

    def all_visits() -> Iterator[Visits]:
        return (visits_of(cta, f, tile, config.stages) for tile in work.tiles(cta))

    def start_products(name: str, held: Stream, streamed: Stream, stage: Scalar) -> Fragment:
        products = cta.fragment(name, mma, config.tile_keys)
        with cta.mma_group():
            cta.mma(products, held[ZERO], streamed[stage], accumulate=FALSE)
        return products

    def query_gradient(tile: WorkTile) -> ElementFunction:
        visits, dq = visits_of(cta, f, tile, config.stages), cta.fragment("dq", mma, k.columns)
        scores = ScoreTile(cta, mma, data, tile, config.tile_keys)
        gradients, count = ScoreGradientTile(cta, mma, f, scores, captures=False), visits.count()
        q.wait()
        d_output.wait()
        for number in cta.loop("visit", count):
            products = start_products("products", q, k, k_stage := k.wait())
            d_weights = start_products("d_weights", d_output, v, v_stage := v.wait())
            scores.prefetch(visit := visits.receive(number, k_stage))
            _, d_products = gradients.compute(visit, k_stage, products, d_weights)
            v.release(v_stage)
            d_products = cta.as_operand("d_products", d_products, f.dtype)
            cta.fence_operand(d_products)
            with cta.mma_group():
                cta.mma(dq, d_products, k[k_stage].T)
            cta.mma_wait(pending=0)
            cta.fence_operand(d_products)
            k.release(k_stage)
        cta.fence_operand(dq)
        q.release(ZERO)
        d_output.release(ZERO)
        return lambda e: mul(dq[e], f.scale)

    def consumer() -> None:
        result = MatrixResult(cta, mma, work.scheduler.grid, f, config, D_QUERY, f.queries, k.columns)
        for stream in (q, d_output, k, v, data):
            stream.start_consuming()
        for tile in work.tiles(cta):
            result.store(tile, query_gradient(tile))
        result.drain()

    producers = [tma_warp, *data.producers(cta, k.pipeline, all_visits)]
    return warp_specialized(
        cta, schedule, work.scheduler, consumer=consumer, producers=producers, registers=schedule.registers
    )
