"""Loads a row's value twice for a flat vector that may wrap into the next row, and not once for each lane.

Such a vector is no longer than a row, so each lane is in the row of the first lane or in that of the last.
"""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.arithmetic import Rewriter, apply, substitute, symbols
from fusion.ir.dtypes import DataType
from fusion.ir.index import bounds, less
from fusion.ir.scalar import ZERO, Scalar, as_index, find, find_outermost
from fusion.lowering.simt.kernel import Assign, Block, For, Kernel, Statement
from fusion.scheduler.schedule.nest import ParallelType


def select_wrapped_rows(kernel: Kernel) -> Kernel:
    def visit(statement: Statement) -> Block:
        match statement:
            case For(lane, ParallelType.vectorize, [Assign(places, values)]):
                for quotient in find("//", values):
                    values = _with_selects(values, quotient, lane)
                values = tuple(map(Rewriter(rule=lambda x: _from_first_lane(x, lane)), values))
                return (replace(statement, body=(Assign(places, values),)),)
        return (statement,)

    return kernel.rewritten(visit)


def _lane_step(x: Scalar, lane: Scalar) -> Scalar | None:
    """For `a // d` or `a % d`, how far each lane's `a` is past that of the first lane.

    It is None unless that lies in `[0, d]` and is greatest in the last lane, so that the quotient has two values.
    """
    dividend, divisor = x.args
    step = dividend - substitute(dividend, {lane: ZERO})
    if step.variables != {lane} or symbols(step) or dividend.variables == {lane} or divisor.variables:
        return None
    low, high = bounds(step)
    ends_highest = substitute(step, {lane: lane.args[0] - 1}) is as_index(int(high))
    return step if low >= 0 and high <= bounds(divisor)[0] and ends_highest else None


def _from_first_lane(x: Scalar, lane: Scalar) -> Scalar | None:
    """Rewrites `a % d` as the first lane's remainder plus a step. That sum is below `2 * d`, so it wraps cheaply."""
    if x.op != "%" or (step := _lane_step(x, lane)) is None:
        return None
    dividend, length = x.args
    return ((dividend - step) % length + step) % length


def _with_selects(values: tuple[Scalar, ...], quotient: Scalar, lane: Scalar) -> tuple[Scalar, ...]:
    """The values, with a choice between two lanes in place of each part that varies only with a two-valued quotient."""
    if (step := _lane_step(quotient, lane)) is None:
        return values
    dividend, divisor = quotient.args
    first, last_lane = dividend - step, lane.args[0] - 1
    at_first, at_last = (Rewriter({quotient: substitute(quotient, {lane: each})}) for each in (ZERO, last_lane))

    def is_row_value(x: Scalar) -> bool:
        varies = lane in x.variables and lane not in at_first(x).variables
        return varies and x.dtype is not DataType.Index and bool(find("load", [x]))

    in_first_row = less(first % divisor + step, divisor)
    selects = {x: apply("where", in_first_row, at_first(x), at_last(x)) for x in find_outermost(values, is_row_value)}
    return tuple(map(Rewriter(selects), values))
