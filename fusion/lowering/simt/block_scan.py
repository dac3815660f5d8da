"""Lowers each `BlockScan`: serially in each thread, by shuffles in each warp, and through shared memory across warps.

A thread holds a few adjacent *items*. The items of a group's threads, side by side, form a *stripe*, and a chunk of a
row is one stripe or several. An exclusive prefix is always combined from earlier values. It is never found by
subtracting an element from its inclusive prefix, as that would turn an infinity into NaN.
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
from fusion.lowering.simt.loops import compute_at_depth
from fusion.lowering.simt.thread_groups import ThreadGroup, thread_group
from fusion.scheduler.schedule.buffers import LOCAL, SHARED, Buffer, MemoryType, load
from fusion.scheduler.schedule.computes import Combiner


@dataclass(frozen=True)
class _Chunk:
    """The loop indices over a thread's elements of one chunk. Where there is no such loop, the index is zero."""

    item: Scalar
    """Runs over the adjacent elements that the thread has in one stripe."""
    stripe: Scalar
    """Runs over the stripes of the chunk."""
    rows: tuple[Scalar, ...]
    """Run over the independent scans that the thread takes part in."""
    parity: Scalar
    """Selects one of two buffers in shared memory. With double buffering, one barrier for each chunk is enough."""
    group: ThreadGroup


def lower_block_scans(kernel: Kernel) -> Kernel:
    def visit(statement: Statement, enclosing: tuple[Scalar, ...]) -> Iterable[Statement]:
        if not isinstance(statement, BlockScan):
            return (statement,)
        chunk = _chunk(statement, kernel, enclosing)
        scans = [_Scan(chunk, combiner, *state) for combiner, state in statement.scans]
        return itertools.chain(
            *(scan.within_warps() for scan in scans),
            [BARRIER] * (chunk.group.partials > 1),
            *(scan.across_warps() for scan in scans),
        )

    return replace(kernel, body=rewrite_in_loops(kernel.body, visit))


def _chunk(scan: BlockScan, kernel: Kernel, enclosing: tuple[Scalar, ...]) -> _Chunk:
    stage = scan.stage
    own = [loop.axis for loop in stage.nest.own_loops[compute_at_depth(stage) :]]
    finest = [axis for axis in stage.nest.axes if axis in stage.scanned][-1]
    (stripe,) = [axis.index for axis in own if axis in stage.scanned and axis != finest] or [ZERO]
    rows = tuple(axis.index for axis in own if axis not in stage.scanned)
    parity = flatten(enclosing, [index.args[0] for index in enclosing]) % 2
    return _Chunk(
        finest.index if finest in own else ZERO, stripe, rows, parity, thread_group(stage, stage.scanned, kernel)
    )


def _extent(index: Scalar) -> Scalar:
    return ONE if index is ZERO else index.args[0]


def _set(place: Scalar, value: Scalar) -> Block:
    return (Assign((place,), (value,)),)


class _Scan:
    """The statements that scan `element` over one chunk, in place, and add the chunk's total to `carry`."""

    def __init__(self, chunk: _Chunk, combiner: Combiner, element: Scalar, carry: Scalar) -> None:
        self.chunk, self.combiner, self.element, self.carry = chunk, combiner, element, carry
        self.each_total = (*chunk.rows, chunk.stripe)
        """The indices of the loops in which each iteration has a total of its own items."""
        self.in_warp = self._place("in_warp", LOCAL, [(index, _extent(index)) for index in self.each_total])
        """The inclusive scan, over the warp's lanes, of each thread's total."""

    def within_warps(self) -> Iterator[Statement]:
        """Scans each thread's items, then the threads' totals in each warp, and publishes each warp's total."""
        item, group = self.chunk.item, self.chunk.group
        yield Declare(self.in_warp.attr)
        body: Block = ()
        if item is not ZERO:
            earlier = variable("item", _extent(item) - 1)
            body += loops(
                [earlier], _set(self._at(earlier + 1), self._combine(self._at(earlier), self._at(earlier + 1)))
            )
        total = self._at(_extent(item) - 1)
        if group.lanes > 1:
            how = (*self.combiner.ops, group.lanes, group.lane_stride)
            total = node("warp_scan", (total, group.thread), total.dtype, how)
        yield from loops(self.each_total, body + _set(self.in_warp, total))
        if group.partials > 1:
            publish = loops(self.each_total, _set(self._slot(group.partial), self.in_warp))
            # The last lane has the warp's total.
            yield from guarded(less(group.lanes - 2, group.lane), publish)

    def across_warps(self) -> Iterator[Statement]:
        """Adds to each item all that precedes its thread: earlier lanes, warps and stripes, and the carry.

        A chunk is summed by itself before it is added to the carry, so that a long sum is rounded less often.
        """
        chunk, group = self.chunk, self.chunk.group
        so_far, before = (self._place(stem, LOCAL, []) for stem in ("so_far", "before"))
        body = _set(before, so_far)
        if group.partials > 1:
            partial = variable("part", group.partials)
            advance = _set(so_far, self._combine(so_far, self._slot(partial)))
            body += loops(
                [partial], advance + _set(before, apply("where", less(partial, group.partial), so_far, before))
            )
        else:
            body += _set(so_far, self._combine(so_far, self._from_lane(as_index(group.lanes - 1))))
        if group.lanes > 1:
            with_lanes = self._combine(before, self._from_lane(group.lane - 1))
            body += _set(before, apply("where", less(0, group.lane), with_lanes, before))
        body += _set(before, self._combine(self.carry, before))
        body += loops([chunk.item], _set(self.element, self._combine(before, self.element)))

        start = _set(so_far, *self.combiner.identity([so_far.dtype]))
        finish = _set(self.carry, self._combine(self.carry, so_far))
        yield from (Declare(so_far.attr), Declare(before.attr))
        yield from loops(chunk.rows, start + loops([chunk.stripe], body) + finish)

    def _combine(self, earlier: Scalar, later: Scalar) -> Scalar:
        return self.combiner.combine((earlier,), (later,))[0]

    def _at(self, position: Scalar) -> Scalar:
        """The thread's item at `position`."""
        return self.element if self.chunk.item is ZERO else substitute(self.element, {self.chunk.item: position})

    def _from_lane(self, lane: Scalar) -> Scalar:
        """The value of `in_warp` in another of the group's lanes."""
        group, value = self.chunk.group, self.in_warp
        source = group.thread + (lane - group.lane) * group.lane_stride
        return node("shuffle", (value, source), value.dtype) if group.lanes > 1 else value

    def _slot(self, partial: Scalar) -> Scalar:
        """The element of shared memory that holds the total of the group's warp number `partial`."""
        parity, group = self.chunk.parity, self.chunk.group
        totals = ((index, _extent(index)) for index in self.each_total)
        threads = (partial, as_index(group.partials)), (group.index, as_index(group.count))
        return self._place("parts", SHARED, [(parity, ONE if parity is ZERO else as_index(2)), *totals, *threads])

    def _place(self, stem: str, memory: MemoryType, dims: list[tuple[Scalar, Scalar]]) -> Scalar:
        """An element of a buffer of this scan's own. Each dim is a position and an extent."""
        extents = [extent for _, extent in dims]
        buffer = Buffer(f"{stem}_{self.element.attr.name}", self.element.dtype, memory, product(extents))
        return load(buffer, flatten([position for position, _ in dims], extents))
