"""Remembers the inputs of a call without their memory, for tools that later write a repro of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fusion.backends.torch_internals import fake_tensor_mode


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def described(x: Any) -> Any:
    """A number as it is, and of a tensor all but its contents."""
    return _Tensor(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else x


def faked(inputs: Iterable[Any]) -> list[Any]:
    """The `described` inputs, with a fake tensor for each tensor."""
    with fake_tensor_mode():
        return [
            torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device) if isinstance(x, _Tensor) else x
            for x in inputs
        ]
