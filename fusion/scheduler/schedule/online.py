"""Turns two dependent reductions into one, so that a row is read once and threads exchange results once.

A sum of `exp(x - c)`, or of `(x - c)**2`, needs its centre `c` first if `c` comes from another reduction. But each part
of a row can sum around a centre of its own, and parts can be restated around any other.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import torch

from fusion.ir.arithmetic import Rewriter, apply, cast
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.scalar import Scalar, constant, find
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.computes import Accumulate, Combiner, Scalars, expressions
from fusion.scheduler.schedule.intrinsics import apply_with_fma, fusible_product, intrinsic


def _finite(x: Scalar) -> Scalar:
    """A maximum as a centre: with an infinite one, the difference from itself would be NaN."""
    limit = torch.finfo(x.dtype.torch_dtype).max
    return apply("minimum", apply("maximum", x, constant(-limit, x.dtype)), constant(limit, x.dtype))


def _rebase_exponentials(part: Scalars, joined: Scalars) -> Scalar:
    maximum, total = part
    # Subtract, then scale. One fused multiply-add would be cheaper, and wrong for rows that are masked with -1e9.
    power = _exp_below_maximum(apply("sub", maximum, _finite(joined[0])))
    return power if total is constant(1, total.dtype) else fusible_product(total, power)


def _exp_below_maximum(distance: Scalar) -> Scalar:
    if distance.dtype is DataType.Double:
        return apply("exp", distance)
    # The instruction is as accurate as `exp`, but for subnormal results, and those vanish beside the maximum's 1.
    return intrinsic("exp2_approx", apply("mul", distance, constant(math.log2(math.e), distance.dtype)))


def _mean(count: Scalar, total: Scalar) -> Scalar:
    one = constant(1, total.dtype)
    return total if count is one else intrinsic("mean_of", total, apply("maximum", count, one))


def _squares_around(centre: Scalar, part: Scalars) -> Scalar:
    count, total, squares = part
    distance = apply("sub", _mean(count, total), centre)
    if count.is_constant and squares.is_constant:
        return fusible_product(distance, distance)
    # Weighting first makes an empty part's share zero, however far away the centre is.
    return apply_with_fma("add", squares, fusible_product(apply("mul", count, distance), distance))


def _rebase_squares(part: Scalars, joined: Scalars) -> Scalar:
    return _squares_around(_mean(*joined), part)


EXPONENTIALS = Combiner(("max", "sum"), _rebase_exponentials)
"""The maximum, and the sum of `exp(x - maximum)`."""
MOMENTS = Combiner(("sum", "sum", "sum"), _rebase_squares)
"""The count, the sum, and the sum of squared distances from the mean."""


def fuse_dependent_totals(formulas: Formulas, kinds: Collection[Combiner] = (EXPONENTIALS, MOMENTS)) -> Formulas:
    for total in formulas.row_reductions:
        if (found := _centred_sum(total, formulas)) and found[0] in kinds:
            return fuse_dependent_totals(_fuse(formulas, total, *found), kinds)
    return formulas


def cheapen_exponentials(formulas: Formulas) -> Formulas:
    """Gives a sum of `exp(x - max(x))` the online form's exponential, if nothing else needs its terms."""

    def cheapened(total: Accumulate) -> Accumulate:
        combiner, x, centre = _centred_sum(total, formulas) or (None, None, None)
        if combiner is not EXPONENTIALS or x is None:
            return total
        term, others = total.values[0], expressions(each for each in formulas.computes if each is not total)
        is_maximum = any(read(each.buffers[0]) is centre for each in _totals_of(formulas, "max", x))
        if not is_maximum or term in find("exp", others):
            return total
        return replace(total, values=(_exp_below_maximum(term.args[0]),))

    return replace(formulas, row_reductions=tuple(map(cheapened, formulas.row_reductions)))


def _centred_sum(total: Accumulate, formulas: Formulas) -> tuple[Combiner, Scalar, Scalar] | None:
    """The combiner, `x` and `c`, if `total` has one of the two forms."""
    term = total.values[0]
    if total.combiner != Combiner(("sum",)) or term.dtype.kind is not Kind.FLOAT:
        return None
    squared = term.op == "mul" and term.args[0] is term.args[1]
    if not (squared or term.op == "exp") or term.args[0].op != "sub":
        return None
    x, centre = term.args[0].args
    reads = find("read", [centre])
    if formulas.columns.index in centre.variables or not reads:
        return None
    # Moments make NaN of an infinite element. That is right only if the centre is infinite too, as a mean is.
    if squared and not any(read(each.buffers[0]) in reads for each in _totals_of(formulas, "sum", x)):
        return None
    return MOMENTS if squared else EXPONENTIALS, x, centre


def _totals_of(formulas: Formulas, reduction: str, x: Scalar) -> list[Accumulate]:
    return [each for each in formulas.row_reductions if each.combiner == Combiner((reduction,)) and each.values == (x,)]


def _fuse(formulas: Formulas, total: Accumulate, combiner: Combiner, x: Scalar, centre: Scalar) -> Formulas:
    zero, one = constant(0, x.dtype), constant(1, x.dtype)
    parts = {"count": one, "sum": x, "squares": zero} if combiner is MOMENTS else {"max": x, "sum": one}
    buffers = {part: Buffer(f"{total.buffers[0].name}_{part}", x.dtype) for part in parts}
    state = tuple(map(read, buffers.values()))
    if combiner is MOMENTS:
        result = _squares_around(centre, (cast(formulas.columns.extent, x.dtype), *state[1:]))
    else:
        result = apply("mul", state[1], apply("exp", apply("sub", _finite(state[0]), centre)))
    # The reduction that the centre came from is often the one that the new state holds anyway.
    lead = "sum" if combiner is MOMENTS else "max"
    subsumed = _totals_of(formulas, lead, x)
    renames = {read(each.buffers[0]): read(buffers[lead]) for each in subsumed}
    fused = Accumulate(tuple(buffers.values()), tuple(parts.values()), combiner)
    totals = dict.fromkeys(fused if each is total or each in subsumed else each for each in formulas.row_reductions)
    rewrite = Rewriter(renames | {read(total.buffers[0]): Rewriter(renames)(result)})
    return replace(formulas, row_reductions=tuple(totals)).map(rewrite)
