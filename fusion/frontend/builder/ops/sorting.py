"""Sorting and top-k, which are extern calls: ATen finds the positions. NaN counts as larger than any number."""

from __future__ import annotations

from fusion.frontend.builder.arguments import as_handle, as_scalar, as_tensor
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import as_dim, as_flag
from fusion.frontend.builder.ops.factories import full
from fusion.frontend.builder.recording import recorded, require
from fusion.ir import DataType, Scalar, Tensor, primitives
from fusion.ir.arithmetic import cast, in_range
from fusion.ir.scalar import as_index, constant
from fusion.ir.tensor import ExternCall, with_extent


def _flags(**flags: bool) -> list[Scalar]:
    return [constant(as_flag(flag, name), DataType.Bool) for name, flag in flags.items()]


def _keys(x: Tensor) -> Tensor:
    """Values in the same order, of a type that ATen sorts on any device."""
    if x.dtype is DataType.UInt64:
        return primitives.bitcast(x, DataType.Int) ^ (1 << 63)
    if x.dtype is DataType.Bool:
        return primitives.cast(x, DataType.Byte)
    return primitives.cast(x, DataType.Float) if x.dtype.is_narrow and x.dtype.itemsize == 1 else x


@recorded
def argsort(arg: TensorView, dim: int, descending: bool = False, stable: bool = False) -> TensorView:
    x, options = as_tensor(arg)._value, _flags(descending=descending, stable=stable)
    dim = as_dim(dim, x.rank or 1)
    if not x.rank:
        return full([], 0, DataType.Int)
    return TensorView(ExternCall((_keys(x), as_index(dim), *options), x.shape, DataType.Int, "argsort"))


@recorded
def topk(
    arg: TensorView, k: Val, dim: int = -1, largest: bool = True, sorted: bool = False
) -> tuple[TensorView, TensorView]:
    """The values and their positions. `k` is a scalar handle of type Int."""
    x, options = as_tensor(arg)._value, _flags(largest=largest, sorted=sorted)
    dim, count = as_dim(dim, x.rank), as_scalar(as_handle(k, "k"), "k")
    if count.dtype is not DataType.Int:
        raise RuntimeError(f"k must be an Int, but is {count.dtype.name}")
    count, size = cast(count, DataType.Index), x.shape[dim]
    require(in_range(count, size + 1), f"k must be from 0 to {{1}}, the size of dim {dim}, but is {{0}}", count, size)
    shape = with_extent(x.shape, dim, count)
    positions = ExternCall((_keys(x), count, as_index(dim), *options), shape, DataType.Int, "topk")
    return TensorView(primitives.gather(x, positions, dim), arg._dtype), TensorView(positions)
