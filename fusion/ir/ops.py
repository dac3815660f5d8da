"""The op table. Front ends, the evaluator, the printers and the tests all read these rows."""

from __future__ import annotations

import ctypes
import enum
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fusion.ir.dtypes import FLOAT4S, DataType, Kind
from fusion.ir.values import Number

FLOATS = frozenset({Kind.FLOAT})
INTEGERS = frozenset({Kind.INTEGER})
BITS = frozenset({Kind.BOOL, Kind.INTEGER})
BOOLS = frozenset({Kind.BOOL})
REALS = frozenset({Kind.BOOL, Kind.INTEGER, Kind.FLOAT})


class Promotion(enum.Enum):
    """How a front end picks the type that an op computes in. In the IR, the operands already have that type."""

    KEEP = "the operand's type"
    COMMON = "the operands' common type"
    TO_FLOAT = "the common type, with integers made floats"
    COMPARE = "the common type, giving Bool"
    LOGICAL = "Bool"
    SELECT = "a Bool condition, and the common type of the rest"
    REINTERPRET = "nothing: the operand's bits are taken as they are"


KEEP, COMMON, TO_FLOAT, COMPARE, LOGICAL, SELECT, REINTERPRET = Promotion


@dataclass(frozen=True)
class Op:
    """A row of the op table: an elementwise primitive, with its type rule, its reference in torch and its C code."""

    name: str
    promote: Promotion
    reference: Callable[..., torch.Tensor]
    code: str
    """A C expression over `{0}`, `{1}` and `{2}`. It never sees a narrow float, unless it only passes on its bits."""
    kinds: frozenset[Kind] = REALS
    approximate: str | None = field(default=None, kw_only=True)
    """Cheaper code for FP32 results that are about to be rounded to a narrow type."""
    continuous: bool = field(default=True, kw_only=True)
    """Whether a rounding error in an operand stays a rounding error in the result."""
    host: Callable[..., Any] | None = field(default=None, kw_only=True)
    """The same function on Python numbers, where Python's is exact. It spares a call a trip through torch."""
    result: DataType | None = field(default=None, kw_only=True)
    """The type of the result, if the operands do not decide it."""

    @property
    def arity(self) -> int:
        return sum(f"{{{position}}}" in self.code for position in range(3))

    def result_type(self, operand_type: DataType) -> DataType:
        return self.result or (DataType.Bool if self.promote is COMPARE else operand_type)

    def compute_type(self, operand_type: DataType) -> DataType:
        """The type in which `code` and `reference` take the operands."""
        return operand_type if self.promote in (SELECT, REINTERPRET) else operand_type.compute_type


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_floating_point():
        return a / b
    # The lowest integer over -1 overflows, and on x86 that ends the process.
    return torch.where(b == -1, -a, torch.div(a, torch.where(b == -1, 1, b), rounding_mode="trunc"))


