"""Loads kernels with ctypes, and runs them on the threads that torch already has."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion._forks import at_fork
from fusion.backends.code import KernelCode, TensorMapLayout
from fusion.backends.cpu import compiler
from fusion.backends.cpu.printer import print_kernel
from fusion.backends.host import load_library
from fusion.backends.interface import Cached, CodegenBackend, CodegenTarget, Geometry, Grid, KernelCall
from fusion.backends.torch_internals import openmp_runtime, profiler_is_on
from fusion.lowering import CPU_PASSES
from fusion.scheduler.cpu import inner, outer, pointwise, scan, segmented, transpose
from fusion.scheduler.device import Processor

_WORK_QUEUE = "6qP"
"""The `struct` format of `WorkQueue` in threads.h."""
_PAUSE_SOFT = 1


@functools.cache
def _target() -> CodegenTarget:
    capability = torch.backends.cpu.get_cpu_capability()
    return CodegenTarget(
        device=Processor(f"a CPU with {capability}", 16 if capability == "AVX512" else 8, os.cpu_count() or 1),
        simt_schedulers=(segmented, scan, transpose, pointwise, outer, inner),
        raises_on_failed_check=True,
        simt_passes=CPU_PASSES,
        printer=print_kernel,
    )


@dataclass(frozen=True)
class CpuJit:
    """Compiles kernels with the host's C++ compiler, and loads them as shared objects."""

    def toolchain(self) -> str:
        return compiler.toolchain()

    def compile(self, code: KernelCode) -> bytes:
        return compiler.compile_library(code)

    def load(self, binary: bytes, code: KernelCode, cached: Cached) -> CpuKernel:
        return CpuKernel(binary, code)

    def registers(self, code: KernelCode) -> int:
        return 0


CPU = CodegenBackend(
    name="cpu", requires=("C++ compiler",), follows_cpu_eager=True, target=lambda _: _target(), jit=lambda _: CpuJit()
)


class CpuKernel:
    """A loaded kernel. Each thread calls its entry point, and takes blocks from a queue until none is left."""

    def __init__(self, binary: bytes, code: KernelCode) -> None:
        self.code = code
        compiler.load_vector_math()
        self._entry = load_library(binary)[code.name]
        self._entry.argtypes, self._entry.restype = (ctypes.c_void_p,), None

    def prepare(self, grid: Grid, sizes: Sequence[int], maps: Sequence[TensorMapLayout] = ()) -> KernelCall:
        layout, prepared = struct.Struct(_WORK_QUEUE + self.code.parameters), (grid, sizes, ())
        new_call, fill = ctypes.c_int64 * (layout.size // 8 + 1), layout.pack_into
        entry, grain, data_ptr = self._entry, self.code.grain, torch.Tensor.data_ptr

        def launch(tensors: Sequence[torch.Tensor], values: Sequence[Any], geometry: Geometry) -> None:
            (x, y, z), sizes, _ = geometry
            chunks = (blocks := x * y * z) // grain or 1
            parallel = _parallel() if chunks > 1 else None
            # Asked for fewer threads, OpenMP would end the others, and then have to start them again for torch.
            threads, call = torch.get_num_threads() if parallel else 1, new_call()
            fill(call, 0, x, blocks, min(threads, chunks), 0, 0, -1, 0, *map(data_ptr, tensors), *values, *sizes)
            if parallel and threads > 1:
                parallel(entry, call, threads, 0)
            else:
                entry(call)
            if call[5] >= 0:
                raise IndexOutOfRange(f"index {call[4]} is out of range for a dim of size {call[5]}")
            if call[6]:
                message = ctypes.string_at(call[6]).decode()
                raise IndexOutOfRange(message) if "index" in message else RuntimeError(message)

        def named(tensors: Sequence[torch.Tensor], values: Sequence[Any], geometry: Geometry = prepared) -> None:
            if not profiler_is_on():
                return launch(tensors, values, geometry)
            with torch.profiler.record_function(self.code.name):
                return launch(tensors, values, geometry)

        return named


class IndexOutOfRange(RuntimeError, IndexError):
    """An index was out of range. Eager raises either base class for that, depending on the op."""


@functools.cache
def _parallel() -> Callable[..., None] | None:
    """The function behind `#pragma omp parallel`, from torch's own OpenMP so that there is one pool of threads."""
    start = getattr(openmp_runtime(), "GOMP_parallel", None)
    if start is None:
        warnings.warn("this torch has no OpenMP, so fusion's CPU kernels run on one thread", RuntimeWarning, 1)
        return None
    start.argtypes, start.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start  # type: ignore[no-any-return]


def _end_idle_threads() -> None:
    """Ends OpenMP's threads before a fork, or the child would wait for them for ever. It restarts them itself."""
    if pause := getattr(openmp_runtime(), "omp_pause_resource_all", None):
        pause(_PAUSE_SOFT)


at_fork(before=_end_idle_threads)
