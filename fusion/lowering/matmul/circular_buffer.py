"""Splits the program in two, which meet at a ring of stages in shared memory.

One thread walks the tiles and only fetches, as far ahead as the ring allows and across the ends of tiles. The teams
walk the same tiles and do all else, but for a warp that copies single words. Each stage has a barrier that says it is
full, and one that says it is empty.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fusion.ir.dtypes import DataType
from fusion.ir.index import less
from fusion.ir.scalar import ZERO, Facts, Scalar, node, variable
from fusion.lowering.matmul.frame import Frame, barriers, by_one_lane, call, extent_of, initialized, value_of
from fusion.lowering.simt.kernel import (
    AWAIT_NEXT,
    BARRIER,
    CLUSTER_BARRIER,
    RELEASE,
    Assign,
    Block,
    Declare,
    Effect,
    Fetch,
    For,
    If,
    Kernel,
    Let,
    Pipeline,
    Statement,
    guarded,
    let,
    loops,
    rewrite,
    statements,
)
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.intrinsics import intrinsic
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.tma import TensorMap


def circular_buffer(kernel: Kernel) -> Kernel:
    ring = _Ring(frame := Frame.of(kernel))
    consumer, producer = ring.consumer(kernel.body), ring.producer(kernel.body)
    # Through a shuffle, the compiler knows it to be the same in all lanes, and keeps what follows from it uniform.
    role = variable("role", extent_of(frame.tx) // WARP)
    uniform = Let(role, node("shuffle", (frame.tx // WARP, ZERO), DataType.Index))
    copier = guarded(less(role, frame.tiling.warps + 2), ring.copier(kernel.body)) if frame.has_copier else ()
    fetches = less(role, frame.tiling.warps + 1)
    producer = (
        *((If(fetches, (by_one_lane(*producer),), copier),) if copier else guarded(fetches, (by_one_lane(*producer),))),
        *(each for each in statements(kernel.body) if each in CLUSTER_BARRIER),
    )
    if frame.has_producer_group:
        consumer = (call(f"setmaxnreg_inc<{frame.work.consumer_registers(frame.tiling)}>"), *consumer)
        producer = (call(f"setmaxnreg_dec<{frame.work.producer_registers(frame.tiling)}>"), *producer)
    roles = If(less(role, frame.tiling.warps), (Let(frame.warp, role), *consumer), producer)
    arguments = (x for each in statements((roles,)) if isinstance(each, Effect) for x in each.arguments)
    maps = dict.fromkeys(x for x in arguments if isinstance(x, TensorMap))
    setup = (
        *(call("prefetch_tensor_map", each) for each in maps),
        *ring.setup(),
        *kernel.setup,
        call("fence_mbarrier_init"),
    )
    meet: Block = (call("cluster_arrive_relaxed"), call("cluster_wait")) if ring.sharers > 1 else ()
    body = (uniform, If(less(frame.tx, 1), setup), BARRIER, *meet, call("griddepcontrol_wait"), roles)
    return replace(kernel, body=body, setup=())


class _Ring:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.tiling = frame, frame.tiling
        self.full, self.empty = (barriers(name, self.tiling.stages) for name in ("full", "empty"))
        self.turns = barriers("turns", self.tiling.teams)
        self.sharers = self.tiling.cluster[0] * self.tiling.cluster[1]
        self.slot, self.phase, self.held = frame.slot, Buffer("phase", DataType.Index), Buffer("held", DataType.Index)

    def setup(self) -> Block:
        team = self.tiling.warps // self.tiling.teams
        turns = initialized(self.turns, team) if self.tiling.teams > 1 else ()
        return (
            *initialized(self.full, 1 + WARP * self.frame.has_copier),
            *initialized(self.empty, team * self.sharers),
            *turns,
        )

    def producer(self, program: Block) -> Block:
        # A block must outlast the other's signals to it, the last of which frees each stage.
        late = variable("late", self.tiling.stages)
        linger = loops([late], (self._await_empty(), self._advance()), ParallelType.serial) if self.sharers > 1 else ()

        def fill(pipeline: Pipeline) -> Block:
            count = sum(each.tensor_map.bytes * (self.sharers if each.multicast else 1) for each in pipeline.fetches)
            filled = call("mbarrier_arrive_expect_tx", self.full, self.frame.stage, count)
            return *pipeline.opening, *self._steps(self._await_empty(), filled, *map(self._fetch, pipeline.fetches))

        return *self._filling(program, fill), *linger

    def copier(self, program: Block) -> Block:
        arrive = call("cp_async_mbarrier_arrive", self.full, self.frame.stage)
        return self._filling(program, lambda pipeline: self._steps(self._await_empty(), *pipeline.copies, arrive))

    def _filling(self, program: Block, fill: Callable[[Pipeline], Block]) -> Block:
        """The program's walk over the tiles, which does nothing for each but `fill`."""
        counters = self.frame.lead, self.frame.edge_slot

        def keep(statement: Statement) -> Block:
            match statement:
                case Pipeline():
                    return fill(statement)
                case For() | If() if any(each == self._advance() for each in statements((statement,))):
                    return (statement,)
                case Declare(x) | Assign([Scalar(attr=x)]) | Effect(_, [x]) if x in counters:
                    return (statement,)
            return (statement,) if isinstance(statement, Let) else ()

        return Declare(self.slot), Declare(self.phase), *rewrite(program, keep)

    def _await_empty(self) -> Effect:
        return call("mbarrier_wait", self.empty, value_of(self.slot), 1 - value_of(self.phase))

    def consumer(self, program: Block) -> Block:
        frame = self.frame
        team = let(frame.team, frame.warp // (self.tiling.warps // self.tiling.teams))

        def fill_in(statement: Statement) -> Block:
            if isinstance(statement, For) and statement.index is frame.team:
                return statement.body
            if not isinstance(statement, Pipeline):
                return (statement,)
            if RELEASE not in statements(statement.body):
                return self._multiply(statement)
            return self._turned(statement) if statement.start else self._step_by_step(statement)

        cursor = map(Declare, (self.slot, self.phase, self.held))
        return *team, *cursor, *guarded(less(0, frame.team), (self._skip_tile(),)), *rewrite(program, fill_in)

    def _step_by_step(self, pipeline: Pipeline) -> Block:
        body = self._await_full(self.frame.stage), *self._spelled_out(pipeline.body, ())
        return self._steps(*pipeline.loading, *body, unroll=self.tiling.unroll)

    def _spelled_out(self, body: Block, await_next: Block) -> Block:
        meanings = {AWAIT_NEXT: await_next, RELEASE: (self._release(self.frame.stage),)}
        return rewrite(body, lambda x: meanings.get(x, (x,)) if isinstance(x, Effect) else (x,))

    def _turned(self, pipeline: Pipeline) -> Block:
        """Each step ends by starting the next, so the last needs a copy of its own."""
        frame = self.frame

        def step(number: Scalar, *on_to_next: Statement) -> Block:
            body = self._spelled_out(pipeline.body, (self._advance(), *on_to_next))
            return *let(frame.step, number), Let(frame.stage, value_of(self.slot)), *body

        await_full = self._await_full(value_of(self.slot))
        # Unlike `variable`, this keeps a loop of one pass, whose names need their own scope.
        earlier = node("variable", (frame.steps - 1,), DataType.Index, Facts("earlier", 0))
        loop = For(earlier, ParallelType.serial, (*step(earlier, await_full), *pipeline.start))
        return guarded(less(0, frame.steps), (await_full, *pipeline.start, loop, *step(frame.steps - 1)))

    def _await_full(self, stage: Scalar) -> Effect:
        return call("mbarrier_wait", self.full, stage, value_of(self.phase))

    def _multiply(self, pipeline: Pipeline) -> Block:
        """Each step leaves its own products in flight, and frees the stage of the step before."""
        frame, release = self.frame, (self._release(value_of(self.held)),)
        steps = self._steps(
            self._await_full(frame.stage),
            call("wgmma_fence"),
            *pipeline.body,
            call("wgmma_commit"),
            *pipeline.reading,
            call("wgmma_wait<1>"),
            *guarded(less(0, frame.step), release),
            Assign((value_of(self.held),), (frame.stage,)),
        )
        if self.tiling.teams > 1:
            # Parity cannot tell a phase from the one that is two earlier, so the teams must keep their order.
            await_turn = call("mbarrier_wait", self.turns, frame.team, (frame.turn + frame.team + 1) % 2)
            hand_over = If(less(frame.lane, 1), (call("mbarrier_arrive", self.turns, 1 - frame.team),))
            steps = await_turn, *steps, hand_over, self._skip_tile()
        last = guarded(less(0, frame.steps), release) if frame.steps.variables else release
        return (
            call("fence_operand", frame.sums),
            *steps,
            call("wgmma_wait<0>"),
            call("fence_operand", frame.sums),
            *last,
        )

    def _steps(self, *body: Statement, unroll: int = 1) -> Block:
        body = Let(self.frame.stage, value_of(self.slot)), *body, self._advance()
        return (For(self.frame.step, ParallelType.serial, body, unroll),) if self.frame.step.variables else body

    def _advance(self, *count: Scalar) -> Effect:
        return call(f"advance_stage<{self.tiling.stages}>", self.slot, self.phase, *count)

    def _skip_tile(self) -> Effect:
        return self._advance(self.frame.steps)

    def _fetch(self, fetch: Fetch) -> Statement:
        if fetch.alone:
            return If(fetch.is_shared, (self._fetch(replace(fetch, alone=())),), tuple(map(self._fetch, fetch.alone)))
        function = f"tma_load_multicast<{2**self.sharers - 1}>" if fetch.multicast else "tma_load"
        target = fetch.target.attr, fetch.target.args[0]
        tensor_map = intrinsic("tensor_map_at", fetch.stored_map) if fetch.stored_map else fetch.tensor_map
        return call(function, *target, self.full, self.frame.stage, tensor_map, *fetch.corner)

    def _release(self, stage: Scalar) -> If:
        """Each block that fetches into the stage must hear that it is free."""
        lane, barrier = self.frame.lane, (self.empty, stage)
        arrive = (
            call("mbarrier_arrive_remote", *barrier, lane) if self.sharers > 1 else call("mbarrier_arrive", *barrier)
        )
        return If(less(lane, self.sharers), (arrive,))
