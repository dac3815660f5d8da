"""Makes a soft cap, `cap * tanh(score / cap)`, take five instructions a score."""

from __future__ import annotations

import math

from fusion.ir.arithmetic import Rewriter, apply
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, constant
from fusion.scheduler.schedule.intrinsics import intrinsic

LARGEST_CAP = 256
"""Times this, the absolute error of the short `tanh` is still below 1e-4, and far below the rounding of a weight."""


def with_short_soft_caps(score: Scalar) -> Rewriter:
    """A rewrite for the score function and its derivatives. It does nothing unless the function has a soft cap.

    A softmax feels only the absolute error of its argument. So `tanh(x)` can be `1 - 2 / (1 + exp(2 * x))` even near
    zero, where that cancels, and the constant factors around it can be folded.
    """
    tanh, cap = _factored(score.args[0] if score.op in ("add", "sub") else score)
    if tanh.op != "tanh" or tanh.attr != "approximate" or abs(cap) > LARGEST_CAP:
        return Rewriter()
    return Rewriter({tanh: _short_tanh(tanh.args[0])}, _fold_cap)


def _short_tanh(x: Scalar) -> Scalar:
    x, factor = _factored(x)
    exponential = intrinsic("exp2_approx", apply("mul", x, _float(2 * math.log2(math.e) * factor)))
    return intrinsic(
        "multiply_add", intrinsic("rcp_approx", apply("add", exponential, _float(1))), *map(_float, (-2, 1))
    )


def _fold_cap(x: Scalar) -> Scalar | None:
    tanh, cap = _factored(x)
    if x.op == "mul" and tanh.attr == "multiply_add" and tanh.args[1:] == (_float(-2), _float(1)):
        return intrinsic("multiply_add", tanh.args[0], _float(-2 * cap), _float(cap))
    return None


def _factored(x: Scalar) -> tuple[Scalar, float]:
    """`x` as another value times a constant."""
    match x.op, x.args:
        case "mul", (inner, number) if _is_moderate(number):
            factor = number.value
        case "mul", (number, inner) if _is_moderate(number):
            factor = number.value
        case "div", (inner, number) if _is_moderate(number):
            factor = 1 / number.value
        case _:
            return x, 1.0
    inner, more = _factored(inner)
    return inner, factor * more


def _is_moderate(x: Scalar) -> bool:
    return x.is_constant and x.dtype is DataType.Float and 2**-20 < abs(x.value) < 2**20


def _float(value: float) -> Scalar:
    return constant(value, DataType.Float)
