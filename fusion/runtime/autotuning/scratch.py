"""The memory that contenders run on. It has the extents and the alignment of the real tensors, and none of the data."""

from __future__ import annotations

from collections.abc import Collection

import torch

from fusion.ir.evaluate import Evaluator
from fusion.scheduler.schedule.buffers import Buffer

FINITE_BYTES = 120
"""A byte below this is a finite number in every 8-bit float format."""


class Scratch:
    """One flat tensor for each buffer. Those of the work's `tensors` hold random numbers, and workspaces hold zeros."""

    def __init__(self, tensors: Collection[Buffer], sizes: Evaluator, device: torch.device) -> None:
        self._sizes, self._device = sizes, device
        self._workspaces: dict[Buffer, torch.Tensor] = {}
        self._tensors = {each.name: randomized(self._allocate(each)) for each in tensors}

    def __getitem__(self, buffer: Buffer) -> torch.Tensor:
        if buffer.name in self._tensors:
            return self._tensors[buffer.name]
        if buffer not in self._workspaces:
            self._workspaces[buffer] = self._allocate(buffer)
        return self._workspaces[buffer]

    def _allocate(self, buffer: Buffer) -> torch.Tensor:
        start, dtype = buffer.misalignment, buffer.dtype
        nbytes = (start + self._sizes(buffer.size)) * dtype.itemsize
        return torch.zeros(nbytes, dtype=torch.uint8, device=self._device).view(dtype.torch_dtype)[start:]


def randomized(x: torch.Tensor) -> torch.Tensor:
    """Fills a dense tensor, from a generator of its own. Zeros would let tensor cores clock higher."""
    generator = torch.Generator(x.device).manual_seed(0)
    if x.dtype.is_floating_point and x.itemsize > 1:
        return x.normal_(generator=generator)
    x.view(torch.uint8).random_(2 if x.dtype is torch.bool else FINITE_BYTES, generator=generator)
    return x
