"""A multi-stage GEMM: all warps copy k-tiles with `cp.async`, multiply them with `mma.sync`, and run the epilogue.

CTAs are persistent, but the pipeline drains at the end of each tile, as the epilogue stages its subtiles in its room.

A warp holds all the columns of its rows. To bring its part closer to a square, which takes the fewest `ldmatrix`, two
warpgroups may stand side by side. Each then computes and stores its own columns as if they were a whole tile.
"""

from __future__ import annotations

from dataclasses import replace

from fusion.lowering.programs.gemm.accumulators import Accumulators
from fusion.lowering.programs.gemm.epilogue import Epilogue
from fusion.lowering.programs.gemm.multistage.k_tiles import KTiles
from fusion.lowering.programs.gemm.multistage.mainloops import Mainloops
from fusion.lowering.programs.gemm.operands import OperandTiles
from fusion.lowering.programs.gemm.scales import Scales
from fusion.lowering.programs.gemm.tile_order import tile_scheduler_of
from fusion.lowering.simt.kernel import BARRIER, Kernel
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.multistage import MultistagePipeline, multistage_kernel
from fusion.lowering.tile.workspace_split_k import reduce_in_workspace
from fusion.scheduler.gemm.multistage.split_k import arrival_counters
from fusion.scheduler.gemm.problem import GemmSchedule


def build_multistage_gemm(schedule: GemmSchedule) -> Kernel:
    problem, config, own = schedule.problem, schedule.config, schedule.config.per_warpgroup
    cta = Cta(config.atoms, config.consumer_warps)
    mma = cta.tiled_mma(config.warpgroups, config.mma_tiles)
    tile_scheduler = tile_scheduler_of(problem, config)
    pipeline = MultistagePipeline(cta, "ab", config.stages)
    operands, scales = OperandTiles(problem, config), Scales(cta, problem, config)
    own_grid = replace(tile_scheduler.grid, tile_n=own.tile_n)
    own_column = cta.warp // config.warps_per_tile * own.tile_n
    own_b = operands.b.window(own_column, rows=own.tile_n * len(problem.b))

    def program() -> None:
        mainloops = Mainloops(cta, mma, problem, own, operands.a, own_b, scales)
        epilogue = Epilogue(cta, own_grid, mma, problem, own, scratch=operands.stage_buffer)
        for tile in tile_scheduler.tiles(cta, on_skip=epilogue.fill_padding_tile):
            own_tile = replace(tile, grid=own_grid, column=tile.column + own_column)
            accumulators = Accumulators(cta, mma, problem, own)
            epilogue.prefetch(own_tile)
            mainloops.run(KTiles(cta, problem, tile, pipeline, operands, scales), accumulators)
            pipeline.drain()
            with reduce_in_workspace(cta, tile, accumulators.buffer, arrival_counters(problem, config)):
                epilogue.run(own_tile, accumulators)
            if config.epilogue_stages:
                cta.emit(BARRIER)

    return multistage_kernel(cta, schedule, tile_scheduler, program)
