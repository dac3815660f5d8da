"""The `cuda` back end: NVRTC compiles for a GPU, and the driver runs on it."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

import torch

from fusion.backends.code import KernelCode
from fusion.backends.cuda import driver, nvrtc
from fusion.backends.cuda.archs import described_gpu, imitating
from fusion.backends.cuda.target import gpu_target
from fusion.backends.interface import Cached, CodegenBackend
from fusion.scheduler.device import Device

OLDEST_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class CudaJit:
    """Compiles kernels with NVRTC for one GPU, and loads them through the driver."""

    device: Device
    index: int | None = None
    """Which GPU it is. A GPU that is only described has no index: kernels compile for it, but cannot be loaded."""
    generation: str | None = None
    """The older generation that the GPU imitates. The prelude then keeps to the instructions of that one."""

    @staticmethod
    def on(device: torch.device, arch: str | None = None) -> CudaJit:
        if device.type != "cuda":
            return CudaJit(described_gpu(arch))
        gpu = _installed_gpu(device.index)
        return CudaJit(gpu, device.index, None if arch == gpu.arch else arch)

    def toolchain(self) -> str:
        return f"{nvrtc.toolchain()} {self.device.arch}" + (f" as {self.generation}" if self.generation else "")

    def compile(self, code: KernelCode) -> bytes:
        return nvrtc.compile_image(self._source(code), _arch(code, self.device))

    def load(self, binary: bytes, code: KernelCode, cached: Cached) -> driver.CudaKernel:
        assert self.index is not None, "a described GPU runs nothing"
        return driver.CudaKernel(binary, code, self.index)

    def registers(self, code: KernelCode) -> int:
        return _registers(self._source(code), _arch(code, self.device))

    def _source(self, code: KernelCode) -> str:
        if self.generation is None:
            return code.source
        return f"#define GENERATION {self.generation.removeprefix('sm_')}0\n{code.source}"


def _arch(code: KernelCode, gpu: Device) -> str:
    """A kernel that uses TMA also uses `wgmma`, which needs the architecture-specific target, such as sm_90a."""
    return gpu.arch + "a" * bool(code.maps)


@functools.lru_cache(maxsize=256)
def _registers(source: str, arch: str) -> int:
    return nvrtc.resource_usage(source, nvrtc.nearest_arch(arch)).registers


@functools.cache
def why_unsupported(index: int) -> str | None:
    """The reason why this back end cannot run on the GPU with this index, or None if it can."""
    gpu: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:  # ROCm reports capabilities too: that of an MI250X is Hopper's.
        return f"{gpu.name} runs under ROCm, but the cuda back end needs an NVIDIA GPU"
    if (gpu.major, gpu.minor) < OLDEST_CAPABILITY:
        return f"{gpu.name} is sm_{gpu.major}{gpu.minor}, but the cuda back end needs sm_80 or later"
    if os.name != "posix":
        return "the cuda back end needs Linux"
    if not driver.has_bindings():
        return "the cuda back end needs the package cuda-bindings, which is not installed"
    return None


def current_gpu(arch: str | None) -> Device:
    """The GPU that kernels are generated for by default. If none is installed that can run them, a described one."""
    if torch.cuda.is_available() and why_unsupported(index := torch.cuda.current_device()) is None:
        return imitating(_installed_gpu(index), arch)
    return described_gpu(arch)


def gpu_of(device: torch.device, arch: str | None) -> Device:
    """The GPU that holds tensors on `device`. CPU tensors stand for those of a described GPU."""
    return imitating(_installed_gpu(device.index), arch) if device.type == "cuda" else described_gpu(arch)


@functools.cache
def _installed_gpu(index: int) -> Device:
    if reason := why_unsupported(index):
        raise RuntimeError(reason)
    gpu: Any = torch.cuda.get_device_properties(index)
    limits = gpu.multi_processor_count, gpu.max_threads_per_multi_processor, gpu.shared_memory_per_block_optin
    return Device(gpu.name, (gpu.major, gpu.minor), *limits)


@functools.cache
def cuda_backend(arch: str | None) -> CodegenBackend:
    return CodegenBackend(
        name="cuda",
        requires=("GPU", "NVRTC"),
        needs_gpu=True,
        generates_cuda=True,
        arch=arch,
        target=lambda device: gpu_target(gpu_of(device, arch)),
        jit=functools.partial(CudaJit.on, arch=arch),
    )


CUDA = cuda_backend(None)
