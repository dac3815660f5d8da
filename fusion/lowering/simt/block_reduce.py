"""Spells out reductions across threads: shuffles within a warp, then shared memory within a block or a cluster.

No thread is ever branched around an exchange. One that has no element takes part with the identity.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fusion.ir.arithmetic import cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, flatten, less, product
from fusion.ir.scalar import TRUE, Scalar, as_index, node, variable
from fusion.lowering.simt.kernel import (
    BARRIER,
    Assign,
    Block,
    BlockReduce,
    Effect,
    Kernel,
    Statement,
    guarded,
    loops,
    rewrite_in_loops,
    statements,
)
from fusion.lowering.simt.thread_groups import Team, find_team, is_first_thread
from fusion.scheduler.access import next_power_of_two
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load
from fusion.scheduler.schedule.computes import Combiner, Scalars

FEW_PARTS = 8
"""Up to this many partial results, each thread adds them all. If more, or online ones, lanes share them.

A thread with several results has registers for half as many.
"""


def lower_block_reductions(kernel: Kernel) -> Kernel:
    numbers = itertools.count()

    def visit(statement: Statement, enclosing: tuple[Scalar, ...]) -> Iterable[Statement]:
        if not isinstance(statement, BlockReduce):
            return (statement,)
        team = find_team(statement.stage, statement.stage.reduced, kernel)
        return _exchange(statement, team, next(numbers), enclosing)

    return _open_mailboxes(replace(kernel, body=rewrite_in_loops(kernel.body, visit)))


def _open_mailboxes(kernel: Kernel) -> Kernel:
    """A block may send to another only once that one has opened its mailboxes. The first loads hide the wait."""

    def mailboxes(block: Block) -> list[Buffer]:
        sends = (each for each in statements(block) if isinstance(each, Effect) and each.function == "receive")
        return [boxes for each in sends if isinstance(boxes := each.arguments[0], Buffer)]

    if not (all_boxes := mailboxes(kernel.body)):
        return kernel
    opening = (Effect("open_mailbox", (boxes, as_index(box))) for boxes in all_boxes for box in range(boxes.size.value))
    first = next(number for number, each in enumerate(kernel.body) if _sends(each))
    start = (*guarded(is_first_thread(kernel), tuple(opening)), Effect("cluster_arrive_relaxed"))
    return replace(kernel, body=(*start, *kernel.body[:first], Effect("cluster_wait"), *kernel.body[first:]))


def _sends(statement: Statement) -> bool:
    return any(isinstance(each, Effect) and each.function == "send" for each in statements((statement,)))


def _assign(pairs: Iterator[tuple[Scalars, Scalars]]) -> Assign:
    places, values = zip(*pairs, strict=True)
    return Assign(sum(places, ()), sum(values, ()))


def _shuffled(combiner: Combiner, state: Scalars, team: Team) -> Scalars:
    def across_lanes(name: str, x: Scalar) -> Scalar:
        return node("warp_reduce", (x,), x.dtype, (name, team.lanes, team.stride))

    joined = tuple(map(across_lanes, combiner.ops, state))
    if combiner.rebase is None:
        return joined
    return *joined[:-1], across_lanes(combiner.ops[-1], combiner.rebase(state, joined[:-1]))


def _exchange(exchange: BlockReduce, team: Team, number: int, enclosing: tuple[Scalar, ...]) -> Iterator[Statement]:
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
        dtype = DataType.Int32 if x.dtype.itemsize == 1 else x.dtype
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
        (state, combiner.combine(state, tuple(cast(slot(x, part), x.dtype) for x in state)))
        for combiner, state in totals
    )
    collect = (start, *loops([turn], guarded(less(part, team.parts), (gather,))), *[shuffle] * (sharers > 1))
    yield from guarded(less(team.part, 1) if exchange.stage.leader_only else TRUE, loops(exchange.loops, collect))
