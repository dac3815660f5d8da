"""A tile scheduler that gives each cluster one run of consecutive tiles, out of groups that only the device can count.

The tiles of all groups form one sequence: group after group, and in a group down each column of tiles in turn. Each
cluster takes an equal part of it. So clusters end together, seldom change their columns, and never visit a group that
has none of their tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fusion.ir.arithmetic import all_of, apply
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, less, maximum, minimum
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, node, variable
from fusion.lowering.simt.kernel import BARRIER
from fusion.lowering.tile.cta import Cta, warp_uniform
from fusion.lowering.tile.grouped_schedulers import MGroupedScheduler, bind_span
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile, evaluate_at
from fusion.scheduler.contraction import Groups
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load
from fusion.scheduler.schedule.computes import Rewrite


class _Rows(NamedTuple):
    """The rows of tiles that one group has in a sequence."""

    first: Scalar
    height: Scalar
    gap_start: Scalar = ZERO
    gap: Scalar = ZERO
    """The number of rows from `gap_start` that it leaves out."""

    def past_gap(self, row: Scalar) -> Scalar:
        return row if self.gap is ZERO else apply("where", less(row, self.gap_start), row, row + self.gap)


class _Share:
    """One cluster's part of a sequence. Its tiles are `start` to `end`, counted from the first of `first_group`."""

    def __init__(self, name: str, rows: Callable[[Scalar], _Rows], groups: Scalar, most_tiles: Scalar) -> None:
        self.name, self.rows = name, rows
        self.first_group, self.groups = (variable(f"{name}_{x}", groups + 1) for x in ("first_group", "groups"))
        self.start, self.end = (variable(f"{name}_{x}", most_tiles + 1) for x in ("start", "end"))


