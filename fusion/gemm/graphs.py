"""Pieces of IR whose dims are named by letters, as in an einsum."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch

from fusion.ir import DataType, Scalar, Tensor, index, primitives
from fusion.ir.scalar import as_index, constant, symbol
from fusion.ir.tensor import Input

Constants: TypeAlias = tuple[tuple[str, int], ...]
"""The letters whose sizes are compiled in, with those sizes."""


class Form(NamedTuple):
    """The dims of `d = a · b`. A letter of all three is a batch dim, and one that `d` lacks is summed over."""

    a: str
    b: str
    d: str

    @property
    def batch(self) -> str:
        return "".join(letter for letter in self.d if letter in self.a and letter in self.b)

    @property
    def summed(self) -> str:
        return "".join(letter for letter in self.a if letter not in self.d)


def constants_of(sizes: Mapping[str, int], letters: str) -> Constants:
    return tuple((letter, size) for letter, size in sizes.items() if letter in letters)


def declare(dims: str, dtype: torch.dtype, constants: Constants) -> Input:
    known = dict(constants)
    shape = tuple(as_index(known[letter]) if letter in known else symbol(letter, low=0) for letter in dims)
    return Input((), shape, DataType.from_torch(dtype), tuple(range(len(dims))))


def contract(form: Form, a: Tensor, b: Tensor) -> Tensor:
    """The FP32 product. Each operand has one dim that the other lacks."""
    (row,), (column,) = set(form.a) - set(form.b), set(form.b) - set(form.a)
    left = _grouped(a, form.a, *form.batch, row, form.summed)
    right = _grouped(b, form.b, *form.batch, form.summed, column)
    return _grouped(primitives.matmul(left, right), form.batch + row + column, *form.d)


def _grouped(x: Tensor, dims: str, *groups: str) -> Tensor:
    """A view with one dim for each group of letters."""
    shape = [index.product(x.shape[dims.index(letter)] for letter in group) for group in groups]
    return primitives.reshape(primitives.permute(x, [dims.index(letter) for letter in "".join(groups)]), shape)


def accumulate(product: Tensor, c: Tensor | None, dtype: DataType) -> Tensor:
    """`product + c`, rounded once. Without `c` it adds +0.0, so that a zero has the sign that accumulation gives."""
    addend = as_float(0) if c is None else primitives.cast(c, DataType.Float)
    return primitives.cast(primitives.pointwise("add", product, addend), dtype)


def as_float(value: float) -> Scalar:
    return constant(value, DataType.Float)
