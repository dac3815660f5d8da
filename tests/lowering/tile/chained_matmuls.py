"""`softmax(Q @ K.T) @ V` as a tile program: two chained matmuls, with an online softmax over the rows between them."""

import math
from functools import partial

from fusion.ir import DataType
from fusion.ir.arithmetic import apply, cast
from fusion.ir.index import flatten, less
from fusion.ir.scalar import FALSE, as_index, constant
from fusion.lowering.tile.cp_async_loads import CpAsyncLoader
from fusion.lowering.tile.cta import Cta, RowReduction
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.epilogue.subtiles import SubtileEpilogue
from fusion.lowering.tile.multistage import MultistagePipeline, multistage_kernel
from fusion.lowering.tile.pipeline import Pipeline
from fusion.lowering.tile.schedulers import TileScheduler
from fusion.lowering.tile.shared_tiles import TileShape, allocate_stages
from fusion.lowering.tile.tile_loads import TileLoader
from fusion.lowering.tile.warp_specialization import warp_specialized
from fusion.lowering.tile.work_tiles import TileGrid
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, read
from fusion.scheduler.schedule.computes import Combiner, Store
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.tma import view_of

TILE_QUERIES, TILE_KEYS, STAGES = 128, 64, 2
MINUS_INFINITY = constant(-math.inf, DataType.Float)
sub, mul, div, exp, where = (partial(apply, op) for op in ("sub", "mul", "div", "exp", "where"))