class EvenShareScheduler(MGroupedScheduler):
    """Tiles that are skipped form a second sequence, which `padding_tiles` shares out in the same way."""

    def __init__(self, grid: TileGrid, groups: Groups, *, skips_padding_tiles: bool, least_k_tiles: int) -> None:
        super().__init__(grid, groups, skips_padding_tiles=skips_padding_tiles, least_k_tiles=least_k_tiles)
        self._multiplied = _Share("share", self._multiplied_rows, grid.batch.extent, self.count)
        self._padding = _Share("padding", self._padding_rows, grid.batch.extent, self.count)

    def prepare(self, cta: Cta) -> None:
        for share in (self._multiplied, self._padding)[: 1 + self._skips]:
            self._locate(cta, share)

    def tiles(
        self, cta: Cta, consumer: Scalar | None = None, on_skip: Callable[[WorkTile], None] | None = None
    ) -> Iterator[WorkTile]:
        assert self.grid.tiles_in_flight == 1
        # A tile may be so short that recomputing its bounds would be much of a consumer's work.
        for tile in self._tiles_of(cta, self._multiplied, _same if consumer is None else warp_uniform):
            yield tile if self._skips else self._shortened(cta, tile)

    def padding_tiles(self, cta: Cta) -> Iterator[WorkTile]:
        return self._tiles_of(cta, self._padding, _same)

    def _locate(self, cta: Cta, share: _Share) -> None:
        """Each thread counts the tiles of a few groups. A block scan then shows where the share starts and ends."""
        groups, threads = self.grid.batch.extent, cta.warps * WARP
        each, own = ceil_divide(groups, threads), cta.counter(f"{share.name}_tiles")
        for number in cta.loop("number", each):
            with cta.when(less(cta.thread * each + number, groups)):
                group = cta.let("group", cta.thread * each + number, groups)
                cta.assign(own, own + share.rows(group).height * self.n_tiles)
        before, total = _block_scan(cta, share.name, own, self.count + 1)

        def start_of(cluster: Scalar) -> Scalar:
            return total // self.stride * cluster + minimum(cluster, total % self.stride)

        found = Buffer(f"{share.name}_found", DataType.Index, SHARED, as_index(4))
        first, tiles_before_first, last, _ = places = [load(found, as_index(at)) for at in range(4)]
        start, end = start_of(self.cluster), start_of(self.cluster + 1)
        for position, (thread, tiles) in zip((start, end), (places[:2], places[2:]), strict=True):
            is_not_past = apply("logical_or", less(position, before + own), less(threads - 2, cta.thread))
            with cta.when(all_of((less(before, position + 1), is_not_past))):
                cta.assign(thread, cta.thread)
                cta.assign(tiles, before)
        cta.emit(BARRIER)
        cta.bind(share.first_group, warp_uniform(minimum(first * each, groups)))
        cta.bind(share.groups, warp_uniform(minimum((last + 1) * each, groups)) - share.first_group)
        cta.bind(share.start, warp_uniform(start - tiles_before_first))
        cta.bind(share.end, warp_uniform(end - tiles_before_first))

    def _tiles_of(self, cta: Cta, share: _Share, held: Rewrite) -> Iterator[WorkTile]:
        grid, most, passed = self.grid, self.count + 1, cta.counter("passed")
        for visit in cta.loop("visit", share.groups):
            group = cta.let("batch", share.first_group + visit, grid.batch.extent)
            stored = self._stored_rows(cta, group, bind_span(cta, grid, grid.m, self._groups.map(held), group))
            rows = share.rows(group)
            height = cta.let("height", rows.height, self.m_tiles + 1)
            low = cta.let("low", maximum(share.start - passed, ZERO), most)
            high = cta.let("high", maximum(minimum(share.end - passed, height * self.n_tiles), low), most)
            cta.assign(passed, passed + height * self.n_tiles)
            with cta.when(less(low, high)):
                for n_tile, top, bottom in self._columns(cta, low, high, height):
                    first = cta.let("first_m_tile", held(rows.first + top), self.m_tiles)
                    for below in cta.loop("below", cta.let("m_count", held(bottom - top), self.m_tiles + 1)):
                        tile = self._tile(cta.let("m_tile", rows.past_gap(first + below), self.m_tiles), n_tile)
                        yield replace(self._in_group(tile, group, stored), has_new_columns=less(below, 1))

    def _columns(self, cta: Cta, low: Scalar, high: Scalar, height: Scalar) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
        """Each column that has some of the tiles from `low` to `high`, with the range of those within the column."""
        if self.n_tiles is ONE:
            yield ZERO, low, high
            return
        first = cta.let("first_n_tile", low // maximum(height, ONE), self.n_tiles)
        count = cta.let("n_count", ceil_divide(high, maximum(height, ONE)) - first, self.n_tiles + 1)
        for across in cta.loop("across", count):
            n_tile = cta.let("n_tile", first + across, self.n_tiles)
            top = cta.let("top", maximum(low - n_tile * height, ZERO), self.m_tiles)
            yield n_tile, top, minimum(high - n_tile * height, height)

    def _multiplied_rows(self, group: Scalar) -> _Rows:
        first, count, _ = self._in_tiles(group)
        return _Rows(first, count)

    def _padding_rows(self, group: Scalar) -> _Rows:
        first, count, stored = self._in_tiles(group)
        return _Rows(ZERO, stored - count, gap_start=first, gap=count)

    def _in_tiles(self, group: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """A group's first row of tiles that is multiplied, the number of those, and the number that it stores."""
        bounds, rows = (*self._groups.span, *self._groups.stored_rows), self.grid.cluster_rows
        start, end, row_start, row_end = (evaluate_at(each, {self.grid.batch: group}) for each in bounds)
        stored = ceil_divide(maximum(row_end - row_start, ZERO), rows)
        if not self._skips:
            return ZERO, stored, stored
        first = maximum(start - row_start, ZERO) // rows
        last = minimum(ceil_divide(maximum(end - row_start, ZERO), rows), stored)
        return first, maximum(last - first, ZERO), stored


def _same(x: Scalar) -> Scalar:
    return x


def _block_scan(cta: Cta, name: str, own: Scalar, extent: Scalar) -> tuple[Scalar, Scalar]:
    """The sum of `own` over the earlier threads of the CTA, and its sum over all of them."""
    over_warp, warp = ("sum", WARP, 1), cta.thread // WARP
    totals = Buffer(f"{name}_warp_totals", own.dtype, SHARED, as_index(cta.warps))
    in_warp = cta.let(f"{name}_in_warp", node("warp_scan", (own, cta.thread), own.dtype, over_warp), extent)
    with cta.when(less(WARP - 2, cta.lane)):
        cta.assign(load(totals, warp), in_warp)
    cta.emit(BARRIER)
    earlier, total = (
        node("warp_reduce", (load(totals, cta.lane, less(cta.lane, warps)),), own.dtype, over_warp)
        for warps in (warp, cta.warps)
    )
    return cta.let(f"{name}_before", earlier + in_warp - own, extent), cta.let(f"{name}_total", total, extent)
