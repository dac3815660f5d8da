"""Max pooling that saves one byte for each window, where ATen's indices take eight.

That byte, the window's *code*, is the distance of the maximum from the window's corner, with a digit for each dim. The
gradient is a gather: each element compares its own distance with the code of each of the few windows that cover it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from fusion.frontend.dynamo.ops.pooling import Side, Windows, joined, sides_of
from fusion.frontend.dynamo.ops.table import Result, aten, filled, imports, numbered, reshaped, rounded, widened
from fusion.ir import DataType, Kind, Tensor, primitives
from fusion.ir.functions import eq, isnan, maximum, unreduce, where
from fusion.ir.ops import lowest
from fusion.ir.scalar import as_index, constant
from fusion.ir.tensor import OperandLike


def radix(side: Side) -> int:
    """The base of a side's digit: the span of a window, rounded up to whole strides."""
    return ((side.size - 1) * side.dilation // side.stride + 1) * side.stride


def _sides(window: Sequence[int]) -> list[Side]:
    """The sides of a `window`, which lists the size, stride, padding and dilation of one dim after another."""
    return sides_of(len(window) // 4, *_aten_arguments(window))


def _aten_arguments(window: Sequence[int]) -> Iterator[Sequence[int]]:
    return (window[start::4] for start in range(4))


def _corners(side: Side, pooled: torch.Tensor) -> torch.Tensor:
    starts = torch.arange(pooled.shape[side.dim], device=pooled.device) * side.stride - side.padding
    return starts.view(-1, *[1] * (-1 - side.dim))


@torch.library.custom_op("fusion::max_pool", mutates_args=())
def max_pool(x: torch.Tensor, window: Sequence[int], ceil_mode: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The maximum and the code of each window."""
    sides = _sides(window)
    values, indices = getattr(aten, f"max_pool{len(sides)}d_with_indices")(x, *_aten_arguments(window), ceil_mode)
    codes, unit = torch.zeros_like(indices), 1
    for side in reversed(sides):
        codes += (indices % x.shape[side.dim] - _corners(side, indices)) * unit
        indices, unit = indices // x.shape[side.dim], unit * radix(side)
    return values, codes.to(torch.uint8)


@max_pool.register_fake
def _(x: torch.Tensor, window: Sequence[int], ceil_mode: bool) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = getattr(aten, f"max_pool{len(window) // 4}d_with_indices")(x, *_aten_arguments(window), ceil_mode)
    return values, indices.to(torch.uint8)


def _empty_input(
    gradient: torch.Tensor,
    codes: torch.Tensor,
    window: Sequence[int],
    plane: Sequence[int],
    order: Sequence[int],
    _: bool,
) -> torch.Tensor:
    shape = (*gradient.shape[: -len(plane)], *plane)
    return torch.empty_permuted(shape, list(order), dtype=gradient.dtype, device=gradient.device)


@torch.library.custom_op("fusion::max_pool_gradient", mutates_args=())
def max_pool_gradient(
    gradient: torch.Tensor,
    codes: torch.Tensor,
    window: Sequence[int],
    plane: Sequence[int],
    order: Sequence[int],
    ceil_mode: bool,
) -> torch.Tensor:
    """The gradient of the input, whose pooled dims have the sizes `plane`. `order` lists its dims, outermost first."""
    x, rest = _empty_input(gradient, codes, window, plane, order, ceil_mode), codes.long()
    indices, unit = torch.zeros_like(rest), 1
    for side in reversed(_sides(window)):
        indices += (rest % radix(side) + _corners(side, rest)) * unit
        rest, unit = rest // radix(side), unit * plane[side.dim]
    backward = getattr(aten, f"max_pool{len(plane)}d_with_indices_backward")
    return x.copy_(backward(gradient, x, *_aten_arguments(window), ceil_mode, indices))


max_pool_gradient.register_fake(_empty_input)


@imports(torch.ops.fusion.max_pool)
def _max_pool(outs: Sequence[Result], x: Tensor, window: Sequence[int], ceil_mode: bool) -> list[Tensor]:
    """As in eager, the code is that of the last NaN, or else of the first maximum that is not padding."""
    windows = Windows(_sides(window), x.shape, outs[0].shape)
    codes = {place: _code(windows, place) for place in windows.places}
    chosen: OperandLike = 0
    for place in reversed(codes):
        chosen = where(windows.positions(place) >= 0, _constant(windows, codes[place]), chosen)
    best, *_ = values = [windows.take(widened(x), place, lowest(x.dtype)) for place in codes]
    for value, code in itertools.islice(zip(values, codes.values(), strict=True), 1, None):
        wins = (value > best) | isnan(value) if x.dtype.kind is Kind.FLOAT else value > best
        best, chosen = maximum(best, value), where(wins, _constant(windows, code), chosen)
    assert isinstance(chosen, Tensor)
    return [rounded(best, x.dtype), primitives.cast(chosen, DataType.Byte)]


def _code(windows: Windows, place: Sequence[int]) -> int:
    code = 0
    for side, at in zip(windows.sides, place, strict=True):
        code = code * radix(side) + at * side.dilation
    return code


def _constant(windows: Windows, code: int) -> Tensor:
    return filled(windows.pooled, code, DataType.Int32)


@imports(torch.ops.fusion.max_pool_gradient)
def _max_pool_gradient(out: Result, gradient: Tensor, codes: Tensor, window: Sequence[int], *_: object) -> Tensor:
    """Cuts the padded input into tiles of one stride. A window then covers a few tiles, each at a fixed distance."""
    sides = _sides(window)
    lead = gradient.shape[: -len(sides)]
    tiled = (*lead, *(each for side in sides for each in (gradient.shape[side.dim], as_index(side.stride))))
    inside = range(len(lead) + 1, len(tiled), 2)
    all_codes = primitives.cast(numbered([as_index(radix(side)) for side in sides]), DataType.Int32)
    chosen, value = (unreduce(x, tiled, inside) for x in (primitives.cast(codes, DataType.Int32), widened(gradient)))

    def share(starts: Sequence[int]) -> Tensor:
        """What each window gives to the tile that begins `starts` past its corner."""
        own = primitives.narrow(all_codes, tuple(map(as_index, starts)), tuple(tiled[dim] for dim in inside))
        x = where(eq(chosen, primitives.broadcast(own, tiled, list(inside))), value, 0)
        x = reshaped(x, (*lead, *(gradient.shape[side.dim] * side.stride for side in sides)))
        shifts = [0] * len(lead) + [start - side.padding for side, start in zip(sides, starts, strict=True)]
        widths = [*map(as_index, shifts)]
        return replace(primitives.pad(x, widths, widths, constant(0, x.dtype)), shape=out.shape)

    starts = ({at * side.dilation // side.stride * side.stride for at in range(side.size)} for side in sides)
    return rounded(joined("add", map(share, itertools.product(*map(sorted, starts)))), out.dtype)
