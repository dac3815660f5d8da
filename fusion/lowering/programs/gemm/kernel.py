"""A warp-specialised GEMM: one warp loads k-tiles by TMA, and warpgroups multiply and run the epilogue.

This code emits the kernel. Each `for` over a loop of `cta` or of the tile scheduler runs once, with a symbolic index.

CTAs are persistent, except with split-K. The producer runs ahead by as many k-tiles as the pipeline has stages, also
across the end of a tile. So the first k-tiles of the next tile arrive while the consumers are in the epilogue.
If A is a steady weight, the producer fills the stages with it before it waits for the previous kernel.

Dense, split-K and grouped GEMMs differ in their tile scheduler. FP8 GEMMs, and those that dequantise a weight,
differ in their mainloop.
"""

from __future__ import annotations

import functools

from fusion.ir.arithmetic import apply
from fusion.ir.index import less, minimum
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index
from fusion.lowering.programs.gemm.dequantizing_mainloop import DequantizingMainloop
from fusion.lowering.programs.gemm.epilogue import Epilogue
from fusion.lowering.programs.gemm.epilogue_vectors import EpilogueVectors
from fusion.lowering.programs.gemm.gathers import gathering_warp
from fusion.lowering.programs.gemm.groups import fill_tile
from fusion.lowering.programs.gemm.mainloop import Mainloop
from fusion.lowering.programs.gemm.operands import Operands
from fusion.lowering.programs.gemm.promoting_mainloop import PromotingMainloop
from fusion.lowering.programs.gemm.resident_b import ResidentB
from fusion.lowering.programs.gemm.scales import Scales
from fusion.lowering.programs.gemm.terms import OtherTerms
from fusion.lowering.programs.gemm.tile_order import tile_scheduler_of
from fusion.lowering.simt.kernel import Kernel
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.even_shares import EvenShareScheduler
from fusion.lowering.tile.multicast import Peers
from fusion.lowering.tile.pipeline import AcquiredStage, Pipeline, PipelineState
from fusion.lowering.tile.split_k import join_split_k_barriers, reduce_split_k
from fusion.lowering.tile.warp_specialization import warp_specialized
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.gemm.problem import RESIDENT_B_STAGES, GemmSchedule

FILLING_WARPS = 2


