"""Puts partial results in a form that NCCL and gloo reduce as our kernels would.

They have no arithmetic on FP8, Bool or UInt64, and their maximum may drop a NaN.
"""

from __future__ import annotations

import math

from fusion.distributed.packing import narrow_or_pad, regrouped
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.functions import isnan, ne, where
from fusion.ir.ops import lowest
from fusion.ir.primitives import cast, cat
from fusion.ir.scalar import constant
from fusion.ir.tensor import Tensor

_SIGN_BIT = constant(lowest(DataType.Int), DataType.Int)


def encoded(x: Tensor, op: str, dim: int) -> Tensor:
    """`x` as it is sent, with a new dim at `dim`. For a max or min of floats, that holds values and NaN flags."""
    wire = cast(regrouped(x, dim, 0, 1), _wire_type(x.dtype))
    if _marks_nans(x.dtype, op):
        mark = constant(1 if op == "max" else -1, wire.dtype)
        return cat([wire, where(isnan(wire), mark, 0)], dim)
    return _in_signed_order(wire, x.dtype, op)


def decoded(wire: Tensor, op: str, dtype: DataType) -> Tensor:
    """Undoes `encoded` after the reduction. The dim that it added must now be the first."""
    if _marks_nans(dtype, op):
        values, flags = (narrow_or_pad(wire, 0, start, 1) for start in (0, 1))
        wire = where(ne(flags, 0), math.nan, values)
    return cast(regrouped(_in_signed_order(wire, dtype, op), 0, 1), dtype)


def _wire_type(dtype: DataType) -> DataType:
    if dtype.kind is Kind.FLOAT and dtype.itemsize == 1:
        return DataType.Float
    return {DataType.Bool: DataType.Int32, DataType.UInt64: DataType.Int}.get(dtype, dtype)


def _marks_nans(dtype: DataType, op: str) -> bool:
    return dtype.kind is Kind.FLOAT and op in ("max", "min")


def _in_signed_order(wire: Tensor, dtype: DataType, op: str) -> Tensor:
    """Flips the sign bit of UInt64 values, so that a signed max or min orders them. It is its own inverse."""
    return wire ^ _SIGN_BIT if dtype is DataType.UInt64 and op in ("max", "min") else wire
