"""Checks on the plain Python arguments of builder calls.

An argument of the wrong Python type is a `TypeError`, and one with a wrong value a `RuntimeError`.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy

from fusion.ir import DataType, Kind, Scalar
from fusion.ir.dtypes import FLOAT4S
from fusion.ir.scalar import constant


def is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, but got the {type(value).__name__} {value!r}")


def as_int(value: Any, name: str) -> int:
    if not is_int(value):
        raise wrong_type(name, "an int", value)
    if not -(1 << 63) <= value < 1 << 63:
        raise TypeError(f"{name} must fit in 64 bits, but is {value}")
    return int(value)


def as_flag(value: object, name: str) -> bool:
    """A bool. It also accepts 0 and 1, which the scripts that nvFuser prints use."""
    if not (isinstance(value, bool | numpy.bool_) or (is_int(value) and value in (0, 1))):
        raise wrong_type(name, "a bool", value)
    return bool(value)


def as_list(values: object, name: str) -> list[Any]:
    if isinstance(values, numpy.ndarray):
        values = values.tolist()
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise wrong_type(name, "a list or a tuple", values)
    return list(values)


def as_ints(values: object, name: str) -> list[int]:
    return [as_int(value, f"each entry of {name}") for value in as_list(values, name)]


def as_dim(value: object, rank: int) -> int:
    """Checks a dim, which may be negative, and returns it counted from the front."""
    dim = as_int(value, "dim")
    if not -rank <= dim < rank:
        raise RuntimeError(f"dim {dim} is out of range for a tensor of rank {rank}")
    return dim % rank


def as_dims(values: object, rank: int, name: str = "dims") -> list[int]:
    """Checks that the dims are distinct and in range, and returns them counted from the front."""
    given = as_ints(values, name)
    if any(not -rank <= dim < rank for dim in given):
        raise RuntimeError(f"{name} {given} is out of range for a tensor of rank {rank}")
    dims = [dim % rank for dim in given]
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"{name} {given} has a repeat")
    return dims


def as_permutation(values: object, rank: int, name: str) -> list[int]:
    expect_length(as_list(values, name), rank, name)
    return as_dims(values, rank, name)


def expect_length(values: Sequence[object], rank: int, name: str) -> None:
    if len(values) != rank:
        raise RuntimeError(f"{name} has length {len(values)}, but the tensor has rank {rank}")


def as_dtype(dtype: object, *, allows_fp4: bool = False) -> DataType:
    if not isinstance(dtype, DataType):
        raise wrong_type("dtype", "a DataType", dtype)
    if dtype is DataType.Null:
        raise RuntimeError("a dtype is needed, but got DataType.Null")
    if dtype.kind is Kind.COMPLEX:
        raise RuntimeError(f"dtype cannot be complex, but is {dtype.name}")
    if dtype in FLOAT4S and not allows_fp4:
        raise RuntimeError(f"only an input, a cast or a quantisation makes {dtype.name}")
    return dtype


def as_constant(value: object, name: str) -> Scalar:
    """A Python number as a Bool, an Int or a Double."""
    if isinstance(value, bool | numpy.bool_):
        return constant(bool(value), DataType.Bool)
    if is_int(value):
        return constant(as_int(value, name), DataType.Int)
    if isinstance(value, numbers.Real):
        return constant(float(value), DataType.Double)
    if isinstance(value, numbers.Complex):
        raise RuntimeError(f"{name} cannot be complex, but is {value}")
    raise wrong_type(name, "a handle or a number", value)
