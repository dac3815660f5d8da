"""Spells out the scan of a chunk that threads hold: serially in each, by shuffles in a warp, and in shared memory.

A thread holds a *run* of adjacent elements. The runs of a team's threads, side by side, are a *round*, and a chunk is
one round or several. What precedes an element is always joined from earlier values, and never found by taking its own
away, which would turn an infinity into NaN.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import apply, substitute
from fusion.ir.index import flatten, less, product
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, node, variable
from fusion.lowering.simt.kernel import (
    BARRIER,
    Assign,
    Block,
    BlockScan,
    Declare,
    Kernel,
    Statement,
    guarded,
    loops,
    rewrite_in_loops,
)
from fusion.lowering.simt.loops import shared_depth
from fusion.lowering.simt.thread_groups import Team, find_team
from fusion.scheduler.schedule.buffers import LOCAL, SHARED, Buffer, MemoryType, load
from fusion.scheduler.schedule.computes import Combiner


@dataclass(frozen=True)
class _Chunk:
    """The indices of the loops over a thread's elements. Where there is no such loop, the index is zero."""

    run: Scalar
    round: Scalar
    rows: tuple[Scalar, ...]
    turn: Scalar
    """Chunks take turns with two sets of shared slots, so that one barrier a chunk is enough."""
    team: Team


def lower_block_scans(kernel: Kernel) -> Kernel:
    def visit(statement: Statement, enclosing: tuple[Scalar, ...]) -> Iterable[Statement]:
        if not isinstance(statement, BlockScan):
            return (statement,)
        chunk = _chunk(statement, kernel, enclosing)
        scans = [_Scan(chunk, combiner, *state) for combiner, state in statement.scans]
        return itertools.chain(
            *(scan.within_warps() for scan in scans),
            [BARRIER] * (chunk.team.parts > 1),
            *(scan.across_warps() for scan in scans),
        )

    return replace(kernel, body=rewrite_in_loops(kernel.body, visit))


def _chunk(sweep: BlockScan, kernel: Kernel, enclosing: tuple[Scalar, ...]) -> _Chunk:
    stage = sweep.stage
    own = [loop.axis for loop in stage.nest.own_loops[shared_depth(stage) :]]
    finest = [axis for axis in stage.nest.axes if axis in stage.scanned][-1]
    (round_,) = [axis.index for axis in own if axis in stage.scanned and axis != finest] or [ZERO]
    rows = tuple(axis.index for axis in own if axis not in stage.scanned)
    turn = flatten(enclosing, [index.args[0] for index in enclosing]) % 2
    return _Chunk(finest.index if finest in own else ZERO, round_, rows, turn, find_team(stage, stage.scanned, kernel))


def _extent(index: Scalar) -> Scalar:
    return ONE if index is ZERO else index.args[0]


def _set(place: Scalar, value: Scalar) -> Block:
    return (Assign((place,), (value,)),)


class _Scan:
    def __init__(self, chunk: _Chunk, combiner: Combiner, element: Scalar, carry: Scalar) -> None:
        self.chunk, self.combiner, self.element, self.carry = chunk, combiner, element, carry
        self.each_run = (*chunk.rows, chunk.round)
        self.in_warp = self._place("in_warp", LOCAL, [(index, _extent(index)) for index in self.each_run])
        """The total of the thread's run and of those before it in its warp."""

    def within_warps(self) -> Iterator[Statement]:
        run, team = self.chunk.run, self.chunk.team
        yield Declare(self.in_warp.attr)
        body: Block = ()
        if run is not ZERO:
            step = variable("step", _extent(run) - 1)
            body += loops([step], _set(self._at(step + 1), self._join(self._at(step), self._at(step + 1))))
        total = self._at(_extent(run) - 1)
        if team.lanes > 1:
            how = (*self.combiner.ops, team.lanes, team.stride)
            total = node("warp_scan", (total, team.thread), total.dtype, how)
        yield from loops(self.each_run, body + _set(self.in_warp, total))
        if team.parts > 1:
            publish = loops(self.each_run, _set(self._slot(team.part), self.in_warp))
            yield from guarded(less(team.lanes - 2, team.lane), publish)

    def across_warps(self) -> Iterator[Statement]:
        """A chunk is totalled by itself before it joins the carry, so that a long sum is rounded seldom."""
        chunk, team = self.chunk, self.chunk.team
        so_far, before = (self._place(stem, LOCAL, []) for stem in ("so_far", "before"))
        body = _set(before, so_far)
        if team.parts > 1:
            part = variable("part", team.parts)
            advance = _set(so_far, self._join(so_far, self._slot(part)))
            body += loops([part], advance + _set(before, apply("where", less(part, team.part), so_far, before)))
        else:
            body += _set(so_far, self._join(so_far, self._from_lane(as_index(team.lanes - 1))))
        if team.lanes > 1:
            with_lanes = self._join(before, self._from_lane(team.lane - 1))
            body += _set(before, apply("where", less(0, team.lane), with_lanes, before))
        body += _set(before, self._join(self.carry, before))
        body += loops([chunk.run], _set(self.element, self._join(before, self.element)))

        start = _set(so_far, *self.combiner.identity([so_far.dtype]))
        finish = _set(self.carry, self._join(self.carry, so_far))
        yield from (Declare(so_far.attr), Declare(before.attr))
        yield from loops(chunk.rows, start + loops([chunk.round], body) + finish)

    def _join(self, earlier: Scalar, later: Scalar) -> Scalar:
        return self.combiner.combine((earlier,), (later,))[0]

    def _at(self, position: Scalar) -> Scalar:
        """The element at this position in its run."""
        return self.element if self.chunk.run is ZERO else substitute(self.element, {self.chunk.run: position})

    def _from_lane(self, lane: Scalar) -> Scalar:
        team, value = self.chunk.team, self.in_warp
        source = team.thread + (lane - team.lane) * team.stride
        return node("shuffle", (value, source), value.dtype) if team.lanes > 1 else value

    def _slot(self, part: Scalar) -> Scalar:
        """Where a warp leaves its total."""
        turn, team = self.chunk.turn, self.chunk.team
        runs = ((index, _extent(index)) for index in self.each_run)
        threads = (part, as_index(team.parts)), (team.team, as_index(team.teams))
        return self._place("parts", SHARED, [(turn, ONE if turn is ZERO else as_index(2)), *runs, *threads])

    def _place(self, stem: str, memory: MemoryType, dims: list[tuple[Scalar, Scalar]]) -> Scalar:
        """An element of a buffer of this scan's own. Each dim is a position and an extent."""
        extents = [extent for _, extent in dims]
        buffer = Buffer(f"{stem}_{self.element.attr.name}", self.element.dtype, memory, product(extents))
        return load(buffer, flatten([position for position, _ in dims], extents))
