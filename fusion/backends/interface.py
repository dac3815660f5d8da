"""What the runtime needs of a back end that runs kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import torch

from fusion.backends.code import KernelCode, MapLayout
from fusion.scheduler.device import Device, Processor

Grid: TypeAlias = tuple[int, int, int]
Launch: TypeAlias = Callable[[Sequence[torch.Tensor], Sequence[Any]], None]
"""Runs a kernel on its tensors and its run-time values."""
Cached: TypeAlias = Callable[[str, Callable[[], bytes]], bytes]
"""Gives the binary that a text identifies, and builds it only if it is not on disk."""


class LoadedKernel(Protocol):
    def prepare(self, grid: Grid, sizes: Sequence[int], maps: Sequence[MapLayout] = ()) -> Launch:
        """Fixes all that does not change from call to call: the grid, and the parameters after the values.

        A kernel with a table takes the arguments of all its jobs, here and at launch, in the order of its columns.
        """


class KernelBackend(Protocol):
    @property
    def device(self) -> Device | Processor: ...

    def toolchain(self) -> str:
        """Everything but the source that decides a binary."""

    def compile(self, code: KernelCode) -> bytes: ...

    def load(self, binary: bytes, code: KernelCode, cached: Cached) -> LoadedKernel: ...
