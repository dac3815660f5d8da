"""Attention's backward pass, after FlashAttention-2.

A CTA holds a tile of keys and values, with their gradients in registers, and streams past it the queries of all the
heads that share them. Scores are computed transposed, with keys as rows, so that a warp that alone has its keys feeds
the weights and their gradient to the next MMAs from registers. Where warps share keys, both pass through shared memory.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from fusion.ir.scalar import FALSE, TRUE, ZERO
from fusion.lowering.programs.attention.multistage.copies import CopiedScoreData, CopiedTiles
from fusion.lowering.programs.attention.multistage.query_atomics import add_query_gradient
from fusion.lowering.programs.attention.multistage.visit_loops import VisitLoop
from fusion.lowering.programs.attention.results import MatrixResult
from fusion.lowering.programs.attention.score_gradients import ScoreGradientTile
from fusion.lowering.programs.attention.scores import ScoreTile
from fusion.lowering.programs.attention.visits import visits_of
from fusion.lowering.programs.attention.work import Work
from fusion.lowering.simt.kernel import BARRIER, Kernel, Move
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element, Fragment
from fusion.lowering.tile.multistage import multistage_kernel, wait_for_copies
from fusion.lowering.tile.shared_tiles import SharedTile, TileShape, allocate_stages
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.config import AttentionSchedule, BackwardConfig
from fusion.scheduler.attention.formulas import D_KEY, D_VALUE
from fusion.scheduler.attention.softmax import mul
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.intrinsics import intrinsic


def build_multistage_backward(schedule: AttentionSchedule, config: BackwardConfig) -> Kernel:
    f, cta, parts = schedule.formulas, Cta(config.atoms, config.warps), config.parts
    data, mma = CopiedScoreData(cta, f, config), cta.warp_tiled_mma(config.warps // parts, config.mma_tiles)
    work = Work(f, config, holds_keys=True, splits=config.head_splits)
    part, own_queries = cta.warp // mma.atom.warps, config.tile_queries // parts
    k, v = (CopiedTiles(cta, f, matrix, config.tile_keys, 1) for matrix in (f.keys, f.values))
    q, d_output = (
        CopiedTiles(cta, f, matrix, config.tile_queries, config.stages, parts=parts)
        for matrix in (f.queries, f.outputs)
    )
    shape = TileShape(f.dtype, config.tile_keys, config.tile_queries)
    (shared_weights,), (shared_d_products,) = (allocate_stages(x, 1, shape) for x in ("weights", "d_products"))

    def products_of(name: str, held: SharedTile, streamed: SharedTile) -> Fragment:
        products = cta.fragment(name, mma, own_queries)
        cta.mma(products, held, streamed.window(part * own_queries, rows=own_queries), accumulate=FALSE)
        return products

    def accumulate(tile: WorkTile, dk: Fragment, dv: Fragment) -> None:
        loop = VisitLoop(cta, data, visits_of(cta, f, tile, config.stages), config.stages, depth=1)
        loop.load(0, q, d_output)
        scores = ScoreTile(cta, mma, data, tile, own_queries, part * own_queries, sums_rows=True)
        gradients = ScoreGradientTile(cta, mma, f, scores, captures=True)
        for visit, stage, column_stage in loop:
            wait_for_copies(cta)
            if config.stages > 1:
                loop.load(1, q, d_output)
            scores.prefetch(visit)
            products = products_of("products", k[ZERO], q[stage])
            d_weights = products_of("d_weights", v[ZERO], d_output[stage])
            results = gradients.compute(visit, column_stage, products, d_weights)
            weights, d_products = (cta.as_operand("operand", each, f.dtype) for each in results)
            if config.shares_keys or config.adds_dq:
                _store(cta, d_products, shared_d_products.window(column=part * own_queries))
            if config.shares_keys:
                _store(cta, weights, shared_weights.window(column=part * own_queries))
                cta.emit(BARRIER)
            cta.mma(dv, shared_weights if config.shares_keys else weights, d_output.part(stage, part).T)
            cta.mma(dk, shared_d_products if config.shares_keys else d_products, q.part(stage, part).T)
            if config.stages == 1 or (config.adds_dq and not config.shares_keys):
                cta.emit(BARRIER)
            if config.stages == 1:  # The copies run under the queries' gradient, which needs neither tile.
                loop.load(1, q, d_output)
            if config.adds_dq:
                add_query_gradient(cta, f, visit.tile, k.tiles, shared_d_products)
        gradients.finish(tile)

    def run(tile: WorkTile) -> None:
        result = functools.partial(MatrixResult, cta, mma, work.scheduler.grid, f, config)
        dk, dv = cta.fragment("dk", mma, q.part_columns), cta.fragment("dv", mma, d_output.part_columns)
        for held in (k, v):
            held.load(tile.origin, may_be_dead=TRUE)
        for in_head in work.query_heads(cta, tile):
            accumulate(in_head, dk, dv)
        tile = _late(cta, tile)
        dv_result = result(D_VALUE, f.values, dv.columns, v.tiles.buffer)
        dv_result.store(tile, lambda e: mul(dv[e], f.keep_scale), part * dv.columns)
        dk_result = result(D_KEY, f.keys, dk.columns, k.tiles.buffer)
        dk_result.store(tile, lambda e: mul(dk[e], f.scale), part * dk.columns)

    def program() -> None:
        for tile in work.tiles(cta):
            run(tile)

    return multistage_kernel(cta, schedule, work.scheduler, program)


def _late(cta: Cta, tile: WorkTile) -> WorkTile:
    """Hides the tile's head and batch until here. The results' offsets would otherwise take registers from the loop."""
    varying = {axis: at for axis, at in tile.outer.items() if at.variables}
    late = {axis: cta.let(f"late_{axis.name}", intrinsic("hidden", at), axis.extent) for axis, at in varying.items()}
    return replace(tile, outer={**tile.outer, **late})


def _store(cta: Cta, fragment: Fragment, tile: SharedTile) -> None:
    """Each lane writes its own pairs."""
    mma, layout = fragment.mma, fragment.layout
    for m in cta.unrolled("m", fragment.mma_tiles):
        for n in cta.unrolled("n", fragment.columns // layout.block_columns):
            for i in cta.unrolled("i", layout.rows_per_lane):
                vector = tile.vector_at(mma.row(pair := Element(m, n, i)), n * layout.block_columns)
                place = load(tile.buffer, vector + mma.column(Element()))
                cta.emit(Move(place, fragment[pair], layout.columns_per_lane))