def _shift_right_logical(a: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    first_bit_cleared = (a >> 1) & torch.iinfo(a.dtype).max
    return torch.where(count == 0, a, first_bit_cleared >> (count - 1))


def _libm(name: str, approximate: str | None = None) -> Op:
    return Op(name, TO_FLOAT, getattr(torch, name), f"{name}({{0}})", FLOATS, approximate=approximate)


def _bitcast(dtype: DataType) -> Op:
    name, code = f"bits_as_{dtype.c_name}", f"bit_cast<{dtype.c_name}>({{0}})"
    return Op(name, REINTERPRET, lambda x: x.view(dtype.torch_dtype), code, continuous=False, result=dtype)


BITCASTS: dict[DataType, Op] = {
    dtype: _bitcast(dtype)
    for dtype in DataType
    if dtype.kind in FLOATS | INTEGERS and dtype not in (DataType.Index, *FLOAT4S)
}
"""For each type, the row that reinterprets the bits of an operand of the same width as that type."""

_PLAIN_LIBM = "acos acosh asin asinh atan atanh cos cosh sin sinh tan exp2 expm1 log log10 log1p log2 erfc erfinv"

_ROWS = (
    *map(_libm, _PLAIN_LIBM.split()),
    _libm("lgamma"),
    _libm("sqrt"),
    _libm("rsqrt"),
    _libm("exp", approximate="fast_exp({0})"),
    _libm("erf", approximate="fast_erf({0})"),
    _libm("tanh", approximate="fast_tanh({0})"),
    _libm("sigmoid", approximate="fast_sigmoid({0})"),
    Op("erfcinv", TO_FLOAT, lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2), "erfcinv({0})", FLOATS),
    Op("atan2", TO_FLOAT, torch.atan2, "atan2({0}, {1})", FLOATS, continuous=False),
    Op("logaddexp", TO_FLOAT, torch.logaddexp, "logaddexp({0}, {1})", FLOATS),
    Op("ceil", KEEP, torch.ceil, "ceil({0})", FLOATS, continuous=False),
    Op("floor", KEEP, torch.floor, "floor({0})", FLOATS, continuous=False),
    Op("trunc", KEEP, torch.trunc, "trunc({0})", FLOATS, continuous=False),
    Op("round", KEEP, torch.round, "rint({0})", FLOATS, continuous=False),
    Op("abs", KEEP, torch.abs, "absolute({0})", FLOATS | INTEGERS, host=abs),
    Op("sign", KEEP, torch.sign, "signum({0})", FLOATS | INTEGERS, continuous=False),
    Op("neg", COMMON, torch.neg, "-{0}", FLOATS | INTEGERS, host=operator.neg),
    Op("add", COMMON, torch.add, "{0} + {1}", host=operator.add),
    Op("sub", COMMON, torch.sub, "{0} - {1}", FLOATS | INTEGERS, host=operator.sub),
    Op("mul", COMMON, torch.mul, "{0} * {1}", approximate="{0} * {1}", host=operator.mul),
    Op("div", COMMON, _divide, "quotient({0}, {1})", FLOATS | INTEGERS, approximate="fast_divide({0}, {1})"),
    Op("pow", COMMON, torch.pow, "power({0}, {1})", FLOATS | INTEGERS),
    Op("fmod", COMMON, torch.fmod, "truncated_mod({0}, {1})", FLOATS | INTEGERS, continuous=False),
    Op("remainder", COMMON, torch.remainder, "floored_mod({0}, {1})", FLOATS | INTEGERS, continuous=False),
    Op("minimum", COMMON, torch.minimum, "minimum({0}, {1})"),
    Op("maximum", COMMON, torch.maximum, "maximum({0}, {1})"),
    Op("nextafter", COMMON, torch.nextafter, "nextafter({0}, {1})", FLOATS, continuous=False),
    Op("gcd", COMMON, torch.gcd, "gcd({0}, {1})", INTEGERS),
    Op("eq", COMPARE, torch.eq, "{0} == {1}", host=operator.eq, continuous=False),
    Op("ne", COMPARE, torch.ne, "{0} != {1}", host=operator.ne, continuous=False),
    Op("lt", COMPARE, torch.lt, "{0} < {1}", host=operator.lt, continuous=False),
    Op("le", COMPARE, torch.le, "{0} <= {1}", host=operator.le, continuous=False),
    Op("gt", COMPARE, torch.gt, "{0} > {1}", host=operator.gt, continuous=False),
    Op("ge", COMPARE, torch.ge, "{0} >= {1}", host=operator.ge, continuous=False),
    Op("signbit", COMPARE, torch.signbit, "sign_bit({0})", FLOATS, continuous=False),
    Op("isnan", COMPARE, torch.isnan, "is_nan({0})", FLOATS, continuous=False),
    Op("isfinite", COMPARE, torch.isfinite, "is_finite({0})", FLOATS, continuous=False),
    Op("logical_not", LOGICAL, torch.logical_not, "!{0}", BOOLS, host=operator.not_),
    Op("logical_and", LOGICAL, torch.logical_and, "{0} && {1}", BOOLS, host=operator.and_),
    Op("logical_or", LOGICAL, torch.logical_or, "{0} || {1}", BOOLS, host=operator.or_),
    Op("bitwise_not", COMMON, torch.bitwise_not, "~{0}", INTEGERS, host=operator.invert),
    Op("bitwise_and", COMMON, torch.bitwise_and, "{0} & {1}", BITS, host=operator.and_),
    Op("bitwise_or", COMMON, torch.bitwise_or, "{0} | {1}", BITS, host=operator.or_),
    Op("bitwise_xor", COMMON, torch.bitwise_xor, "{0} ^ {1}", BITS, host=operator.xor),
    Op("bitwise_left_shift", COMMON, torch.bitwise_left_shift, "shift_left({0}, {1})", INTEGERS),
    Op("bitwise_right_shift", COMMON, torch.bitwise_right_shift, "shift_right({0}, {1})", INTEGERS),
    Op("logical_right_shift", COMMON, _shift_right_logical, "shift_right_logical({0}, {1})", INTEGERS),
    Op("where", SELECT, torch.where, "{0} ? {1} : {2}", host=lambda test, yes, no: yes if test else no),
    *BITCASTS.values(),
)
OPS: dict[str, Op] = {op.name: op for op in _ROWS}
"""The op table. `cast` is not in it, because its operand does not decide its result type."""
DIVISIONS = ("div", "fmod", "remainder")


