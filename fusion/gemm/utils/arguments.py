"""Checks of the helpers' arguments."""

from __future__ import annotations

import string

import torch

from fusion.gemm.checks import matched_sizes

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP4_PAIRS = (torch.int8, torch.uint8)


def letters_of(x: object) -> str:
    """A letter for each dim of `x`, or none if it is no tensor, which `matched_sizes` will then refuse."""
    return string.ascii_lowercase[: x.dim()] if isinstance(x, torch.Tensor) else ""


def expect_positive(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise RuntimeError(f"{name} is {value!r}, but it must be a positive integer")


def matrix_dims(name: str, x: torch.Tensor) -> str:
    """Checks that `x` is a matrix or a stack with one for each group, and returns the letters of its dims."""
    dims = "gmk" if len(letters_of(x)) > 2 else "mk"
    matched_sizes(**{name: (x, dims)})
    return dims


def expect_shape(name: str, x: torch.Tensor, shape: tuple[int, ...], reason: str) -> None:
    if tuple(x.shape) != shape:
        raise RuntimeError(f"{name} has shape {list(x.shape)}, but {reason} it must be {list(shape)}")
