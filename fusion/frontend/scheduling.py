"""The scheduling methods of a tensor handle."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from fusion.frontend.literals import as_dim, as_int, wrong_type
from fusion.frontend.recording import Recording, current, recorded
from fusion.ir.ops import REDUCTIONS
from fusion.ir.tensor import Copy, Reduce, Tensor
from fusion.scheduler.manual import Placement
from fusion.scheduler.nest import Axis, ParallelType, ScheduleError
from fusion.scheduler.schedule import GLOBAL, LOCAL, SHARED, MemoryType

Handle = TypeVar("Handle", bound="Schedulable")


class IterDomain:
    """One axis of a tensor's loop domain."""

    def __init__(self, placement: Placement, axis: Axis) -> None:
        self._placement, self._axis = placement, axis

    def is_reduction(self) -> bool:
        return self._axis in self._placement.reduced

    @recorded
    def parallelize(self, parallel_type: ParallelType) -> None:
        """Binds the axis to threads or blocks, or has it unrolled or vectorised."""
        if not isinstance(parallel_type, ParallelType):
            raise wrong_type("parallel_type", "a ParallelType", parallel_type)
        nest = self._placement.nest
        if self._axis not in nest.axes:
            raise ScheduleError("the axis has been split or merged since, and is no longer a loop")
        self._placement.nest = nest.bind(nest.axes.index(self._axis), parallel_type)

    def __repr__(self) -> str:
        return f"{'reduced ' * self.is_reduction()}{self._axis.name}[{self._axis.extent}]"


class Schedulable:
    """Axis numbers count the current loop domain, which starts as the dims and still holds those just reduced."""

    _value: Tensor
    _recording: Recording
    _made_by: str | None
    _parts: Any
    _stands_for: Placement | None = None

    def axis(self, index: int) -> IterDomain:
        return self.get_loop_domain()[self._position(index)]

    def get_loop_domain(self) -> list[IterDomain]:
        placement = self._placement()
        return [IterDomain(placement, axis) for axis in placement.nest.axes]

    @recorded
    def split(self: Handle, axis: int, factor: int, inner_split: bool = True) -> Handle:
        """An extent n becomes `[ceil(n / factor), factor]`, or the reverse if not `inner_split`."""
        self._editable().split(self._position(axis), as_int(factor, "factor"), inner=inner_split)
        return self

    def inner_split(self: Handle, axis: int, factor: int) -> Handle:
        return self.split(axis, factor)

    def outer_split(self: Handle, axis: int, factor: int) -> Handle:
        return self.split(axis, factor, inner_split=False)

    @recorded
    def merge(self: Handle, axis_o: int, axis_i: int) -> Handle:
        self._editable().merge(self._position(axis_o), self._position(axis_i))
        return self

    @recorded
    def reorder(self: Handle, old2new: Mapping[int, int] | None = None) -> Handle:
        """Moves the listed axes. The rest keep their order."""
        self._editable().reorder({self._position(old): self._position(new) for old, new in (old2new or {}).items()})
        return self

    @recorded
    def rfactor(self: Handle, axes: Sequence[int]) -> Handle:
        """A new producer that reduces only `axes`. This tensor reduces the rest."""
        return self._sibling(self._recording.manual().rfactor(self._editable(), [*map(self._position, axes)]))

    @recorded
    def cache_after(self: Handle) -> Handle:
        """A new copy, which this tensor's users read instead."""
        return self._sibling(self._recording.manual().cache_after(self._editable()))

    @recorded
    def cache_before(self: Handle) -> Handle:
        """A new tensor that takes over the computation. This one becomes its copy."""
        return self._sibling(self._recording.manual().cache_before(self._editable()))

    @recorded
    def set_memory_type(self, memory_type: MemoryType) -> None:
        if not isinstance(memory_type, MemoryType):
            raise wrong_type("memory_type", "a MemoryType", memory_type)
        placement = self._editable()
        allowed = (GLOBAL,) if placement.memory is GLOBAL else (LOCAL, SHARED)
        if memory_type not in allowed:
            kind = "an input or an output" if placement.memory is GLOBAL else "an intermediate"
            raise ScheduleError(
                f"{kind} must be in {' or '.join(x.name for x in allowed)} memory, not {memory_type.name}"
            )
        placement.memory = memory_type

    def _placement(self) -> Placement:
        if self._parts is not None:
            raise ScheduleError("a complex tensor cannot be scheduled by hand")
        if self._stands_for is None:
            # One call of `sum` may record casts and a broadcast too. Its handle schedules the reduction.
            x = self._value
            while self._made_by in REDUCTIONS and x.tensors and not isinstance(x, Reduce | Copy):
                x = x.source
            self._stands_for = self._recording.manual().place(x)
        return self._stands_for

    def _editable(self) -> Placement:
        if current() is not self._recording:
            raise RuntimeError("the tensor belongs to another definition")
        return self._placement()

    def _position(self, axis: int) -> int:
        return as_dim(axis, len(self._placement().nest.loops))

    def _sibling(self: Handle, placement: Placement) -> Handle:
        handle = copy.copy(self)
        handle._stands_for = placement
        return handle
