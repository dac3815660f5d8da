"""Devices, dtypes, and what the GPU can do."""

from __future__ import annotations

import os

import torch

from fusion.backends.cuda.backend import why_unsupported

_ranges: list[str] = []


def canonicalize_device(device: torch.device | str | int | None) -> torch.device:
    """The device with its index. None means torch's default device, or the current GPU if the default is the CPU."""
    if device is None:
        device = torch.get_default_device()
        device = "cuda" if device.type == "cpu" and torch.cuda.is_available() else device
    device = torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def canonicalize_dtype(dtype: torch.dtype | None) -> torch.dtype:
    return dtype or torch.get_default_dtype()


def devices_match(device1: torch.device | str | None, device2: torch.device | str | None) -> bool:
    first, second = canonicalize_device(device1), canonicalize_device(device2)
    return first == second or first.type == second.type == "cpu"


def maybe_autocast_dtype(*, device_type: str = "cuda", default_dtype: torch.dtype | None = None) -> torch.dtype:
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return canonicalize_dtype(default_dtype)


def get_device_compute_capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability()


def get_sm_count() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def get_cudnn_version() -> tuple[int, int, int]:
    """cuDNN's major, minor and patch version, or zeros if torch has no cuDNN."""
    number = torch.backends.cudnn.version() or 0  # type: ignore[no-untyped-call]
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
    return major, rest // 100, rest % 100


def is_bf16_compatible() -> bool:
    return torch.cuda.is_available() and get_device_compute_capability() >= (8, 0)


def is_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """True if the current device gets generated kernels, which serve BF16 and every recipe. The CPU always does."""
    reason = why_unsupported(torch.cuda.current_device()) if torch.cuda.is_available() else None
    return (not reason, reason or "") if return_reason else not reason


is_bf16_available = is_fp8_available = is_fp8_block_scaling_available = is_available
is_mxfp8_available = is_nvfp4_available = is_available


def non_tn_fp8_gemm_supported() -> bool:
    return torch.cuda.is_available() and get_device_compute_capability() >= (10, 0)


def print_rank_0(*args: object) -> None:
    """Prints in the process whose current GPU is the first, or that has none."""
    if not torch.cuda.is_available() or torch.cuda.current_device() == 0:
        print(*args)


def nvtx_range_push(msg: str) -> None:
    """Opens an NVTX range. Like `nvtx_range_pop`, it does nothing unless `NVTE_NVTX_ENABLED` is 1."""
    if os.environ.get("NVTE_NVTX_ENABLED") == "1":
        _ranges.append(msg)
        if torch.cuda.is_available():
            torch.cuda.nvtx.range_push(msg)  # type: ignore[no-untyped-call]


def nvtx_range_pop(msg: str | None = None) -> None:
    if os.environ.get("NVTE_NVTX_ENABLED") != "1":
        return
    if not _ranges:
        raise RuntimeError("no NVTX range is open")
    if msg not in (None, _ranges[-1]):
        raise ValueError(f"the innermost NVTX range is {_ranges[-1]!r}, not {msg!r}")
    _ranges.pop()
    if torch.cuda.is_available():
        torch.cuda.nvtx.range_pop()  # type: ignore[no-untyped-call]
