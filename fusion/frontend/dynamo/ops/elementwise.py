"""Elementwise ops, with PyTorch's type promotion."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from fusion.frontend.dynamo.ops.checks import as_divisor, held_by
from fusion.frontend.dynamo.ops.table import (
    Result,
    Unsupported,
    Value,
    as_operand,
    aten,
    filled,
    imports,
    prims,
    rounded,
    scaled_by,
    widened,
)
from fusion.ir import DataType, Kind, Scalar, Tensor, primitives
from fusion.ir.functions import (
    broadcast_to,
    clamp,
    eq,
    exact_div,
    floor,
    fmod,
    isnan,
    maximum,
    ne,
    signbit,
    where,
)
from fusion.ir.ops import OPS
from fusion.ir.scalar import ONE
from fusion.ir.tensor import elementwise

_NUMBER_TYPES = {bool: DataType.Bool, int: DataType.Int, float: DataType.Double}


def _operand(out: Result, value: Value, dtype: DataType) -> Tensor:
    """An operand of an op whose common type is `dtype`. As in eager, a number is not rounded to a narrow float."""
    if not isinstance(value, Tensor):
        return filled(out.shape, value, dtype.compute_type)
    common = value if value.rank == 0 else primitives.cast(value, dtype)
    return broadcast_to(rounded(common, dtype.compute_type), out.shape)


def _rounded_operand(out: Result, value: Value, dtype: DataType) -> Tensor:
    """Like `_operand`, but rounds a number to `dtype` too. Eager does so for comparisons and remainders."""
    return widened(filled(out.shape, value, dtype))


def formula(
    *ops: Any, read: Callable[[Result, Value, DataType], Tensor] = _operand
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Registers a formula as the row of `ops`.

    It gets operands that are broadcast and widened, and its result is rounded.
    """

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @imports(*ops)
        def row(out: Result, *values: Value | None, **options: Any) -> Tensor:
            operands = (None if each is None else read(out, each, out.dtype) for each in values)
            return rounded(function(*operands, **options), out.dtype)

        return function

    return register


def primitive(name: str, *operands: Tensor) -> Tensor:
    """A row of the IR's op table, or `Unsupported` if that has no code for the operands' type."""
    if operands[-1].dtype.kind not in OPS[name].kinds:
        raise Unsupported(f"kernels have no {name} of {operands[-1].dtype.torch_dtype}")
    return elementwise(name, *operands)


