"""Asks Linux for huge pages under large results: faulting memory in 4 KB at a time takes longer than most kernels."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any

import torch

HUGE_PAGE = 2 << 20


def with_huge_pages(allocate: Callable[..., torch.Tensor], nbytes: int) -> Callable[..., torch.Tensor]:
    """Wraps an allocator of about `nbytes`. Only pages wholly inside a tensor become huge, which wastes no memory."""
    if nbytes < 2 * HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return allocate

    def allocate_huge(*arguments: Any) -> torch.Tensor:
        tensor = allocate(*arguments)
        start, end = -(-tensor.data_ptr() // HUGE_PAGE), (tensor.data_ptr() + tensor.nbytes) // HUGE_PAGE
        _madvise()(start * HUGE_PAGE, (end - start) * HUGE_PAGE, mmap.MADV_HUGEPAGE)  # It is only advice, and may fail.
        return tensor

    return allocate_huge


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
