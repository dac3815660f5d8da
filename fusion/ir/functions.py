"""Plain functions on tensors. With the operators of `Tensor`, they let code read like its formula.

All take their operands by the one rule of `tensor.elementwise`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from fusion.ir import index, primitives
from fusion.ir.scalar import ONE, Scalar
from fusion.ir.tensor import Operand, OperandLike, Tensor, elementwise

Dims: TypeAlias = Iterable[int] | int
"""One dim or several. A negative dim counts from the end."""


def _unary(op: str) -> Callable[[Tensor], Tensor]:
    return lambda x: elementwise(op, x)


def _binary(op: str) -> Callable[[OperandLike, OperandLike], Tensor]:
    return lambda a, b: elementwise(op, a, b)


sqrt, rsqrt, exp, log, tanh, sigmoid, floor = map(_unary, ("sqrt", "rsqrt", "exp", "log", "tanh", "sigmoid", "floor"))
isnan, isfinite, signbit = map(_unary, ("isnan", "isfinite", "signbit"))
eq, ne, minimum, maximum, fmod = map(_binary, ("eq", "ne", "minimum", "maximum", "fmod"))

trunc_div = _binary("div")
"""Integer division that rounds toward zero, as C's does. Tensors have no `//`, because Python's rounds down."""


def ceil_div(x: Tensor, divisor: int) -> Tensor:
    """Integer division that rounds up. `x` must not be negative."""
    return trunc_div(x + (divisor - 1), divisor)


def round_up(x: Tensor, multiple: int) -> Tensor:
    """The least multiple of `multiple` that is not below `x`, which must not be negative."""
    return ceil_div(x, multiple) * multiple


def exact_div(a: OperandLike, b: OperandLike) -> Tensor:
    """Float division that is correctly rounded, even where `/` could use an approximate instruction.

    A quotient that is about to be quantised needs this, because an error in its last bit can decide a tie.
    """
    return replace(elementwise("div", a, b), pinned=True)


def where(condition: Operand, yes: OperandLike, no: OperandLike) -> Tensor:
    """At least one of `yes` and `no` must be a tensor or a `Scalar`, which gives the result its type."""
    return elementwise("where", condition, yes, no)


def clamp(x: Tensor, low: OperandLike | None = None, high: OperandLike | None = None) -> Tensor:
    """The upper bound is applied last, and NaN stays NaN."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def is_between(x: Tensor, low: OperandLike, high: OperandLike) -> Tensor:
    """Whether `low <= x <= high`, which is false for NaN."""
    return (x >= low) & (x <= high)


def broadcast_to(x: Tensor, shape: Sequence[Scalar]) -> Tensor:
    """Broadcasts as torch does, aligning the last dims."""
    return x if x.shape == tuple(shape) else primitives.broadcast(x, shape, range(len(shape) - x.rank, len(shape)))


def unreduce(total: Tensor, shape: Sequence[Scalar], dims: Dims) -> Tensor:
    """Broadcasts the result of a reduction over `dims` back to `shape`, which is the shape that was reduced."""
    reduced = _sorted_dims(dims, len(shape))
    return primitives.broadcast(total, shape, [dim for dim in range(len(shape)) if dim not in reduced])


def reduce_sum(x: Tensor, dims: Dims, *, keepdim: bool = False) -> Tensor:
    return _reduce("sum", x, dims, keepdim)


def reduce_max(x: Tensor, dims: Dims, *, keepdim: bool = False) -> Tensor:
    return _reduce("max", x, dims, keepdim)


def reduce_min(x: Tensor, dims: Dims, *, keepdim: bool = False) -> Tensor:
    return _reduce("min", x, dims, keepdim)


def mean(x: Tensor, dims: Dims, *, keepdim: bool = False) -> Tensor:
    reduced = _sorted_dims(dims, x.rank)
    result = reduce_sum(x, reduced) / reduced_count(x, reduced)
    return _with_kept_dims(result, x, reduced) if keepdim else result


def reduced_count(x: Tensor, dims: Dims) -> Scalar:
    """The number of elements that go into each result of a reduction over `dims`."""
    return index.product(x.shape[dim] for dim in _sorted_dims(dims, x.rank))


def _reduce(op: str, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    reduced = _sorted_dims(dims, x.rank)
    result = primitives.reduce(op, x, reduced)
    return _with_kept_dims(result, x, reduced) if keepdim else result


def _with_kept_dims(total: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    return unreduce(total, [ONE if dim in dims else extent for dim, extent in enumerate(x.shape)], dims)


def _sorted_dims(dims: Dims, rank: int) -> list[int]:
    return sorted(range(rank)[dim] for dim in ([dims] if isinstance(dims, int) else dims))