for _name in (
    *"acos acosh asin asinh atan atanh atan2 cos cosh sin sinh tan tanh exp exp2 expm1 log log10 log1p log2".split(),  # noqa: SIM905
    *("erf", "erfc", "erfinv", "lgamma", "sqrt", "rsqrt", "sigmoid", "neg", "abs", "sign", "mul", "pow", "gcd"),
    *("minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("bitwise_left_shift", "bitwise_right_shift"),
):
    formula(getattr(aten, _name))(functools.partial(primitive, _name))

formula(aten.fmod, read=_rounded_operand)(lambda a, b: primitive("fmod", a, as_divisor(b)))
formula(aten.remainder, read=_rounded_operand)(lambda a, b: primitive("remainder", a, as_divisor(b)))
formula(aten.__lshift__)(functools.partial(primitive, "bitwise_left_shift"))
formula(aten.__rshift__)(functools.partial(primitive, "bitwise_right_shift"))
formula(aten.clamp_min)(functools.partial(primitive, "maximum"))
formula(aten.clamp_max)(functools.partial(primitive, "minimum"))
formula(aten.reciprocal)(lambda x: 1 / x)
formula(aten._neg_view)(lambda x: -x)
formula(aten.relu)(lambda x: maximum(x, 0))
formula(aten.bitwise_not)(lambda x: ~x)
formula(aten.addcmul)(lambda x, a, b, value=1: x + as_operand(value, x.dtype) * a * b)
formula(prims.fma)(lambda a, b, x: x + a * b)


@imports(aten.addcdiv)
def addcdiv(out: Result, x: Tensor, a: Tensor, b: Tensor, value: Value = 1) -> Tensor:
    """Eager scales the dividend on a CPU, and the quotient on a GPU. One can overflow where the other does not."""
    x, a, b, scale = (_operand(out, each, out.dtype) for each in (x, a, b, value))
    step = scale * a / b if out.follows_cpu_eager else scale * (a / b)
    return rounded(x + step, out.dtype)


def _to_whole(name: str, x: Tensor) -> Tensor:
    return elementwise(name, x) if x.dtype.kind is Kind.FLOAT else x


for _name in ("ceil", "floor", "trunc"):
    formula(getattr(aten, _name))(functools.partial(_to_whole, _name))


@formula(aten.round)
def round_(x: Tensor, decimals: int = 0) -> Tensor:
    if decimals == 0:
        return _to_whole("round", x)
    if x.dtype.kind is not Kind.FLOAT:
        raise Unsupported(f"kernels have no round of {x.dtype.torch_dtype}")
    scale = float(f"1e{abs(decimals)}")  # Unlike a power, this overflows to infinity.
    return elementwise("round", x * scale) / scale if decimals > 0 else elementwise("round", x / scale) * scale


def _ignoring_nan(name: str, a: Tensor, b: Tensor) -> Tensor:
    return where(ne(a, a), b, where(ne(b, b), a, elementwise(name, a, b)))


formula(aten.fmax)(functools.partial(_ignoring_nan, "maximum"))
formula(aten.fmin)(functools.partial(_ignoring_nan, "minimum"))


@formula(aten.copysign)
def copysign(x: Tensor, sign: Tensor) -> Tensor:
    return where(eq(signbit(x), signbit(sign)), x, -x)


def _scaled_sum(name: str, a: Tensor, b: Tensor, alpha: Value = 1) -> Tensor:
    return primitive(name, a, scaled_by(b, alpha))


formula(aten.add)(functools.partial(_scaled_sum, "add"))
formula(aten.sub)(functools.partial(_scaled_sum, "sub"))
formula(aten.rsub)(lambda a, b, alpha=1: _scaled_sum("sub", b, a, alpha))


@imports(aten.div, aten.true_divide)
def divide(out: Result, dividend: Value, divisor: Value, rounding_mode: str | None = None) -> Tensor:
    a, b = _operand(out, dividend, out.dtype), as_divisor(_operand(out, divisor, out.dtype))
    quotient = primitive("div", a, b)
    if rounding_mode == "floor":
        quotient = _floored_quotient(a, b, quotient)
    elif rounding_mode == "trunc":
        # Eager rounds a narrow quotient before it truncates it, unless the divisor is one number.
        if out.dtype.is_narrow and isinstance(divisor, Tensor) and divisor.numel is not ONE:
            quotient = primitives.cast(primitives.cast(exact_div(a, b), out.dtype), a.dtype)
        quotient = _to_whole("trunc", quotient)
    return rounded(quotient, out.dtype)


def _floored_quotient(a: Tensor, b: Tensor, quotient: Tensor) -> Tensor:
    """Python's `a // b`, given the truncated or the float `quotient`."""
    rest = fmod(a, b)
    too_high = ne(rest, 0) & ne(rest < 0, b < 0)
    if a.dtype.kind is Kind.INTEGER:
        return where(too_high, quotient - 1, quotient)
    # Flooring the rounded quotient would make 1 // 0.1 ten, and Python says nine.
    near = (a - rest) / b
    near = where(too_high, near - 1, near)
    below = floor(near)
    whole = where(near - below > 0.5, below + 1, below)
    return where(eq(b, 0), quotient, where(eq(near, 0), quotient * 0, whole))


imports(aten.floor_divide)(functools.partial(divide, rounding_mode="floor"))


formula(aten.clamp)(clamp)


@formula(aten.lerp)
def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Steps from the nearer end, so that the weights 0 and 1 are exact."""
    is_late = abs(weight) >= 0.5
    step = where(is_late, weight - 1, weight) * (end - start)
    return where(is_late, end, start) + step


def common_type(*values: Value) -> DataType:
    """Torch's type promotion. Tensors with dims decide, unless a 0-d tensor or else a number is of a higher kind."""
    tiers: tuple[list[DataType], ...] = ([], [], [])
    for value in values:
        if isinstance(value, Tensor):
            tiers[value.rank == 0].append(value.dtype)
        else:
            dtype = value.dtype if isinstance(value, Scalar) else _NUMBER_TYPES[type(value)]
            tiers[2].append(DataType.from_torch(torch.get_default_dtype()) if dtype.kind is Kind.FLOAT else dtype)
    promoted = (functools.reduce(torch.promote_types, (each.torch_dtype for each in tier)) for tier in tiers if tier)
    return max(map(DataType.from_torch, promoted), key=lambda dtype: dtype.kind)


def _compare(name: str, out: Result, a: Value, b: Value) -> Tensor:
    dtype = common_type(a, b)
    return elementwise(name, *(_rounded_operand(out, each, dtype) for each in (a, b)))


def _logical(name: str, out: Result, *operands: Tensor) -> Tensor:
    return elementwise(name, *(filled(out.shape, each, DataType.Bool) for each in operands))


def _classify(test: Callable[[Tensor], Tensor], out: Result, x: Tensor) -> Tensor:
    return test(widened(x) if x.dtype.kind is Kind.FLOAT else primitives.cast(x, DataType.Float))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    imports(getattr(aten, _name))(functools.partial(_compare, _name))
for _name in ("logical_not", "logical_and", "logical_or"):
    imports(getattr(aten, _name))(functools.partial(_logical, _name))
imports(aten.logical_xor)(functools.partial(_logical, "ne"))
imports(aten.isnan)(functools.partial(_classify, isnan))
imports(aten.isinf)(functools.partial(_classify, lambda x: eq(abs(x), math.inf)))
imports(aten.signbit)(functools.partial(_classify, signbit))


@imports(aten.where)
def where_(out: Result, condition: Tensor, yes: Value, no: Value) -> Tensor:
    choices = (filled(out.shape, each, out.dtype) for each in (yes, no))
    return where(filled(out.shape, condition, DataType.Bool), *choices)


@imports(aten.masked_fill)
def masked_fill(out: Result, x: Tensor, mask: Tensor, value: Value) -> Tensor:
    return where_(out, mask, held_by(x.dtype, value), x)


@imports(
    aten._to_copy, aten.clone, aten.detach_copy, aten.lift_fresh_copy, prims.convert_element_type, prims.copy_strided
)
def convert(out: Result, x: Tensor, *_: object, **__: object) -> Tensor:
    return primitives.cast(x, out.dtype)


@imports(aten.copy, aten.fill)
def overwrite(out: Result, _: Tensor, value: Value, non_blocking: bool = False) -> Tensor:
    return filled(out.shape, value, out.dtype)
