"""Index arithmetic, simplified with known ranges and divisibility.

An index is a polynomial over atoms: symbols, variables, quotients, remainders, minima and maxima. Division floors.
Every rewrite here is an identity for all values that the facts of the symbols and the extents of the variables allow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import FALSE, ONE, TRUE, ZERO, Operator, Scalar, as_index, node

Monomial: TypeAlias = tuple[Scalar, ...]
Terms: TypeAlias = dict[Monomial, int]

INDEX = DataType.Index
_memoized = functools.lru_cache(maxsize=1 << 13)


def terms(x: Scalar) -> Terms:
    """The coefficient of each monomial. The constant's monomial is `()`."""
    if x.op == "const":
        return {(): x.attr} if x.attr else {}
    if x.op == "sum":
        return {_atoms(arg): factor for arg, factor in zip(x.args, x.attr, strict=True)}
    return {_atoms(x): 1}


def _atoms(monomial: Scalar) -> Monomial:
    return monomial.args if monomial.op == "product" else () if monomial is ONE else (monomial,)


def _monomial(atoms: Monomial) -> Scalar:
    return node("product", atoms, INDEX) if len(atoms) > 1 else atoms[0] if atoms else ONE


def polynomial(parts: Terms) -> Scalar:
    """The node for the sum of these terms, without simplifying them."""
    pairs = sorted(((_monomial(atoms), factor) for atoms, factor in parts.items() if factor), key=lambda p: p[0].digest)
    if not pairs:
        return ZERO
    if len(pairs) == 1 and pairs[0][0] is ONE:
        return as_index(pairs[0][1])
    if len(pairs) == 1 and pairs[0][1] == 1:
        return pairs[0][0]
    return node("sum", tuple(arg for arg, _ in pairs), INDEX, tuple(factor for _, factor in pairs))


def _accumulate(total: Terms, parts: Terms, sign: int = 1) -> Terms:
    """Adds `sign` times `parts` to `total`, in place."""
    for atoms, factor in parts.items():
        if updated := total.get(atoms, 0) + sign * factor:
            total[atoms] = updated
        else:
            total.pop(atoms, None)
    return total


def _without(atoms: Monomial, removed: Iterable[Scalar]) -> Monomial | None:
    """The monomial divided by the atoms in `removed`, or None if it lacks one of them."""
    rest = list(atoms)
    for atom in removed:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@_memoized
def add(*addends: Scalar) -> Scalar:
    total: Terms = {}
    for addend in addends:
        _accumulate(total, terms(addend))
    while _recombine(total):
        pass
    return polynomial(total)


def _recombine(total: Terms) -> bool:
    """Undoes one unflattening: `x // d * d + x % d` is `x`, and `x // d % e * d + x % d` is `x % (d * e)`."""
    remainders = [(atoms, atom) for atoms in total for atom in atoms if atom.op == "%"] if len(total) > 1 else []
    for atoms, remainder in remainders:
        x, divisor = remainder.args
        scale = polynomial({_without(atoms, [remainder]) or (): total[atoms]})
        quotient = x // divisor
        moduli = [other.args[1] for _, other in remainders if other is not remainder and bounds(other.args[1])[0] >= 0]
        for modulus in (None, *moduli):
            partner = terms(scale * divisor * (quotient if modulus is None else quotient % modulus))
            divides = any(atom.op in ("//", "%") and atom.variables for each in partner for atom in each)
            if divides and atoms not in partner and all(total.get(each) == factor for each, factor in partner.items()):
                del total[atoms]
                _accumulate(total, partner, -1)
                _accumulate(total, terms(scale * (x if modulus is None else x % (divisor * modulus))))
                return True
    return False


@_memoized
def multiply(a: Scalar, b: Scalar) -> Scalar:
    total: Terms = {}
    for left, left_factor in terms(a).items():
        for right, right_factor in terms(b).items():
            atoms = tuple(sorted(left + right, key=lambda atom: atom.digest))
            _accumulate(total, _cancel_exact_quotient(atoms, left_factor * right_factor))
    return polynomial(total)


