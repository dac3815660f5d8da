"""Rounding of sizes."""

from __future__ import annotations

from fusion.gemm.checks import TMA_BYTES


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def align(x: int, y: int) -> int:
    """Rounds `x` up to a multiple of `y`."""
    return ceil_div(x, y) * y


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """Rounds a number of elements up, so that they fill a multiple of 16 bytes."""
    if element_size < 1 or TMA_BYTES % element_size:
        raise RuntimeError(f"element_size is {element_size!r}, but it must divide {TMA_BYTES}")
    return align(x, TMA_BYTES // element_size)
