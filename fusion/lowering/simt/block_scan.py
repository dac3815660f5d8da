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
from fusion.scheduler.schedule.computes import Combiner, OrderedCombiner, Scalars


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
        scans = [_Scan(chunk, combiner, state) for combiner, state in statement.scans]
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


def _set(places: Scalars, values: Scalars) -> Block:
    return (Assign(places, values),)


def _set_if(test: Scalar, places: Scalars, values: Scalars) -> Block:
    """Selects instead of branching, as the values may hold shuffles."""
    return _set(places, tuple(apply("where", test, new, old) for new, old in zip(values, places, strict=True)))


class _Scan:
    """The statements that scan `element` over one chunk, in place, and add the chunk's total to `carry`.

    Each value is a tuple of components. The earlier of two values is always the combiner's first operand.
    """

    def __init__(self, chunk: _Chunk, combiner: Combiner, state: Scalars) -> None:
        self.chunk, self.combiner, self.combine = chunk, combiner, combiner.combine
        self.element, self.carry = state[: len(state) // 2], state[len(state) // 2 :]
        self.each_total = (*chunk.rows, chunk.stripe)
        """The indices of the loops in which each iteration has a total of its own items."""
        self.in_warp = self._place("in_warp", LOCAL, [(index, _extent(index)) for index in self.each_total])
        """The inclusive scan, over the warp's lanes, of each thread's total."""

    def within_warps(self) -> Iterator[Statement]:
        """Scans each thread's items, then the threads' totals in each warp, and publishes each warp's total."""
        item, group = self.chunk.item, self.chunk.group
        yield from (Declare(x.attr) for x in self.in_warp)
        body: Block = ()
        if item is not ZERO:
            earlier = variable("item", _extent(item) - 1)
            body += loops(
                [earlier], _set(self._at(earlier + 1), self.combine(self._at(earlier), self._at(earlier + 1)))
            )
        yield from loops(self.each_total, (*body, *self._across_lanes(self._at(_extent(item) - 1))))
        if group.partials > 1:
            publish = loops(self.each_total, _set(self._slot(group.partial), self.in_warp))
            # The last lane has the warp's total.
            yield from guarded(less(group.lanes - 2, group.lane), publish)

    def _across_lanes(self, total: Scalars) -> Iterator[Statement]:
        """Scans the threads' totals into `in_warp`. The prelude has a function for each row of `REDUCTIONS`."""
        group = self.chunk.group
        if group.lanes > 1 and not isinstance(self.combiner, OrderedCombiner):
            how = (*self.combiner.ops, group.lanes, group.lane_stride)
            yield from _set(self.in_warp, tuple(node("warp_scan", (x, group.thread), x.dtype, how) for x in total))
            return
        yield from _set(self.in_warp, total)
        for distance in (2**step for step in range(group.lanes.bit_length() - 1)):
            combined = self.combine(self._from_lane(group.lane - distance), self.in_warp)
            yield from _set_if(less(distance - 1, group.lane), self.in_warp, combined)

    def across_warps(self) -> Iterator[Statement]:
        """Adds to each item all that precedes its thread: earlier lanes, warps and stripes, and the carry.

        A chunk is summed by itself before it is added to the carry, so that a long sum is rounded less often.
        """
        chunk, group = self.chunk, self.chunk.group
        so_far, before = (self._place(stem, LOCAL, []) for stem in ("so_far", "before"))
        body = _set(before, so_far)
        if group.partials > 1:
            partial = variable("part", group.partials)
            advance = _set(so_far, self.combine(so_far, self._slot(partial)))
            body += loops([partial], advance + _set_if(less(partial, group.partial), before, so_far))
        else:
            body += _set(so_far, self.combine(so_far, self._from_lane(as_index(group.lanes - 1))))
        if group.lanes > 1:
            body += _set_if(less(0, group.lane), before, self.combine(before, self._from_lane(group.lane - 1)))
        body += _set(before, self.combine(self.carry, before))
        body += loops([chunk.item], _set(self.element, self.combine(before, self.element)))

        start = _set(so_far, self.combiner.identity(x.dtype for x in so_far))
        finish = _set(self.carry, self.combine(self.carry, so_far))
        yield from (Declare(x.attr) for x in (*so_far, *before))
        yield from loops(chunk.rows, start + loops([chunk.stripe], body) + finish)

    def _at(self, position: Scalar) -> Scalars:
        """The thread's item at `position`."""
        item = self.chunk.item
        return self.element if item is ZERO else tuple(substitute(x, {item: position}) for x in self.element)

    def _from_lane(self, lane: Scalar) -> Scalars:
        """The value of `in_warp` in another of the group's lanes."""
        group = self.chunk.group
        source = group.thread + (lane - group.lane) * group.lane_stride
        return tuple(node("shuffle", (x, source), x.dtype) for x in self.in_warp) if group.lanes > 1 else self.in_warp

    def _slot(self, partial: Scalar) -> Scalars:
        """The place in shared memory that holds the total of the group's warp number `partial`."""
        parity, group = self.chunk.parity, self.chunk.group
        totals = ((index, _extent(index)) for index in self.each_total)
        threads = (partial, as_index(group.partials)), (group.index, as_index(group.count))
        return self._place("parts", SHARED, [(parity, ONE if parity is ZERO else as_index(2)), *totals, *threads])

    def _place(self, stem: str, memory: MemoryType, dims: list[tuple[Scalar, Scalar]]) -> Scalars:
        """For each component, an element of a buffer of this scan's own. Each dim is a position and an extent."""
        extents = [extent for _, extent in dims]
        offset = flatten([position for position, _ in dims], extents)
        buffers = (Buffer(f"{stem}_{x.attr.name}", x.dtype, memory, product(extents)) for x in self.element)
        return tuple(load(buffer, offset) for buffer in buffers)
