"""The `cuda` back end: NVRTC compiles for a GPU, and the driver runs on it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from fusion.backends.code import KernelCode
from fusion.backends.cuda import nvrtc
from fusion.backends.cuda.driver import CudaKernel
from fusion.backends.interface import Cached
from fusion.scheduler.device import Device


@dataclass(frozen=True)
class CudaBackend:
    device: Device
    index: int | None = None
    """Which GPU it is. One that is only described can be compiled for, but runs nothing."""

    @staticmethod
    @functools.cache
    def on(index: int) -> CudaBackend:
        gpu: Any = torch.cuda.get_device_properties(index)
        if gpu.major < 8:
            raise RuntimeError(f"{gpu.name} is sm_{gpu.major}{gpu.minor}, but the cuda back end needs sm_80 or later")
        limits = gpu.multi_processor_count, gpu.max_threads_per_multi_processor, gpu.shared_memory_per_block_optin
        return CudaBackend(Device(gpu.name, (gpu.major, gpu.minor), *limits), index)

    def toolchain(self) -> str:
        return f"{nvrtc.toolchain()} {self.device.arch}"

    def compile(self, code: KernelCode) -> bytes:
        return nvrtc.compile_cubin(code.source, self.device.arch + "a" * bool(code.maps))

    def load(self, binary: bytes, code: KernelCode, cached: Cached) -> CudaKernel:
        assert self.index is not None, "a described GPU runs nothing"
        return CudaKernel(binary, code, self.index)
