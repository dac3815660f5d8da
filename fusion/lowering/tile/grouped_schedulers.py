"""Tile schedulers for grouped GEMMs, whose groups' bounds only the device knows. Each tile lies in one group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from fusion.ir.arithmetic import all_of, apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, less, maximum
from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar, as_index, constant
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.schedulers import TileScheduler
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile, evaluate_at
from fusion.scheduler.contraction import Groups, span_along
from fusion.scheduler.schedule.intrinsics import checked
from fusion.scheduler.schedule.nest import Axis


class RowIdScheduler(TileScheduler):
    """For one matrix in which each row names its group: DeepGEMM's contiguous layout. A tile takes its first row's."""

    def __init__(self, grid: TileGrid, groups: Groups) -> None:
        super().__init__(grid)
        self._groups = groups

    def _matrices(self) -> Scalar:
        return ONE

    def _in_batch(self, cta: Cta, tile: WorkTile, index: Scalar) -> WorkTile:
        grid = self.grid
        if self._groups.grouping.alignment % grid.cluster_rows == 0:
            return replace(tile, batch=self._group(cta, "batch", tile, ZERO))
        own, peer = self._group(cta, "batch", tile, grid.rank_m), self._group(cta, "peer_batch", tile, 1 - grid.rank_m)
        return replace(tile, batch=own, shares_b=apply("eq", own, peer) if own.variables else TRUE)

    def _group(self, cta: Cta, name: str, tile: WorkTile, rank_m: Scalar) -> Scalar:
        """The group of the tile of the CTA with this rank. A tile that starts with padding takes group 0."""
        grid, row = self.grid, tile.cluster_row + rank_m * self.grid.tile_m
        assert self._groups.row_group is not None
        row = apply("where", less(row, grid.m.extent), row, tile.cluster_row)
        named = tile.evaluate(self._groups.row_group, {grid.m: row})
        group = cast(apply("maximum", named, constant(0, named.dtype)), DataType.Int)
        return cta.let(name, checked(group, grid.batch.extent, TRUE), grid.batch.extent)


class _SpanScheduler(TileScheduler):
    """For groups with spans, whose tiles differ in number or in length.

    In ping-pong, each consumer therefore goes through all the CTA's tiles, and counts the k-tiles of the other's.
    """

    def __init__(self, grid: TileGrid, groups: Groups) -> None:
        super().__init__(grid)
        self._groups, self.common_k_tiles = groups, None

    def tiles(
        self, cta: Cta, consumer: Scalar | None = None, on_skip: Callable[[WorkTile], None] | None = None
    ) -> Iterator[WorkTile]:
        if consumer is None or self.grid.tiles_in_flight == 1:
            yield from self._all_tiles(cta, on_skip)
            return
        seen, before = cta.counter("tiles_seen"), cta.counter("skipped")
        for tile in self._all_tiles(cta, on_skip):
            with cta.when(apply("eq", seen % 2, consumer)):
                yield replace(tile, turn=seen // 2, k_tiles_before=before)
            cta.assign(before, tile.k_tiles)
            cta.assign(seen, seen + 1)

    def _all_tiles(self, cta: Cta, on_skip: Callable[[WorkTile], None] | None) -> Iterator[WorkTile]:
        return super().tiles(cta)


class KGroupedScheduler(_SpanScheduler):
    """For groups that each sum over their own span of K, into their own output, like experts' weight gradients.

    Where spans start anywhere, a group's k-tiles end with its span, and the first one may begin before it.
    """

    def _in_batch(self, cta: Cta, tile: WorkTile, index: Scalar) -> WorkTile:
        tile, tile_k = super()._in_batch(cta, tile, index), self.grid.tile_k
        start, end = bind_span(cta, self.grid, self.grid.k, self._groups, tile.batch)
        if self._groups.grouping.splits_k_tiles(tile_k):
            k_tiles = ceil_divide(maximum(end - start, ZERO), tile_k)
        else:
            k_tiles = apply("where", less(start, end), ceil_divide(end, tile_k) - start // tile_k, ZERO)
        return replace(
            tile,
            first_k_tile=start // tile_k,
            k_tiles=cta.let("k_tiles", k_tiles, self.k_tiles + 1),
            starts_group=less(index % (self.m_tiles * self.n_tiles), self.stride),
        )


class MGroupedScheduler(_SpanScheduler):
    """For groups that each have a span of rows. Their tiles are dealt out to the clusters as one sequence.

    Every cluster visits every group of its partition, reads the group's bounds, and computes its share of the tiles.
    A group may have to store rows outside its span. A tile of only such rows is skipped if `skips_padding_tiles`.
    Otherwise it is yielded with `least_k_tiles`, which is 1 if the epilogue needs something that comes with a k-tile.
    """

    def __init__(self, grid: TileGrid, groups: Groups, *, skips_padding_tiles: bool, least_k_tiles: int) -> None:
        super().__init__(grid, groups)
        self._skips, self._least_k_tiles = skips_padding_tiles, as_index(least_k_tiles)

    def _all_tiles(self, cta: Cta, on_skip: Callable[[WorkTile], None] | None) -> Iterator[WorkTile]:
        grid, stride = self.grid, self.stride // self.grid.partitions
        next_tile = cta.counter("next_tile")  # The cluster's first tile in the next group.
        cta.assign(next_tile, self.cluster // grid.partitions)
        for group in self._own_groups(cta):
            span = bind_span(cta, grid, grid.m, self._groups, group)
            row_start, row_end = stored = self._stored_rows(cta, group, span)
            m_tiles = ceil_divide(maximum(row_end - row_start, ZERO), grid.cluster_rows)
            m_tiles = cta.let("m_tiles", m_tiles, self.m_tiles + 1)
            first, count = cta.let("first_tile", next_tile, stride), self._tiles_in(m_tiles)
            waves = cta.let("waves", (count + stride - 1 - first) // stride, self.count + 1)
            for wave in cta.loop("wave", waves):
                for tile in self._rasterize(cta, cta.let("tile", first + wave * stride, self.count), m_tiles):
                    tile = self._in_group(tile, group, stored)
                    yield from self._unless_padding(cta, tile, on_skip) if self._skips else [self._shortened(cta, tile)]
            cta.assign(next_tile, first + waves * stride - count)

    def _own_groups(self, cta: Cta) -> Iterator[Scalar]:
        count, partitions = self.grid.batch.extent, self.grid.partitions
        if partitions == 1:
            yield from cta.loop("batch", count)
            return
        for visit in cta.loop("visit", ceil_divide(count, partitions)):
            group = visit * partitions + self.cluster % partitions
            with cta.when(less(group, count)):
                yield cta.let("batch", group, count)

    def _stored_rows(self, cta: Cta, group: Scalar, span: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        rows, bounds = self.grid.m.extent, self._groups.stored_rows
        if bounds == (ZERO, rows):
            return ZERO, rows
        if bounds == self._groups.span:
            return span
        start, end = (evaluate_at(each, {self.grid.batch: group}) for each in bounds)
        return cta.let("row_start", start, rows + 1), cta.let("row_end", end, rows + 1)

    def _in_group(self, tile: WorkTile, group: Scalar, stored_rows: tuple[Scalar, Scalar]) -> WorkTile:
        """Moves a tile, whose rows count from the first that its group stores, to its place."""
        (row_start, row_end), alignment = stored_rows, self._groups.grouping.alignment
        top = row_start + tile.cluster_row
        return replace(tile, batch=group, cluster_row=top, row_end=row_end, row_alignment=alignment)

    def _unless_padding(
        self, cta: Cta, tile: WorkTile, on_skip: Callable[[WorkTile], None] | None
    ) -> Iterator[WorkTile]:
        if self.grid.m_tiles_per_cta > 1:  # The tile above may have been skipped.
            is_first = less(tile.cluster_row - 1, span_along(self.grid.m)[0])
            tile = replace(tile, has_new_columns=apply("logical_or", tile.has_new_columns, is_first))
        with cta.when(self._meets_span(tile), otherwise=on_skip and functools.partial(on_skip, tile)):
            yield tile

    def _shortened(self, cta: Cta, tile: WorkTile) -> WorkTile:
        """The tile, with only `least_k_tiles` if it lies outside the span."""
        if not self._groups.writes_padding_rows or self._least_k_tiles is self.k_tiles:
            return tile
        k_tiles = apply("where", self._meets_span(tile), self.k_tiles, self._least_k_tiles)
        return replace(tile, k_tiles=cta.let("k_tiles", k_tiles, self.k_tiles + 1))

    def _meets_span(self, tile: WorkTile) -> Scalar:
        (start, end), top = span_along(self.grid.m), tile.cluster_row
        return all_of((less(top, end), less(start, top + self.grid.cluster_rows)))


def bind_span(cta: Cta, grid: TileGrid, axis: Axis, groups: Groups, group: Scalar) -> tuple[Scalar, Scalar]:
    """Reads a group's span into the variables by which the epilogue's formulas know it."""
    span = span_along(axis)
    for index, formula in zip(span, groups.span, strict=True):
        cta.bind(index, evaluate_at(formula, {grid.batch: group}))
    return span
