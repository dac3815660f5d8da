"""nvFuser's type promotion.

It differs from PyTorch's in two ways: a scalar of a higher kind keeps its own width, and Index absorbs the other
integers.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import overload

from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.inputs import stored_type
from fusion.ir import DataType, Kind, Scalar, arithmetic, primitives
from fusion.ir.dtypes import FLOAT4S
from fusion.ir.formats import bitwise

_FLOAT8_PARTNERS = (DataType.Half, DataType.BFloat16, DataType.Float, DataType.Double)


def common_type(operands: Sequence[Val]) -> DataType:
    """Tensors with dims outrank 0-d ones, which outrank scalars. A lower tier counts only if its kind is higher."""
    tiers = ([each._dtype for each in operands if _tier(each) == tier] for tier in range(3))
    # Of equal kinds, `max` keeps the first.
    return max((functools.reduce(_join, dtypes) for dtypes in tiers if dtypes), key=lambda dtype: dtype.kind)


def float_type(operands: Sequence[Val]) -> DataType:
    """The type that a floating-point op computes in: the common type, with narrow floats and integers made Float."""
    dtype = common_type(operands)
    return dtype.compute_type if dtype.kind is Kind.FLOAT else DataType.Float


def _tier(operand: Val) -> int:
    return (0 if operand.ndim else 1) if isinstance(operand, TensorView) else 2


def _join(a: DataType, b: DataType) -> DataType:
    if a is b or a.kind is not b.kind:
        return a if a.kind > b.kind else b
    if DataType.Index in (a, b):
        return DataType.Index
    if DataType.UInt64 in (a, b) or {a, b} == {DataType.Byte, DataType.Char}:
        raise RuntimeError(f"{a.name} and {b.name} have no common type; cast one of them")
    if a.is_narrow and b.is_narrow:
        return DataType.Float
    return a if a.itemsize > b.itemsize else b


def can_cast(source: DataType, target: DataType) -> bool:
    """Whether there is a direct cast. An 8-bit float converts only to and from the wider floats."""
    pairs = ((source, target), (target, source))
    return source is target or all(b in _FLOAT8_PARTNERS for a, b in pairs if a.is_narrow and a.itemsize == 1)


@overload
def convert(x: TensorView, dtype: DataType) -> TensorView: ...
@overload
def convert(x: Val, dtype: DataType) -> Val: ...
def convert(x: Val, dtype: DataType) -> Val:
    """Casts `x`, through Float if there is no direct cast. It returns `x` itself if that has the type already."""
    if x._dtype is dtype:
        return x
    if not can_cast(x._dtype, dtype):
        x = convert(x, DataType.Float)
    if dtype in FLOAT4S:
        if not isinstance(x, TensorView) or dtype is not DataType.Float4_e2m1fn:
            raise RuntimeError(f"{x} cannot become {dtype.name}: only a tensor converts, and only to Float4_e2m1fn")
        return TensorView(bitwise.round_to_e2m1(x._value, stored_type(dtype)), dtype, x._expanded)
    if isinstance(x, TensorView):
        return TensorView(primitives.cast(x._value, stored_type(dtype)), dtype, x._expanded)
    assert isinstance(x._value, Scalar)
    return Val(arithmetic.cast(x._value, dtype))


def as_element(value: Scalar, dtype: DataType) -> Scalar:
    """Casts a scalar to the type in which a tensor of `dtype` holds its elements."""
    if dtype in FLOAT4S and not (value.is_constant and value.value == 0):
        raise RuntimeError(f"the only scalar that fills a {dtype.name} tensor is 0, but got {value}")
    if not can_cast(value.dtype, dtype):
        value = arithmetic.cast(value, DataType.Float)
    return arithmetic.cast(value, stored_type(dtype))
