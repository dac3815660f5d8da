"""Pieces of IR whose dims are named by letters, as in an einsum."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from fusion.ir import DataType, Graph, Output, Scalar, Tensor, index, primitives
from fusion.ir.matmuls import Groups, Scales, matmul
from fusion.ir.scalar import as_index, constant, symbol
from fusion.ir.tensor import Input

Constants: TypeAlias = tuple[tuple[str, int], ...]
"""The letters whose sizes are compiled in, with those sizes."""


class Equation(NamedTuple):
    """The dims of `d = a · b`, with a letter for each, as in an einsum.

    A letter that all three have is a batch dim, and one that `d` lacks is summed over. A letter that only `b` or only
    `d` has counts groups.
    """

    a: str
    b: str
    d: str

    @property
    def batch(self) -> str:
        return "".join(letter for letter in self.d if letter in self.a and letter in self.b)

    @property
    def m(self) -> str:
        """The letter of the GEMM's M dim."""
        return next(letter for letter in self.d if letter in self.a and letter not in self.b)

    @property
    def n(self) -> str:
        """The letter of the GEMM's N dim."""
        return next(letter for letter in self.d if letter in self.b and letter not in self.a)

    @property
    def k(self) -> str:
        """The letters that are summed over, which together form the GEMM's K dim."""
        return "".join(letter for letter in self.a if letter not in self.d)


def constants_of(sizes: Mapping[str, int], letters: str) -> Constants:
    return tuple((letter, size) for letter, size in sizes.items() if letter in letters)


def declare(
    dims: str, dtype: torch.dtype, constants: Constants, block: Sequence[int] = (), *, scattered: bool = False
) -> Input:
    """A graph input with a dim for each letter. A size that is not in `constants` is a symbol named by its letter.

    With `block`, the input has one element for each block of that shape, as scales do. The last blocks may be partial.
    """
    known = dict(constants)

    def extent(letter: str, side: int) -> Scalar:
        if letter in known:
            return as_index(-(-known[letter] // side))
        return symbol(letter if side == 1 else f"{letter}_by_{side}", low=0)

    shape = tuple(map(extent, dims, block or [1] * len(dims)))
    return Input((), shape, DataType.from_torch(dtype), tuple(range(len(dims))), scattered=scattered)


def writing(inputs: Sequence[Tensor], values: Mapping[Tensor, Tensor]) -> Graph:
    """A graph that returns nothing, and overwrites some of its inputs with these values."""
    outputs = (Output(value, inputs.index(target), returned=False) for target, value in values.items())
    return Graph(tuple(inputs), tuple(outputs))


def contract(
    equation: Equation, a: Tensor, b: Tensor, scales: Scales | None = None, groups: Groups | None = None
) -> Tensor:
    """The FP32 matmul that the equation describes. Scales have the same dims as their operands."""

    def others(dims: str) -> str:
        return "".join(letter for letter in dims if letter not in equation.m + equation.n + equation.k)

    def left(x: Tensor) -> Tensor:
        return _merge_dims(x, equation.a, *others(equation.a), equation.m, equation.k)

    def right(x: Tensor) -> Tensor:
        return _merge_dims(x, equation.b, *others(equation.b), equation.k, equation.n)

    arranged = scales and Scales(left(scales.left), right(scales.right), scales.block)
    return _merge_dims(
        matmul(left(a), right(b), arranged, groups), others(equation.d) + equation.m + equation.n, *equation.d
    )


def _merge_dims(x: Tensor, dims: str, *groups: str) -> Tensor:
    """A view of `x`, whose dims are named by `dims`, with one dim for each string of letters in `groups`."""
    shape = [index.product(x.shape[dims.index(letter)] for letter in group) for group in groups]
    return primitives.reshape(primitives.permute(x, [dims.index(letter) for letter in "".join(groups)]), shape)


def accumulate(accumulator: Tensor, c: Tensor | None = None) -> Tensor:
    """`accumulator + c`, in FP32. Without `c` it adds +0.0, so that a zero has the same sign as if added to zeros."""
    return accumulator + (0 if c is None else primitives.cast(c, DataType.Float))


def as_float(value: float) -> Scalar:
    return constant(value, DataType.Float)
