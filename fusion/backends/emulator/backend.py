"""The `emulator` back end: the CUDA kernels of a described GPU, run on CPU tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusion.backends.code import KernelCode, TensorMapLayout
from fusion.backends.cuda.archs import described_gpu
from fusion.backends.cuda.backend import CudaJit
from fusion.backends.cuda.target import gpu_target
from fusion.backends.emulator.compiler import compile_library, compile_runtime, toolchain
from fusion.backends.emulator.kernel import EmulatedKernel
from fusion.backends.interface import Cached, CodegenBackend, Geometry, Grid, KernelCall
from fusion.scheduler.device import H100, Device


@dataclass(frozen=True)
class EmulatorJit:
    """Compiles CUDA source with the host's C++ compiler, against the emulator's twin of the prelude."""

    device: Device = H100

    def toolchain(self) -> str:
        return toolchain()

    def compile(self, code: KernelCode) -> bytes:
        return compile_library(code)

    def load(self, binary: bytes, code: KernelCode, cached: Cached) -> _Loaded:
        return _Loaded(EmulatedKernel(binary, code, cached(f"{toolchain()} runtime", compile_runtime), self.device))

    def registers(self, code: KernelCode) -> int:
        return CudaJit(self.device).registers(code)


@dataclass(frozen=True)
class _Loaded:
    kernel: EmulatedKernel

    def prepare(self, grid: Grid, sizes: Sequence[int], maps: Sequence[TensorMapLayout] = ()) -> KernelCall:
        def launch(tensors: Sequence[torch.Tensor], values: Sequence[Any], geometry: Geometry | None = None) -> None:
            if geometry is None:
                return self.kernel.launch(grid, [*tensors, *values, *sizes], maps)
            resized = [
                replace(layout, start_bytes=start, extents=extents, stride_bytes=strides)
                for layout, (start, extents, strides) in zip(maps, geometry[2], strict=True)
            ]
            return self.kernel.launch(geometry[0], [*tensors, *values, *geometry[1]], resized)

        return launch


@functools.cache
def emulator_backend(arch: str | None) -> CodegenBackend:
    return CodegenBackend(
        name="emulator",
        requires=("C++ compiler",),
        generates_cuda=True,
        arch=arch,
        target=lambda _: gpu_target(described_gpu(arch)),
        jit=lambda _: EmulatorJit(described_gpu(arch)),
    )


EMULATOR = emulator_backend(None)
