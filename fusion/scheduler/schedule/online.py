"""Online softmax and variance: turns two dependent reductions into one, with one read and one block reduction.

A sum of `exp(x - c)`, or of `(x - c)**2`, must wait for its centre `c` if that is a maximum or a mean of the row. But
each part of a row can be summed around a centre of its own, and a partial sum can later be rebased to any other centre.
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
    """Clamps a maximum to the finite range. As a centre, an infinite one would give `inf - inf`, which is NaN."""
    limit = torch.finfo(x.dtype.torch_dtype).max
    return apply("minimum", apply("maximum", x, constant(-limit, x.dtype)), constant(limit, x.dtype))


def _rebase_exponentials(partial: Scalars, combined: Scalars) -> Scalar:
    maximum, total = partial
    # Subtract, then scale. One fused multiply-add would be cheaper, and wrong for rows that are masked with -1e9.
    power = _exp_below_maximum(apply("sub", maximum, _finite(combined[0])))
    return power if total is constant(1, total.dtype) else fusible_product(total, power)


def _exp_below_maximum(distance: Scalar) -> Scalar:
    """`exp(distance)`, for the distance of an element from the maximum, which is never positive."""
    if distance.dtype is DataType.Double:
        return apply("exp", distance)
    # The instruction is as accurate as `exp`, but for subnormal results, and those vanish beside the maximum's 1.
    return intrinsic("exp2_approx", apply("mul", distance, constant(math.log2(math.e), distance.dtype)))


def _mean(count: Scalar, total: Scalar) -> Scalar:
    one = constant(1, total.dtype)
    return total if count is one else intrinsic("mean_of", total, apply("maximum", count, one))


def _squares_around(centre: Scalar, partial: Scalars) -> Scalar:
    """The sum of squared distances from `centre`, given a partial result of `MOMENTS` (Chan's formula)."""
    count, total, squares = partial
    distance = apply("sub", _mean(count, total), centre)
    if count.is_constant and squares.is_constant:
        return fusible_product(distance, distance)
    # Weighting first makes an empty part's share zero, however far away the centre is.
    return apply_with_fma("add", squares, fusible_product(apply("mul", count, distance), distance))


def _rebase_squares(partial: Scalars, combined: Scalars) -> Scalar:
    return _squares_around(_mean(*combined), partial)


EXPONENTIALS = Combiner(("max", "sum"), _rebase_exponentials)
"""Online softmax. Its components are the maximum, and the sum of `exp(x - maximum)`."""
MOMENTS = Combiner(("sum", "sum", "sum"), _rebase_squares)
"""Online variance. Its components are the count, the sum, and the sum of squared distances from the mean."""


def make_online(formulas: Formulas, kinds: Collection[Combiner] = (EXPONENTIALS, MOMENTS)) -> Formulas:
    """Replaces each sum around the result of another reduction by an online reduction, if it is one of `kinds`."""
    for reduction in formulas.row_reductions:
        if (found := _centred_sum(reduction, formulas)) and found[0] in kinds:
            return make_online(_replace_with_online(formulas, reduction, *found), kinds)
    return formulas


def cheapen_exponentials(formulas: Formulas) -> Formulas:
    """Uses the faster `exp2` in a sum of `exp(x - max(x))`, if nothing else needs the terms of that sum."""

    def cheapened(reduction: Accumulate) -> Accumulate:
        combiner, x, centre = _centred_sum(reduction, formulas) or (None, None, None)
        if combiner is not EXPONENTIALS or x is None:
            return reduction
        term, others = reduction.values[0], expressions(each for each in formulas.computes if each is not reduction)
        is_maximum = any(read(each.buffers[0]) is centre for each in _reductions_of(formulas, "max", x))
        if not is_maximum or term in find("exp", others):
            return reduction
        return replace(reduction, values=(_exp_below_maximum(term.args[0]),))

    return replace(formulas, row_reductions=tuple(map(cheapened, formulas.row_reductions)))


def _centred_sum(reduction: Accumulate, formulas: Formulas) -> tuple[Combiner, Scalar, Scalar] | None:
    """If `reduction` sums `exp(x - c)` or `(x - c)**2`, its online combiner, `x` and `c`."""
    term = reduction.values[0]
    if reduction.combiner != Combiner(("sum",)) or term.dtype.kind is not Kind.FLOAT:
        return None
    squared = term.op == "mul" and term.args[0] is term.args[1]
    if not (squared or term.op == "exp") or term.args[0].op != "sub":
        return None
    x, centre = term.args[0].args
    reads = find("read", [centre])
    if formulas.columns.index in centre.variables or not reads:
        return None
    # Moments make NaN of an infinite element. That is right only if the centre is infinite too, as a mean is.
    if squared and not any(read(each.buffers[0]) in reads for each in _reductions_of(formulas, "sum", x)):
        return None
    return MOMENTS if squared else EXPONENTIALS, x, centre


def _reductions_of(formulas: Formulas, op: str, x: Scalar) -> list[Accumulate]:
    """The row reductions that apply `op` to exactly `x`."""
    return [each for each in formulas.row_reductions if each.combiner == Combiner((op,)) and each.values == (x,)]


def _replace_with_online(
    formulas: Formulas, reduction: Accumulate, combiner: Combiner, x: Scalar, centre: Scalar
) -> Formulas:
    """Replaces `reduction`, a sum around `centre`, by an online reduction of `x`, and rewrites its readers."""
    zero, one = constant(0, x.dtype), constant(1, x.dtype)
    components = {"count": one, "sum": x, "squares": zero} if combiner is MOMENTS else {"max": x, "sum": one}
    buffers = {name: Buffer(f"{reduction.buffers[0].name}_{name}", x.dtype) for name in components}
    state = tuple(map(read, buffers.values()))
    if combiner is MOMENTS:
        result = _squares_around(centre, (cast(formulas.columns.extent, x.dtype), *state[1:]))
    else:
        result = apply("mul", state[1], apply("exp", apply("sub", _finite(state[0]), centre)))
    # The reduction that the centre came from is often the one that the new state holds anyway.
    lead = "sum" if combiner is MOMENTS else "max"
    subsumed = _reductions_of(formulas, lead, x)
    renames = {read(each.buffers[0]): read(buffers[lead]) for each in subsumed}
    fused = Accumulate(tuple(buffers.values()), tuple(components.values()), combiner)
    reductions = dict.fromkeys(
        fused if each is reduction or each in subsumed else each for each in formulas.row_reductions
    )
    rewrite = Rewriter(renames | {read(reduction.buffers[0]): Rewriter(renames)(result)})
    return replace(formulas, row_reductions=tuple(reductions)).map(rewrite)
