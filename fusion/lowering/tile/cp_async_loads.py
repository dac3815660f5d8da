"""Loads a whole tile into shared memory by `cp.async`, with all the CTA's threads, to where TMA would put it.

A *line* is a row of the tile if that is K-major, and otherwise a column. Adjacent lanes copy adjacent vectors of a
line, and the threads together take several lines in each *lap*.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fusion.ir.arithmetic import all_of, apply
from fusion.ir.index import add, is_multiple, less, maximum, minimum
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index, constant
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.lowering.tile.work_tiles import evaluate_at
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import Buffer, load
from fusion.scheduler.schedule.intrinsics import bounded
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import SWIZZLE_BYTES, TmaView


class _Shares(NamedTuple):
    """How the threads divide a tile of `lines` lines, each of `length` elements."""

    thread: Scalar
    lines: int
    length: int
    vector: int
    lanes: int
    """The threads that share a line."""
    lines_per_lap: int

    @staticmethod
    def of(cta: Cta, tile: SharedTile) -> _Shares:
        lines, length = (tile.columns, tile.rows) if tile.swizzle_rows else (tile.rows, tile.columns)
        threads, vector = cta.warps * WARP, VECTOR_BYTES // tile.dtype.itemsize
        lanes = math.gcd(length // vector, threads, max(SWIZZLE_BYTES // VECTOR_BYTES, threads // lines))
        return _Shares(cta.thread, lines, length, vector, lanes, threads // lanes)

    @property
    def laps(self) -> int:
        return ceil_div(self.lines, self.lines_per_lap)

    def line(self, lap: Scalar) -> Scalar:
        return lap * self.lines_per_lap + self.thread // self.lanes

    def in_line(self, piece: Scalar) -> Scalar:
        return (piece * self.lanes + self.thread % self.lanes) * self.vector


@dataclass(frozen=True)
class CpAsyncLoader:
    """The copies of one tensor's tiles, whose rows lie along `row_axis` and whose columns along `column_axis`.

    What lies past the end of either axis is not read, and is zero in the tile.
    """

    cta: Cta
    view: TmaView
    row_axis: Axis
    column_axis: Axis
    spans: Mapping[Axis, tuple[Scalar, Scalar]] = field(default_factory=dict)
    """The start and the end of the positions to read, where that is less than a whole axis, as for a group."""
    entries: Buffer | None = None
    """The page or the gathered row for each of the thread's lines, if `looked_up` has read them."""

    def within(self, axis: Axis, start: Scalar, end: Scalar) -> CpAsyncLoader:
        """The same loader, with zeros outside this part of an axis. Along lines, `start` must be that of a vector."""
        return replace(self, spans={**self.spans, axis: (start, end)})

    @property
    def line_axis(self) -> Axis:
        """The axis that numbers the lines. A table of pages or of gathered rows lies along it."""
        return self.column_axis if self.view.inner == self.row_axis else self.row_axis

    def looked_up(self, target: SharedTile, origin: Mapping[Axis, Scalar]) -> CpAsyncLoader:
        """Reads the view's table, if it has one, for all loads of tiles that have the lines of the one at `origin`.

        A loader that has entries already overwrites them.
        """
        cta, view, axis, shares = self.cta, self.view, self.line_axis, _Shares.of(self.cta, target)
        table = view.pages.number if view.pages else view.gathered.position if view.gathered else None
        if table is None:
            return self
        entries = self.entries or cta.declare("entries", table.dtype, shares.laps)
        start, end = self._span(axis)
        with cta.when(less(start, end) if axis in self.spans else TRUE):
            for lap in cta.unrolled("lap", shares.laps):
                line = maximum(minimum(origin[axis] + shares.line(lap), end - 1), start)
                cta.assign(load(entries, lap), evaluate_at(table, {**origin, axis: line}))
        return replace(self, entries=entries)

    def load(
        self,
        target: SharedTile,
        origin: Mapping[Axis, Scalar],
        *,
        is_live: Callable[[Scalar], Scalar] = lambda _: TRUE,
        part: tuple[int, int] = (0, 1),
    ) -> None:
        """Starts to copy the tile at `origin`. A line whose position fails `is_live` is not read, and is zero.

        With `part = (i, n)`, it starts only the i-th of n shares of the copies, to spread them among MMAs.
        """
        cta, inner, shares = self.cta, self.view.inner, _Shares.of(self.cta, target)
        entries = self.entries or self.looked_up(target, origin).entries
        pieces = shares.length // (shares.lanes * shares.vector)
        first, end = (ceil_div(shares.laps * pieces * each, part[1]) for each in (part[0], part[0] + 1))
        has_line = self._line_test(shares, origin)
        for copy in cta.unrolled("copy", end - first) if first < end else ():
            lap = (first + copy) // pieces
            line, in_line = shares.line(lap), shares.in_line((first + copy) % pieces)
            at = {**origin, self.line_axis: origin[self.line_axis] + line, inner: origin[inner] + in_line}
            offset, exists = self._source(at, load(entries, lap) if entries else None)
            tests: tuple[Scalar, ...] = (
                is_live(at[self.line_axis]),
                exists,
                has_line(lap),
                less(at[inner], self._span(inner)[1]),
            )
            tests += tuple(less(start - 1, at[axis]) for axis, (start, _) in self.spans.items() if start is not ZERO)
            place = target.vector_at(in_line, line) if target.swizzle_rows else target.vector_at(line, in_line)
            with cta.when(less(line, shares.lines)):
                self._copy(offset, all_of(tests), load(target.buffer, place), at[inner], shares.vector)

    def _copy(self, offset: Scalar, is_real: Scalar, place: Scalar, position: Scalar, vector: int) -> None:
        cta, view = self.cta, self.view
        _, end = self._span(view.inner)
        if is_multiple(end, vector):
            cta.copy(cta.atoms.cp_async_vector, load(view.buffer, offset, is_real), place)
        else:
            count = apply("where", is_real, minimum(end - position, as_index(vector)), ZERO)
            cta.copy(cta.atoms.cp_async_prefix, load(view.buffer, offset), place, count=count)

    def _span(self, axis: Axis) -> tuple[Scalar, Scalar]:
        return self.spans.get(axis, (ZERO, axis.extent))

    def _line_test(self, shares: _Shares, origin: Mapping[Axis, Scalar]) -> Callable[[Scalar], Scalar]:
        """Tests that a lap's line is before the end. All laps compare one register with constants, and not one each."""
        left = self._span(self.line_axis)[1] - origin[self.line_axis] - shares.line(ZERO)
        if less((shares.laps - 1) * shares.lines_per_lap, left) is TRUE:
            return lambda _: TRUE
        self.cta.assign(register := self.cta.counter("lines_left"), left)
        return lambda lap: less(lap * shares.lines_per_lap, register)

    def _source(self, at: Mapping[Axis, Scalar], entry: Scalar | None) -> tuple[Scalar, Scalar]:
        """The offset of the element `at`, and a test that fails if the table's `entry` stands for a row of zeros."""
        view, exists = self.view, TRUE
        if entry is not None and view.pages:
            at = {**at, view.outer: at[self.line_axis] % view.pages.size, view.pages.axis: entry}
        elif entry is not None:
            at = {**at, view.outer: bounded(entry, view.outer.extent)}
            exists = apply("ge", entry, constant(0, entry.dtype))
        return add(view.start, *(dim.digit(at[dim.axis]) * dim.stride for dim in view.dims)), exists
