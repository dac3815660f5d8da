"""What a back end is: the properties that the compiler asks of it, and how it gets a graph to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch

from fusion.backends.code import KernelCode, TensorMapLayout
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.tensor import Tensor
from fusion.lowering import Pass
from fusion.lowering.simt.kernel import Kernel
from fusion.lowering.simt.signature import Signature
from fusion.scheduler.device import Device, Processor
from fusion.scheduler.target import Target

Grid: TypeAlias = tuple[int, int, int]
MapGeometry: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...]]
"""The `start_bytes`, `extents` and `stride_bytes` of a tensor map."""
Geometry: TypeAlias = tuple[Grid, Sequence[int], Sequence[MapGeometry]]
"""All of a launch that depends on sizes: its grid, the parameters after its values, and its tensor maps."""
Cached: TypeAlias = Callable[[str, Callable[[], bytes]], bytes]
"""Takes a key and a function that builds a binary. Gives the binary, and builds it only if it is not on disk."""
GraphRunner: TypeAlias = Callable[[Sequence[Any], Evaluator, torch.device], list[torch.Tensor]]
"""Gives one tensor for each of a graph's outputs, and writes no input."""


class Printer(Protocol):
    def __call__(
        self, kernel: Kernel, signature: Signature, name: str, comment: str, *, wide_indices: bool, capacity: int | None
    ) -> KernelCode:
        """Prints kernel IR as source. With a `capacity`, the kernel runs up to that many jobs from a table."""


class SiblingsPrinter(Protocol):
    def __call__(self, parts: Sequence[tuple[Kernel, Signature, str]], name: str, *, wide_indices: bool) -> KernelCode:
        """Prints tile programs, each with its comment, as one kernel in which each has blocks of its own."""


@dataclass(frozen=True, kw_only=True)
class CodegenTarget(Target[Device | Processor]):
    """A whole target: all that decides the source of a back end's kernels on one device."""

    simt_passes: tuple[Pass, ...]
    """The lowering passes for a schedule of loop nests, in order."""
    printer: Printer
    siblings_printer: SiblingsPrinter | None = None
    """A target with tensor-core kernels must have one."""


class KernelCall(Protocol):
    def __call__(self, tensors: Sequence[torch.Tensor], values: Sequence[Any], geometry: Geometry = ..., /) -> None:
        """Runs a kernel on its tensors and its run-time values, at the sizes that it was prepared for or at others."""


class LoadedKernel(Protocol):
    def prepare(self, grid: Grid, sizes: Sequence[int], maps: Sequence[TensorMapLayout] = ()) -> KernelCall:
        """Fixes all that does not change from call to call: the grid, and the parameters after the values.

        A kernel with a job table takes the arguments of all its jobs, here and at launch, column by column.
        """


class Jit(Protocol):
    """Compiles and loads kernels for one device. It is hashable, as part of the key of the kernel cache."""

    def toolchain(self) -> str:
        """Describes everything but the source that decides a binary."""

    def compile(self, code: KernelCode) -> bytes: ...

    def load(self, binary: bytes, code: KernelCode, cached: Cached) -> LoadedKernel: ...

    def registers(self, code: KernelCode) -> int:
        """The registers of one GPU thread, for the profiler, or 0 if the kernel is not for a GPU."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A way to run graphs. Unless it is one of the two subclasses, it evaluates a graph as written, op by op."""

    name: str
    requires: tuple[str, ...] = ()
    """What must be installed for it to run, under the names that `python -m fusion` prints."""
    needs_gpu: bool = False
    """True if it runs only CUDA tensors."""
    generates_cuda: bool = False
    """True if its kernels are our CUDA kernels, be they run on a GPU or emulated."""
    follows_cpu_eager: bool = False
    """True if CPU tensors get the errors and roundings of eager on a CPU. Otherwise they stand for a GPU's."""
    runs_all_ops: bool = True
    """False if it lacks the IR ops that `fusion.gemm` and `fusion.nn` are built from."""
    arch: str | None = None
    """The generation of GPUs whose kernels it generates. With None, that of the tensors' GPU, or else an H100's."""

    @property
    def launches_on_gpu(self) -> bool:
        """True if it launches our kernels on the current CUDA stream, where a CUDA graph can capture them."""
        return self.needs_gpu and self.generates_cuda

    def has_tensor_core_kernels(self, device: torch.device) -> bool:
        """True if our own kernels can run the matmuls of tensors on `device`."""
        return False


@dataclass(frozen=True, kw_only=True)
class CodegenBackend(Backend):
    """A back end that schedules, lowers and compiles kernels of our own."""

    target: Callable[[torch.device], CodegenTarget]
    """Gives the target for tensors on a device."""
    jit: Callable[[torch.device], Jit]

    def has_tensor_core_kernels(self, device: torch.device) -> bool:
        return bool(self.target(device).tensor_core_schedulers)


@dataclass(frozen=True, kw_only=True)
class ReplayBackend(Backend):
    """A back end that replays the simplified graph into another compiler."""

    compile: Callable[[Graph], GraphRunner]
    runs_in_aten: Callable[[Tensor], bool]
    """Tells which values it keeps from that compiler."""
