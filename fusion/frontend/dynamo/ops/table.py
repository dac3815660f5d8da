"""The table of ATen ops that have a form in the IR, and the helpers that its rows share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from fusion.ir import DataType, Scalar, Tensor, arithmetic, index, primitives
from fusion.ir.functions import broadcast_to
from fusion.ir.scalar import ONE, as_index, constant
from fusion.ir.tensor import Operand, Pointwise, Shape
from fusion.ir.values import Number

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

Size: TypeAlias = Scalar | int
Value: TypeAlias = Tensor | Scalar | Number
Row = TypeVar("Row", bound=Callable[..., Any])


class Unsupported(Exception):
    """Raised by a row that cannot translate this use of its op. The message says why ATen must run it."""


@dataclass(frozen=True)
class Result:
    """The shape and the type that tracing gave an op's result."""

    shape: Shape
    dtype: DataType
    follows_cpu_eager: bool = False
    """Whether to compute it as eager does on a CPU, for the few ops whose range differs from a GPU's."""

    @property
    def rank(self) -> int:
        return len(self.shape)


TABLE: dict[Any, Callable[..., Any]] = {}
"""The row of each op, for all its overloads. A row takes the op's `Result`, or a list of them, then its arguments."""


def imports(*ops: Any) -> Callable[[Row], Row]:
    """A decorator that registers a function as the row of these ATen ops."""

    def register(row: Row) -> Row:
        TABLE.update(dict.fromkeys(ops, row))
        return row

    return register


def as_scalar(value: Value, dtype: DataType) -> Scalar:
    assert not isinstance(value, Tensor)
    return arithmetic.cast(value, dtype) if isinstance(value, Scalar) else constant(value, dtype)


def as_operand(value: Value, dtype: DataType) -> Operand:
    """A tensor as it is, or a number converted as torch does: it may be a bool, or a float for an integer type."""
    return value if isinstance(value, Tensor) else as_scalar(value, dtype)


def is_one(value: Value) -> bool:
    return isinstance(value, int | float) and value == 1


def scaled_by(x: Tensor, alpha: Value) -> Tensor:
    """Applies the `alpha` argument of an op, which is usually the number 1."""
    return x if is_one(alpha) else x * as_operand(alpha, x.dtype)


def filled(shape: Sequence[Scalar], value: Value, dtype: DataType) -> Tensor:
    """A number, or a tensor that broadcasts, as a tensor of this shape and type."""
    if isinstance(value, Tensor):
        return broadcast_to(primitives.cast(value, dtype), shape)
    return primitives.full(shape, as_scalar(value, dtype))


def reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    extents = tuple(map(as_index, shape))
    return x if x.shape == extents else primitives.reshape(x, extents)


def with_ones(shape: Sequence[Scalar], dims: Iterable[int]) -> Shape:
    """`shape` with the extent 1 in each of `dims`."""
    ones = set(dims)
    return tuple(ONE if dim in ones else extent for dim, extent in enumerate(shape))


def axis(dim: int, rank: int) -> int:
    """A dim that may be negative, counted from the front. A 0-d tensor takes the dims of a vector."""
    return dim % max(rank, 1)


def positions_along(shape: Sequence[Scalar], dim: int) -> Tensor:
    """Each element's index in one dim."""
    return primitives.broadcast(primitives.iota(shape[dim]), shape, [dim])


def numbered(shape: Sequence[Scalar]) -> Tensor:
    """Each element's row-major position."""
    return reshaped(primitives.iota(index.product(shape)), shape)


def widened(x: Tensor) -> Tensor:
    """`x` in the type that torch computes in: Float if it is a narrow float."""
    return rounded(x, x.dtype.compute_type)


def rounded(x: Tensor, dtype: DataType) -> Tensor:
    """An implicit cast, which the program did not ask for.

    Between narrow and wide floats, `skip_roundings` may drop it.
    """
    if x.dtype is dtype or x.dtype.compute_type is not dtype.compute_type:
        return primitives.cast(x, dtype)
    return Pointwise((x,), x.shape, dtype, "cast", approximate=True)
