"""Finds the part of a mask that is a band of diagonals, such as a causal mask, a sliding window or a length.

A band is a conjunction of inequalities that are linear in the positions of the query and the key. It gives the range
of tiles that a kernel visits, and of those in which nothing is hidden, with no summary of the mask.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fusion.ir.arithmetic import Rewriter, all_of, apply, cast, conjuncts
from fusion.ir.dtypes import DataType
from fusion.ir.index import bounds, combine_bounds, maximum, negative, stride_of, terms, within
from fusion.ir.scalar import FALSE, ONE, TRUE, ZERO, Scalar, as_index, constant, walk

LONG = DataType.Int
LARGEST = 1 << 29
"""The largest constant that becomes part of an index. Data in a band is clamped to it."""
LONG_SEQUENCE = 1 << 20
"""What a symbolic length counts as, in the test of whether arithmetic on positions can overflow."""

_ON_INDICES = ("add", "sub", "mul", "neg", "abs", "minimum", "maximum", "lt", "le", "gt", "ge", "eq", "ne")


class Band(NamedTuple):
    """A Bool mask, as `all(x < 0 for x in inequalities) and rest`."""

    inequalities: tuple[Scalar, ...]
    rest: Scalar

    @property
    def mask(self) -> Scalar:
        return all_of([*map(negative, self.inequalities), self.rest])


def band_of(mask: Scalar, positions: Iterable[Scalar]) -> Band:
    """Splits a mask that is `narrowed`. `positions` are the indices of the query and of the key."""
    variables = frozenset(x for x in positions if x.variables)
    inequalities: list[Scalar] = []
    rest: list[Scalar] = []
    for test in conjuncts(mask):
        difference = _as_difference(test, variables)
        parts = [] if difference is None else list(_without_extremes(difference))
        if parts and all(_is_linear(x, variables) for x in parts):
            inequalities += parts
        else:
            rest.append(test)
    return Band(tuple(inequalities), all_of(rest))


def narrowed(formula: Scalar) -> Scalar:
    """Turns integer arithmetic on positions into index arithmetic, which simplifies, and takes 32 bits if it can."""
    return Rewriter(rule=_narrow)(formula)


def as_bool(mask: Scalar) -> Scalar:
    """The Bool form of a mask that adds 0 or -inf by a condition. Any other mask stays as it is."""
    x = mask
    while x.op == "cast" and mask.dtype is not DataType.Bool:
        x = x.args[0]
    if x.op != "where" or not all(each.is_constant for each in x.args[1:]):
        return TRUE if x.is_constant and x.value == 0 and x.dtype is not DataType.Bool else mask
    values = x.args[1].value, x.args[2].value
    if values == (-math.inf, 0):
        return narrowed(apply("logical_not", x.args[0]))
    return x.args[0] if values == (0, -math.inf) else mask


def _narrow(x: Scalar) -> Scalar | None:
    match x.op, x.args:
        case "bitwise_and", (a, b) if x.dtype is DataType.Bool:
            return all_of((a, b))
        case "logical_or" | "bitwise_or", (a, b) if x.dtype is DataType.Bool and (a.is_constant or b.is_constant):
            return TRUE if TRUE in (a, b) else b if a is FALSE else a
        case "where", (test, a, b) if b is FALSE:
            return all_of((test, a))
        case "logical_not", (test,):
            return _negated(test)
        case "checked", (position, extent, _) if (index := _as_index(position)) and within(index, extent):
            return index
    indices = [index for each in x.args if (index := _as_index(each))]
    if not indices or len(indices) < len(x.args):
        return None
    if x.op not in _ON_INDICES:
        return None
    result = maximum(indices[0], -indices[0]) if x.op == "abs" else apply(x.op, *indices)
    # Integers wrap around, which a hash of the positions relies on, and indices do not.
    may_wrap = result.dtype is DataType.Index and _magnitude(result) >= 2 ** (8 * x.dtype.itemsize - 1)
    return None if may_wrap else cast(result, x.dtype)


def _negated(test: Scalar) -> Scalar | None:
    match test.op, test.args:
        case "negative", (x,):
            return negative(-x - 1)
        case "logical_not", (x,):
            return x
        case "logical_or" | "bitwise_or", sides:
            return all_of(_negated(x) or apply("logical_not", x) for x in sides)
    return None


def _as_index(x: Scalar) -> Scalar | None:
    """The index that an integer is a copy of, if there is one."""
    if x.dtype not in (LONG, DataType.Int32):
        return None
    if x.is_constant:
        return as_index(x.value) if abs(x.value) <= LARGEST else None
    if x.op != "cast":
        return None
    return x.args[0] if x.args[0].dtype is DataType.Index else _as_index(x.args[0])


def _as_difference(test: Scalar, variables: frozenset[Scalar]) -> Scalar | None:
    """An index that is negative where the test holds. It may hold data that is the same for all queries and keys."""
    if test.op == "negative":
        return test.args[0]
    if test is FALSE:
        return ZERO
    if test.op not in ("lt", "le", "gt", "ge") or test.args[0].dtype not in (LONG, DataType.Int32):
        return None
    low, high = test.args if test.op in ("lt", "le") else test.args[::-1]
    position, data = -ONE if test.op in ("le", "ge") else ZERO, list[tuple[int, Scalar]]()
    for sign, x in (*_addends(low, 1), *_addends(high, -1)):
        if (index := _as_index(x)) is not None:
            position += index * sign
        elif x.variables & variables:
            return None
        else:
            data.append((sign, cast(x, LONG)))
    if not data:
        return position
    return position + _clamped_sum(data) if _magnitude(position) < LARGEST else None


def _clamped_sum(addends: Sequence[tuple[int, Scalar]]) -> Scalar:
    """The sum of signed data, as an index. The first sign is applied last, as the lowest integer has no negative."""
    (first_sign, total), *others = addends
    for sign, x in others:
        total = apply("add" if sign == first_sign else "sub", total, x)
    clamped = apply("maximum", apply("minimum", total, constant(LARGEST, LONG)), constant(-LARGEST, LONG))
    return cast(clamped, DataType.Index) * first_sign


def _magnitude(index: Scalar) -> float:
    """The largest absolute value of an index, if no symbolic length exceeds `LONG_SEQUENCE`."""
    ranges: dict[Scalar, tuple[float, float]] = {}
    for x in walk([index]):
        if x.op in ("symbol", "variable", "checked"):
            ranges[x] = 0, bounds(x)[1] if math.isfinite(bounds(x)[1]) else LONG_SEQUENCE
        elif x.op in ("sum", "product", "min", "max", "//", "%"):
            ranges[x] = combine_bounds(x, [ranges[each] for each in x.args])
        else:
            ranges[x] = bounds(x)
    return max(map(abs, ranges[index]))


def _addends(x: Scalar, sign: int) -> Iterator[tuple[int, Scalar]]:
    if x.op in ("add", "sub"):
        yield from _addends(x.args[0], sign)
        yield from _addends(x.args[1], sign if x.op == "add" else -sign)
    else:
        yield sign, x


def _without_extremes(x: Scalar) -> Iterator[Scalar]:
    """Indices that are all negative exactly if `x` is: `max(a, b) + c` gives `a + c` and `b + c`."""
    for atoms, factor in terms(x).items():
        if len(atoms) == 1 and atoms[0].variables and atoms[0].op == ("max" if factor > 0 else "min"):
            for side in atoms[0].args:
                yield from _without_extremes(x + (side - atoms[0]) * factor)
            return
    yield x


def _is_linear(x: Scalar, variables: Iterable[Scalar]) -> bool:
    return all((stride := stride_of(x, each)) is not None and stride.is_constant for each in variables)
