"""A circular buffer of stages through which producer warps hand tiles to consumer warps.

Each stage has two mbarriers. `full` completes when the stage's loads have arrived, and `empty` when each warp that
reads the stage has released it. A pipeline knows nothing of what its stages hold, or of what is done with them.

    producer                                      consumer
    write = pipeline.state()                      read = pipeline.state()
    for each tile:                                for each tile:
        with pipeline.produce(write) as acquired:         stage = pipeline.wait(read)
            load into tiles[acquired.stage]               use tiles[stage]
    pipeline.producer_tail(write)                     pipeline.release(stage)
                                                      read.advance()
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fusion.ir.index import less
from fusion.ir.scalar import Scalar
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.mbarriers import Mbarrier, Mbarriers
from fusion.lowering.tile.multicast import NO_PEERS, Peers
from fusion.scheduler.device import WARP


class PipelineState:
    """One warp's position in a pipeline: the index of a stage, and a phase bit that flips each time that it wraps."""

    def __init__(self, cta: Cta, name: str, stages: int) -> None:
        self._cta, self._name, self._stages = cta, name, stages
        self.index, self.phase = cta.counter(f"{name}_index"), cta.counter(f"{name}_phase")

    def stage(self) -> Scalar:
        """The current index, as a value that a later `advance` does not change."""
        return self._cta.let(f"{self._name}_stage", self.index, self._stages)

    def advance(self, count: Scalar | None = None) -> None:
        """Moves on by one stage, or by `count`."""
        self._cta.call(f"advance_stage<{self._stages}>", self.index.attr, self.phase.attr, *([count] if count else []))


class AcquiredStage(NamedTuple):
    """A stage that a producer may fill, and the barrier that its TMA loads must signal."""

    stage: Scalar
    barrier: Scalar


class Pipeline:
    """One thread fills each stage by TMA. Each of the `writing_warps` also writes into it, with all its lanes.

    With multicast, `peers` load into each other's stages, so each waits for the consumers of all.
    """

    def __init__(
        self,
        cta: Cta,
        name: str,
        stages: int,
        *,
        releasing_warps: int,
        peers: Peers = NO_PEERS,
        writing_warps: int = 0,
    ) -> None:
        self._cta, self._name, self._stages, self._peers = cta, name, stages, peers
        self._full = Mbarriers(cta, f"{name}_full", stages, arrivals=1 + WARP * writing_warps)
        self._empty = Mbarriers(cta, f"{name}_empty", stages, arrivals=releasing_warps * peers.size)
        cta.signals_other_ctas |= peers.size > 1

    def state(self) -> PipelineState:
        """Declares a position at the first stage. Each role needs its own."""
        return PipelineState(self._cta, self._name, self._stages)

    @contextmanager
    def produce(self, state: PipelineState, write: Callable[[Scalar], None] | None = None) -> Iterator[AcquiredStage]:
        """Waits until the next stage is empty, lets the body start TMA loads into it, and advances.

        `write` makes the thread's own stores into the stage, which must precede its arrival at the full barrier.
        """
        stage = state.stage()
        self._acquire(state)
        if write:
            write(stage)
        with self._full[stage].expecting() as barrier:
            yield AcquiredStage(stage, barrier)
        state.advance()

    def produce_across_wait(
        self,
        state: PipelineState,
        count: Scalar,
        early: Callable[[AcquiredStage], None],
        late: Callable[[AcquiredStage], None],
    ) -> None:
        """Fills the first `count` stages of an unused pipeline, with `griddepcontrol_wait` amid their loads.

        `early` starts a stage's loads of steady tensors, and `late` its others. A stage's barrier expects both at once.
        """
        cta = self._cta
        for stage in cta.loop("stage", count):
            full = self._full[stage]
            with cta.captured() as all_loads:
                early(AcquiredStage(stage, full.place))
                late(AcquiredStage(stage, full.place))
            full.arrive_expecting(all_loads)
            early(AcquiredStage(stage, full.place))
        cta.call("griddepcontrol_wait")
        for stage in cta.loop("stage", count):
            late(AcquiredStage(stage, self._full[stage].place))
        state.advance(count)

    @contextmanager
    def produce_with_cp_async(self, state: PipelineState) -> Iterator[Scalar]:
        """Like `produce`, for a warp that copies with `cp.async`. It yields the stage."""
        stage = state.stage()
        self._acquire(state)
        yield stage
        self._full[stage].arrive_after_cp_async()
        state.advance()

    @contextmanager
    def produce_by_warp(self, state: PipelineState) -> Iterator[tuple[Scalar, Mbarrier]]:
        """Like `produce`, for a whole warp. It yields the stage and its full barrier, at which the body must arrive."""
        stage = state.stage()
        self._acquire(state)
        yield stage, self._full[stage]
        state.advance()

    def producer_tail(self, state: PipelineState) -> None:
        """Waits for the last release of each stage, as a CTA must not exit while another can still signal it."""
        if self._peers.size > 1:
            for _ in self._cta.loop("tail", self._stages):
                self._acquire(state)
                state.advance()

    def wait(self, state: PipelineState) -> Scalar:
        """Waits until the consumer's next stage is full, and returns it."""
        stage = state.stage()
        self._full[stage].wait(state.phase)
        return stage

    def release(self, stage: Scalar) -> None:
        """Says that this warp has finished reading a stage. With multicast, each peer hears it from one lane."""
        lane = self._cta.lane
        with self._cta.when(less(lane, self._peers.size)):
            if self._peers.size > 1:
                self._empty[stage].arrive_remote(self._peers.rank(lane))
            else:
                self._empty[stage].arrive()

    def _acquire(self, state: PipelineState) -> None:
        """The producer waits on the opposite phase, so its first pass through the stages does not wait at all."""
        self._empty[state.index].wait(1 - state.phase)


class OrderBarrier:
    """Makes two consumers take turns, the first one first. This is what makes a kernel ping-pong."""

    def __init__(self, cta: Cta, name: str, warps_each: int) -> None:
        self._cta, self._barriers = cta, Mbarriers(cta, name, 2, arrivals=warps_each)

    @contextmanager
    def turn(self, consumer: Scalar, number: Scalar) -> Iterator[None]:
        """Runs the body as the consumer's turn with this number, and then lets the other consumer go.

        The first consumer's first wait passes at once. Every other wait is for the end of the other's latest turn.
        """
        self._barriers[consumer].wait((number + consumer + 1) % 2)
        yield
        with self._cta.when(less(self._cta.lane, 1)):
            self._barriers[1 - consumer].arrive()
