"""Integers that are ordered as floats are, so that a value and its position can be packed and compared as one."""

from __future__ import annotations

from fusion.frontend.dynamo.ops.table import widened
from fusion.ir import DataType, Kind, Tensor, primitives
from fusion.ir.functions import isnan, where
from fusion.ir.ops import highest

_SIGNED = {1: DataType.Char, 2: DataType.Short, 4: DataType.Int32, 8: DataType.Int}


def sort_key(x: Tensor) -> Tensor:
    """An integer of the same width and order. Every NaN has the largest key, and -0.0 is below 0.0."""
    if x.dtype.kind is not Kind.FLOAT:
        return x
    bits = primitives.bitcast(x, _SIGNED[x.dtype.itemsize])
    return where(isnan(widened(x)), highest(bits.dtype).real, _flip_if_negative(bits))


def from_sort_key(key: Tensor, dtype: DataType) -> Tensor:
    return primitives.bitcast(_flip_if_negative(key), dtype) if dtype.kind is Kind.FLOAT else key


def _flip_if_negative(bits: Tensor) -> Tensor:
    """Inverts all but the sign bit of a negative number, which reverses the order of the negative numbers."""
    return bits ^ (bits >> 8 * bits.dtype.itemsize - 1 & highest(bits.dtype).real)
