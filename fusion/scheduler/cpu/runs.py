"""Finds the stretches of an axis that SIMD lanes can walk, and cuts loops into work for threads."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from fusion.ir.arithmetic import Rewriter
from fusion.ir.index import bounds, stride_of
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, variable, walk
from fusion.scheduler.access import next_power_of_two
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.nest import Axis, Nest, Split
from fusion.scheduler.schedule import expressions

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
    elif x.op == "negative" and run.is_constant and (step := stride_of(x.args[0], lane)) in (ONE, -ONE):
        if (rest := x.args[0] - lane * step).is_constant:
            yield as_index(math.gcd(rest.value + (step is not ONE), run.value))


def in_runs(nest: Nest, position: int, run: Scalar) -> Nest:
    """One loop becomes two: over runs, and inside one."""
    whole = nest.axes[position]
    return nest.transformed(Split(whole, Axis(f"{whole.name}.run", whole.extent // run), Axis(f"{whole.name}.in", run)))


def to_a_block(elements: int) -> int:
    """How many pieces of this size make a block."""
    return max(GRAIN // next_power_of_two(elements), 1)
