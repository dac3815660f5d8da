"""`F.interpolate` as eager computes it, where torch's decompositions do not, and with its gradient as one op."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fusion.frontend.dynamo.internals import suggest_memory_format
from fusion.frontend.dynamo.ops.table import aten, imports
from fusion.frontend.dynamo.ops.upsampling import upsampling_gradient

_LINEAR = ("linear", "bilinear", "trilinear")
_UPSAMPLING = {
    "nearest": "upsample_nearest",
    "nearest-exact": "_upsample_nearest_exact",
    **{mode: f"upsample_{mode}" for mode in (*_LINEAR, "bicubic")},
}


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """`F.interpolate`. Torch's own is traced first, as it checks the arguments, and gives the size and the layout."""
    theirs = F.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    if antialias or mode not in _UPSAMPLING:
        return theirs
    sizes, given = theirs.shape[2:], None if recompute_scale_factor else scale_factor
    scales: list[Any] = list(given) if isinstance(given, Sequence) else [given] * len(sizes)
    blends_integers = not (input.is_floating_point() or mode.startswith("nearest"))  # Eager has its own roundings.
    if blends_integers or (given is not None and any(map(_may_be_ignored, scales, input.shape[2:], sizes))):
        resized: torch.Tensor = upsample(input, mode, sizes, align_corners, _as_floats(scales))
        return resized
    resized = theirs
    if mode in _LINEAR:
        blended = _blend(input.to(theirs.dtype), sizes, scales, bool(align_corners))
        resized = blended.contiguous(memory_format=suggest_memory_format(theirs))
    if resized.requires_grad:
        options = mode, bool(align_corners), _as_floats(scales)
        resized = _GatheredGradient.apply(input, resized.detach(), *options)  # type: ignore[no-untyped-call]
    return resized


def _as_floats(scales: Sequence[float | None]) -> list[float]:
    """The scales as a custom op takes them, with 0 for one that was not given."""
    return [float(scale or 0) for scale in scales]


class _GatheredGradient(torch.autograd.Function):
    """Gives `resized` its gradient with respect to `x` as one op. Autograd would scatter once for each neighbour."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, resized: torch.Tensor, *options: Any) -> torch.Tensor:
        ctx.arguments = x.shape, *options, suggest_memory_format(x) is not torch.contiguous_format
        return resized.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return interpolate_backward(gradient, *ctx.arguments), None, None, None, None


def _may_be_ignored(scale: float, old: int, new: int) -> bool:
    """Whether eager may take the scale for 1 or 2 because it gives that size, which depends on device and layout."""
    return any(whole < scale < whole + 1 and new == whole * old for whole in (1, 2))


def _blend(x: torch.Tensor, sizes: Sequence[int], scales: Sequence[float | None], align_corners: bool) -> torch.Tensor:
    """Interpolates by weighing both neighbours. Torch's `a + (b - a) * weight` is NaN beside inf, and can overflow."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    neighbours, weights = [], []
    for dim, (old, new, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True), 1):
        numbers = torch.arange(new, device=x.device).to(wide.dtype).view(new, *[1] * (len(sizes) - dim))
        if align_corners:
            source = numbers * ((old - 1) / (new - 1) if new > 1 else 0)
        else:
            source = ((numbers + 0.5) * (1 / scale if scale else old / new) - 0.5).clamp(min=0)
        low = source.long()
        neighbours.append((low, (low + 1).clamp(max=old - 1)))
        weights.append((source - low).clamp(0, 1))
    corners = [aten._unsafe_index(wide, [None, None, *corner]) for corner in itertools.product(*neighbours)]
    for weight in reversed(weights):
        corners = [a * (1 - weight) + b * weight for a, b in zip(corners[::2], corners[1::2], strict=True)]
    blended: torch.Tensor = corners[0]
    return blended.to(x.dtype)


def _in_aten(mode: str, suffix: str, align_corners: bool | None, scales: Sequence[float], *leading: Any) -> Any:
    corners = () if mode.startswith("nearest") else (bool(align_corners),)
    given = (scale or None for scale in scales)
    return getattr(aten, f"{_UPSAMPLING[mode]}{len(scales)}d{suffix}").default(*leading, *corners, *given)


@torch.library.custom_op("fusion::upsample", mutates_args=())
def upsample(
    x: torch.Tensor, mode: str, size: Sequence[int], align_corners: bool | None, scales: Sequence[float]
) -> torch.Tensor:
    """ATen's own op, under a name that tracing cannot decompose."""
    resized: torch.Tensor = _in_aten(mode, "", align_corners, scales, x, size)
    return resized


@torch.library.custom_op("fusion::upsample_backward", mutates_args=())
def upsample_backward(
    gradient: torch.Tensor, mode: str, shape: Sequence[int], align_corners: bool | None, scales: Sequence[float]
) -> torch.Tensor:
    """ATen's gradient, which torch cannot always trace at dynamic sizes. `shape` is that of the resized tensor."""
    total: torch.Tensor = _in_aten(mode, "_backward", align_corners, scales, gradient, gradient.shape[2:], shape)
    return total.contiguous()


@torch.library.custom_op("fusion::interpolate_backward", mutates_args=())
def interpolate_backward(
    gradient: torch.Tensor,
    shape: Sequence[int],
    mode: str,
    align_corners: bool,
    scales: Sequence[float],
    channels_last: bool,
) -> torch.Tensor:
    """Like `upsample_backward`, but with a row, so that a kernel computes it."""
    total = _in_aten(mode, "_backward", align_corners, scales, gradient, gradient.shape[2:], shape)
    return _empty_gradient(gradient, shape, channels_last).copy_(total)


def _empty_gradient(gradient: torch.Tensor, shape: Sequence[int], *options: Any) -> torch.Tensor:
    """The last of the `options` says whether its channels come last."""
    order = [0, *range(2, len(shape)), 1] if options[-1] else range(len(shape))
    return torch.empty_permuted(shape, list(order), dtype=gradient.dtype, device=gradient.device)


interpolate_backward.register_fake(_empty_gradient)
imports(torch.ops.fusion.interpolate_backward)(upsampling_gradient)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shape, ctx.options = inputs[0].shape, inputs[1:]


def _gradients(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    mode, _, align_corners, scales = ctx.options
    return upsample_backward(gradient, mode, ctx.shape, align_corners, scales), None, None, None, None


upsample.register_fake(lambda x, mode, size, align_corners, scales: _in_aten(mode, "", align_corners, scales, x, size))
upsample.register_autograd(_gradients, setup_context=_remember)
upsample_backward.register_fake(lambda gradient, mode, shape, *_: gradient.new_empty(shape))
