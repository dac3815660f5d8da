"""Complex functions as formulas over real parts, for the builder and for `torch.compile`.

The forms avoid overflow and cancellation where the result is in range, and follow the sign of zero at branch cuts.
At infinities and NaN, the functions that C has follow its table (Annex G). The others give their limit if there is one.
"""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from fusion.ir import DataType

PART_TYPES = {DataType.ComplexFloat: DataType.Float, DataType.ComplexDouble: DataType.Double}

Term: TypeAlias = "Real | float"


def _row(name: str, *, reflected: bool = False) -> Callable[..., Real]:
    def call(*operands: Term) -> Real:
        kind = next(type(each) for each in operands if isinstance(each, Real))
        values = [each.value if isinstance(each, Real) else each for each in operands]
        return kind(kind.apply(name, *(values[::-1] if reflected else values)))

    return call


class Real(abc.ABC):
    """A real value of one front end, with Python's operators."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @staticmethod
    @abc.abstractmethod
    def apply(name: str, *operands: Any) -> Any:
        """A row of the op table on the front end's values, some of which may be numbers."""

    @abc.abstractmethod
    def constant(self, number: float) -> Real:
        """A number in the type of this value."""

    __add__, __sub__, __mul__, __truediv__, __neg__, __abs__ = map(_row, ("add", "sub", "mul", "div", "neg", "abs"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_row(x, reflected=True) for x in ("add", "sub", "mul", "div"))
    __lt__, __gt__, __and__, __or__ = map(_row, ("lt", "gt", "logical_and", "logical_or"))


where, equal, signbit, smaller, larger, atan2 = map(_row, ("where", "eq", "signbit", "minimum", "maximum", "atan2"))
_sqrt, _exp, _exp2, _expm1, _log, _log1p = map(_row, ("sqrt", "exp", "exp2", "expm1", "log", "log1p"))
_sin, _cos, _sinh, _cosh, _asinh = map(_row, ("sin", "cos", "sinh", "cosh", "asinh"))

_TANH_IS_ONE = 20
"""Beyond this argument, `tanh` rounds to 1 even in FP64."""


class Complex(NamedTuple):
    """A complex number `x + iy`."""

    x: Real
    y: Real


def _is_infinite(*parts: Real) -> Real:
    return functools.reduce(operator.or_, (equal(abs(part), math.inf) for part in parts))


def _with_sign(size: Real, of: Real) -> Real:
    """`size`, negated if `of` has its sign bit set."""
    return where(signbit(of), -size, size)


def _with_limit(z: Complex, plain: Complex, limit: Complex) -> Complex:
    """`plain`, or `limit` where `z` is infinite."""
    is_infinite = _is_infinite(*z)
    return Complex(where(is_infinite, limit.x, plain.x), where(is_infinite, limit.y, plain.y))


def _zero_or(part: Real, value: Real) -> Real:
    """`part` where it is zero, and else `value`. A function that keeps an axis does so even beside a NaN."""
    return where(equal(part, 0), part, value)


def _times_sine(factor: Real, angle: Real) -> Real:
    """`factor * sin(angle)`, which is exactly 0 at an angle of 0, even if `factor` is infinite."""
    return where(equal(angle, 0), _with_sign(angle, factor), factor * _sin(angle))


def add(a: Complex, b: Complex) -> Complex:
    return Complex(a.x + b.x, a.y + b.y)


def sub(a: Complex, b: Complex) -> Complex:
    return Complex(a.x - b.x, a.y - b.y)


def neg(z: Complex) -> Complex:
    return Complex(-z.x, -z.y)


def conj(z: Complex) -> Complex:
    return Complex(z.x, -z.y)


def mul(a: Complex, b: Complex) -> Complex:
    return Complex(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x)


def div(a: Complex, b: Complex) -> Complex:
    """Scales the divisor to about 1 first, because its square may be out of range."""
    scale = larger(abs(b.x), abs(b.y))
    is_zero = equal(scale, 0)
    c, d = (where(_is_infinite(part), _with_sign(part.constant(1), part), part / scale) for part in b)
    c, d = where(is_zero, 1, c), where(is_zero, 0, d)
    norm = c * c + d * d
    c, d = c / norm, d / norm
    return Complex((a.x * c + a.y * d) / scale, (a.y * c - a.x * d) / scale)


def reciprocal(z: Complex) -> Complex:
    return div(Complex(z.x.constant(1), z.x.constant(0)), z)


def modulus(z: Complex) -> Real:
    big, small = larger(abs(z.x), abs(z.y)), smaller(abs(z.x), abs(z.y))
    ratio = small / big
    plain = where(equal(big, 0), big, big * _sqrt(1 + ratio * ratio))
    return where(_is_infinite(*z), math.inf, plain)


def phase(z: Complex) -> Real:
    return atan2(z.y, z.x)


def polar(radius: Real, angle: Real) -> Complex:
    return Complex(radius * _cos(angle), _times_sine(radius, angle))


def sign(z: Complex) -> Complex:
    size = modulus(z)
    return Complex(*(where(equal(size, 0), 0, part / size) for part in z))


def _scaled(z: Complex, factor: float) -> Complex:
    return Complex(z.x * factor, z.y * factor)


def _plus(number: float, z: Complex) -> Complex:
    return Complex(number + z.x, z.y)


def _rotated(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """Returns `z -> -i f(i z)`, which turns a circular function into its hyperbolic twin, and back."""

    def twin(z: Complex) -> Complex:
        x, y = function(Complex(-z.y, z.x))
        return Complex(y, -x)

    return twin


def sqrt(z: Complex) -> Complex:
    major = _sqrt(abs(z.x) * 0.5 + modulus(z) * 0.5)
    minor, is_left = where(equal(major, 0), major, abs(z.y) / major * 0.5), z.x < 0
    major, minor = (where(_is_infinite(z.y), math.inf, each) for each in (major, minor))
    return Complex(where(is_left, minor, major), _with_sign(where(is_left, major, minor), z.y))


def rsqrt(z: Complex) -> Complex:
    return reciprocal(sqrt(z))


def _angle_unless(is_irrelevant: Real, angle: Real) -> Real:
    """An angle that is inf or NaN becomes 0 where the result is the same for any angle."""
    return where(is_irrelevant, where(abs(angle) < math.inf, angle, 0), angle)


def _exponential(x: Real, radius: Real, angle: Real) -> Complex:
    """The number of this angle whose `radius` is an exponential of `x`. An infinite `x` outweighs a bad angle."""
    real = radius * _cos(_angle_unless(_is_infinite(x), angle))
    return Complex(real, _times_sine(radius, _angle_unless(equal(x, -math.inf), angle)))


def exp(z: Complex) -> Complex:
    return _exponential(z.x, _exp(z.x), z.y)


def exp2(z: Complex) -> Complex:
    return _exponential(z.x, _exp2(z.x), z.y * math.log(2))


def expm1(z: Complex) -> Complex:
    half = _sin(z.y * 0.5)
    plain = exp(z)
    return Complex(where(_is_infinite(z.x), plain.x - 1, _expm1(z.x) * _cos(z.y) - 2 * half * half), plain.y)


def log(z: Complex) -> Complex:
    return Complex(_log(modulus(z)), phase(z))


def log2(z: Complex) -> Complex:
    return _scaled(log(z), 1 / math.log(2))


def log10(z: Complex) -> Complex:
    return _scaled(log(z), 1 / math.log(10))


def log1p(z: Complex) -> Complex:
    plain, near_zero = log(_plus(1, z)), _log1p(z.x * (2 + z.x) + z.y * z.y) * 0.5
    return Complex(where(larger(abs(z.x), abs(z.y)) < 0.5, near_zero, plain.x), plain.y)


def pow(base: Complex, exponent: Complex) -> Complex:
    plain, is_one = exp(mul(exponent, log(base))), equal(exponent.x, 0) & equal(exponent.y, 0)
    is_zero = equal(base.x, 0) & equal(base.y, 0) & (exponent.x > 0)
    return Complex(where(is_one, 1, where(is_zero, 0, plain.x)), where(is_one | is_zero, 0, plain.y))


def sinh(z: Complex) -> Complex:
    without_angle = where(_is_infinite(z.x), math.inf, where(equal(z.x, 0), z.x, math.nan))
    real = where(abs(z.y) < math.inf, _sinh(z.x) * _cos(z.y), without_angle)
    return Complex(real, _times_sine(_cosh(z.x), z.y))


def cosh(z: Complex) -> Complex:
    real = _cosh(z.x) * _cos(_angle_unless(_is_infinite(z.x), z.y))
    return Complex(real, _times_sine(_sinh(z.x), _angle_unless(equal(z.x, 0), z.y)))


def sin(z: Complex) -> Complex:
    y, x = sinh(Complex(z.y, z.x))
    return Complex(x, y)


def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.y, z.x))


