"""The `arch` option, which picks the kernels and the limits of one generation of GPUs."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from fusion.scheduler.device import DESCRIBED_GPUS, H100, Device

ARCH_VARIABLE = "FUSION_ARCH"


@dataclass(slots=True)
class _Default:
    arch: str | None


DEFAULT = _Default(os.environ.get(ARCH_VARIABLE) or None)
"""The generation of every call that names none. The variable is read once, when fusion is imported."""


def checked_arch(arch: str | None) -> str | None:
    """Gives back the name, or else the process's default. It raises if no generation has that name."""
    chosen = DEFAULT.arch if arch is None else arch
    if chosen is not None and chosen not in tuple(DESCRIBED_GPUS):
        origin = f", which {ARCH_VARIABLE} names" if arch is None else ""
        raise RuntimeError(f"there is no arch {chosen!r}{origin}; the choices are {', '.join(DESCRIBED_GPUS)}")
    return chosen


def described_gpu(arch: str | None) -> Device:
    """The GPU that CPU tensors stand for, on the emulator and in `explain`."""
    return DESCRIBED_GPUS[arch] if arch else H100


def imitating(gpu: Device, arch: str | None) -> Device:
    """An installed GPU as the schedulers see it: with its own SMs, and the instructions and limits of `arch`."""
    if arch is None or arch == gpu.arch:
        return gpu
    older = DESCRIBED_GPUS[arch]
    if older.capability > gpu.capability:
        raise RuntimeError(f"arch={arch!r} needs a GPU of that generation or later, but {gpu.name} is {gpu.arch}")
    if older.has_wgmma:
        raise RuntimeError(f"arch={arch!r} uses wgmma, which only that generation runs, but {gpu.name} is {gpu.arch}")
    return replace(
        gpu,
        name=f"{gpu.name} as {arch}",
        capability=older.capability,
        threads_per_sm=min(gpu.threads_per_sm, older.threads_per_sm),
        shared_bytes=min(gpu.shared_bytes, older.shared_bytes),
    )
