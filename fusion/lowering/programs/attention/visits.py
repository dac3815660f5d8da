"""Which streamed tiles a CTA visits, and in which of those it must evaluate the mask. It skips the empty ones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusion.ir.arithmetic import all_of, apply, cast
from fusion.ir.attention import EMPTY, FULL
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, extreme, less, maximum, minimum, negative, stride_of
from fusion.ir.scalar import FALSE, TRUE, ZERO, Scalar, as_index, constant, find, variable
from fusion.lowering.tile.cta import Cta, lowest_set_bit, population_count
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load

WORD = DataType.Int32


class Visit(NamedTuple):
    """One tile of scores."""

    tile: WorkTile
    """The CTA's tile, at the streamed tile."""
    is_partial: Scalar
    """True if the mask may hide some of its scores, or it overhangs the end of the tensors."""


class Lookahead(NamedTuple):
    upcoming: Callable[[Scalar, int], Visit]
    """Given the current visit's number and a distance, the visit that comes so much later. It must exist."""
    advance: Callable[[], None]
    """Comes at the end of each visit."""


class Visits(ABC):
    """The visits of one work tile. With `splits`, it has only every such streamed tile, from its `split` on.

    Every role builds its own from the same formulas, so the roles agree. Producers iterate over it. Consumers loop
    over `count`, and ask for each visit once its stage is full. Warps that load for themselves use `looking_ahead`.
    """

    def __init__(self, cta: Cta, formulas: AttentionFormulas, tile: WorkTile, split: Scalar, splits: int) -> None:
        self._cta, self._formulas, self._tile, self._split, self._splits = cta, formulas, tile, split, splits
        grid = tile.grid
        self._tiles = ceil_divide(grid.k.extent, grid.tile_k)
        # Rows past the last query are harmless, as they are never stored. Rows past the last key would be summed.
        overhangs = grid.m == formulas.key and grid.m.extent % grid.tile_m is not ZERO
        self._rows_are_inside = less(tile.cluster_row + grid.tile_m, grid.m.extent + 1) if overhangs else TRUE

    @abstractmethod
    def count(self) -> Scalar:
        """The number of visits. Finding it may emit a loop."""

    @abstractmethod
    def __iter__(self) -> Iterator[Visit]:
        """A producer's loop over the visits."""

    @abstractmethod
    def announce(self, visit: Visit, stage: Scalar) -> None:
        """Has a producer warp write into a stage whatever `receive` needs."""

    @abstractmethod
    def receive(self, number: Scalar, stage: Scalar) -> Visit:
        """A consumer's visit with this number, whose streamed tile has arrived in this stage."""

    @abstractmethod
    def looking_ahead(self, depth: int) -> Lookahead:
        """For a loop over the visits that must know the next `depth` of them too."""


def visits_of(
    cta: Cta, formulas: AttentionFormulas, tile: WorkTile, stages: int, split: Scalar = ZERO, splits: int = 1
) -> Visits:
    if formulas.summary is None:
        return _InBand(cta, formulas, tile, split, splits)
    return _BySummary(cta, formulas, tile, split, splits, stages)