class CodeSize(NamedTuple):
    """About how many GPU instructions an inlined copy of an op takes, slow paths included, by its compute type."""

    fp32: int
    fp64: int
    integer: int = 0


CODE_SIZES: dict[str, CodeSize] = {
    name: size
    for names, size in (
        ("sin cos tan", CodeSize(130, 60)),
        ("lgamma", CodeSize(210, 190)),
        ("pow", CodeSize(90, 80, 40)),
        ("fmod remainder", CodeSize(75, 260, 40)),
        ("gcd", CodeSize(0, 0, 40)),
        ("atan2", CodeSize(50, 120)),
        ("acosh asinh atanh erfc", CodeSize(40, 160)),
        ("erfcinv", CodeSize(40, 440)),
        ("erfinv", CodeSize(25, 280)),
        ("acos sinh log1p", CodeSize(25, 130)),
        ("log log2 log10 expm1 sigmoid", CodeSize(25, 80)),
        ("asin atan erf", CodeSize(20, 55)),
        ("logaddexp", CodeSize(0, 210)),
        ("tanh", CodeSize(0, 95)),
        ("cosh", CodeSize(0, 60)),
        ("exp exp2", CodeSize(0, 35)),
    )
    for name in names.split()
}
"""The ops whose code can be long, as counted in SASS for sm_90. A size is 0 where a call would be about as long."""


def lowest(dtype: DataType) -> Number:
    if dtype.kind is Kind.INTEGER:
        return torch.iinfo(dtype.torch_dtype).min
    return -math.inf if dtype.kind is Kind.FLOAT else False


def highest(dtype: DataType) -> Number:
    if dtype.kind is Kind.INTEGER:
        return torch.iinfo(dtype.torch_dtype).max
    return math.inf if dtype.kind is Kind.FLOAT else True


@dataclass(frozen=True)
class Reduction:
    """A reducing primitive: an associative row of `OPS`, and its identity."""

    name: str
    combine: str
    identity: Callable[[DataType], Number]
    reference: Callable[[torch.Tensor, int], torch.Tensor]
    """Reduces one dim, which is not empty."""
    scan: Callable[[torch.Tensor, int], torch.Tensor]
    """The reference for a scan along one dim."""


def _keeping_type(function: Callable[..., torch.Tensor]) -> Callable[[torch.Tensor, int], torch.Tensor]:
    """Casts the result back, because torch sums and multiplies all integers and bools in 64 bits."""
    return lambda x, dim: function(x, dim).to(x.dtype)


REDUCTIONS: dict[str, Reduction] = {
    row.name: row
    for row in (
        Reduction("sum", "add", lambda _: 0, _keeping_type(torch.sum), _keeping_type(torch.cumsum)),
        Reduction("prod", "mul", lambda _: 1, _keeping_type(torch.prod), _keeping_type(torch.cumprod)),
        Reduction("max", "maximum", lowest, torch.amax, lambda x, dim: torch.cummax(x, dim).values),
        Reduction("min", "minimum", highest, torch.amin, lambda x, dim: torch.cummin(x, dim).values),
        Reduction("logsumexp", "logaddexp", lowest, torch.logsumexp, torch.logcumsumexp),
    )
}


def convert(tensor: torch.Tensor, dtype: DataType) -> torch.Tensor:
    """The reference for `cast`. E4M3 has no infinity, and saturates."""
    if dtype is DataType.Float8_e4m3fn and tensor.dtype != dtype.torch_dtype:
        limit = torch.finfo(dtype.torch_dtype).max
        tensor = tensor.float().clamp(-limit, limit)
    return tensor.to(dtype.torch_dtype)


def represent(value: Number, dtype: DataType) -> Number:
    """The number that `value` becomes in `dtype`: rounded for a float type, and wrapped for an integer type."""
    if dtype.kind is Kind.BOOL:
        return bool(value)
    if dtype.kind is Kind.COMPLEX:
        return complex(value)
    real = value.real
    if dtype.kind is Kind.INTEGER:
        if not math.isfinite(real):
            raise RuntimeError(f"{real} cannot be converted to {dtype.name}")
        bits = 8 * dtype.itemsize
        low = -(1 << bits - 1) if dtype.torch_dtype.is_signed else 0
        return (int(real) - low) % (1 << bits) + low
    if dtype is DataType.Double:
        return float(real)
    if dtype is DataType.Float:
        return ctypes.c_float(real).value
    return convert(torch.tensor(float(real), dtype=torch.float64, device="cpu"), dtype).item()
