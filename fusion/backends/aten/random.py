"""Philox4x32-7 in torch's integer ops, and the same conversions of its words to floats as the kernels make."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusion.ir.dtypes import DataType
from fusion.ir.tensor import Random

_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(seed: torch.Tensor, offset: torch.Tensor, counters: torch.Tensor) -> torch.Tensor:
    """Four 32-bit words for each counter, along a new last dim. All tensors are int64."""
    (y, x), (w, z), (high_key, low_key) = map(_halves, (offset, counters, seed))
    for _ in range(7):
        first, second = _halves(x * _MULTIPLIERS[0]), _halves(z * _MULTIPLIERS[1])
        x, y, z, w = second[0] ^ y ^ low_key, second[1], first[0] ^ w ^ high_key, first[1]
        low_key, high_key = (low_key + _KEY_STEPS[0]) & _WORD, (high_key + _KEY_STEPS[1]) & _WORD
    return torch.stack((x, y, z, w), -1)


def draw(x: Random, shape: Sequence[int], seed: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    count = math.prod(shape)
    words = philox(seed, offset, torch.arange(-(-count // x.lanes), device=offset.device))
    values = _normal(words, x.dtype) if x.normal else _uniform(words, x.dtype)
    return values.flatten()[:count].to(x.dtype.torch_dtype, copy=True).reshape(shape)


def _halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (x >> 32) & _WORD, x & _WORD


def _uniform(words: torch.Tensor, dtype: DataType) -> torch.Tensor:
    if dtype is DataType.Float:
        return (words >> 8).double() * 2.0**-24
    if dtype is DataType.Int:
        return words[:, 1::2] << 32 | words[:, ::2]
    return (words[:, 1::2] << 21 | words[:, ::2] >> 11).double() * 2.0**-53


def _normal(words: torch.Tensor, dtype: DataType) -> torch.Tensor:
    """Box-Muller. The radius of a Float takes a whole word, which reaches further into the tails than 24 bits do."""
    uniform = _uniform(words, dtype)
    tail = (words[:, ::2] | 1).float().double() * 2.0**-32 if dtype is DataType.Float else 1 - uniform[:, ::2]
    radius, angle = (-2 * tail.log()).sqrt(), uniform[:, 1::2] * math.tau
    return torch.stack((radius * angle.sin(), radius * angle.cos()), -1)
