"""Runs one graph, call after call.

Three caches stand between a call and the compiler. A call's exact signature finds its launcher. A new signature finds
the program of its class, and only needs a plan. A new plan finds its kernels in memory or on disk.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from fusion.backends.aten import evaluate_graph
from fusion.backends.code import CompileError
from fusion.backends.cpu import CpuBackend
from fusion.backends.cuda.backend import CudaBackend
from fusion.backends.emulator.backend import EmulatorBackend
from fusion.backends.host import find_compiler
from fusion.backends.interface import KernelBackend
from fusion.backends.nvfuser import NvFuserProgram
from fusion.ir.binding import bind, common_device
from fusion.ir.evaluate import Evaluator
from fusion.ir.generator import count_draws, without_generator
from fusion.ir.graph import Graph
from fusion.ir.specialize import Specialization, Specializer
from fusion.ir.tensor import Input
from fusion.runtime.aliasing import guard_writes, needs_copy, resolved, through_copies
from fusion.runtime.caches import Bounded
from fusion.runtime.kernels import Builds, compile_all
from fusion.runtime.launcher import Launcher, match_function, plan_function, signature_function
from fusion.runtime.outputs import simplify_keeping_copies
from fusion.runtime.plan import Launch, Plan, make_plan
from fusion.runtime.products import Products, allows_tf32, multiplies_floats
from fusion.runtime.program import Program, build_program, manual_program
from fusion.runtime.report import Report, report_aten, report_nvfuser, report_plan
from fusion.runtime.seeding import placeholders, seeded
from fusion.runtime.stats import COUNTS
from fusion.runtime.whole_graph import graph_launcher
from fusion.scheduler.access import NOMINAL_BATCH
from fusion.scheduler.device import H100, MAX_GRID, Device, Processor
from fusion.scheduler.manual import ManualSchedule
from fusion.scheduler.nest import ScheduleError

BACKENDS = ("cuda", "cpu", "emulator", "nvfuser", "aten")

Built = TypeVar("Built")


@dataclass(frozen=True)
class _Call:
    """Arguments that have passed their checks, then placeholders for any hidden ones."""

    arguments: Sequence[Any]
    evaluate: Evaluator
    device: torch.device
    backend: str


def _never(_: Sequence[Any]) -> bool:
    return False


@dataclass(slots=True)
class _Ready:
    launcher: Launcher
    device: torch.device | None
    """The device that was asked for."""
    tf32: bool
    matches: Callable[[Sequence[Any]], bool] = _never


@dataclass(frozen=True)
class Failure:
    """A call whose kernels could not be built."""

    error: Exception
    graph: Graph
    arguments: Sequence[Any]
    device: torch.device
    backend: str


def checked_backend(name: str | None) -> str | None:
    if name is not None and name not in BACKENDS:
        raise RuntimeError(f"there is no back end {name!r}; the choices are {', '.join(BACKENDS)}")
    return name


class Executor:
    """With `few_kernels`, sizes that vary share kernels far more widely, at some cost in speed. Without
    `fixes_lengths`, only the extents that the graph declares as constants are compiled in.

    `matmul` says who runs each `Call` that a kernel of ours could. `sm_count` plans for fewer multiprocessors.

    If kernels cannot be built, `on_failure` is told. Unless it raises, the aten back end then runs such calls.
    """

    def __init__(
        self,
        graph: Graph,
        backend: str | None,
        manual: ManualSchedule | None = None,
        *,
        batch_invariant: bool = False,
        few_kernels: bool = False,
        fixes_lengths: bool = True,
        matmul: str = "auto",
        sm_count: int | None = None,
        on_failure: Callable[[Failure], None] | None = None,
    ) -> None:
        self._graph, self._backend, self._manual, self._on_failure = graph, backend, manual, on_failure
        self._matmul, self._sm_count = matmul, sm_count
        self._tf32: Callable[[], bool] = allows_tf32 if any(map(multiplies_floats, graph.nodes)) else bool
        self._as_called, self._draws = without_generator(graph), count_draws(graph)
        self._specializer = Specializer(
            graph, batch_invariant=batch_invariant, few_kernels=few_kernels, fixes_lengths=fixes_lengths
        )
        self._shaping = self._specializer.shaping_inputs()
        self._signature = signature_function(self._as_called, self._shaping)
        self._targets = [output.target for output in graph.outputs if output.target is not None]
        self._launchers: Bounded[Hashable, _Ready] = Bounded(512)
        self._latest: _Ready | None = None
        self._programs: Bounded[Hashable, Any] = Bounded(64)
        self._planning = threading.RLock()

    def run(self, arguments: Sequence[Any], device: torch.device | None = None) -> list[torch.Tensor]:
        try:
            ready = self._latest
            if ready is None or ready.device != device or ready.tf32 != self._tf32() or not ready.matches(arguments):
                ready = self._find(arguments, device)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            ready = None  # The call is bad, and `bind` will say how.
        if ready is None:
            return self._new_launcher(arguments, device)(arguments)
        COUNTS.memory_hits += 1
        return ready.launcher(arguments)

    def _find(self, arguments: Sequence[Any], device: torch.device | None) -> _Ready | None:
        """A signature that has come back is likely to come again, so it is tested first from now on."""
        ready = self._launchers.get((self._signature(arguments), device, self._tf32()))
        if ready is not None and ready.matches is _never:
            ready.matches = match_function(self._as_called, self._shaping, arguments)
        self._latest = ready
        return ready

    def explain(
        self, arguments: Sequence[Any], device: torch.device | None = None, backend: str | None = None
    ) -> Report:
        """Compiles what `run` would, and runs nothing."""
        call = self._check(arguments, device, backend or self._backend)
        return self._report(call if call.backend == "aten" else self._check(resolved(arguments), device, call.backend))

    def explain_example(self, examples: Sequence[Any], device: torch.device) -> Report:
        """The same for meta tensors, which stand for tensors on `device`."""
        return self._report(self._example(examples, device))

    def prepare(self, examples: Sequence[Any], device: torch.device, builds: Builds) -> None:
        """Starts to compile what a call like this one will need. If that fails, so will the call."""
        call = self._example(examples, device)
        if call.backend in ("cuda", "cpu", "emulator"):
            with self._planning, contextlib.suppress(Exception):
                target = _kernel_backend(call, may_describe=True)
                builds.start(target, (launch.code for launch in self._plan(call, target)[1].launches))

    def _report(self, call: _Call) -> Report:
        if call.backend == "aten":
            return report_aten(str(call.device), self._graph)
        with self._planning:
            if call.backend == "nvfuser":
                return report_nvfuser(str(call.device), simplify_keeping_copies(self._specialize(call).graph()))
            target = _kernel_backend(call, may_describe=True)
            try:
                program, plan = self._plan(call, target)
                compile_all(target, (launch.code for launch in plan.launches))
            except Exception as error:
                self._fail(call, error)
                return report_aten(str(call.device), self._graph, f"its kernel could not be built: {error}")
        name = (
            target.device.name
            if call.device.type == "cuda" or call.backend == "cpu"
            else f"a described {target.device.name}"
        )
        return report_plan(call.backend, name, program, plan)

    def _example(self, examples: Sequence[Any], device: torch.device) -> _Call:
        arguments = (*examples, *placeholders(device)) if self._draws else examples
        return _Call(
            arguments, bind(self._graph, arguments, examples=True), device, self._choose(self._backend, device)
        )

    def _check(self, arguments: Sequence[Any], requested: torch.device | None, backend: str | None) -> _Call:
        evaluate = bind(self._as_called, arguments)
        device = common_device(arguments, requested)
        if device is None:
            # Only a 0-d CPU tensor that was declared to stand beside others says nothing of where to run.
            on_cpu = any(isinstance(each, Input) and not each.on_host for each in self._as_called.inputs)
            on_gpu = torch.cuda.is_available() and (backend in ("cuda", "nvfuser") or (backend is None and not on_cpu))
            device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
        backend = self._choose(backend, device)
        if self._draws:
            arguments = (*arguments, *placeholders(device))
            evaluate = bind(self._graph, arguments)
        return _Call(arguments, evaluate, device, backend)

    def _choose(self, backend: str | None, device: torch.device) -> str:
        batch_invariant = self._specializer.batch_invariant
        needs_kernels = self._manual or batch_invariant
        backend = backend or ("cuda" if device.type == "cuda" else "emulator" if needs_kernels else "cpu")
        if self._manual and backend not in ("cuda", "emulator"):
            raise ScheduleError(f"a manual schedule needs the cuda or the emulator back end, not {backend}")
        if batch_invariant and backend not in ("cuda", "emulator"):
            raise RuntimeError(f"batch_invariant needs the cuda or the emulator back end, not {backend}")
        return "aten" if backend == "cpu" and not _has_compiler() else backend

    def _new_launcher(self, arguments: Sequence[Any], device: torch.device | None) -> Launcher:
        on_copies = through_copies(functools.partial(self.run, device=device), self._targets)
        with self._planning:
            call = self._check(arguments, device, self._backend)
            if any(map(needs_copy, arguments)):
                launcher = on_copies
            elif self._targets:
                launcher = guard_writes(self._launcher(call), self._targets, arguments, on_copies)
            else:
                launcher = self._launcher(call)
            ready = _Ready(launcher, device, self._tf32())
            return self._launchers.put((self._signature(arguments), device, ready.tf32), ready).launcher

    def _launcher(self, call: _Call) -> Launcher:
        launcher = self._backend_launcher(call)
        return seeded(launcher, self._draws, call.device) if self._draws else launcher

    def _backend_launcher(self, call: _Call) -> Launcher:
        if call.backend == "aten":
            return self._aten_launcher(call)
        if call.backend == "nvfuser":
            written, replay = self._for_class(
                call, lambda graph: (graph, NvFuserProgram(simplify_keeping_copies(graph)))
            )
            return graph_launcher(replay, written, call.evaluate, call.device)
        backend = _kernel_backend(call)
        try:
            program, plan = self._plan(call, backend)
            kernels = compile_all(backend, (launch.code for launch in plan.launches))
            return plan_function(plan, program.graph, kernels, call.evaluate, call.arguments, call.device)
        except Exception as error:
            self._fail(call, error)
            return self._aten_launcher(call)

    def _aten_launcher(self, call: _Call) -> Launcher:
        return graph_launcher(functools.partial(evaluate_graph, self._graph), self._graph, call.evaluate, call.device)

    def _fail(self, call: _Call, error: Exception) -> None:
        if self._on_failure is None:
            raise error
        self._on_failure(Failure(error, self._graph, call.arguments, call.device, call.backend))

    def _plan(self, call: _Call, backend: KernelBackend) -> tuple[Program, Plan]:
        if self._manual is None:
            device = backend.device
            if self._sm_count and isinstance(device, Device):
                device = replace(device, sm_count=self._sm_count)
            program = self._for_class(call, lambda graph: self._program(graph, call, device), (device, self._tf32()))
            return program, make_plan(program, call.evaluate, device, few_kernels=self._specializer.few_kernels)
        program = manual_program(self._manual, self._specialize(call), call.evaluate)
        plan = make_plan(program, call.evaluate, backend.device)
        for launch in plan.launches:
            assert isinstance(backend.device, Device)
            _expect_launchable(launch, backend.device)
        return program, plan

    def _program(self, graph: Graph, call: _Call, device: Device | Processor) -> Program:
        products = Products(device, self._matmul, self._tf32())
        if not self._specializer.batch_invariant:
            return build_program(graph, call.evaluate, products)
        # Segments are weighed at a fixed batch size, so that the first call's does not decide where they are cut.
        sizes, names = call.evaluate.symbols(), {extent.name for extent in self._specializer.batch}
        batch = {x: NOMINAL_BATCH for x in sizes if x.name in names}
        return build_program(graph, Evaluator(sizes | batch), products, batch_invariant=True)

    def _specialize(self, call: _Call) -> Specialization:
        return Specialization(self._specializer, call.arguments, call.evaluate, on_host=call.device.type == "cpu")

    def _for_class(self, call: _Call, build: Callable[[Graph], Built], target: Hashable = None) -> Built:
        specialization = self._specialize(call)
        key = (specialization.key, target)
        built: Built = self._programs.get(key) or self._programs.put(key, build(specialization.graph()))
        return built


def _expect_launchable(launch: Launch, device: Device) -> None:
    """The automatic schedulers keep within these limits. A schedule made by hand may not."""
    for axis, blocks, limit in zip("xyz", launch.grid, MAX_GRID, strict=True):
        if blocks > limit:
            raise ScheduleError(f"an axis of {blocks} is bound to grid_{axis}, but at most {limit} blocks fit along it")
    needed, cluster = launch.code.shared_bytes, launch.code.cluster
    if needed > device.shared_bytes:
        raise ScheduleError(f"a block needs {needed} bytes of shared memory, but can have {device.shared_bytes}")
    if cluster > device.max_cluster:
        raise ScheduleError(f"a cluster has {cluster} blocks, but {device.name} launches at most {device.max_cluster}")


def _kernel_backend(call: _Call, *, may_describe: bool = False) -> KernelBackend:
    if may_describe and call.backend == "cuda" and call.device.type == "cpu":
        return CudaBackend(H100)
    needed = "cuda" if call.backend == "cuda" else "cpu"
    if call.device.type != needed:
        raise RuntimeError(f"the inputs are on {call.device}, but the {call.backend} back end needs {needed} tensors")
    if call.backend == "cuda":
        return CudaBackend.on(call.device.index)
    return CpuBackend() if call.backend == "cpu" else EmulatorBackend()


@functools.cache
def _has_compiler() -> bool:
    try:
        find_compiler()
    except CompileError as error:
        warnings.warn(f"fusion runs CPU tensors in ATen, op by op. {error}", RuntimeWarning, stacklevel=1)
        return False
    return True
