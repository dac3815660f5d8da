"""Checks a call's arguments, and decides on which device and back end it runs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion.backends.aten import ATEN
from fusion.backends.code import CompileError
from fusion.backends.cpu.backend import CPU
from fusion.backends.emulator.backend import emulator_backend
from fusion.backends.host import find_compiler
from fusion.backends.interface import Backend, CodegenBackend, CodegenTarget, Jit
from fusion.backends.registry import backend_for, needs_gpu
from fusion.ir.binding import bind, common_device
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph, count_draws, without_generator
from fusion.ir.tensor import Input
from fusion.runtime.seeding import placeholders
from fusion.scheduler.schedule.nest import ScheduleError


@dataclass(frozen=True)
class CheckedCall:
    """A call whose arguments match the graph, with the device and the back end that will run it."""

    arguments: Sequence[Any]
    """The caller's arguments, then placeholders for the hidden inputs of the random generator."""
    evaluate: Evaluator
    device: torch.device
    backend: Backend

    def codegen(self, *, may_describe: bool = False) -> tuple[CodegenTarget, Jit]:
        """The target and the compiler of a call on a `CodegenBackend`. Raises if the tensors are on the wrong device.

        With `may_describe`, CPU tensors can stand for those of a GPU that is compiled for, but runs nothing.
        """
        backend, device = self.backend, self.device
        assert isinstance(backend, CodegenBackend)
        needed = "cuda" if backend.needs_gpu else "cpu"
        if device.type != needed and not (may_describe and device.type == "cpu"):
            raise RuntimeError(f"the inputs are on {device}, but the {backend.name} back end needs {needed} tensors")
        return backend.target(device), backend.jit(device)


class CallChecker:
    """Turns the arguments of one graph's calls into `CheckedCall`s."""

    def __init__(self, graph: Graph, *, is_manual: bool, batch_invariant: bool, arch: str | None) -> None:
        self._graph, self._is_manual, self._batch_invariant = graph, is_manual, batch_invariant
        self.arch = arch
        self.as_called, self.draws = without_generator(graph), count_draws(graph)

    def check(
        self, arguments: Sequence[Any], requested: torch.device | None, backend: str | None, *, is_built: bool = False
    ) -> CheckedCall:
        """`is_built` says that the call's kernels have been built, so that it needs no compiler."""
        evaluate = bind(self.as_called, arguments)
        device = common_device(arguments, requested) or self._default_device(backend)
        chosen = self._choose(backend, device, is_built=is_built)
        if self.draws:
            arguments = (*arguments, *placeholders(device))
            evaluate = bind(self._graph, arguments)
        return CheckedCall(arguments, evaluate, device, chosen)

    def trust(
        self, examples: Sequence[Any], device: torch.device, backend: str | None, *, is_built: bool = False
    ) -> CheckedCall:
        """Makes the call that meta tensors stand for, as if they were on `device`."""
        arguments = (*examples, *placeholders(device)) if self.draws else examples
        evaluate = bind(self._graph, arguments, examples=True)
        return CheckedCall(arguments, evaluate, device, self._choose(backend, device, is_built=is_built))

    def _default_device(self, backend: str | None) -> torch.device:
        # Only a 0-d CPU tensor that was declared to stand beside others says nothing of where to run.
        declares_cpu = any(isinstance(each, Input) and not each.on_host for each in self.as_called.inputs)
        wants_gpu = needs_gpu(backend) or (backend is None and not declares_cpu)
        return torch.device("cuda", 0) if wants_gpu and torch.cuda.is_available() else torch.device("cpu")

    def _choose(self, name: str | None, device: torch.device, *, is_built: bool = False) -> Backend:
        backend = backend_for(name, device, self.arch)
        if (self._is_manual or self._batch_invariant) and not backend.generates_cuda:
            if name is None:
                return emulator_backend(self.arch)
            if self._is_manual:
                raise ScheduleError(f"a manual schedule needs the cuda or the emulator back end, not {name}")
            raise RuntimeError(f"batch_invariant needs the cuda or the emulator back end, not {name}")
        return ATEN if backend is CPU and not is_built and not _has_compiler() else backend


@functools.cache
def _has_compiler() -> bool:
    try:
        find_compiler()
    except CompileError as error:
        warnings.warn(f"fusion runs CPU tensors in ATen, op by op. {error}", RuntimeWarning, stacklevel=1)
        return False
    return True
