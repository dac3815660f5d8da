"""The loop over a work tile's visits, in which the CTA copies the tiles of later visits while it works on one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusion.ir.index import less
from fusion.ir.scalar import FALSE, ZERO, Scalar
from fusion.lowering.programs.attention.multistage.copies import CopiedScoreData, CopiedTiles
from fusion.lowering.programs.attention.visits import Visit, Visits
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.multistage import wait_for_copies
from fusion.scheduler.attention.config import COLUMN_STAGES


class Step(NamedTuple):
    visit: Visit
    stage: Scalar
    """The stage that has the visit's tiles."""
    column_stage: Scalar
    """The stage that has its values by column."""


class VisitLoop:
    """Its body must begin with a barrier. After the loop, all of shared memory is free."""

    def __init__(self, cta: Cta, data: CopiedScoreData, visits: Visits, stages: int, *, depth: int) -> None:
        self._cta, self._data, self._stages = cta, data, stages
        self._count, self._lookahead, self._number = visits.count(), visits.looking_ahead(depth), ZERO

    def load(
        self, distance: int, *streams: CopiedTiles, clears_dead_rows: bool = False, has_scores: bool = True
    ) -> None:
        """Commits a group of copies, which has the tiles of the visit `distance` after the current one, if any.

        With `has_scores`, the group also has that visit's tile of a bias or a mask.
        """

        def start(visit: Visit) -> None:
            stage, may_be_dead = (self._number + distance) % self._stages, visit.is_partial
            for stream in streams:
                stream.load(visit.tile.origin, stage, may_be_dead=may_be_dead if clears_dead_rows else FALSE)
            if has_scores:
                self._data.load_staged(visit, stage)

        self._with_visit(distance, start)
        self._cta.call("cp_async_commit")

    def __iter__(self) -> Iterator[Step]:
        cta, data = self._cta, self._data
        registers = data.registers()

        def fetch_columns(distance: int) -> None:
            self._with_visit(distance, lambda visit: data.fetch(visit.tile, registers))

        def store_columns(distance: int) -> None:
            stage = (self._number + distance) % COLUMN_STAGES
            self._with_visit(distance, lambda visit: data.store(visit.tile, registers, stage))

        if registers:
            fetch_columns(0)
            store_columns(0)
        for number in cta.loop("visit", self._count):
            self._number = number
            if registers:
                fetch_columns(1)
            yield Step(self._lookahead.upcoming(number, 0), number % self._stages, number % COLUMN_STAGES)
            if registers:
                store_columns(1)
            self._lookahead.advance()
        wait_for_copies(cta)

    def _with_visit(self, distance: int, emit: Callable[[Visit], None]) -> None:
        with self._cta.when(less(self._number + distance, self._count)):
            emit(self._lookahead.upcoming(self._number, distance))


class AlternatingLoop:
    """A loop whose body reads one stream's tile and then the other's, as a forward pass reads K and then V.

    Each wait for one stream frees the other's latest stage. So even with one stage, each is copied while the other is
    read. The second stream's tile is summed over its rows, so its dead rows become zeros. With `clears_first`, so do
    the first's. A tile of a bias or a mask comes with the second.
    """

    def __init__(
        self,
        cta: Cta,
        data: CopiedScoreData,
        visits: Visits,
        streams: tuple[CopiedTiles, CopiedTiles],
        stages: int,
        *,
        clears_first: bool = False,
    ) -> None:
        self._cta, self._streams, self._stages, self._clears = cta, streams, stages, (clears_first, True)
        self._loop = VisitLoop(cta, data, visits, stages, depth=stages)
        for turn in range(2 * stages - 1):
            self._load(turn)

    def __iter__(self) -> Iterator[Step]:
        """Each step begins once the first stream's tile has landed."""
        for step in self._loop:
            self._wait(0)
            yield step

    def wait_for_second(self) -> None:
        """Comes after the last read of the first stream's tile."""
        self._wait(1)

    def _wait(self, turn: int) -> None:
        wait_for_copies(self._cta, pending=2 * self._stages - 2)
        self._load(turn + 2 * self._stages - 1)

    def _load(self, turn: int) -> None:
        """Turns count the tiles of both streams, from the current visit's first."""
        distance, which = divmod(turn, 2)
        self._loop.load(distance, self._streams[which], clears_dead_rows=self._clears[which], has_scores=which == 1)
