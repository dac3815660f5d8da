"""Finds the innermost part of a flattened axis on which all addresses are affine, so that a loop over it vectorises.

In `x[b, t, c] + bias[c]`, the axis flattens three dims, and the address of `bias` wraps around at the end of `c`. The
*affine extent* of that axis is the size of `c`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.index import bounds
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, variable, walk
from fusion.scheduler.access import next_power_of_two
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.computes import expressions
from fusion.scheduler.schedule.nest import Axis, Nest, Split
from fusion.scheduler.schedule.stages import Stage

_INSIDE = ".inside"

MIN_AFFINE_EXTENT = 8
"""A shorter inner loop is not worth splitting off."""
ELEMENTS_PER_THREAD = 1 << 15
"""The fewest elements that are worth waking a thread for."""
SCRATCH_BYTES = 1 << 20
"""The most bytes that a kernel may cache on a thread's stack."""


@functools.lru_cache(maxsize=1024)
def affine_extent(formulas: Formulas, axis: Axis) -> Scalar:
    """The longest length that divides `axis`, and within which no index wraps and no pad or cat ends."""
    extent = axis.extent
    while extent is not ONE:
        lane = variable("lane", extent)
        split = Rewriter({axis.index: variable("outside", axis.extent // extent) * extent + lane})
        breaks = (length for x in walk(map(split, expressions(formulas.computes))) for length in _breaks(x, lane))
        usable = [x for x in breaks if x is not extent and extent % x is ZERO and bounds(x)[1] >= MIN_AFFINE_EXTENT]
        if not usable:
            break
        extent = max(usable, key=lambda x: (len(x.args), bounds(x)[0]))
    return extent


def _breaks(x: Scalar, lane: Scalar) -> Iterator[Scalar]:
    """The periods of `lane` at which `x` stops being affine: a divisor, or the position of a bound."""
    extent = lane.args[0]
    if x.op in ("//", "%") and lane in x.args[0].variables and not x.args[1].variables:
        yield x.args[1]
    elif x.op == "negative" and extent.is_constant:
        ends = (x.args[0] - lane, x.args[0] + lane + 1)
        yield from (as_index(math.gcd(end.value, extent.value)) for end in ends if end.is_constant)


def split_affine(nest: Nest, position: int, extent: Scalar) -> Nest:
    """Splits a loop in two, of which the inner one has the affine `extent`."""
    whole = nest.axes[position]
    return nest.transformed(
        Split(whole, Axis(f"{whole.name}.outside", whole.extent // extent), Axis(whole.name + _INSIDE, extent))
    )


def with_affine_indices(stages: Iterable[Stage]) -> list[Stage]:
    """Rewrites the stages in terms of the two axes of each `split_affine`, which folds their divisions away.

    Lowering would be too late for that: later splits may overshoot, and so hide that no index wraps.
    """
    result = []
    for stage in stages:
        cuts = (each for each in stage.nest.transforms if isinstance(each, Split) and each.inner.name.endswith(_INSIDE))
        known = {each.whole.index: each.outer.index * each.inner.extent + each.inner.index for each in cuts}
        rewrite = Rewriter({index: position for index, position in known.items() if index.variables})
        result.append(replace(stage, computes=tuple(compute.map(rewrite) for compute in stage.computes)))
    return result


def grain_size(elements: int) -> int:
    """The fewest blocks of this many elements that are worth a thread."""
    return max(ELEMENTS_PER_THREAD // next_power_of_two(elements), 1)
