"""Constructors for tensor values, which work out shapes and types.

They trust their arguments: a front end checks what users pass, in its own terms, and `verify` checks the front end.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusion.ir import index
from fusion.ir.dtypes import DataType
from fusion.ir.ops import BITCASTS, OPS
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import (
    Assert,
    Broadcast,
    Cat,
    Copy,
    ExternMultiCall,
    Full,
    Gather,
    Input,
    Iota,
    Matmul,
    Operand,
    Pad,
    Permute,
    Pointwise,
    Reduce,
    Reshape,
    ResultOf,
    Scan,
    Scatter,
    SegmentedReduce,
    Shape,
    Slice,
    Tensor,
    with_extent,
)


def placeholder(shape: Sequence[Scalar], dtype: DataType) -> Input:
    """An input that promises nothing about its strides."""
    return Input((), tuple(shape), dtype, tuple(range(len(shape))))


def pointwise(op: str, *operands: Operand) -> Tensor:
    """A row of the op table on operands that already have one type and one shape. `elementwise` fits them first."""
    shape = next(operand.shape for operand in operands if isinstance(operand, Tensor))
    return Pointwise(operands, shape, OPS[op].result_type(operands[-1].dtype), op)


def require(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """Passes `x` on, with a check that the Bool `condition` of the same shape holds.

    If it does not, a CPU raises `message`, and a GPU fails a device-side assertion.
    """
    return Assert((condition, x, x), x.shape, x.dtype, "where", message=message)


def cast(x: Tensor, dtype: DataType) -> Tensor:
    return x if x.dtype is dtype else Pointwise((x,), x.shape, dtype, "cast")


def bitcast(x: Tensor, dtype: DataType) -> Tensor:
    """Reinterprets the bits of `x` as another type of the same width."""
    return x if x.dtype is dtype else pointwise(BITCASTS[dtype].name, x)


def broadcast(x: Tensor, shape: Sequence[Scalar], dims: Sequence[int]) -> Tensor:
    return Broadcast((x,), tuple(shape), x.dtype, tuple(dims))


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return Permute((x,), tuple(x.shape[dim] for dim in dims), x.dtype, tuple(dims))


def reshape(x: Tensor, shape: Sequence[Scalar]) -> Tensor:
    return Reshape((x,), tuple(shape), x.dtype)


def narrow(x: Tensor, starts: Sequence[Scalar], shape: Sequence[Scalar]) -> Tensor:
    """The box of `x` that has these starts and this shape."""
    return Slice((x, *starts), tuple(shape), x.dtype)


def pad(x: Tensor, before: Sequence[Scalar], after: Sequence[Scalar], value: Scalar) -> Tensor:
    shape = tuple(index.add(*widths) for widths in zip(before, x.shape, after, strict=True))
    return Pad((x, value, *before), shape, x.dtype)


def cat(parts: Sequence[Tensor], dim: int) -> Tensor:
    first = parts[0]
    length = index.add(*(part.shape[dim] for part in parts))
    return Cat(tuple(parts), with_extent(first.shape, dim, length), first.dtype, dim)


def gather(x: Tensor, positions: Tensor, dim: int) -> Tensor:
    return Gather((x, positions), positions.shape, x.dtype, dim)


def scatter(x: Tensor, positions: Tensor, updates: Tensor, dim: int, op: str | None = None) -> Tensor:
    return Scatter((x, positions, updates), x.shape, x.dtype, dim, op)


def reduce(op: str, x: Tensor, dims: Sequence[int]) -> Tensor:
    """A narrow float is reduced in FP32 and rounded once."""
    wide = cast(x, x.dtype.compute_type)
    shape = tuple(extent for dim, extent in enumerate(x.shape) if dim not in dims)
    return cast(Reduce((wide,), shape, wide.dtype, op, tuple(sorted(dims))), x.dtype)


def segmented_reduce(op: str, x: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    return SegmentedReduce((x, starts, ends), (*starts.shape, *x.shape[1:]), x.dtype, op)


def scan(op: str, x: Tensor, dim: int) -> Tensor:
    """A narrow float is scanned in FP32, and each result rounded once."""
    wide = cast(x, x.dtype.compute_type)
    return cast(Scan((wide,), x.shape, wide.dtype, op, dim), x.dtype)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The operands have one type and the same batch dims. The result is Float."""
    return Matmul((a, b), (*a.shape[:-1], b.shape[-1]), DataType.Float)


def extern_results(op: str, operands: Sequence[Operand], *types: tuple[Shape, DataType]) -> list[Tensor]:
    """The results of an extern call that returns several, given the shape and the type of each."""
    call = ExternMultiCall(tuple(operands), types[0][0], DataType.Null, op)
    return [ResultOf((call,), shape, dtype, position) for position, (shape, dtype) in enumerate(types)]


def iota(length: Scalar) -> Tensor:
    return Iota((), (length,), DataType.Int)


def full(shape: Sequence[Scalar], value: Scalar) -> Tensor:
    return Full((value,), tuple(shape), value.dtype)


def copy(x: Tensor, order: Sequence[int] | None = None, *, boundary: bool = False) -> Tensor:
    return Copy((x,), x.shape, x.dtype, None if order is None else tuple(order), boundary)
