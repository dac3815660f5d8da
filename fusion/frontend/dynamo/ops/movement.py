"""Views, and the other ops that only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusion.frontend.dynamo.ops.table import (
    Result,
    Size,
    Unsupported,
    Value,
    as_scalar,
    aten,
    axis,
    filled,
    imports,
    reshaped,
    rounded,
    widened,
)
from fusion.ir import DataType, Scalar, Tensor, arithmetic, index, primitives
from fusion.ir.functions import broadcast_to, where
from fusion.ir.ops import BITCASTS
from fusion.ir.scalar import ONE, ZERO, as_index
from fusion.ir.tensor import Full, Gather, Iota, with_extent


def strided_slice(x: Tensor, dim: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    """`length` elements along `dim`, from `start` and `step` apart."""
    start, length, step = map(as_index, (start, length, step))
    if step is ONE or length is ONE:
        return primitives.narrow(x, with_extent([ZERO] * x.rank, dim, start), with_extent(x.shape, dim, length))
    # The last step may reach past the end, in lanes that are dropped.
    steps = reshaped(padded(x, dim, -start, length * step, 0), with_extent(x.shape, dim, length, step))
    return reshaped(strided_slice(steps, dim + 1, 0, 1), with_extent(x.shape, dim, length))


def padded(x: Tensor, dim: int, before: Size, length: Size, fill: Value, step: Size = 1) -> Tensor:
    """The reverse of `strided_slice`: puts `x` in a dim of `length`, from `before` and `step` apart, amid `fill`."""
    if as_index(step) is not ONE:
        steps = padded(reshaped(x, with_extent(x.shape, dim, x.shape[dim], 1)), dim + 1, 0, step, fill)
        x = reshaped(steps, with_extent(x.shape, dim, x.shape[dim] * step))
    widths = with_extent([ZERO] * x.rank, dim, before)
    return replace(primitives.pad(x, widths, widths, as_scalar(fill, x.dtype)), shape=with_extent(x.shape, dim, length))


def _wrapped(position: Size | None, extent: Scalar) -> Scalar:
    """The start of a Python slice, counted from the front and clamped to the extent."""
    return arithmetic.slice_bound(as_index(0 if position is None else position), extent)


@imports(aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach)
def view(out: Result, x: Tensor, *_: object) -> Tensor:
    if x.dtype is not out.dtype and (
        x.dtype.itemsize != out.dtype.itemsize or not {x.dtype, out.dtype} <= BITCASTS.keys()
    ):
        raise Unsupported("it reads bits as a type of another width or kind")
    return reshaped(primitives.bitcast(x, out.dtype), out.shape)


@imports(aten.expand)
def expand(out: Result, x: Tensor, *_: object, implicit: bool = False) -> Tensor:
    return broadcast_to(x, out.shape)


@imports(aten.permute)
def permute(out: Result, x: Tensor, dims: Sequence[int]) -> Tensor:
    return primitives.permute(x, [axis(dim, x.rank) for dim in dims])


@imports(aten.transpose, aten.t)
def transpose(out: Result, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    first, second = axis(first, x.rank), axis(second, x.rank)
    return primitives.permute(x, [{first: second, second: first}.get(dim, dim) for dim in range(x.rank)])


@imports(aten.slice)
def slice_(out: Result, x: Tensor, dim: int = 0, start: Size | None = None, _: object = None, step: Size = 1) -> Tensor:
    dim = axis(dim, x.rank)
    return strided_slice(x, dim, _wrapped(start, x.shape[dim]), out.shape[dim], step)


@imports(aten.select)
def select(out: Result, x: Tensor, dim: int, position: Size) -> Tensor:
    dim = axis(dim, x.rank)
    return reshaped(strided_slice(x, dim, _wrapped(position, x.shape[dim]), 1), out.shape)


@imports(aten.split, aten.split_with_sizes)
def split(outs: Sequence[Result], x: Tensor, _: object, dim: int = 0) -> list[Tensor]:
    dim = axis(dim, x.rank)
    lengths = [out.shape[dim] for out in outs]
    return [
        strided_slice(x, dim, start, length) for start, length in zip(itertools.accumulate([ZERO, *lengths]), lengths)
    ]


@imports(aten.unbind)
def unbind(outs: Sequence[Result], x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(out, x, dim, position) for position, out in enumerate(outs)]


@imports(aten.cat)
def cat(out: Result, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    kept = [primitives.cast(part, out.dtype) for part in parts if ZERO not in part.shape]
    if len(kept) < 2:
        return kept[0] if kept else filled(out.shape, 0, out.dtype)
    return replace(primitives.cat(kept, axis(dim, out.rank)), shape=out.shape)


@imports(aten.constant_pad_nd)
def pad(out: Result, x: Tensor, widths: Sequence[Size], value: Value = 0) -> Tensor:
    before = [ZERO] * (x.rank - len(widths) // 2) + [as_index(width) for width in reversed(widths[::2])]
    return replace(primitives.pad(x, before, before, as_scalar(value, x.dtype)), shape=out.shape)


@imports(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_pad_backward(out: Result, gradient: Tensor, x: Tensor, widths: Sequence[Size]) -> Tensor:
    """Each edge element also gets the gradients of its copies in the padding."""
    total = widened(gradient)
    for dim, pair in zip(reversed(range(x.rank)), zip(widths[::2], widths[1::2])):
        length, whole = total.shape[dim], total
        before, after = (index.minimum(index.maximum(as_index(width), ZERO), length) for width in pair)
        total = padded(whole, dim, -pair[0], x.shape[dim], 0)
        for start, count, edge in ((ZERO, before, ZERO), (length - after, after, x.shape[dim] - 1)):
            copies = primitives.reduce("sum", strided_slice(whole, dim, start, count), [dim])
            total = total + padded(reshaped(copies, with_extent(whole.shape, dim, 1)), dim, edge, x.shape[dim], 0)
    return rounded(total, out.dtype)


@imports(aten.slice_scatter)
def slice_scatter(
    out: Result, x: Tensor, part: Tensor, dim: int = 0, start: Size | None = None, _: object = None, step: Size = 1
) -> Tensor:
    dim = axis(dim, x.rank)
    part, place = primitives.cast(part, x.dtype), (dim, _wrapped(start, x.shape[dim]), x.shape[dim])
    if part.shape == x.shape:
        return part
    if isinstance(x, Full):
        return padded(part, *place, x.scalars[0], step)
    inside = padded(filled(part.shape, True, DataType.Bool), *place, False, step)
    return where(inside, padded(part, *place, 0, step), x)


@imports(aten.select_scatter)
def select_scatter(out: Result, x: Tensor, part: Tensor, dim: int, position: Size) -> Tensor:
    dim = axis(dim, x.rank)
    return slice_scatter(out, x, reshaped(part, with_extent(x.shape, dim, 1)), dim, position)


@imports(aten.repeat)
def repeat(out: Result, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    x = reshaped(x, [ONE] * (out.rank - x.rank) + list(x.shape))
    tiles = [extent for pair in zip(map(as_index, repeats), x.shape, strict=True) for extent in pair]
    return reshaped(primitives.broadcast(x, tiles, range(1, 2 * x.rank, 2)), out.shape)


@imports(aten.flip)
def flip(out: Result, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in (axis(each, x.rank) for each in dims if x.rank):
        # Positions of the type Index fold into the address, so the loads need no check and can be vectors.
        backwards = primitives.cast(x.shape[dim] - 1 - Iota((), (x.shape[dim],), DataType.Index), DataType.Int)
        x = Gather((x, primitives.broadcast(backwards, x.shape, [dim])), x.shape, x.dtype, dim, in_range=True)
    return x
