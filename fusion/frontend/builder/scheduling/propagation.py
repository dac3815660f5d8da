"""The functions of `fd.sched` that propagate one tensor's schedule to others.

In each, an empty `selected_tensors` selects all the tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from fusion.frontend.builder.handles import TensorView
from fusion.frontend.builder.literals import as_dim, as_list, wrong_type
from fusion.frontend.builder.recording import current, recorded
from fusion.scheduler.schedule.manual.tensors import Placement
from fusion.scheduler.schedule.nest import Loop, ParallelType, ScheduleError

__all__ = [
    "bounded_transform_backward",
    "inline_at",
    "inline_most",
    "parallelize_like",
    "transform_like",
    "warp_specialize",
]


@recorded
def transform_like(reference_tv: TensorView, selected_tensors: Sequence[TensorView] = ()) -> None:
    """Replays the reference's splits, merges and order on the axes that the others share with it."""
    reference = _placement(reference_tv)
    nest = reference.nest
    _apply(lambda each: None if each is reference else each.transform_like(nest), selected_tensors)


@recorded
def parallelize_like(
    reference_tv: TensorView,
    pos: int = -1,
    selected_tensors: Sequence[TensorView] = (),
    selected_parallel_types: Collection[ParallelType] = (),
    propagate_padding: bool = True,
) -> None:
    """Copies the bindings of the reference's first `pos` axes. `propagate_padding` is ignored: no axis is padded."""
    loops = [
        loop for loop in _first_loops(reference_tv, pos) if loop.binding in (selected_parallel_types or ParallelType)
    ]
    _apply(lambda each: each.parallelize_like(loops), selected_tensors)


def _accepts_from_keyword(function: Callable[..., None]) -> Callable[..., None]:
    """Lets the first argument be passed as `from`, nvFuser's name for it, which is a keyword in Python."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        function(*([kwargs.pop("from")] if "from" in kwargs else []), *args, **kwargs)

    return call


@_accepts_from_keyword
@recorded
def bounded_transform_backward(
    reference_tv: TensorView, pos: int, to: Sequence[TensorView], propagate_parallel_type: bool = False
) -> None:
    """Replays the reference's first `pos` loops on what lies between it and its producers `to`."""
    reference = _placement(reference_tv)
    leading = reference.nest.leading(len(_first_loops(reference_tv, pos)))

    def replay(placement: Placement) -> None:
        placement.transform_like(leading)
        placement.parallelize_like(leading.loops if propagate_parallel_type else ())

    producers, manual = [*map(_placement, as_list(to, "to"))], current().manual()
    with manual.all_or_nothing():
        manual.propagate_between(replay, producers, reference)


@recorded
def warp_specialize(
    tv: TensorView,
    number_of_stages: int,
    prefetch_distance: int,
    parallel_type: ParallelType,
    num_registers: tuple[int, int] | None = None,
) -> None:
    raise ScheduleError("only GEMM kernels are warp-specialised; set their number of stages in MatmulParams")


@recorded
def inline_at(
    reference_tv: TensorView, pos: int = -1, best_effort: bool = False, selected_tensors: Sequence[TensorView] = ()
) -> None:
    """Has tensors share the reference's first `pos` loops with their users, as far as is legal.

    It always makes a best effort: a loop that cannot be shared stays the tensor's own.
    """
    axes = {loop.axis for loop in _first_loops(reference_tv, pos)}
    _apply(lambda each: each.inline(axes), selected_tensors)


@recorded
def inline_most(selected_tensors: Sequence[TensorView] = ()) -> None:
    """Has tensors share as many loops with their users as is legal."""
    _apply(lambda each: each.inline(each.nest.axes), selected_tensors)


def _placement(tensor: TensorView) -> Placement:
    if not isinstance(tensor, TensorView):
        raise wrong_type("a scheduled tensor", "a TensorView", tensor)
    return tensor._editable()


def _apply(action: Callable[[Placement], None], tensors: Sequence[TensorView]) -> None:
    """Applies `action` to the placements of `tensors`, or to all if there are none. A failure changes nothing."""
    current().is_scheduled = True
    selected, manual = [*map(_placement, tensors)], current().manual()
    with manual.all_or_nothing():
        for placement in selected:
            action(placement)
        if not selected:
            manual.propagate(action)


def _first_loops(reference: TensorView, count: int) -> tuple[Loop, ...]:
    loops = _placement(reference).nest.loops
    return loops[: as_dim(count, len(loops) + 1)]