def tanh(z: Complex) -> Complex:
    x = larger(smaller(z.x, _TANH_IS_ONE), -_TANH_IS_ONE)
    y = _angle_unless(_is_infinite(z.x), z.y)
    s, c = _sinh(x), _cos(y)
    norm = s * s + c * c
    return Complex(_zero_or(z.x, s * _cosh(x) / norm), _zero_or(z.y, _sin(y) * c / norm))


def sigmoid(z: Complex) -> Complex:
    """Where the real part is negative, `exp(-z)` could overflow, so there this is `exp(z) / (1 + exp(z))`."""
    is_left = z.x < 0
    small = exp(Complex(-abs(z.x), where(is_left, z.y, -z.y)))
    return div(Complex(where(is_left, small.x, 1), where(is_left, small.y, 0)), _plus(1, small))


def silu(z: Complex) -> Complex:
    return mul(z, sigmoid(z))


def asin(z: Complex) -> Complex:
    a, b = sqrt(_plus(1, neg(z))), sqrt(_plus(1, z))
    plain = Complex(_zero_or(z.x, atan2(z.x, a.x * b.x - a.y * b.y)), _asinh(a.x * b.y - a.y * b.x))
    return _with_limit(z, plain, Complex(atan2(z.x, abs(z.y)), _with_sign(z.y.constant(math.inf), z.y)))