def attention(heads, queries, keys, head_dim, dtype, clusters, atoms):
    """The kernel for contiguous tensors `q`, `k`, `v` and `out`, each of shape [heads, queries or keys, head_dim]."""
    names, extents = ("batch", "query", "key", "dim"), (heads, queries, keys, head_dim)
    head, query, key, dim = (Axis(name, as_index(extent)) for name, extent in zip(names, extents))

    def tensor(name, rows, box_rows):
        axes = head, rows, dim
        buffer = Buffer(name, dtype, GLOBAL, head.extent * rows.extent * dim.extent)
        offset = flatten([axis.index for axis in axes], [axis.extent for axis in axes])
        return buffer, offset, view_of(buffer, offset, (dim, rows), head).tensor_map(64, box_rows)

    cta = Cta(atoms, consumer_warps=8, producer_warps=int(atoms.has_tma))
    mma = cta.tiled_mma(warpgroups=2)
    grid = TileGrid(head, query, dim, key, TILE_QUERIES, head_dim, TILE_KEYS, persistent_clusters=clusters)
    scheduler = TileScheduler(grid)

    (q,) = allocate_stages("q_tiles", 1, TileShape(dtype, TILE_QUERIES, head_dim))
    (k,) = allocate_stages("k_tiles", STAGES, TileShape(dtype, TILE_KEYS, head_dim))
    (v,) = allocate_stages("v_tiles", STAGES, TileShape(dtype, head_dim, TILE_KEYS, swizzle_rows=64))
    q_map, k_map, v_map = tensor("q", query, TILE_QUERIES)[2], *(tensor(x, key, TILE_KEYS)[2] for x in "kv")

    out_buffer, out_offset, out_map = tensor("out", query, 16)
    result = read(Buffer("result", DataType.Float))
    store = Store(out_buffer, out_offset, cast(result, dtype))

    def softmax_update(scores, first_key, row_max, row_sum, out):
        """Turns scores into weights relative to the new maximum, and rescales what was summed under the old one."""
        cta.map(scores, lambda e: where(less(first_key + mma.column(e), keys), scores[e], MINUS_INFINITY))
        rescale = cta.row_fragment("rescale", mma)
        cta.map(rescale, lambda e: row_max[e])
        cta.reduce_rows(scores, RowReduction(row_max, Combiner(("max",)), lambda e: scores[e]))
        cta.all_reduce_rows(row_max, "max")
        cta.map(rescale, lambda e: exp(sub(rescale[e], row_max[e])))
        cta.map(scores, lambda e: exp(sub(scores[e], row_max[e])))
        cta.map(row_sum, lambda e: mul(row_sum[e], rescale[e]))
        cta.reduce_rows(scores, RowReduction(row_sum, Combiner(("sum",)), lambda e: scores[e]))
        cta.map(out, lambda e: mul(out[e], rescale[e]))

    def attend(tile, multiply_keys, multiply_values):
        out, row_max, row_sum = cta.fragment("o", mma, head_dim), *(cta.row_fragment(x, mma) for x in ("m", "l"))
        cta.fill(row_max, MINUS_INFINITY)
        for block in cta.loop("block", tile.k_tiles):
            scores = cta.fragment("scores", mma, TILE_KEYS)
            multiply_keys(scores, block)
            softmax_update(scores, block * TILE_KEYS, row_max, row_sum, out)
            weights = cta.as_operand("weights", scores, dtype)
            cta.fence_operand(weights)
            multiply_values(out, weights)
        cta.all_reduce_rows(row_sum, "sum")
        output = OutputTile(cta, tile, mma)
        output.provide(result, lambda e: div(out[e], row_sum[e]))
        return output

    schedule = Schedule((), "two chained matmuls")
    new_epilogue = partial(SubtileEpilogue, cta, grid, mma, [store], {store: out_map}, subtile_n=64, stages=1)

    def with_cp_async():
        """All warps load the next keys and values, and then multiply the present ones."""
        q_loader = CpAsyncLoader(cta, q_map.view, query, dim)
        k_loader, v_loader = CpAsyncLoader(cta, k_map.view, key, dim), CpAsyncLoader(cta, v_map.view, dim, key)
        pipeline, epilogue = MultistagePipeline(cta, "kv", STAGES), new_epilogue(scratch=q.buffer)

        def run(tile):
            write, read = pipeline.state(), pipeline.state()

            def load(block):
                with pipeline.produce(write) as stage, cta.when(less(block, tile.k_tiles)):
                    k_loader.load(k[stage], tile.at(block).origin)
                    v_loader.load(v[stage], tile.at(block).origin)

            def multiply_keys(scores, block):
                stage = pipeline.wait(read)
                load(block + 1)
                cta.mma(scores, q, k[stage], accumulate=FALSE)

            def multiply_values(out, weights):
                cta.mma(out, weights, v[read.stage()])
                read.advance()

            q_loader.load(q, tile.origin)
            load(as_index(0))
            output = attend(tile, multiply_keys, multiply_values)
            pipeline.drain()
            epilogue.run(output)
            pipeline.drain()  # The epilogue's slots lie where the next queries will.

        for tile in scheduler.tiles(cta):
            run(tile)

    if not atoms.has_tma:
        return multistage_kernel(cta, schedule, scheduler, with_cp_async)

    q_pipeline = Pipeline(cta, "q", 1, releasing_warps=8)
    k_pipeline, v_pipeline = (Pipeline(cta, name, STAGES, releasing_warps=8) for name in "kv")
    q_loader = TileLoader(cta, q_map, query, dim)
    k_loader, v_loader = TileLoader(cta, k_map, key, dim), TileLoader(cta, v_map, dim, key)

    def producer():
        with cta.elect_one():
            q_write, k_write, v_write = q_pipeline.state(), k_pipeline.state(), v_pipeline.state()
            for tile in scheduler.tiles(cta):
                with q_pipeline.produce(q_write) as acquired:
                    q_loader.load(q[acquired.stage], tile.origin, acquired.barrier)
                for block in cta.loop("block", tile.k_tiles):
                    with k_pipeline.produce(k_write) as acquired:
                        k_loader.load(k[acquired.stage], tile.at(block).origin, acquired.barrier)
                    with v_pipeline.produce(v_write) as acquired:
                        v_loader.load(v[acquired.stage], tile.at(block).origin, acquired.barrier)

    def matmul(accumulator, a, b, pipeline, state, **options):
        stage = pipeline.wait(state)
        cta.fence_operand(accumulator)
        with cta.mma_group():
            cta.mma(accumulator, a, b[stage], **options)
        cta.mma_wait(pending=0)
        cta.fence_operand(accumulator)
        pipeline.release(stage)
        state.advance()

    def consumer():
        q_read, k_read, v_read, epilogue = q_pipeline.state(), k_pipeline.state(), v_pipeline.state(), new_epilogue()

        def run(tile):
            stage = q_pipeline.wait(q_read)
            output = attend(
                tile,
                lambda scores, _: matmul(scores, q[stage], k, k_pipeline, k_read, accumulate=FALSE),
                lambda out, weights: matmul(out, weights, v, v_pipeline, v_read),
            )
            q_pipeline.release(stage)
            q_read.advance()
            epilogue.run(output)

        for tile in scheduler.tiles(cta):
            run(tile)
        epilogue.drain()

    return warp_specialized(cta, schedule, scheduler, consumer=consumer, producers=[producer], registers=(240, 24))
