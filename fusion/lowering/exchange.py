"""Spells out reductions across threads: shuffles within a warp, then shared memory within a block or a cluster.

No thread is ever branched around an exchange. One that has no element takes part with the identity.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import all_of, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, flatten, less, product
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index, node, variable
from fusion.lowering.kernel import (
    BARRIER,
    Assign,
    Block,
    Effect,
    Exchange,
    For,
    Kernel,
    Statement,
    guarded,
    loops,
    statements,
    with_blocks,
)
from fusion.scheduler.access import next_power_of_two
from fusion.scheduler.device import WARP
from fusion.scheduler.nest import THREADS, ParallelType
from fusion.scheduler.schedule import SHARED, Buffer, Combiner, State, load

FEW_PARTS = 8
"""Up to this many partial results, each thread adds them all. If more, or online ones, lanes share them.

A thread with several results has registers for half as many.
"""


@dataclass(frozen=True)
class _Team:
    """The threads that reduce together. `lanes` of them, `stride` apart in a warp, make up each part."""

    lanes: int
    stride: int
    lane: Scalar
    part: Scalar
    parts: int
    team: Scalar
    teams: int
    blocks: int
    is_first_thread: Scalar


def lower_exchanges(kernel: Kernel) -> Kernel:
    numbers = itertools.count()

    def visit(block: Block, enclosing: tuple[Scalar, ...]) -> Block:
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Exchange):
                result += _exchange(statement, _team(statement, kernel), next(numbers), enclosing)
            else:
                inside = (*enclosing, statement.index) if isinstance(statement, For) else enclosing
                result.append(with_blocks(statement, functools.partial(visit, enclosing=inside)))
        return tuple(result)

    return _open_mailboxes(replace(kernel, body=visit(kernel.body, ())))


def _open_mailboxes(kernel: Kernel) -> Kernel:
    """A block may send to another only once that one has opened its mailboxes. The first loads hide the wait."""

    def mailboxes(block: Block) -> list[Buffer]:
        sends = (each for each in statements(block) if isinstance(each, Effect) and each.function == "receive")
        return [boxes for each in sends if isinstance(boxes := each.arguments[0], Buffer)]

    if not (all_boxes := mailboxes(kernel.body)):
        return kernel
    opening = (Effect("open_mailbox", (boxes, as_index(box))) for boxes in all_boxes for box in range(boxes.size.value))
    first = next(number for number, each in enumerate(kernel.body) if _sends(each))
    start = (*guarded(_is_first_thread(kernel), tuple(opening)), Effect("cluster_arrive_relaxed"))
    return replace(kernel, body=(*start, *kernel.body[:first], Effect("cluster_wait"), *kernel.body[first:]))


def _sends(statement: Statement) -> bool:
    return any(isinstance(each, Effect) and each.function == "send" for each in statements((statement,)))


def _is_first_thread(kernel: Kernel) -> Scalar:
    return all_of(less(kernel.launch.get(dimension, ZERO), 1) for dimension in THREADS)


def _team(exchange: Exchange, kernel: Kernel) -> _Team:
    stage = exchange.stage
    reduced = {loop.binding for loop in stage.nest.loops if loop.axis in stage.reduced}

    def linear(dimensions: Iterable[ParallelType]) -> tuple[Scalar, int]:
        slowest_first = [dimension for dimension in dimensions if dimension in kernel.launch][::-1]
        extents = [kernel.extent(dimension) for dimension in slowest_first]
        return flatten([kernel.launch[dimension] for dimension in slowest_first], extents), product(extents).value

    # Shuffles serve the first run of reduced dimensions, if it lines up with the warps.
    threads = [dimension for dimension in THREADS if dimension in kernel.launch]
    skipped = list(itertools.takewhile(lambda dimension: dimension not in reduced, threads))
    run = list(itertools.takewhile(reduced.__contains__, threads[len(skipped) :]))
    (position, size), stride = linear(run), linear(skipped)[1]
    lined_up = (
        linear(threads)[1] % WARP == 0 and WARP % stride == 0 and 0 in (WARP % (size * stride), size * stride % WARP)
    )
    lanes = min(size, WARP // stride) if lined_up else 1
    rest, count = linear(each for each in (*THREADS, ParallelType.cluster) if each in reduced and each not in run)
    part, parts = rest * (size // lanes) + position // lanes, count * size // lanes
    team, teams = linear(dimension for dimension in THREADS if dimension not in reduced)
    blocks = linear(reduced & {ParallelType.cluster})[1]
    return _Team(lanes, stride, position % lanes, part, parts, team, teams, blocks, _is_first_thread(kernel))


def _assign(pairs: Iterator[tuple[State, State]]) -> Assign:
    places, values = zip(*pairs, strict=True)
    return Assign(sum(places, ()), sum(values, ()))


def _shuffled(combiner: Combiner, state: State, team: _Team) -> State:
    def across_lanes(name: str, x: Scalar) -> Scalar:
        return node("warp_reduce", (x,), x.dtype, (name, team.lanes, team.stride))

    joined = tuple(map(across_lanes, combiner.reductions, state))
    if combiner.rebase is None:
        return joined
    return *joined[:-1], across_lanes(combiner.reductions[-1], combiner.rebase(state, joined[:-1]))


def _exchange(exchange: Exchange, team: _Team, number: int, enclosing: tuple[Scalar, ...]) -> Iterator[Statement]:
    totals = exchange.accumulators
    shuffle = _assign((state, _shuffled(combiner, state, team)) for combiner, state in totals)
    if team.lanes > 1:
        yield from loops(exchange.loops, (shuffle,))
    if team.parts == 1:
        return

    # Iterations of a loop take turns with two sets of slots, so that one barrier an iteration is enough.
    iteration, sets = flatten(enclosing, [index.args[0] for index in enclosing]), as_index(2 if enclosing else 1)
    extents = [*(index.args[0] for index in exchange.loops), as_index(team.parts), as_index(team.teams)]

    def slot(x: Scalar, part: Scalar) -> Scalar:
        dtype = DataType.Int32 if x.dtype is DataType.Bool else x.dtype
        buffer = Buffer(f"parts{number}_{x.attr.name}", dtype, SHARED, sets * product(extents))
        return load(buffer, flatten((iteration % 2, *exchange.loops, part, team.team), [sets, *extents]))

    partials = {slot(x, team.part): x for _, state in totals for x in state}
    publish = Assign(tuple(partials), tuple(cast(x, place.dtype) for place, x in partials.items()))
    if team.blocks == 1:
        yield from guarded(less(team.lane, 1), loops(exchange.loops, (publish,)))
        yield BARRIER
    else:
        mailbox = Buffer(f"mailboxes{number}", DataType.UInt64, SHARED, sets), iteration % 2
        turn = variable("peer", ceil_divide(as_index(team.blocks), team.lanes))
        peer = turn * team.lanes + team.lane
        pairs = zip(publish.places, publish.values, strict=True)
        sends = tuple(Effect("send", (*mailbox, peer, place.attr, place.args[0], value)) for place, value in pairs)
        yield from loops([turn, *exchange.loops], guarded(less(peer, team.blocks), sends))
        expected_bytes = product(extents) * sum(place.dtype.itemsize for place in partials)
        yield Effect("receive", (*mailbox, iteration // 2, expected_bytes, team.is_first_thread))

    few = 1 if any(combiner.rebase for combiner, _ in totals) else FEW_PARTS // (2 if exchange.loops else 1)
    sharers = min(team.lanes, next_power_of_two(team.parts)) if team.parts > few else 1
    shuffle = _assign((state, _shuffled(combiner, state, replace(team, lanes=sharers))) for combiner, state in totals)
    turn = variable("part", ceil_divide(as_index(team.parts), sharers))
    part = turn * sharers + team.lane % sharers
    start = _assign((state, combiner.identity(x.dtype for x in state)) for combiner, state in totals)
    gather = _assign(
        (state, combiner.join(state, tuple(cast(slot(x, part), x.dtype) for x in state))) for combiner, state in totals
    )
    collect = (start, *loops([turn], guarded(less(part, team.parts), (gather,))), *[shuffle] * (sharers > 1))
    yield from guarded(less(team.part, 1) if exchange.stage.leader_only else TRUE, loops(exchange.loops, collect))
