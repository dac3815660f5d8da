"""`grid_sample` of images and its gradients, as gathers and a scatter.

Every mode is separable. Along one dim a sample reads one, two or four pixels, its taps, and a pixel's weight is the
product of a vertical and a horizontal tap's.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion.frontend.dynamo.ops.table import aten

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC = -0.75
"""The slope at distance 1 of the cubic convolution kernel that torch uses."""


class _Tap(NamedTuple):
    """A pixel along one dim, for each sample."""

    pixel: Tensor
    weight: Any
    slope: Any
    """The derivative of the weight by the sample's coordinate in the grid."""


def _padded(at: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Any]:
    """Where the padding mode moves a position, and the derivative of that."""
    slope: Any = 1
    if padding == _REFLECTION:
        edge, span = (0.0, max(size - 1, 1)) if align_corners else (-0.5, size)
        folded = (at - edge).abs() % (2 * span)
        slope = torch.where((at < edge) == (folded > span), 1, -1)
        at = torch.minimum(folded, 2 * span - folded) + edge
    if padding == _ZEROS:
        return at, slope
    return at.clamp(0, size - 1), slope * ((at > 0) & (at < size - 1))


def _cubic(distance: Tensor, *, is_near: bool) -> tuple[Tensor, Tensor]:
    """The cubic convolution kernel and its derivative, for distances below 1 or else from 1 to 2."""
    a, b, c, d = (_CUBIC + 2, -_CUBIC - 3, 0, 1) if is_near else (_CUBIC, -5 * _CUBIC, 8 * _CUBIC, -4 * _CUBIC)
    return ((a * distance + b) * distance + c) * distance + d, (3 * a * distance + 2 * b) * distance + c


def _taps(coordinate: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> Iterator[_Tap]:
    scale = (size - 1 if align_corners else size) / 2
    at = (coordinate + 1) * scale - (0 if align_corners else 0.5)
    if mode == _BICUBIC:
        for offset in (-1, 0, 1, 2):
            pixel, sign = at.floor() + offset, 1 if offset <= 0 else -1
            weight, slope = _cubic(sign * (at - pixel), is_near=offset in (0, 1))
            yield _Tap(_padded(pixel, size, padding, align_corners)[0], weight, sign * scale * slope)
        return
    at, slope = _padded(at, size, padding, align_corners)
    if mode == _NEAREST:
        yield _Tap(at.round(), 1, 0)
    else:
        yield _Tap(at.floor(), 1 - (at - at.floor()), -scale * slope)
        yield _Tap(at.floor() + 1, at - at.floor(), scale * slope)


class _Pixel(NamedTuple):
    """A vertical and a horizontal tap. Each tensor has the shape [batch, 1, samples]."""

    row: _Tap
    column: _Tap
    is_inside: Tensor
    position: Tensor
    """The place in the flattened image, or 0 for a pixel outside it."""

    def read(self, image: Tensor) -> Tensor:
        return image.gather(2, self.position.expand(-1, image.shape[1], -1))

    def weigh(self, values: Tensor, weight: Any) -> Tensor:
        return torch.where(self.is_inside, values * weight, 0)


def _pixels(x: Tensor, grid: Tensor, *settings: Any) -> list[_Pixel]:
    (height, width), (across, down) = x.shape[2:], _wide(grid).flatten(1, 2).unsqueeze(1).unbind(-1)
    found = []
    for row, column in itertools.product(_taps(down, height, *settings), _taps(across, width, *settings)):
        is_inside = (row.pixel >= 0) & (row.pixel < height) & (column.pixel >= 0) & (column.pixel < width)
        position = torch.where(is_inside, row.pixel.long() * width + column.pixel.long(), 0)
        found.append(_Pixel(row, column, is_inside, position))
    return found


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _is_ordinary(x: Tensor, grid: Tensor, mode: int, padding: int, _: bool) -> bool:
    """False for arguments that eager may refuse, which are left for it to judge."""
    has_shapes = x.dim() == grid.dim() == 4 and grid.shape[::3] == (x.shape[0], 2) and x.numel() > 0
    return has_shapes and x.is_floating_point() and x.dtype is grid.dtype and {mode, padding} <= {0, 1, 2}


def _sample(x: Tensor, grid: Tensor, *settings: Any) -> Any:
    if not _is_ordinary(x, grid, *settings):
        return NotImplemented
    image = _wide(x).flatten(2)
    first, *rest = (at.weigh(at.read(image), at.row.weight * at.column.weight) for at in _pixels(x, grid, *settings))
    return sum(rest, first).to(x.dtype).view(*x.shape[:2], *grid.shape[1:3])


def _gradients(
    gradient: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, wanted: Sequence[bool]
) -> Any:
    if not _is_ordinary(x, grid, mode, padding, align_corners):
        return NotImplemented
    image, gradient = _wide(x).flatten(2), _wide(gradient).flatten(2)
    pixels = _pixels(x, grid, mode, padding, align_corners)
    across = sum(at.weigh(at.read(image), at.row.weight * at.column.slope) for at in pixels)
    down = sum(at.weigh(at.read(image), at.row.slope * at.column.weight) for at in pixels)
    of_grid = torch.stack([(gradient * each).sum(1) for each in (across, down)], -1).to(grid.dtype).view(grid.shape)
    if not wanted[0]:
        return None, of_grid
    updates = torch.cat([at.weigh(gradient, at.row.weight * at.column.weight) for at in pixels], -1)
    positions = torch.cat([at.position for at in pixels], -1).expand_as(updates)
    return image.new_zeros(image.shape).scatter_add(2, positions, updates).to(x.dtype).view(x.shape), of_grid


DECOMPOSITIONS = {aten.grid_sampler_2d.default: _sample, aten.grid_sampler_2d_backward.default: _gradients}
