"""nvFuser's helpers for PyTorch's types and devices."""

from __future__ import annotations

import contextlib
import functools
import gc
import unittest
from collections.abc import Callable
from typing import Any

import torch

from fusion.ir import DataType
from fusion.runtime.timing import peak_bandwidth

__all__ = [
    "get_device_properties",
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]

_PYTHON_TYPES = {bool: DataType.Bool, int: DataType.Int, float: DataType.Double, complex: DataType.ComplexDouble}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """The `DataType` of a torch dtype, or of bool, int, float or complex. Raises `KeyError` if there is none."""
    try:
        if dtype is torch.int16:  # The IR has it, but nvFuser's API does not.
            raise KeyError(dtype)
        return DataType.from_torch(dtype) if isinstance(dtype, torch.dtype) else _PYTHON_TYPES[dtype]
    except KeyError:
        raise KeyError(f"there is no DataType for {dtype}") from None


def python_scalar_to_nvfuser_dtype(a: bool | int | float | complex) -> DataType:
    return torch_dtype_to_nvfuser_dtype(type(a))


def get_device_properties() -> dict[str, Any]:
    """The name, compute capability, sizes and peak bandwidth of the current GPU."""
    if not torch.cuda.is_available():
        raise RuntimeError("there is no GPU to describe")
    device = torch.device("cuda", torch.cuda.current_device())
    gpu = torch.cuda.get_device_properties(device)
    return {
        "gpu_name": gpu.name,
        "gpu_compute_capability_major": gpu.major,
        "gpu_compute_capability_minor": gpu.minor,
        "gpu_gmem_bytes": gpu.total_memory,
        "gpu_l2_bytes": gpu.L2_cache_size,
        "gpu_sm_count": gpu.multi_processor_count,
        "gpu_peak_bandwidth_gbps": peak_bandwidth(device),
    }


def retry_on_oom_or_skip_test(test: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a test. If it runs out of GPU memory, it is retried once with torch's cache emptied, then skipped."""

    @functools.wraps(test)
    def retried(*args: Any, **kwargs: Any) -> Any:
        for _ in range(2):
            with contextlib.suppress(torch.OutOfMemoryError):
                return test(*args, **kwargs)
            gc.collect()
            torch.cuda.empty_cache()
        raise unittest.SkipTest("the device has too little memory")

    return retried


def __getattr__(name: str) -> dict[str, Any] | None:
    """`DEVICE_PROPERTIES` waits until it is asked for, so that an import starts no CUDA context."""
    if name != "DEVICE_PROPERTIES":
        raise AttributeError(f"module 'fusion.pytorch_utils' has no attribute {name!r}")
    return get_device_properties() if torch.cuda.is_available() else None
