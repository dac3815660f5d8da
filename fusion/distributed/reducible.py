"""Puts partial results in a form that NCCL and gloo reduce as our kernels would.

They have no arithmetic on FP8, Bool or UInt64, and their maximum may drop a NaN.
"""

from __future__ import annotations

import math

from fusion.distributed.packing import narrow_or_pad, regrouped
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.ops import lowest
from fusion.ir.primitives import cast, cat, pointwise
from fusion.ir.scalar import constant
from fusion.ir.tensor import Tensor

_SIGN_BIT = constant(lowest(DataType.Int), DataType.Int)


def encoded(x: Tensor, op: str, dim: int) -> Tensor:
    """It has one more dim, at `dim`. For an extreme of floats, that holds the values and then marks for the NaNs."""
    wire = cast(regrouped(x, dim, 0, 1), _wire_type(x.dtype))
    if _marks_nans(x.dtype, op):
        mark = constant(1 if op == "max" else -1, wire.dtype)
        return cat([wire, pointwise("where", pointwise("isnan", wire), mark, constant(0, wire.dtype))], dim)
    return _in_signed_order(wire, x.dtype, op)


def decoded(wire: Tensor, op: str, dtype: DataType) -> Tensor:
    """The dim that was added is now the first."""
    if _marks_nans(dtype, op):
        is_nan = pointwise("ne", narrow_or_pad(wire, 0, 1, 1), constant(0, wire.dtype))
        wire = pointwise("where", is_nan, constant(math.nan, wire.dtype), narrow_or_pad(wire, 0, 0, 1))
    return cast(regrouped(_in_signed_order(wire, dtype, op), 0, 1), dtype)


def _wire_type(dtype: DataType) -> DataType:
    if dtype.kind is Kind.FLOAT and dtype.itemsize == 1:
        return DataType.Float
    return {DataType.Bool: DataType.Int32, DataType.UInt64: DataType.Int}.get(dtype, dtype)


def _marks_nans(dtype: DataType, op: str) -> bool:
    return dtype.kind is Kind.FLOAT and op in ("max", "min")


def _in_signed_order(wire: Tensor, dtype: DataType, op: str) -> Tensor:
    """It is its own inverse."""
    return pointwise("bitwise_xor", wire, _SIGN_BIT) if dtype is DataType.UInt64 and op in ("max", "min") else wire
