"""The arithmetic on each score, as formulas of what a kernel has in registers.

Each function takes `is_partial`. A full tile lies wholly inside the tensors, and its mask is known to hide nothing.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from fusion.ir.arithmetic import Rewriter, all_of, apply
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import TRUE, Scalar, constant, node
from fusion.scheduler.attention.formulas import D_SCORE, D_WEIGHT, INSIDE, PRODUCT, SCORE, AttentionFormulas
from fusion.scheduler.attention.soft_caps import with_short_soft_caps
from fusion.scheduler.schedule.computes import Rewrite
from fusion.scheduler.schedule.intrinsics import intrinsic

add, sub, mul = (functools.partial(apply, op) for op in ("add", "sub", "mul"))
fma, exp2 = (functools.partial(intrinsic, function) for function in ("multiply_add", "exp2_approx"))
FLOAT_ZERO, FLOAT_ONE, INFINITY, MINUS_INFINITY, LOG2_E = (
    constant(value, DataType.Float) for value in (0, 1, math.inf, -math.inf, math.log2(math.e))
)


def where(test: Scalar, yes: Scalar, no: Scalar) -> Scalar:
    """It computes both sides. C++ would branch around a costly one, for each score."""
    return apply("where", test, yes, no) if test.is_constant else node("intrinsic", (test, yes, no), yes.dtype, "pick")


def deferred_scale(formulas: AttentionFormulas) -> Scalar:
    """The scale, if the softmax can take the bare products and apply it in its exponent's FMA. Otherwise 1."""
    scale, is_plain = formulas.scale, formulas.score is SCORE and formulas.mask.dtype is DataType.Bool
    return scale if is_plain and scale.is_constant and 2**-20 < scale.value < 2**20 else FLOAT_ONE


def masked_score(formulas: AttentionFormulas, *, is_partial: bool) -> Scalar:
    """What the softmax takes, apart from the `deferred_scale`."""
    is_bare = deferred_scale(formulas) is formulas.scale and formulas.score is SCORE
    score = PRODUCT if is_bare else _scaled(formulas)(formulas.score)
    if not is_partial:
        return score
    score = score if formulas.mask.dtype is DataType.Bool else add(score, formulas.mask)
    return where(all_of((INSIDE, formulas.is_visible)), score, MINUS_INFINITY)


class ScoreGradients(NamedTuple):
    """What the backward pass computes for each score. All are zero where the score is masked."""

    weight: Scalar
    """The weight on the value, after dropout but without its `keep_scale`."""
    d_product: Scalar
    """The gradient of `PRODUCT`, without the scale."""
    captured: tuple[Scalar, ...]


def score_gradients(formulas: AttentionFormulas, *, is_partial: bool) -> ScoreGradients:
    gradients, score = formulas.gradients, masked_score(formulas, is_partial=is_partial)
    assert gradients is not None
    # A query that sees no key has weights of zero, and not NaN.
    row_max = where(apply("eq", gradients.row_max, MINUS_INFINITY), INFINITY, gradients.row_max)
    if (scale := deferred_scale(formulas)) is not FLOAT_ONE:
        weight = exp2(fma(score, mul(scale, LOG2_E), mul(add(row_max, gradients.log_sum), apply("neg", LOG2_E))))
    else:
        weight = exp2(fma(sub(score, row_max), LOG2_E, mul(gradients.log_sum, apply("neg", LOG2_E))))
    d_score = softmax_gradient(formulas, weight)
    differentiate = _scaled(formulas, d_score)
    is_seen = apply("ne", score, MINUS_INFINITY) if is_partial else TRUE

    def term(formula: Scalar) -> Scalar:
        """A derivative may be infinite at a masked score, as that of a logarithm of a distance is."""
        return d_score if formula is D_SCORE else where(is_seen, differentiate(formula), FLOAT_ZERO)

    captured = tuple(term(each.value) for each in gradients.captured)
    return ScoreGradients(where(formulas.keep, weight, FLOAT_ZERO), term(gradients.derivative), captured)


def softmax_gradient(formulas: AttentionFormulas, weight: Scalar) -> Scalar:
    """The gradient of the softmax's argument, given the weight before dropout."""
    assert formulas.gradients is not None
    delta = formulas.gradients.delta
    if formulas.keep is TRUE:
        return mul(weight, sub(D_WEIGHT, delta))
    kept = where(formulas.keep, weight, FLOAT_ZERO)  # The value's gradient needs it too, so this costs no select.
    return fma(kept, mul(D_WEIGHT, formulas.keep_scale), mul(weight, apply("neg", delta)))


def _scaled(formulas: AttentionFormulas, d_score: Scalar = D_SCORE) -> Rewrite:
    """Rewrites the score function, or a derivative of it, in terms of `PRODUCT` and `d_score`."""
    scaled = Rewriter({SCORE: PRODUCT if formulas.scale is FLOAT_ONE else mul(PRODUCT, formulas.scale)})
    shortened, with_gradient = with_short_soft_caps(scaled(formulas.score)), Rewriter({D_SCORE: d_score})
    return lambda x: with_gradient(shortened(scaled(x)))
