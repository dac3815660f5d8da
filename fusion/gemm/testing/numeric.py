"""Comparisons and sizes of tensors."""

from __future__ import annotations

from typing import Any

import torch

from fusion.gemm.utils import calc_diff

__all__ = ["assert_bitwise_equal", "calc_diff", "count_bytes"]


def count_bytes(*tensors: Any) -> int:
    """The size of all the tensors' elements. They may be nested in tuples and lists, and None counts as nothing."""
    return sum(count_bytes(*x) if isinstance(x, tuple | list) else x.nbytes for x in tensors if x is not None)


def assert_bitwise_equal(x: torch.Tensor, y: torch.Tensor, label: str = "") -> None:
    """Raises `AssertionError` unless the tensors have one shape, one dtype and the same bits."""
    prefix = f"{label}: " if label else ""
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        raise AssertionError(f"{prefix}x is {x.dtype} {list(x.shape)}, but y is {y.dtype} {list(y.shape)}")
    left, right = (each[..., None].clone(memory_format=torch.contiguous_format).view(torch.uint8) for each in (x, y))
    if len(places := (left != right).any(-1).nonzero()):
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{prefix}{len(places)} of {x.numel()} elements differ, "
            f"first at {list(first)}, where x is {x[first].item()} and y is {y[first].item()}"
        )