def _cancel_exact_quotient(atoms: Monomial, factor: int) -> Terms:
    """`n // 8 * 8` is `n` when 8 is known to divide it."""
    for atom in atoms:
        if atom.op == "//" and atom.args[1].is_constant:
            x, divisor = atom.args[0], atom.args[1].value
            if factor % divisor == 0 and known_divisor(x) % divisor == 0:
                return terms(x * polynomial({_without(atoms, [atom]) or (): factor // divisor}))
    return {atoms: factor}


def product(factors: Iterable[Scalar]) -> Scalar:
    return functools.reduce(multiply, factors, ONE)


def same_count(a: Scalar, b: Scalar) -> bool:
    """Whether two products of extents are equal, even as different nodes like `m // 2 * n` and `m * (n // 2)`."""
    if a is b or a.is_constant or b.is_constant:
        return a is b
    quotients = (atom for x in (a, b) for atoms in terms(x) for atom in atoms if atom.op == "//")
    scale = math.prod(atom.args[1].value for atom in quotients if atom.args[1].is_constant)
    return scale > 1 and a * scale is b * scale


def ceil_divide(x: Scalar, divisor: Scalar | int) -> Scalar:
    return (x + divisor - 1) // divisor


def _divide_terms(x: Scalar, divisor: Scalar) -> tuple[Scalar, Scalar]:
    """`q` and `r` such that `x == q * divisor + r`, with every term that the divisor plainly divides in `q`."""
    if x is divisor:
        return ONE, ZERO
    if len(divisor_terms := terms(divisor)) != 1:
        return ZERO, x
    ((divisor_atoms, divisor_factor),) = divisor_terms.items()
    quotient: Terms = {}
    rest: Terms = {}
    for atoms, factor in terms(x).items():
        left = _without(atoms, divisor_atoms)
        if left is not None and (factor % divisor_factor == 0 or not atoms):
            quotient[left], rest[atoms] = divmod(factor, divisor_factor)
        else:
            rest[atoms] = factor
    return polynomial(quotient), polynomial(rest)


def _split_at(x: Scalar, step: int) -> tuple[Scalar, Scalar] | None:
    """Splits the terms of `x` into a multiple of `step` and a rest in `range(step)`, or returns None if it cannot."""
    parts = terms(x).items()
    small = polynomial({atoms: factor for atoms, factor in parts if _term_divisor(atoms, factor) % step})
    low, high = bounds(small)
    if not (math.isfinite(low) and math.isfinite(high)) or low // step != high // step:
        return None
    small -= int(low // step * step)
    return x - small, small


def _past_aligned_start(x: Scalar, divisor: Scalar) -> Scalar:
    """If `x` is an aligned start `y - y % m` plus other terms, returns the other terms. Otherwise returns `x`.

    The start counts as aligned if it is a multiple of `divisor`.
    """
    for atoms, factor in terms(x).items():
        if factor < 0 and len(atoms) == 1 and divisor.is_constant and _keeps_residue(atoms[0], factor, divisor.value):
            in_start = {atoms, *terms(atoms[0].args[0])}
            start = polynomial({each: n for each, n in terms(x).items() if each in in_start})
            return x - start if is_multiple(start, divisor.value) else x
    return x


def _digits(x: Scalar, divisor: Scalar) -> Iterator[tuple[Scalar, Scalar, Scalar, Scalar]]:
    """Each `(unit, high, low, rest)` with `x = unit * high + low`, `divisor = unit * rest` and `0 <= low < unit`."""
    if len(divisor_terms := terms(divisor)) == 1:
        ((divisor_atoms, divisor_factor),) = divisor_terms.items()
        units: dict[Scalar, tuple[int, int]] = {}
        for atoms, factor in terms(x).items():
            shared = _without(divisor_atoms, [atom for atom in divisor_atoms if atom not in atoms]) or ()
            common = math.gcd(factor, divisor_factor)
            units[polynomial({shared: common})] = len(shared), common
        for unit in sorted(units, key=units.__getitem__, reverse=True):
            high, low = _divide_terms(x, unit)
            if unit is not ONE and high is not ZERO and within(low, unit):
                yield unit, high, low, _divide_terms(divisor, unit)[0]
    # The divisor may also have a factor that only its facts tell of.
    known = known_divisor(divisor)
    for step in sorted({math.gcd(_term_divisor(*term), known) for term in terms(x).items()} - {0, 1}, reverse=True):
        if (split := _split_at(x, step)) and split[1] is not ZERO:
            yield ONE, split[0], split[1], divisor


@_memoized
def floor_divide(x: Scalar, divisor: Scalar) -> Scalar:
    if divisor is ZERO:  # Only an empty tensor has such an index, and nothing reads it.
        return ZERO
    if x.is_constant and divisor.is_constant:
        return as_index(x.value // divisor.value)
    if bounds(divisor)[0] < 0:
        return node("//", (x, divisor), INDEX)
    quotient, rest = _divide_terms(x, divisor)
    if rest is ZERO or within(rest, divisor):
        return quotient
    if (past := _past_aligned_start(rest, divisor)) not in (rest, ZERO):
        return quotient + (rest - past) // divisor + past // divisor
    for _, high, _, smaller in _digits(rest, divisor):
        return quotient + high // smaller
    if rest.op == "//" and bounds(rest.args[1])[0] > 0:
        return quotient + rest.args[0] // (rest.args[1] * divisor)
    if rest.op == "%" and bounds(rest.args[1])[0] >= 0 and rest.args[1] % divisor is ZERO:
        return quotient + rest.args[0] // divisor % (rest.args[1] // divisor)
    return quotient + node("//", (rest, divisor), INDEX)


@_memoized
def modulo(x: Scalar, divisor: Scalar) -> Scalar:
    if divisor is ZERO or (divisor.is_constant and is_multiple(x, divisor.value)):
        return ZERO
    if bounds(divisor)[0] < 0:
        return node("%", (x, divisor), INDEX)
    _, rest = _divide_terms(x, divisor)
    if rest is ZERO or within(rest, divisor):
        return rest
    if (past := _past_aligned_start(rest, divisor)) is not rest:
        return past % divisor
    for unit, high, low, smaller in _digits(rest, divisor):
        return unit * (high % smaller) + low
    if rest.op == "%" and rest.args[1] % divisor is ZERO:
        return rest.args[0] % divisor
    return node("%", (rest, divisor), INDEX)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return a if _at_most(a, b) else b if _at_most(b, a) else node("min", (a, b), INDEX)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    return b if _at_most(a, b) else a if _at_most(b, a) else node("max", (a, b), INDEX)


def less(a: Scalar | int, b: Scalar | int) -> Scalar:
    """The test `a < b`: a constant if ranges decide it."""
    return negative(as_index(a) - b)


@_memoized
def negative(x: Scalar) -> Scalar:
    """The test `x < 0`, the one form that all index inequalities take."""
    if _at_most(x, -ONE):
        return TRUE
    if _at_most(ZERO, x):
        return FALSE
    # Low digits that cannot tip the test are dropped, so that a whole vector shares one test.
    for step in sorted({_term_divisor(*term) for term in terms(x).items()} - {0, 1}, reverse=True):
        if (split := _split_at(x, step)) and split[1].variables:
            return negative(split[0])
    return node("negative", (x,), DataType.Bool)


def within(x: Scalar, extent: Scalar) -> bool:
    """Whether `0 <= x < extent` is certain."""
    return bounds(x)[0] >= 0 and _at_most(x + 1, extent)


def _at_most(a: Scalar, b: Scalar) -> bool:
    """Whether `a <= b` is certain."""
    difference = a - b
    return bounds(difference)[1] <= 0 or bounds(extreme(difference, upper=True))[1] <= 0


@_memoized
def extreme(x: Scalar, upper: bool, over: frozenset[Scalar] | None = None) -> Scalar:
    """An upper or lower bound on `x` as the variables `over` (all, by default) run through their extents.

    Each atom is bounded by itself. That matters after a merge, where the last iteration need not give each axis its
    largest index. An atom that has no such bound stays as it is.
    """
    addends = []
    for atoms, factor in terms(x).items():
        if len(atoms) > 1 and any(bounds(atom)[0] < 0 for atom in atoms):
            addends.append(polynomial({atoms: factor}))
        else:
            addends.append(product(_extreme_atom(atom, upper == (factor > 0), over) for atom in atoms) * factor)
    return add(*addends)


def _extreme_atom(atom: Scalar, upper: bool, over: frozenset[Scalar] | None) -> Scalar:
    if not (atom.variables if over is None else atom.variables & over):
        return atom
    if atom.op == "variable":
        return atom.args[0] - 1 if upper else ZERO
    if atom.op in ("//", "%") and bounds(atom.args[1])[0] > 0 and not atom.args[1].variables:
        x, divisor = atom.args
        if atom.op == "%":
            return divisor - 1 if upper else ZERO
        if not upper and bounds(x)[0] >= 0 and bounds(extreme(x, upper, over))[0] < 0:
            return ZERO
        limit = extreme(x, upper, over)
        multiple, left = _divide_terms(limit + 1, divisor)
        return multiple - 1 if upper and left is ZERO else limit // divisor
    return atom


def bounds(x: Scalar) -> tuple[float, float]:
    """The least and the greatest value that `x` can take. Either may be infinite."""
    if x.bounds is None:
        x.bounds = _bounds(x)
    return x.bounds


def _bounds(x: Scalar) -> tuple[float, float]:
    if x.op == "const":
        return x.attr, x.attr
    if x.op == "symbol":
        return x.attr.low, math.inf
    if x.op == "variable":
        return 0, max(bounds(x.args[0])[1] - 1, 0)
    if x.op in ("checked", "bounded"):
        return 0, math.inf
    if x.op not in ("sum", "product", "min", "max", "//", "%"):
        return -math.inf, math.inf
    return combine_bounds(x, [bounds(arg) for arg in x.args])


def combine_bounds(x: Scalar, ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The range of an index form, given those of its arguments."""
    if x.op == "sum":
        scaled = [_times(each, (factor, factor)) for each, factor in zip(ranges, x.attr, strict=True)]
        return sum(low for low, _ in scaled), sum(high for _, high in scaled)
    if x.op == "product":
        return functools.reduce(_times, ranges)
    (low, high), (other_low, other_high) = ranges
    if x.op in ("min", "max"):
        pick = min if x.op == "min" else max
        return pick(low, other_low), pick(high, other_high)
    if other_low < 0:
        return -math.inf, math.inf
    if x.op == "%":
        return 0, max(min(other_high - 1, high if low >= 0 else math.inf), 0)
    other_low, other_high = max(other_low, 1), max(other_high, 1)
    return _floored(low, other_low if low < 0 else other_high), _floored(high, other_high if high < 0 else other_low)


def _floored(a: float, b: float) -> float:
    return a if math.isinf(a) else (-1 if a < 0 else 0) if math.isinf(b) else a // b


def _times(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


@_memoized
def known_divisor(x: Scalar) -> int:
    """The largest number known to divide `x`; 0 for zero, which all numbers divide."""
    return math.gcd(*(_term_divisor(*term) for term in terms(x).items()))


def _term_divisor(atoms: Monomial, factor: int) -> int:
    for atom in atoms:
        if atom.op == "symbol":
            factor *= atom.attr.multiple_of
        elif atom.op in ("%", "min", "max"):
            factor *= math.gcd(*map(known_divisor, atom.args))
        elif atom.op == "//" and atom.args[1].is_constant:
            whole, left = divmod(known_divisor(atom.args[0]), atom.args[1].value)
            factor *= 1 if left else whole
    return abs(factor)


def is_multiple(x: Scalar, divisor: int) -> bool:
    """Whether `divisor` is sure to divide `x`. Unlike `known_divisor`, this sees that it divides `y - y % divisor`."""
    congruent = [
        (atoms[0].args[0] if len(atoms) == 1 and _keeps_residue(atoms[0], factor, divisor) else _monomial(atoms))
        * factor
        for atoms, factor in terms(x).items()
    ]
    return known_divisor(x) % divisor == 0 or known_divisor(add(*congruent)) % divisor == 0


def _keeps_residue(atom: Scalar, factor: int, divisor: int) -> bool:
    """Whether the atom is some `y % m` for which `factor * (y % m)` and `factor * y` differ by a multiple."""
    return atom.op == "%" and factor * known_divisor(atom.args[1]) % divisor == 0


def stride_of(x: Scalar, var: Scalar) -> Scalar | None:
    """The `s` for which `x` is `s * var` plus terms free of `var`, or None if `x` is not linear in `var`."""
    stride: Terms = {}
    for atoms, factor in terms(x).items():
        moving = [atom for atom in atoms if var in atom.variables]
        if moving and moving != [var]:
            return None
        if moving:
            stride[_without(atoms, moving) or ()] = factor
    return polynomial(stride)


def dot(index: Iterable[Scalar], strides: Iterable[Scalar]) -> Scalar:
    return add(*map(multiply, index, strides))


def dense_strides(shape: Sequence[Scalar], order: Sequence[int] | None = None) -> tuple[Scalar, ...]:
    """The strides of a tensor without gaps whose dims lie in memory in `order`, outermost first."""
    strides = [ONE] * len(shape)
    step = ONE
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def flatten(index: Sequence[Scalar], shape: Sequence[Scalar]) -> Scalar:
    """The row-major position of the element at `index`."""
    return dot(index, dense_strides(shape))


def unflatten(position: Scalar, shape: Sequence[Scalar]) -> tuple[Scalar, ...]:
    """The index of the element at a row-major `position`, which is taken to be in range."""
    index = []
    for dim in reversed(range(len(shape))):
        if shape[dim] is ONE:
            index.append(ZERO)
        elif all(extent is ONE for extent in shape[:dim]):
            index.append(position)
        else:
            index.append(position % shape[dim])
            position //= shape[dim]
    return tuple(reversed(index))


def _operator(function: Callable[[Scalar, Scalar], Scalar]) -> Operator:
    """Lets `function` take a number on its right. A tensor there is left to its own reflected operator."""

    def method(x: Scalar, other: Any) -> Any:
        is_index = isinstance(other, Scalar) or hasattr(other, "__int__")
        return function(x, as_index(other)) if is_index else NotImplemented

    return method


Scalar.__add__ = Scalar.__radd__ = _operator(add)
Scalar.__sub__ = _operator(lambda a, b: add(a, -b))
Scalar.__rsub__ = _operator(lambda a, b: add(b, -a))
Scalar.__mul__ = Scalar.__rmul__ = _operator(multiply)
Scalar.__floordiv__ = _operator(floor_divide)
Scalar.__mod__ = _operator(modulo)