class _InBand(Visits):
    """The band's inequalities give one range of tiles in which some row sees a column, and one in which all see all."""

    def __init__(self, cta: Cta, formulas: AttentionFormulas, tile: WorkTile, split: Scalar, splits: int) -> None:
        super().__init__(cta, formulas, tile, split, splits)
        width, bound = tile.grid.tile_k, self._tiles + 1
        start, end = self._columns(in_all_rows=False)
        self._first = self._named("first_visit", start // width + split, bound + splits)
        tiles = maximum(ceil_divide(end, width) - self._first, ZERO)
        self._count = self._named("visits", ceil_divide(tiles, splits), bound)
        start, end = self._columns(in_all_rows=True)
        first_full, full_end = ceil_divide(start, width), end // width
        self._full = self._named("first_full", first_full, bound), self._named("full_end", full_end, bound)

    def count(self) -> Scalar:
        return self._count

    def __iter__(self) -> Iterator[Visit]:
        return (self.receive(number, ZERO) for number in self._cta.loop("visit", self._count))

    def announce(self, visit: Visit, stage: Scalar) -> None:
        """Writes nothing, as a visit follows from its number."""

    def receive(self, number: Scalar, stage: Scalar) -> Visit:
        index = self._cta.let("streamed_tile", self._first + number * self._splits, self._tiles)
        is_in_range = all_of((less(self._full[0] - 1, index), less(index, self._full[1]), self._rows_are_inside))
        is_full = is_in_range if self._formulas.mask is TRUE else FALSE
        return Visit(self._tile.at(index), apply("logical_not", is_full))

    def looking_ahead(self, depth: int) -> Lookahead:
        return Lookahead(lambda number, distance: self.receive(number + distance, ZERO), lambda: None)

    def _columns(self, *, in_all_rows: bool) -> tuple[Scalar, Scalar]:
        """The start and the end of the columns that the band shows to some row of the tile, or to all of them."""
        tile, grid = self._tile, self._tile.grid
        is_only_tile = less(grid.m.extent, grid.tile_m + 1) is TRUE
        row, column = variable("row_in_tile", grid.m.extent if is_only_tile else grid.tile_m), grid.k.index
        start, end = ZERO, grid.k.extent
        for inequality in self._formulas.band:
            in_tile = tile.evaluate(inequality, {grid.m: tile.cluster_row + row, grid.k: column})
            # In the tile's worst row, or its best, the inequality is `slope * column + rest < 0`.
            x = extreme(in_tile, in_all_rows, row.variables)
            slope = stride_of(x, column) if column.variables else ZERO
            assert slope is not None
            rest = x - slope * column
            if slope is ZERO:
                end = minimum(end, maximum(apply("where", negative(rest), end, ZERO), ZERO))
            elif slope.value > 0:
                end = minimum(end, maximum(ceil_divide(-rest, slope), ZERO))
            else:
                start = maximum(start, minimum(rest // -slope + 1, grid.k.extent))
        return start, end

    def _named(self, name: str, value: Scalar, extent: Scalar) -> Scalar:
        return self._cta.let(name, value, extent) if value.variables or find("load", [value]) else value


class _BySummary(Visits):
    """Each lane reads the kind of one tile, and ballots turn 32 of those into sets of bits."""

    def __init__(
        self, cta: Cta, formulas: AttentionFormulas, tile: WorkTile, split: Scalar, splits: int, stages: int
    ) -> None:
        super().__init__(cta, formulas, tile, split, splits)
        self._announced = Buffer("announced_visits", WORD, SHARED, as_index(stages))
        """The visit in each stage, as a word."""

    def count(self) -> Scalar:
        total = self._cta.counter("visit_count")
        for _, live, _ in self._chunks():
            self._cta.assign(total, total + population_count(live))
        return self._cta.let("visits", total, self._tiles + 1)

    def __iter__(self) -> Iterator[Visit]:
        cta = self._cta
        for first, live, full in self._chunks():
            for _ in cta.loop("visit", cta.let("in_chunk", population_count(live), WARP + 1)):
                yield self._take(first, live, full)

    def announce(self, visit: Visit, stage: Scalar) -> None:
        with self._cta.when(less(self._cta.lane, 1)):
            self._cta.assign(load(self._announced, stage), _as_word(visit))

    def receive(self, number: Scalar, stage: Scalar) -> Visit:
        return self._from_word(load(self._announced, stage))

    def looking_ahead(self, depth: int) -> Lookahead:
        """Each warp has a queue of visits in registers, and the bits of the chunk that it has reached."""
        cta, step = self._cta, WARP * self._splits
        queue, reached = cta.declare("upcoming_visits", WORD, depth + 1), cta.counter("chunks_read")
        live, full = (load(cta.declare(name, WORD), ZERO) for name in ("live_left", "full_left"))
        chunks, is_spent = ceil_divide(self._tiles, step), apply("eq", live, constant(0, WORD))

        def advance() -> None:
            for place in cta.unrolled("place", depth):
                cta.assign(load(queue, place), load(queue, place + 1))
            with cta.when(is_spent):
                for _ in cta.loop("attempt", cta.let("chunks_left", chunks - reached, chunks + 1)):
                    with cta.when(is_spent):
                        for bits, found in zip((live, full), self._kinds(reached * step + self._split)):
                            cta.assign(bits, found)
                        cta.assign(reached, reached + 1)
            with cta.when(apply("logical_not", is_spent)):
                visit = self._take((reached - 1) * step + self._split, live, full)
                cta.assign(load(queue, as_index(depth)), _as_word(visit))

        for _ in cta.loop("upcoming", depth + 1):
            advance()
        return Lookahead(lambda _, distance: self._from_word(load(queue, as_index(distance))), advance)

    def _take(self, first: Scalar, live: Scalar, full: Scalar) -> Visit:
        """The first visit that is left in a chunk, whose bit it clears."""
        cta = self._cta
        lane = cta.let("lane_of_visit", lowest_set_bit(live), WARP)
        cta.assign(live, apply("bitwise_and", live, apply("sub", live, constant(1, WORD))))
        index = cta.let("streamed_tile", first + lane * self._splits, self._tiles)
        return Visit(self._tile.at(index), _is_even(apply("bitwise_right_shift", full, cast(lane, WORD))))

    def _from_word(self, word: Scalar) -> Visit:
        word = self._cta.let("announced", cast(word, DataType.Index), 2 * self._tiles)
        return Visit(self._tile.at(self._cta.let("streamed_tile", word // 2, self._tiles)), less(0, word % 2))

    def _chunks(self) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
        """For each 32 tiles: the first of them, and their `_kinds`."""
        step = WARP * self._splits
        for chunk in self._cta.loop("chunk", ceil_divide(self._tiles, step)):
            first = chunk * step + self._split
            yield first, *self._kinds(first)

    def _kinds(self, first: Scalar) -> tuple[Scalar, Scalar]:
        """Of the 32 tiles from `first`, the bits of those that are not empty, and of those that are full."""
        cta, grid = self._cta, self._tile.grid
        assert self._formulas.summary is not None
        index = first + cta.lane * self._splits
        kind = load(cta.declare("tile_kind", WORD), ZERO)
        with cta.when(less(index, self._tiles)):
            cta.assign(kind, self._tile.at(index).evaluate(self._formulas.summary))
        is_inside = all_of((less(index, grid.k.extent // grid.tile_k), self._rows_are_inside))
        live = cta.ballot("live_tiles", apply("ne", kind, constant(EMPTY, WORD)))
        return live, cta.ballot("full_tiles", all_of((apply("eq", kind, constant(FULL, WORD)), is_inside)))


def _as_word(visit: Visit) -> Scalar:
    """Twice the index of its streamed tile, plus one if that tile is partial."""
    return apply("add", cast(2 * visit.tile.k_tile, WORD), cast(visit.is_partial, WORD))


def _is_even(word: Scalar) -> Scalar:
    return apply("eq", apply("bitwise_and", word, constant(1, WORD)), constant(0, WORD))
