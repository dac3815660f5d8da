"""Checks a call's arguments, and decides on which device and back end it runs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion.backends.code import CompileError
from fusion.backends.cpu import CpuBackend
from fusion.backends.cuda.backend import CudaBackend
from fusion.backends.emulator.backend import EmulatorBackend
from fusion.backends.host import find_compiler
from fusion.backends.interface import KernelBackend
from fusion.ir.binding import bind, common_device
from fusion.ir.evaluate import Evaluator
from fusion.ir.generator import count_draws, without_generator
from fusion.ir.graph import Graph
from fusion.ir.tensor import Input
from fusion.runtime.seeding import placeholders
from fusion.scheduler.device import H100
from fusion.scheduler.schedule.nest import ScheduleError

KERNEL_BACKENDS = ("cuda", "cpu", "emulator")
BACKENDS = (*KERNEL_BACKENDS, "nvfuser", "aten")


def checked_backend(name: str | None) -> str | None:
    if name is not None and name not in BACKENDS:
        raise RuntimeError(f"there is no back end {name!r}; the choices are {', '.join(BACKENDS)}")
    return name


@dataclass(frozen=True)
class CheckedCall:
    arguments: Sequence[Any]
    """Those that were given, then placeholders for any hidden ones."""
    evaluate: Evaluator
    device: torch.device
    backend: str

    def kernel_backend(self, *, may_describe: bool = False) -> KernelBackend:
        """With `may_describe`, CPU tensors can stand for those of a GPU that is compiled for, but runs nothing."""
        backend, device = self.backend, self.device
        if may_describe and backend == "cuda" and device.type == "cpu":
            return CudaBackend(H100)
        needed = "cuda" if backend == "cuda" else "cpu"
        if device.type != needed:
            raise RuntimeError(f"the inputs are on {device}, but the {backend} back end needs {needed} tensors")
        if backend == "cuda":
            return CudaBackend.on(device.index)
        return CpuBackend() if backend == "cpu" else EmulatorBackend()


class CallChecker:
    def __init__(self, graph: Graph, *, is_manual: bool, batch_invariant: bool) -> None:
        self._graph, self._is_manual, self._batch_invariant = graph, is_manual, batch_invariant
        self.as_called, self.draws = without_generator(graph), count_draws(graph)

    def check(self, arguments: Sequence[Any], requested: torch.device | None, backend: str | None) -> CheckedCall:
        evaluate = bind(self.as_called, arguments)
        device = common_device(arguments, requested) or self._default_device(backend)
        backend = self._choose(backend, device)
        if self.draws:
            arguments = (*arguments, *placeholders(device))
            evaluate = bind(self._graph, arguments)
        return CheckedCall(arguments, evaluate, device, backend)

    def trust(self, examples: Sequence[Any], device: torch.device, backend: str | None) -> CheckedCall:
        """The call that meta tensors stand for."""
        arguments = (*examples, *placeholders(device)) if self.draws else examples
        evaluate = bind(self._graph, arguments, examples=True)
        return CheckedCall(arguments, evaluate, device, self._choose(backend, device))

    def _default_device(self, backend: str | None) -> torch.device:
        # Only a 0-d CPU tensor that was declared to stand beside others says nothing of where to run.
        on_cpu = any(isinstance(each, Input) and not each.on_host for each in self.as_called.inputs)
        on_gpu = torch.cuda.is_available() and (backend in ("cuda", "nvfuser") or (backend is None and not on_cpu))
        return torch.device("cuda", 0) if on_gpu else torch.device("cpu")

    def _choose(self, backend: str | None, device: torch.device) -> str:
        needs_kernels = self._is_manual or self._batch_invariant
        backend = backend or ("cuda" if device.type == "cuda" else "emulator" if needs_kernels else "cpu")
        if self._is_manual and backend not in ("cuda", "emulator"):
            raise ScheduleError(f"a manual schedule needs the cuda or the emulator back end, not {backend}")
        if self._batch_invariant and backend not in ("cuda", "emulator"):
            raise RuntimeError(f"batch_invariant needs the cuda or the emulator back end, not {backend}")
        return "aten" if backend == "cpu" and not _has_compiler() else backend


@functools.cache
def _has_compiler() -> bool:
    try:
        find_compiler()
    except CompileError as error:
        warnings.warn(f"fusion runs CPU tensors in ATen, op by op. {error}", RuntimeWarning, stacklevel=1)
        return False
    return True
