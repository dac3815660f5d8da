"""Bounds on the values of an integer tensor, from its types and constants alone.

They prove that a lookup in a table is in range, as when bytes index 256 entries, or a binary search is written out.
"""

from __future__ import annotations

import weakref
from typing import TypeAlias

from fusion.ir.dtypes import DataType, Kind
from fusion.ir.movement import VIEWS
from fusion.ir.ops import highest, lowest
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import Copy, Full, Operand, Pointwise, Tensor

Range: TypeAlias = tuple[int, int]
"""The least and the greatest value."""

_FOLLOWED = ("cast", "where", "add", "minimum", "maximum", "bitwise_and", "bitwise_right_shift")
_RANGES: weakref.WeakKeyDictionary[Tensor, Range] = weakref.WeakKeyDictionary()


def is_always_position(x: Tensor, extent: Scalar) -> bool:
    """Whether every element is in `range(extent)`, whatever the inputs hold."""
    low, high = value_range(x)
    return extent.is_constant and low >= 0 and high < extent.value


def value_range(x: Operand) -> Range:
    if isinstance(x, Scalar):
        return (int(x.value), int(x.value)) if x.is_constant else _of_type(x.dtype)
    stack = [x]
    while stack:
        if waiting := [each for each in _sources(stack[-1]) if isinstance(each, Tensor) and each not in _RANGES]:
            stack += waiting
        else:
            done = stack.pop()
            _RANGES[done] = _combine(
                done, [_RANGES[y] if isinstance(y, Tensor) else value_range(y) for y in _sources(done)]
            )
    return _RANGES[x]


def _of_type(dtype: DataType) -> Range:
    return int(lowest(dtype).real), int(highest(dtype).real)


def _sources(x: Tensor) -> tuple[Operand, ...]:
    """The operands whose ranges bound that of `x`. With none, only its type does."""
    if isinstance(x, (Copy, Full, *VIEWS)):
        return x.operands[:1]
    if isinstance(x, Pointwise) and x.op in _FOLLOWED and x.operands[-1].dtype.kind < Kind.FLOAT:
        return x.operands[-2:]
    return ()


def _combine(x: Tensor, ranges: list[Range]) -> Range:
    least, greatest = whole = _of_type(x.dtype)
    lows, highs = [low for low, _ in ranges], [high for _, high in ranges]
    match x.op if isinstance(x, Pointwise) else None:
        case _ if not ranges:
            return whole
        case "add":
            low, high = sum(lows), sum(highs)
        case "minimum":
            low, high = min(lows), min(highs)
        case "maximum":
            low, high = max(lows), max(highs)
        case "bitwise_and" if max(lows) >= 0:
            low, high = 0, min(high for low, high in ranges if low >= 0)
        case "bitwise_right_shift" if min(lows) >= 0:
            low, high = 0, highs[0] >> lows[1]
        case "bitwise_and" | "bitwise_right_shift":
            return whole
        case _:
            low, high = min(lows), max(highs)
    return (low, high) if least <= low and high <= greatest else whole  # A value that does not fit wraps around.
