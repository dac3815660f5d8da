"""Arithmetic on sizes, and cuBLAS's rules for FP8 shapes. fusion's own kernels need none of those rules."""

from __future__ import annotations

import math

from torch import Tensor


def ensure_divisibility(numerator: int, denominator: int) -> None:
    if numerator % denominator:
        raise AssertionError(f"{denominator} does not divide {numerator}")


def divide(numerator: int, denominator: int) -> int:
    ensure_divisibility(numerator, denominator)
    return numerator // denominator


def round_up_to_nearest_multiple(value: int, multiple: int) -> int:
    if multiple == 0:
        raise ValueError("nothing can be rounded up to a multiple of 0")
    return -(-value // multiple) * multiple


def check_dim_for_fp8_exec(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and _suits_fp8(tensor)


def assert_dim_for_fp8_exec(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not _suits_fp8(tensor):
            raise ValueError(
                "FP8 needs a multiple of 8 rows, over all leading dims, and a multiple of 16 columns, "
                f"but a tensor has shape {list(tensor.shape)}"
            )


def _suits_fp8(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and math.prod(tensor.shape[:-1]) % 8 == 0 and tensor.shape[-1] % 16 == 0
