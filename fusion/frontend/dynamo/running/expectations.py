"""Tests that the tensors which a launcher did not make are what tracing foresaw."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusion.backends.torch_internals import is_zero_tensor, layout_guard
from fusion.frontend.dynamo.running.strides import has_strides


class Expected(NamedTuple):
    """One tensor. If its layout is dynamic, it has only a rank here, and the launcher compares the rest."""

    dtype: torch.dtype
    device: torch.device
    rank: int
    layout: tuple[tuple[int, ...], tuple[int, ...]] | None
    """The shape and the strides."""

    def fits(self, x: Any) -> bool:
        is_plain = isinstance(x, torch.Tensor) and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if not is_plain or x.layout is not torch.strided or x.is_nested or x.is_neg() or is_zero_tensor(x):
            return False
        has_layout = self.layout is None or (x.shape == self.layout[0] and has_strides(x, self.layout[1]))
        return has_layout and (x.dtype, x.device, x.dim()) == (self.dtype, self.device, self.rank)


class Expectation:
    """A test of several tensors. Once some have passed it in Python, one call of C++ recognises their like."""

    def __init__(self, tensors: Sequence[Expected]) -> None:
        self._tensors = tensors
        self.recognises: Callable[..., bool] = lambda *_: False

    def admits(self, *given: Any) -> bool:
        if not all(map(Expected.fits, self._tensors, given)):
            return False
        resizable = {position for position, each in enumerate(self._tensors) if each.layout is None}
        self.recognises = layout_guard(*given, resizable=resizable)
        return True
