"""The handles of a tensor's axes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fusion.frontend.builder import statements
from fusion.frontend.builder.values import Val
from fusion.ir.arithmetic import substitute
from fusion.scheduler.schedule.nest import Axis, ParallelType, ScheduleError, Split, results, sources

if TYPE_CHECKING:
    from fusion.frontend.builder.scheduling import Schedulable


class IterDomain(Val):
    """One axis of a tensor. Two handles of the same axis are equal."""

    def __init__(self, tensor: Schedulable, axis: Axis) -> None:
        super().__init__(substitute(axis.extent, tensor._recording.manual().extents), tensor._recording)
        self._tensor, self._placement, self._axis = tensor, tensor._placement(), axis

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

    def parallelize(self, parallel_type: ParallelType) -> None:
        """Binds the axis to threads or blocks, or has it unrolled or vectorised."""
        axes = self._placement.nest.axes
        if self._axis not in axes:
            raise ScheduleError("parallelize: the axis has been split or merged since, and is no longer a loop")
        self._tensor._parallelize(axes.index(self._axis), parallel_type)

    def _beside(self, axis: Axis) -> IterDomain:
        return IterDomain(self._tensor, axis)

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
