"""A GEMV, or a matmul with a few rows: persistent CTAs stream the weight once, and keep all of A in shared memory.

The kernel takes as long as its weight takes to read, so the program's order serves one end: DRAM must not idle between
two kernels. A steady weight starts to arrive while the previous kernel ends, and while this one computes A.
Without dependent launch, the loads of A go first, and the weight arrives while they are turned into A.
"""

from __future__ import annotations

from fusion.ir.index import ceil_divide, less
from fusion.ir.scalar import Scalar
from fusion.lowering.programs.gemv.activations import Activations
from fusion.lowering.programs.gemv.epilogue import REGISTERS, Epilogue
from fusion.lowering.programs.gemv.stream import WeightStream
from fusion.lowering.programs.gemv.unpacking import Unpacker
from fusion.lowering.programs.gemv.work import GemvCta, is_steady
from fusion.lowering.simt.dependent_launch import GRIDDEPCONTROL_WAIT
from fusion.lowering.simt.kernel import Kernel
from fusion.scheduler.gemv.problem import GemvSchedule
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.nest import ParallelType


def build_gemv(schedule: GemvSchedule) -> Kernel:
    problem, cta = schedule.problem, GemvCta(schedule.problem, schedule.config)
    stream, activations = WeightStream(cta), Activations(cta)
    unpackers = [Unpacker(cta, weight) for weight in problem.weights]

    def multiply(step: Scalar, accumulators: list[Buffer]) -> None:
        runs, k_tile = stream.take(step), cta.k_tile(step).number
        with cta.when(less(k_tile, problem.k_tiles)):
            for chunk in cta.unrolled("chunk", activations.run_chunks):
                inputs = activations.fragments(k_tile, chunk)
                for half in range(2):
                    for unpacker, own, sums in zip(unpackers, runs, accumulators, strict=True):
                        weights = unpacker.fragment(own, step, chunk, half)
                        for n, rows in enumerate(inputs):
                            cta.call(f"mma_sync<{problem.dtype.c_name}>", sums, n * REGISTERS, weights, rows, 2 * half)

    early_stages = cta.config.early_stages if cta.config.starts_early and is_steady(problem.contraction.b) else 0
    activations.load_inputs(steady=True)
    if early_stages:
        cta.load_constants(problem.contraction.b)
    stream.fill(range(early_stages))
    if cta.config.starts_early:
        cta.emit(GRIDDEPCONTROL_WAIT)
    activations.load_inputs(steady=False)
    if not early_stages:
        cta.load_constants(problem.contraction.b)
    stream.fill(range(early_stages, cta.config.stages))
    activations.compute()
    for number in cta.loop("round", ceil_divide(cta.turns, cta.config.tiles_per_epilogue)):
        epilogue = Epilogue(cta, number)
        for slot in cta.loop("slot", cta.config.tiles_per_epilogue):
            turn = number * cta.config.tiles_per_epilogue + slot
            with cta.when(cta.has_tile(turn)):
                accumulators = epilogue.accumulators()
                for k_step in cta.loop("k_step", cta.k_steps):
                    multiply(turn * cta.k_steps + k_step, accumulators)
                epilogue.share(slot, accumulators)
        epilogue.run([each.factor for each in unpackers])

    launch = {ParallelType.block_x: cta.thread, ParallelType.grid_x: cta.block}
    return Kernel(
        schedule, cta.emitted, {x: index for x, index in launch.items() if index.variables}, is_tile_program=True
    )
