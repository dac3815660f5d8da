"""The handles of a tensor's axes."""

from __future__ import annotations

from dataclasses import dataclass

from fusion.frontend import statements
from fusion.frontend.literals import wrong_type
from fusion.frontend.recording import Recording, recorded
from fusion.frontend.values import Val
from fusion.ir.arithmetic import substitute
from fusion.scheduler.manual import Placement
from fusion.scheduler.nest import Axis, ParallelType, ScheduleError, Split, results, sources


class IterDomain(Val):
    """One axis of a tensor. Two handles of the same axis are equal."""

    def __init__(self, placement: Placement, axis: Axis, recording: Recording) -> None:
        super().__init__(substitute(axis.extent, recording.manual().extents), recording)
        self._placement, self._axis = placement, axis

    def extent(self) -> Val:
        return Val(self._value, self._recording)

    def is_reduction(self) -> bool:
        return bool(self._placement.nest.descendants(self._axis) & self._placement.reduced)

    def definition(self) -> statements.Expr | None:
        """The split or merge that made it."""
        for transform in self._placement.nest.transforms:
            if self._axis in results(transform):
                kind = statements.Split if isinstance(transform, Split) else statements.Merge
                before, after = ([*map(self._beside, axes)] for axes in (sources(transform), results(transform)))
                return kind(kind.__name__.lower(), before, {}, after)
        return None

    @recorded
    def parallelize(self, parallel_type: ParallelType) -> None:
        """Binds the axis to threads or blocks, or has it unrolled or vectorised."""
        if not isinstance(parallel_type, ParallelType):
            raise wrong_type("parallel_type", "a ParallelType", parallel_type)
        nest = self._placement.nest
        if self._axis not in nest.axes:
            raise ScheduleError("the axis has been split or merged since, and is no longer a loop")
        self._placement.nest = nest.bind(nest.axes.index(self._axis), parallel_type)
        self._recording.is_scheduled = True

    def _beside(self, axis: Axis) -> IterDomain:
        return IterDomain(self._placement, axis, self._recording)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IterDomain) and (self._placement, self._axis) == (other._placement, other._axis)

    def __hash__(self) -> int:
        return hash((self._placement, self._axis))

    def __repr__(self) -> str:
        return f"{'reduced ' * self.is_reduction()}{self._axis.name}[{self._value}]"


@dataclass(frozen=True)
class TensorDomain:
    logical: list[IterDomain]
    loop: list[IterDomain]
