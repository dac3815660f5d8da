"""Splits the program in two, which meet at a ring of stages in shared memory.

One thread walks the tiles and only fetches, as far ahead as the ring allows and across the ends of tiles. The teams
walk the same tiles and do all else. Each stage has a barrier that says it is full, and one that says it is empty.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.dtypes import DataType
from fusion.ir.index import less
from fusion.ir.scalar import ZERO, Scalar, node, variable
from fusion.lowering.kernel import (
    BARRIER,
    CLUSTER_BARRIER,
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
from fusion.lowering.matmul.frame import Frame, barriers, by_one_lane, call, extent_of, initialized
from fusion.scheduler.device import WARP
from fusion.scheduler.matmul.boxes import TensorMap
from fusion.scheduler.nest import ParallelType
from fusion.scheduler.schedule import Buffer, load

PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240


def circular_buffer(kernel: Kernel) -> Kernel:
    ring = _Ring(frame := Frame.of(kernel))
    consumer, producer = ring.consumer(kernel.body), ring.producer(kernel.body)
    # Through a shuffle, the compiler knows it to be the same in all lanes, and keeps what follows from it uniform.
    role = variable("role", extent_of(frame.tx) // WARP)
    uniform = Let(role, node("shuffle", (frame.tx // WARP, ZERO), DataType.Index))
    producer = (
        *guarded(less(role, frame.tiling.warps + 1), (by_one_lane(*producer),)),
        *(each for each in statements(kernel.body) if each in CLUSTER_BARRIER),
    )
    if frame.has_producer_group:
        consumer = (call(f"grow_registers<{CONSUMER_REGISTERS}>"), *consumer)
        producer = (call(f"shrink_registers<{PRODUCER_REGISTERS}>"), *producer)
    roles = If(less(role, frame.tiling.warps), (Let(frame.warp, role), *consumer), producer)
    arguments = (x for each in statements((roles,)) if isinstance(each, Effect) for x in each.arguments)
    maps = dict.fromkeys(x for x in arguments if isinstance(x, TensorMap))
    setup = (*(call("prefetch_map", each) for each in maps), *ring.setup(), *kernel.setup, call("publish_barriers"))
    meet: Block = (call("cluster_arrive_relaxed"), call("cluster_wait")) if ring.sharers > 1 else ()
    body = (uniform, If(less(frame.tx, 1), setup), BARRIER, *meet, call("await_earlier_kernels"), roles)
    return replace(kernel, body=body, setup=())


class _Ring:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.tiling = frame, frame.tiling
        self.full, self.empty = (barriers(name, self.tiling.stages) for name in ("full", "empty"))
        self.turns = barriers("turns", self.tiling.teams)
        self.sharers = self.tiling.cluster[0] * self.tiling.cluster[1]
        self.slot, self.phase, self.held = (Buffer(name, DataType.Index) for name in ("slot", "phase", "held"))

    def setup(self) -> Block:
        team = self.tiling.warps // self.tiling.teams
        turns = initialized(self.turns, team) if self.tiling.teams > 1 else ()
        return *initialized(self.full, 1), *initialized(self.empty, team * self.sharers), *turns

    def producer(self, program: Block) -> Block:
        frame = self.frame
        await_empty = call("await_phase", self.empty, _value(self.slot), 1 - _value(self.phase))

        def keep(statement: Statement) -> Iterator[Statement]:
            if isinstance(statement, Pipeline):
                filled = call("arrive_expecting", self.full, frame.stage, frame.work.stage_bytes(self.tiling))
                yield from self._steps(await_empty, filled, *map(self._fetch, statement.fetches))
            elif isinstance(statement, Let) or (isinstance(statement, For | If) and _fetches(statement)):
                yield statement

        # A block must outlast the other's signals to it, the last of which frees each stage.
        late = variable("late", self.tiling.stages)
        linger = loops([late], (await_empty, self._advance()), ParallelType.serial) if self.sharers > 1 else ()
        return Declare(self.slot), Declare(self.phase), *rewrite(program, keep), *linger

    def consumer(self, program: Block) -> Block:
        frame = self.frame
        team = let(frame.team, frame.warp // (self.tiling.warps // self.tiling.teams))

        def fill_in(statement: Statement) -> Block:
            if isinstance(statement, For) and statement.index is frame.team:
                return statement.body
            return self._multiply(statement) if isinstance(statement, Pipeline) else (statement,)

        cursor = map(Declare, (self.slot, self.phase, self.held))
        return *team, *cursor, *guarded(less(0, frame.team), (self._skip_tile(),)), *rewrite(program, fill_in)

    def _multiply(self, pipeline: Pipeline) -> Block:
        """Each step leaves its own products in flight, and frees the stage of the step before."""
        frame = self.frame
        steps = self._steps(
            call("await_phase", self.full, frame.stage, _value(self.phase)),
            call("begin_products"),
            *pipeline.body,
            call("commit_products"),
            call("await_products<1>"),
            *guarded(less(0, frame.step), (self._release(),)),
            Assign((_value(self.held),), (frame.stage,)),
        )
        if self.tiling.teams > 1:
            # Parity cannot tell a phase from the one that is two earlier, so the teams must keep their order.
            await_turn = call("await_phase", self.turns, frame.team, (frame.turn + frame.team + 1) % 2)
            hand_over = If(less(frame.lane, 1), (call("arrive", self.turns, 1 - frame.team),))
            steps = await_turn, *steps, hand_over, self._skip_tile()
        return call("pin", frame.sums), *steps, call("await_products<0>"), call("pin", frame.sums), self._release()

    def _steps(self, *body: Statement) -> Block:
        stage = Let(self.frame.stage, _value(self.slot))
        return loops([self.frame.step], (stage, *body, self._advance()), ParallelType.serial)

    def _advance(self, *count: Scalar) -> Effect:
        return call(f"advance<{self.tiling.stages}>", self.slot, self.phase, *count)

    def _skip_tile(self) -> Effect:
        return self._advance(extent_of(self.frame.step))

    def _fetch(self, fetch: Fetch) -> Effect:
        function = f"multicast_box<{2**self.sharers - 1}>" if fetch.multicast else "load_box"
        target = fetch.target.attr, fetch.target.args[0]
        return call(function, *target, self.full, self.frame.stage, fetch.tensor_map, *fetch.corner)

    def _release(self) -> If:
        """Each block that fetches into the stage must hear that it is free."""
        lane, barrier = self.frame.lane, (self.empty, _value(self.held))
        arrive = call("arrive_in_block", *barrier, lane) if self.sharers > 1 else call("arrive", *barrier)
        return If(less(lane, self.sharers), (arrive,))


def _value(counter: Buffer) -> Scalar:
    return load(counter, ZERO)


def _fetches(statement: Statement) -> bool:
    return any(isinstance(each, Effect) and each.function == "arrive_expecting" for each in statements((statement,)))
