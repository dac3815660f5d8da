"""Checks and converts the arguments of builder calls that are handles, or that may be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import as_constant, as_int, as_list, wrong_type
from fusion.frontend.builder.recording import current
from fusion.ir import DataType, Kind, Scalar, arithmetic
from fusion.ir.scalar import as_index

ValLike: TypeAlias = Val | bool | int | float | complex
Sizes: TypeAlias = Sequence[Val | int]


def as_val(value: object, name: str = "an operand") -> Val:
    """A handle for a real tensor, a real scalar handle or a Python number. `name` is the argument's, for errors."""
    if not isinstance(value, Val):
        return Val(as_constant(value, name))
    if of_this_definition(value, name)._parts is not None:
        raise RuntimeError(f"{name} cannot be complex, but is {value}")
    return value


def of_this_definition(value: Val, name: str) -> Val:
    """Returns `value` if it belongs to the definition that is being recorded, and otherwise raises."""
    if value._recording is not current():
        raise RuntimeError(f"{name}, {value}, belongs to another definition")
    return value


def as_tensor(value: object, name: str = "arg") -> TensorView:
    if not isinstance(value, TensorView):
        raise wrong_type(name, "a tensor handle", value)
    as_val(value, name)
    return value


def as_scalar(value: object, name: str) -> Scalar:
    """The IR value of a scalar handle or a Python number."""
    scalar = as_val(value, name)._value
    if not isinstance(scalar, Scalar):
        raise RuntimeError(f"{name} must be a scalar, but is the tensor {value}")
    return scalar


def as_handle(value: object, name: str, *, allows_complex: bool = False) -> Val:
    """Checks that an argument is a handle, where a Python number is not allowed."""
    if not isinstance(value, Val):
        raise wrong_type(name, "a handle, such as one from define_scalar", value)
    return of_this_definition(value, name) if allows_complex else as_val(value, name)


def as_size(value: object, name: str) -> Scalar:
    """The IR value of a size, a start or a width, which is given as an int or an integer scalar handle."""
    if not isinstance(value, Val):
        return as_index(as_int(value, name))
    scalar = as_scalar(value, name)
    if scalar.dtype.kind is not Kind.INTEGER:
        raise RuntimeError(f"{name} must be an integer, but is {scalar.dtype.name}")
    return arithmetic.cast(scalar, DataType.Index)


def as_sizes(values: object, name: str) -> list[Scalar]:
    """Sizes, starts or widths. A handle of floating type is truncated, as by a cast."""
    return [as_size(_truncated(value), f"each entry of {name}") for value in as_list(values, name)]


def _truncated(value: object) -> object:
    if isinstance(value, Val) and not value.is_tensor() and value._dtype.kind is Kind.FLOAT:
        return Val(arithmetic.cast(as_scalar(value, "a size"), DataType.Int))
    return value
