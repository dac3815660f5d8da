"""Finds the stretches of an axis that SIMD lanes can walk."""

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

SHORTEST_RUN = 8
GRAIN = 1 << 15
"""The elements that are worth waking a thread for."""
SCRATCH_BYTES = 1 << 20
"""What a thread may keep on its stack."""


@functools.lru_cache(maxsize=1024)
def run_length(formulas: Formulas, axis: Axis) -> Scalar:
    """The longest stretch of an axis, among those that divide it, in which no index wraps and no pad or cat ends."""
    run = axis.extent
    while run is not ONE:
        lane = variable("lane", run)
        in_runs = Rewriter({axis.index: variable("run", axis.extent // run) * run + lane})
        breaks = (length for x in walk(map(in_runs, expressions(formulas.computes))) for length in _breaks(x, lane))
        usable = [x for x in breaks if x is not run and run % x is ZERO and bounds(x)[1] >= SHORTEST_RUN]
        if not usable:
            break
        run = max(usable, key=lambda x: (len(x.args), bounds(x)[0]))
    return run


def _breaks(x: Scalar, lane: Scalar) -> Iterator[Scalar]:
    run = lane.args[0]
    if x.op in ("//", "%") and lane in x.args[0].variables and not x.args[1].variables:
        yield x.args[1]
    elif x.op == "negative" and run.is_constant:
        ends = (x.args[0] - lane, x.args[0] + lane + 1)
        yield from (as_index(math.gcd(end.value, run.value)) for end in ends if end.is_constant)


def in_runs(nest: Nest, position: int, run: Scalar) -> Nest:
    """One loop becomes two: over runs, and inside one."""
    whole = nest.axes[position]
    return nest.transformed(
        Split(whole, Axis(f"{whole.name}.run", whole.extent // run), Axis(whole.name + _INSIDE, run))
    )


def by_runs(stages: Iterable[Stage]) -> list[Stage]:
    """The stages, indexed by run and place in it. Later splits may overshoot, and hide that nothing wraps."""
    result = []
    for stage in stages:
        cuts = (each for each in stage.nest.transforms if isinstance(each, Split) and each.inner.name.endswith(_INSIDE))
        known = {each.whole.index: each.outer.index * each.inner.extent + each.inner.index for each in cuts}
        rewrite = Rewriter({index: position for index, position in known.items() if index.variables})
        result.append(replace(stage, computes=tuple(compute.map(rewrite) for compute in stage.computes)))
    return result


def to_a_thread(elements: int) -> int:
    """How many blocks of this size are worth a thread."""
    return max(GRAIN // next_power_of_two(elements), 1)
