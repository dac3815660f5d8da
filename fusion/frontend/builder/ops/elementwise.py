"""Elementwise ops that are formulas over the rows of the op table.

They are written on handles, and not in `ir/composites.py`, because they also take scalars and follow nvFuser's
promotion at each step.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from fusion.frontend.builder.arguments import ValLike, as_scalar, as_tensor, as_val
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import as_dtype
from fusion.frontend.builder.ops.promotion import can_cast, common_type, convert, float_type
from fusion.frontend.builder.ops.table import answer, copy, rows
from fusion.frontend.builder.recording import recorded
from fusion.ir import DataType, Kind, primitives
from fusion.ir.ops import highest, lowest
from fusion.ir.scalar import constant

add, sub, mul, div, fmod = rows("add", "sub", "mul", "div", "fmod")
absolute, trunc, sigmoid, minimum, maximum = rows("abs", "trunc", "sigmoid", "minimum", "maximum")
eq, lt, le, ge, logical_or, where = rows("eq", "lt", "le", "ge", "logical_or", "where")


def _keeping_type(x: ValLike, formula: Callable[[Val], Val]) -> Val:
    """Applies `formula` and keeps the type of `x`. A narrow float goes through it in Float, and is rounded once."""
    x = as_val(x)
    return convert(formula(convert(x, x._dtype.compute_type)), x._dtype)


def _promoted(*operands: ValLike) -> list[Val]:
    values = [as_val(each) for each in operands]
    dtype = common_type(values).compute_type
    return [convert(each, dtype) for each in values]


def _scalar(value: ValLike, name: str, like: Val) -> Val:
    return convert(Val(as_scalar(value, name)), like._dtype)


def _holds(integer: DataType, other: DataType) -> bool:
    """Whether the type `integer` can represent every value of the type `other`."""
    least, greatest = lowest(integer).real, highest(integer).real
    return least <= lowest(other).real and highest(other).real <= greatest


def _bound(value: ValLike, name: str, like: Val) -> Val:
    """A bound of `clamp` in the type of `like`. It saturates to an integer type's range, where a cast would wrap."""
    bound, dtype = Val(as_scalar(value, name)), like._dtype
    if dtype.kind is not Kind.INTEGER or _holds(dtype, bound._dtype):
        return convert(bound, dtype)
    wide = convert(bound, DataType.Double)
    least, greatest = (Val(constant(end(dtype), dtype)) for end in (lowest, highest))
    is_below, is_above = lt(wide, convert(least, DataType.Double)), ge(wide, float(highest(dtype).real + 1))
    inside = convert(where(logical_or(is_below, is_above), False, bound), dtype)
    return where(is_below, least, where(is_above, greatest, inside))


@recorded
def cast(arg: ValLike, dtype: DataType) -> Val:
    x, dtype = as_val(arg, "arg"), as_dtype(dtype, allows_fp4=True)
    if not can_cast(x._dtype, dtype):
        raise RuntimeError(f"there is no cast from {x._dtype.name} to {dtype.name}; go through Float")
    result = convert(x, dtype)
    return copy(result) if result._value is x._value else result


@recorded
def set(x: ValLike, /) -> Val:
    """A copy."""
    return copy(as_val(x))


@recorded
def segment_set(x: TensorView, /) -> TensorView:
    """A copy whose users run in a later kernel than the one that computes it."""
    return TensorView(primitives.copy(as_tensor(x)._value, boundary=True), x._dtype, x._expanded)


@recorded
def real(x: ValLike, /) -> Val:
    return copy(as_val(x))


@recorded
def imag(x: ValLike, /) -> Val:
    raise RuntimeError(f"the operand must be complex, but is {as_val(x)._dtype.name}")


@recorded
def isreal(x: ValLike, /) -> Val:
    return answer(as_val(x), True)


def _float_test(x: ValLike, test: Callable[[Val], Val]) -> Val:
    x = as_val(x)
    return test(convert(x, x._dtype.compute_type)) if x._dtype.kind is Kind.FLOAT else answer(x, False)


@recorded
def isinf(x: ValLike, /) -> Val:
    return _float_test(x, lambda x: eq(absolute(x), math.inf))


@recorded
def isposinf(x: ValLike, /) -> Val:
    return _float_test(x, lambda x: eq(x, math.inf))


@recorded
def isneginf(x: ValLike, /) -> Val:
    return _float_test(x, lambda x: eq(x, -math.inf))


@recorded
def frac(x: ValLike, /) -> Val:
    return _keeping_type(x, lambda x: sub(x, trunc(x)))


@recorded
def relu(x: ValLike, /) -> Val:
    return _keeping_type(x, lambda x: maximum(x, 0))


@recorded
def silu(x: ValLike, /) -> Val:
    return _keeping_type(x, lambda x: mul(x, sigmoid(x)))


@recorded
def truediv(a: ValLike, b: ValLike, /) -> Val:
    """Division in floating point. `div` keeps integers, and truncates."""
    a, b = as_val(a), as_val(b)
    dtype = float_type([a, b])
    return div(convert(a, dtype), convert(b, dtype))


@recorded
def reciprocal(x: ValLike, /) -> Val:
    return truediv(1, x)


@recorded
def mod(a: ValLike, b: ValLike, /) -> Val:
    """C's `%`, which has the sign of the dividend."""
    return fmod(a, b)


@recorded
def lerp(start: ValLike, end: ValLike, weight: ValLike, /) -> Val:
    start, end, weight = _promoted(start, end, weight)
    span = sub(end, start)
    # Stepping from the nearer end makes the weights 0 and 1 exact.
    return where(lt(absolute(weight), 0.5), add(start, mul(weight, span)), sub(end, mul(span, sub(1, weight))))


@recorded
def addcmul(a: ValLike, b: ValLike, c: ValLike, value: ValLike, /) -> Val:
    """`a + b * c * value`."""
    a, b, c = _promoted(a, b, c)
    return add(a, mul(mul(b, c), _scalar(value, "value", a)))


@recorded
def clamp(x: ValLike, lo: ValLike | None, hi: ValLike | None, /) -> Val:
    """Either bound may be None. The upper one is applied last."""

    def formula(x: Val) -> Val:
        x = x if lo is None else maximum(x, _bound(lo, "the lower bound", x))
        return x if hi is None else minimum(x, _bound(hi, "the upper bound", x))

    return copy(as_val(x)) if lo is None and hi is None else _keeping_type(x, formula)


@recorded
def threshold(x: ValLike, t: ValLike, v: ValLike, /) -> Val:
    """`v` where `x <= t`, and `x` elsewhere."""
    x, t = as_val(x), Val(as_scalar(t, "the threshold"))
    is_small = x._dtype.kind is Kind.INTEGER and x._dtype.itemsize < 8  # Promotion would wrap `t` to its width.
    return where(le(convert(x, DataType.Int) if is_small else x, t), _scalar(v, "the value", x), x)