def acos(z: Complex) -> Complex:
    a, b = sqrt(_plus(1, neg(z))), sqrt(_plus(1, z))
    plain = Complex(where(equal(z.x, 0), math.pi / 2, 2 * atan2(a.x, b.x)), _asinh(b.x * a.y - b.y * a.x))
    return _with_limit(z, plain, Complex(atan2(abs(z.y), z.x), _with_sign(z.y.constant(-math.inf), z.y)))


def acosh(z: Complex) -> Complex:
    a, b = sqrt(_plus(-1, z)), sqrt(_plus(1, z))
    angle = 2 * atan2(a.y, b.x)
    angle = where(abs(z.y) < math.inf, angle, where(equal(z.x, 0), math.pi / 2, angle))
    plain = Complex(_asinh(a.x * b.x + a.y * b.y), angle)
    return _with_limit(z, plain, Complex(z.x.constant(math.inf), atan2(z.y, z.x)))


def atanh(z: Complex) -> Complex:
    x, y = _scaled(sub(log1p(z), log1p(neg(z))), 0.5)
    angle = where(_is_infinite(z.y), _with_sign(z.y.constant(math.pi / 2), z.y), y)
    return _with_limit(z, Complex(_zero_or(z.x, x), y), Complex(_with_sign(z.x.constant(0), z.x), angle))


def lerp(start: Complex, end: Complex, weight: Complex) -> Complex:
    return add(start, mul(weight, sub(end, start)))


def addcmul(a: Complex, b: Complex, c: Complex, value: Complex) -> Complex:
    return add(a, mul(mul(b, c), value))


tan, asinh, atan = map(_rotated, (tanh, asin, atanh))

_NAMES = (
    "add sub neg mul div reciprocal sign sqrt rsqrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan sinh cosh tanh "
    "asin acos atan asinh acosh atanh sigmoid silu lerp addcmul"
)
FUNCTIONS: dict[str, Callable[..., Complex]] = {"truediv": div} | {name: globals()[name] for name in _NAMES.split()}
