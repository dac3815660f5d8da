"""Polymorphic values: what constants, run-time scalars, extents and kernel arguments evaluate to.

Python's own types serve where they fit: bool, int, float, complex, a tensor, `bytes` for opaque data, and lists.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fusion.ir.dtypes import DataType

Number: TypeAlias = bool | int | float | complex


@dataclass(frozen=True)
class Pointer:
    """An address whose arithmetic counts elements, as in C."""

    address: int
    dtype: DataType

    @staticmethod
    def to(tensor: torch.Tensor) -> Pointer:
        return Pointer(tensor.data_ptr(), DataType.from_torch(tensor.dtype))

    def __add__(self, elements: int) -> Pointer:
        return Pointer(self.address + elements * self.dtype.itemsize, self.dtype)

    def __sub__(self, other: Pointer) -> int:
        if other.dtype is not self.dtype:
            raise TypeError(f"cannot subtract a pointer to {other.dtype.name} from one to {self.dtype.name}")
        return (self.address - other.address) // self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Struct:
    """Named fields, in order."""

    fields: tuple[tuple[str, Value], ...]

    def __getitem__(self, name: str) -> Value:
        return dict(self.fields)[name]


Value: TypeAlias = "Number | torch.Tensor | Pointer | Struct | bytes | list[Value]"


def value_key(value: Value) -> Hashable:
    """A key that two values share only if they are the same.

    `==` will not do: it joins `1`, `1.0` and `True`, joins the two zeros, and parts NaN from itself.
    """
    match value:
        case float():
            return float, value.hex()
        case complex():
            return complex, value.real.hex(), value.imag.hex()
        case torch.Tensor():
            return torch.Tensor, id(value)
        case Struct():
            return Struct, tuple((name, value_key(field)) for name, field in value.fields)
        case list():
            return list, tuple(map(value_key, value))
    return type(value).__name__, value


def same(first: Value, second: Value) -> bool:
    """Whether two values have one type and the same bits. Tensors are the same only if they are one object."""
    return value_key(first) == value_key(second)


def span_bytes(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of the last one that its strides reach."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0
