"""The private torch calls that the hot path gains from. Each has a public stand-in, for a torch that lacks it."""

from __future__ import annotations

from collections.abc import Callable

import torch


def _public_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)
"""The driver's handle of torch's current stream on a device."""
