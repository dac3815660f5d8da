"""Spells out reductions across threads: shuffles within a warp, then shared memory within a block or a cluster.

No thread is ever branched around an exchange. One that has no element takes part with the identity.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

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
from fusion.scheduler.device import WARP
from fusion.scheduler.nest import THREADS, ParallelType
from fusion.scheduler.schedule import SHARED, Buffer, Combiner, State, load

CLUSTER_BARRIER = (Effect("cluster_arrive"), Effect("cluster_wait"))
FEW_PARTS = 4
"""Up to this many partial results, each thread reads them all. Beyond it, lanes share them and shuffle again."""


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


def lower_exchanges(kernel: Kernel) -> Kernel:
    numbers = itertools.count()

    def visit(block: Block, enclosing: tuple[For, ...]) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, Exchange):
                yield from _exchange(statement, _team(statement, kernel), next(numbers), enclosing)
            else:
                inside = (*enclosing, statement) if isinstance(statement, For) else enclosing
                yield with_blocks(statement, lambda inner, inside=inside: tuple(visit(inner, inside)))  # type: ignore[misc]

    body = list(visit(kernel.body, ()))
    # A block may write to another's memory only once that one has started. The wait hides behind the first loads.
    first = next((number for number, each in enumerate(body) if any(map(_is_remote, statements((each,))))), None)
    if first is not None:
        body.insert(first, Effect("cluster_wait"))
        body.insert(0, Effect("cluster_arrive_relaxed"))
    return replace(kernel, body=tuple(body))


def _is_remote(statement: Statement) -> bool:
    return isinstance(statement, Effect) and statement.function == "store_remote"


def _team(exchange: Exchange, kernel: Kernel) -> _Team:
    stage = exchange.stage
    reduced = {loop.binding for loop in stage.nest.loops if loop.axis in stage.reduced}
    size = {dimension: int(kernel.extent(dimension).value) for dimension in (*THREADS, ParallelType.cluster)}
    index = {dimension: kernel.launch.get(dimension, ZERO) for dimension in size}
    lanes, stride, lane = 1, 1, ZERO
    whole_warps = product(map(kernel.extent, THREADS)).value % WARP == 0
    for dimension in THREADS:
        if dimension in reduced and size[dimension] > 1:
            span = size[dimension] * stride
            if whole_warps and WARP % stride == 0 and (WARP % span == 0 or span % WARP == 0):
                lanes = min(size[dimension], WARP // stride)
                lane, index[dimension] = index[dimension] % lanes, index[dimension] // lanes
                size[dimension] //= lanes
            break
        stride *= size[dimension]

    def linear(dimensions: list[ParallelType]) -> tuple[Scalar, int]:
        extents = [as_index(size[dimension]) for dimension in reversed(dimensions)]
        return flatten([index[dimension] for dimension in reversed(dimensions)], extents), product(extents).value

    part, parts = linear([dimension for dimension in size if dimension in reduced])
    team, teams = linear([dimension for dimension in THREADS if dimension not in reduced])
    return _Team(
        lanes,
        stride,
        lane,
        part,
        parts,
        team,
        teams,
        size[ParallelType.cluster] if ParallelType.cluster in reduced else 1,
    )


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


def _exchange(exchange: Exchange, team: _Team, number: int, enclosing: tuple[For, ...]) -> Iterator[Statement]:
    totals = exchange.accumulators
    shuffle = (
        (_assign((state, _shuffled(combiner, state, team)) for combiner, state in totals),) if team.lanes > 1 else ()
    )
    if shuffle:
        yield from loops(exchange.loops, shuffle)
    if team.parts == 1:
        return

    # Iterations of a loop take turns with two sets of slots, so that one barrier an iteration is enough.
    iteration = flatten([loop.index for loop in enclosing], [loop.index.args[0] for loop in enclosing])
    indices = (iteration % 2, *exchange.loops)
    extents = [
        as_index(2 if enclosing else 1),
        *(index.args[0] for index in exchange.loops),
        as_index(team.parts),
        as_index(team.teams),
    ]

    def slots(state: State, part: Scalar) -> State:
        buffers = (Buffer(f"parts{number}_{x.attr.name}", x.dtype, SHARED, product(extents)) for x in state)
        return tuple(load(buffer, flatten((*indices, part, team.team), extents)) for buffer in buffers)

    publish = _assign((slots(state, team.part), state) for _, state in totals)
    if team.blocks == 1:
        yield from guarded(less(team.lane, 1), loops(exchange.loops, (publish,)))
        yield BARRIER
    else:
        turn = variable("peer", ceil_divide(as_index(team.blocks), team.lanes))
        peer = turn * team.lanes + team.lane
        pairs = zip(publish.places, publish.values, strict=True)
        sends = tuple(Effect("store_remote", (slot.attr, slot.args[0], peer, value)) for slot, value in pairs)
        yield from loops([turn, *exchange.loops], guarded(less(peer, team.blocks), sends))
        yield from CLUSTER_BARRIER

    sharers = team.lanes if team.parts > FEW_PARTS else 1
    turn = variable("part", ceil_divide(as_index(team.parts), sharers))
    part = turn * sharers + team.lane % sharers
    start = _assign((state, combiner.identity(x.dtype for x in state)) for combiner, state in totals)
    gather = _assign((state, combiner.join(state, slots(state, part))) for combiner, state in totals)
    collect = (start, *loops([turn], guarded(less(part, team.parts), (gather,))), *(shuffle if sharers > 1 else ()))
    yield from guarded(less(team.part, 1) if exchange.stage.leader_only else TRUE, loops(exchange.loops, collect))
