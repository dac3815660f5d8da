"""A pipeline and a kernel in which all warps both load and multiply, as before TMA and mbarriers.

Each thread copies its share of a stage with `cp.async`, and commits it as a group. One block barrier for each stage
then says two things: that all shares of this stage have landed, and that all warps have finished with the one before.

    write, read = pipeline.state(), pipeline.state()
    for the first `stages - 1` tiles:
        with pipeline.produce(write) as stage: load into tiles[stage]
    for each tile:
        stage = pipeline.wait(read)
        with pipeline.produce(write) as free: load a later tile into tiles[free]
        use tiles[stage]
        read.advance()
    pipeline.drain()

A wait counts groups, so a program must `produce` even when nothing is left to load.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fusion.ir.scalar import Scalar, variable
from fusion.lowering.simt.kernel import BARRIER, Kernel
from fusion.lowering.tile.cta import Cta, warp_uniform
from fusion.lowering.tile.pipeline import PipelineState
from fusion.lowering.tile.schedulers import TileScheduler
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.schedule.stages import Schedule


class MultistagePipeline:
    """It knows nothing of what its stages hold. Its `wait` and `release` match those of a `Pipeline`."""

    def __init__(self, cta: Cta, name: str, stages: int) -> None:
        self._cta, self._name, self.stages = cta, name, stages

    def state(self) -> PipelineState:
        """Declares a position at the first stage."""
        return PipelineState(self._cta, self._name, self.stages)

    @contextmanager
    def produce(self, state: PipelineState) -> Iterator[Scalar]:
        """Yields the next stage, commits the body's copies as one group, and advances.

        A `wait` or a `drain` must have come since the last read of that stage.
        """
        yield state.stage()
        self.commit(state)

    def commit(self, state: PipelineState) -> None:
        """The end of `produce`, for a program that spreads the copies into `state.stage()` among its other work."""
        self._cta.call("cp_async_commit")
        state.advance()

    def wait(self, state: PipelineState, pending: int | None = None) -> Scalar:
        """Waits for the next stage, and returns it.

        `pending` is the number of groups that were committed after its own, in this pipeline or in any other.
        """
        wait_for_copies(self._cta, self.stages - 2 if pending is None else pending)
        return state.stage()

    def release(self, stage: Scalar) -> None:
        """The barrier of the next wait releases it."""

    def drain(self) -> None:
        """Waits for all copies and all reads, after which the stages may be used for anything."""
        wait_for_copies(self._cta)


def wait_for_copies(cta: Cta, pending: int = 0) -> None:
    """Waits until every thread's copies have landed, but for those of the latest `pending` groups."""
    cta.call(f"cp_async_wait<{pending}>")
    cta.emit(BARRIER)


def multistage_kernel(cta: Cta, schedule: Schedule, scheduler: TileScheduler, program: Callable[[], None]) -> Kernel:
    """The kernel in which all warps run `program`. CTAs that split K are neighbours in the grid, but no cluster."""
    splits = scheduler.grid.split_k
    block = variable("block", scheduler.launched * splits) if splits > 1 else scheduler.cluster
    with cta.captured() as body:
        if splits > 1:
            cta.bind(scheduler.cluster, block // splits)
            cta.bind(scheduler.grid.cta_rank, block % splits)
        cta.bind(cta.warp, warp_uniform(cta.thread // WARP))
        scheduler.prepare(cta)
        program()
    launch = {ParallelType.block_x: cta.thread} | ({ParallelType.grid_x: block} if block.variables else {})
    return Kernel(schedule, tuple(body), launch, is_tile_program=True)