def build_gemm(schedule: GemmSchedule) -> Kernel:
    problem, config = schedule.problem, schedule.config
    assert problem.allows_pingpong or not config.pingpong, "this GEMM cannot run in ping-pong"
    has_cp_async_warp = problem.has_cp_async_warp(config)
    gathering_warps = config.atoms.mma_ss.warps - 1 - has_cp_async_warp if problem.gathers else 0
    filling_warps = FILLING_WARPS if config.even_shares and problem.padding_tile_stores else 0
    cta = Cta(config.atoms, config.consumer_warps, 1 + has_cp_async_warp + gathering_warps + filling_warps)
    mma = cta.tiled_mma(config.warpgroups, config.mma_tiles)
    tile_scheduler = tile_scheduler_of(problem, config)
    operands, scales = Operands(cta, tile_scheduler.grid, problem, config), Scales(cta, problem, config)
    other_terms = OtherTerms(cta, tile_scheduler.grid, problem, config, operands)
    pipeline = Pipeline(
        cta,
        "ab",
        config.stages,
        releasing_warps=config.warps_per_tile,
        peers=Peers(tile_scheduler.grid.sharing_a, tile_scheduler.grid.sharing_b),
        writing_warps=has_cp_async_warp + gathering_warps,
    )
    keeps_b, loads_early = problem.keeps_b(config), problem.loads_early(config)
    b_pipeline = Pipeline(cta, "b", RESIDENT_B_STAGES, releasing_warps=config.warps_per_tile) if keeps_b else None

    def view_resident_b() -> ResidentB | None:
        return ResidentB(cta, b_pipeline, operands) if b_pipeline else None

    def load_all_but_a(vectors: EpilogueVectors, tile: WorkTile, k_tile: Scalar, acquired: AcquiredStage) -> None:
        if not keeps_b:
            operands.tma_load_b(tile.at(k_tile), acquired)
        scales.tma_load(tile.at(k_tile), acquired)
        vectors.tma_load(tile, acquired)

    def load_across_wait(write: PipelineState, vectors: EpilogueVectors, tile: WorkTile, started: Scalar) -> Scalar:
        """In the CTA's first tile, starts to fill the stages before the wait. Gives the k-tiles that it has loaded."""
        count, is_first = minimum(tile.k_tiles, as_index(config.stages)), less(started, 1)
        loaded = cta.let("loaded", apply("where", is_first, count, ZERO), count + 1)
        with cta.when(is_first):
            pipeline.produce_across_wait(
                write,
                count,
                early=lambda acquired: operands.tma_load_a(tile.at(acquired.stage), acquired),
                late=lambda acquired: load_all_but_a(vectors, tile, acquired.stage, acquired),
            )
        cta.assign(started, ONE)
        return loaded

    def tma_warp() -> None:
        with cta.elect_one():
            write, vectors = pipeline.state(), EpilogueVectors(cta, problem, config)
            started = cta.counter("started") if loads_early else ZERO
            resident_b = view_resident_b()
            for tile in tile_scheduler.tiles(cta):
                operands.prepare(tile)
                if resident_b:
                    resident_b.tma_load(tile)
                other_terms.tma_load(tile, pipeline, write)
                loaded = load_across_wait(write, vectors, tile, started) if loads_early else ZERO
                for k_tile in cta.loop("k_tile", tile.k_tiles - loaded):
                    with pipeline.produce(write, scales.load_b_for_stage(tile.at(loaded + k_tile))) as acquired:
                        operands.tma_load_a(tile.at(loaded + k_tile), acquired)
                        load_all_but_a(vectors, tile, loaded + k_tile, acquired)
                vectors.next_tile()
            pipeline.producer_tail(write)

    def cp_async_warp() -> None:
        """Gathers the scales and the vectors that TMA cannot address into the same stages."""
        write, vectors = pipeline.state(), EpilogueVectors(cta, problem, config)
        for tile in tile_scheduler.tiles(cta):
            for k_tile in cta.loop("k_tile", tile.k_tiles):
                with pipeline.produce_with_cp_async(write) as stage:
                    scales.cp_async(tile.at(k_tile), stage)
                    vectors.cp_async(tile.at(k_tile))
            vectors.next_tile()

    def filling_warp(number: int) -> None:
        """Stores the tiles of padding, while the consumers multiply the others."""
        assert isinstance(tile_scheduler, EvenShareScheduler)
        for tile in tile_scheduler.padding_tiles(cta):
            fill_tile(cta, tile, problem, as_index(number), filling_warps)

    def consumer() -> None:
        index = cta.let("consumer", cta.warp // config.warps_per_tile, config.tiles_in_flight)
        mainloop: Mainloop | PromotingMainloop
        if config.promotion_n:
            mainloop = PromotingMainloop(cta, mma, problem, config, pipeline, operands, scales)
        else:
            kind = DequantizingMainloop if problem.quantized else Mainloop
            k_tiles, resident_b = tile_scheduler.common_k_tiles, view_resident_b()
            mainloop = kind(cta, mma, problem, config, pipeline, operands, index, k_tiles, resident_b)
        epilogue = Epilogue(cta, tile_scheduler.grid, mma, problem, config)
        for tile in tile_scheduler.tiles(cta, index, on_skip=epilogue.fill_padding_tile):
            accumulators = mainloop.accumulators()
            epilogue.prefetch(tile)
            mainloop.run(tile, accumulators)
            # Split-K first sums across the cluster. Each warp's rows are then finished by only one of the CTAs.
            with reduce_split_k(cta, tile_scheduler.grid, accumulators.buffer, scratch=operands.stage_buffer):
                epilogue.run(tile, accumulators)
        epilogue.drain()

    gather = functools.partial(gathering_warp, cta, problem, tile_scheduler, operands, pipeline)
    gatherers = [functools.partial(gather, warp, gathering_warps) for warp in range(gathering_warps)]
    fillers = [functools.partial(filling_warp, number) for number in range(filling_warps)]
    return warp_specialized(
        cta,
        schedule,
        tile_scheduler,
        consumer=consumer,
        producers=[tma_warp, *[cp_async_warp] * has_cp_async_warp, *gatherers, *fillers],
        registers=(problem.consumer_registers(config), problem.producer_registers(config)),
        after_producers=lambda: join_split_k_barriers(cta, tile_scheduler.grid),
        loads_early=loads_early,
    )
