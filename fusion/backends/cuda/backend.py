"""The `cuda` back end: NVRTC compiles for a GPU, and the driver runs on it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from fusion.backends.code import KernelCode
from fusion.backends.cuda import nvrtc
from fusion.backends.cuda.driver import CudaKernel
from fusion.backends.cuda.target import gpu_target
from fusion.backends.interface import Cached, CodegenBackend
from fusion.scheduler.device import H100, Device


@dataclass(frozen=True)
class CudaJit:
    """Compiles kernels with NVRTC for one GPU, and loads them through the driver."""

    device: Device
    index: int | None = None
    """Which GPU it is. A GPU that is only described has no index: kernels compile for it, but cannot be loaded."""

    @staticmethod
    def on(device: torch.device) -> CudaJit:
        gpu = _gpu_of(device)
        if gpu.capability < (8, 0):
            raise RuntimeError(f"{gpu.name} is {gpu.arch}, but the cuda back end needs sm_80 or later")
        return CudaJit(gpu, device.index if device.type == "cuda" else None)

    def toolchain(self) -> str:
        return f"{nvrtc.toolchain()} {self.device.arch}"

    def compile(self, code: KernelCode) -> bytes:
        return nvrtc.compile_cubin(code.source, _arch(code, self.device))

    def load(self, binary: bytes, code: KernelCode, cached: Cached) -> CudaKernel:
        assert self.index is not None, "a described GPU runs nothing"
        return CudaKernel(binary, code, self.index)

    def registers(self, code: KernelCode) -> int:
        return _registers(code, self.device)


def _arch(code: KernelCode, gpu: Device) -> str:
    """A kernel that uses TMA also uses `wgmma`, which needs the architecture-specific target, such as sm_90a."""
    return gpu.arch + "a" * bool(code.maps)


@functools.lru_cache(maxsize=256)
def _registers(code: KernelCode, gpu: Device) -> int:
    return nvrtc.resource_usage(code.source, _arch(code, gpu)).registers


def _gpu_of(device: torch.device) -> Device:
    """The GPU that holds tensors on `device`. CPU tensors stand for those of an H100."""
    return _installed_gpu(device.index) if device.type == "cuda" else H100


@functools.cache
def _installed_gpu(index: int) -> Device:
    gpu: Any = torch.cuda.get_device_properties(index)
    limits = gpu.multi_processor_count, gpu.max_threads_per_multi_processor, gpu.shared_memory_per_block_optin
    return Device(gpu.name, (gpu.major, gpu.minor), *limits)


CUDA = CodegenBackend(
    name="cuda",
    requires=("GPU", "NVRTC"),
    needs_gpu=True,
    generates_cuda=True,
    target=lambda device: gpu_target(_gpu_of(device)),
    jit=CudaJit.on,
)
