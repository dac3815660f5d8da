"""Attention's forward pass, after FlashAttention-3. It also decodes, with query heads packed and keys split.

A CTA holds a tile of queries, and streams keys and values past it. Each warpgroup has 64 of the queries. It starts the
MMAs of one tile's scores and of the previous tile's weighted values together, and does the softmax under the latter.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusion.ir.arithmetic import cast
from fusion.ir.index import less
from fusion.ir.scalar import FALSE, ZERO, Scalar
from fusion.lowering.programs.attention.packed_queries import PackedQueries
from fusion.lowering.programs.attention.results import MatrixResult, store_row_result
from fusion.lowering.programs.attention.score_producers import ProducedScoreData
from fusion.lowering.programs.attention.score_weights import ScoreWeightTile
from fusion.lowering.programs.attention.scores import ScoreTile
from fusion.lowering.programs.attention.streams import Stream
from fusion.lowering.programs.attention.visits import Visits, visits_of
from fusion.lowering.programs.attention.work import Work
from fusion.lowering.simt.kernel import Kernel
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import ElementFunction, Fragment, RowFragment
from fusion.lowering.tile.warp_specialization import warp_specialized
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.config import AttentionSchedule, ForwardConfig, split_axis
from fusion.scheduler.attention.formulas import LOG_SUM, OUTPUT, ROW_MAX

FIRST_TURN = 1
"""The named barrier at which the first warpgroup waits for its turn. Two warpgroups, or 8 warps, meet at each."""


def build_forward(schedule: AttentionSchedule, config: ForwardConfig) -> Kernel:
    f, warpgroups = schedule.formulas, config.warpgroups
    data = ProducedScoreData(f, config)
    cta = Cta(config.atoms, 4 * warpgroups, producer_warps=1 + data.warps)
    mma, work = cta.tiled_mma(warpgroups), Work(f, config, holds_keys=False, splits=config.splits)
    packed = PackedQueries(cta, mma, f, config.tile_queries) if config.packs_heads else None
    q = packed or Stream(cta, f, f.queries, config.tile_queries, 1)
    k = Stream(cta, f, f.keys, config.tile_keys, config.stages, has_second_producer=data.writes_stages)
    v = Stream(cta, f, f.values, config.tile_keys, config.stages)

    def visits(tile: WorkTile) -> Visits:
        return visits_of(cta, f, tile, config.stages, tile.origin[split_axis(config.splits)], config.splits)

    def tma_warp() -> None:
        for stream in (q, k, v):
            stream.start_producing()
        for tile in work.tiles(cta):
            q.load(tile.origin)
            for visit in visits(tile):
                k.load(visit.tile.origin)
                v.load(visit.tile.origin, clears_dead_rows=visit.is_partial)

    @contextmanager
    def turn() -> Iterator[None]:
        """Ping-pong: warpgroups start their MMAs in a fixed rotation, so that one's softmax overlaps another's MMAs."""
        if warpgroups > 1:
            cta.named_barrier(FIRST_TURN + cta.warpgroup, warps=8)
        yield
        if warpgroups > 1:
            cta.named_barrier(FIRST_TURN + (cta.warpgroup + 1) % warpgroups, warps=8, waits=False)

    def attend(tile: WorkTile) -> dict[Scalar, ElementFunction]:
        own, score_tile = visits(tile), ScoreTile(cta, mma, data, tile, config.tile_keys)
        count, weighing = own.count(), ScoreWeightTile(cta, mma, f, score_tile)
        total, weights = cta.fragment("total", mma, v.columns), cta.fragment("weights", mma, config.tile_keys, f.dtype)
        queries = q.receive(tile) if isinstance(q, PackedQueries) else q[q.wait()]

        def start_scores(stage: Scalar) -> Fragment:
            scores = cta.fragment("scores", mma, config.tile_keys)
            with cta.mma_group():
                cta.mma(scores, queries, k[stage], accumulate=FALSE)
            return scores

        def start_values() -> Scalar:
            stage = v.wait()
            cta.fence_operand(total)
            cta.fence_operand(weights)
            with cta.mma_group():
                cta.mma(total, weights, v[stage].T)
            return stage

        def finish_values(stage: Scalar) -> None:
            cta.mma_wait(pending=0)
            cta.fence_operand(total)
            cta.fence_operand(weights)
            v.release(stage)

        def weigh(scores: Fragment, number: Scalar, stage: Scalar, *, pending: int) -> RowFragment:
            """Waits for the products, turns them into weights, and returns the factor on the earlier tiles' total."""
            score_tile.prefetch(visit := own.receive(number, stage))
            cta.mma_wait(pending)
            cta.fence_operand(scores)
            if not data.inputs.by_column:  # Values by column lie in K's stage, and keep it until they have been read.
                k.release(stage)
            rescale = weighing.compute(visit, stage, scores)
            if data.inputs.by_column:
                k.release(stage)
            return rescale

        def round_to_weights(scores: Fragment) -> None:
            cta.map(weights, lambda e: cast(scores[e], f.dtype), vectorize=True)

        with cta.when(less(0, count), otherwise=lambda: q.release(ZERO)):
            first = start_scores(k_stage := k.wait())
            weigh(first, ZERO, k_stage, pending=0)
            round_to_weights(first)
            for earlier in cta.loop("earlier", count - 1):
                k_stage = k.wait()
                with turn():
                    scores, v_stage = start_scores(k_stage), start_values()
                rescale = weigh(scores, earlier + 1, k_stage, pending=1)
                cta.fence_operand(scores)
                finish_values(v_stage)
                round_to_weights(scores)
                weighing.softmax.rescale(total, rescale, skips=config.skips_rescaling)
            q.release(ZERO)
            finish_values(start_values())
        return weighing.softmax.results(total, f.keep_scale)

    def consumer() -> None:
        output = MatrixResult(cta, mma, work.scheduler.grid, f, config, OUTPUT, f.outputs, v.columns)
        for stream in (q, k, v, data):
            stream.start_consuming()
        with cta.when(less(warpgroups - 2, cta.warpgroup) if warpgroups > 1 else FALSE):
            cta.named_barrier(FIRST_TURN, warps=8, waits=False)  # The last warpgroup lets the first one start.
        for tile in work.tiles(cta):
            results = attend(tile)
            output.store(tile, results[OUTPUT])
            for result in (ROW_MAX, LOG_SUM):
                store_row_result(cta, mma, f, tile, result, results[result])
        output.drain()

    producers = [tma_warp, *data.producers(cta, k.pipeline, lambda: map(visits, work.tiles(cta)))]
    return warp_specialized(
        cta, schedule, work.scheduler, consumer=consumer, producers=producers, registers=schedule.registers
    )
