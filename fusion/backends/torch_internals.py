"""The private torch calls that the hot path gains from. Each has a public stand-in, for a torch that lacks it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import torch


def _public_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)
"""The driver's handle of torch's current stream on a device."""


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Allocates as `torch.empty_strided` does, and where it can, without going through the dispatcher.

    The direct call knows only the current device, and does not fill new memory as deterministic mode asks.
    """
    public = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if direct is None or device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return public
    fast = functools.partial(direct, shape, strides, dtype)
    if torch.cuda.device_count() == 1:
        return fast
    return lambda: fast() if torch.cuda.current_device() == device.index else public()


def openmp_runtime() -> ctypes.CDLL:
    """A library whose dependencies include torch's OpenMP, if it has one."""
    return ctypes.CDLL(torch._C.__file__)


def layout_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A quick test that as many tensors have these ones' types, devices, sizes and strides. It keeps none alive.

    It may say no when it could say yes, and without torch's help it always does.
    """
    guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if guards is None:
        return lambda *_: False
    check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check
