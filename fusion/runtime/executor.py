"""Runs one graph, call after call.

Three caches stand between a call and the compiler. A signature that has been seen before (the exact shapes, strides,
dtypes and alignments) has a launcher. A new signature usually shares the program of its class, and needs only a plan. A
new plan usually finds its kernels in memory or on disk. Under `torch.compile`, the plan may be on disk too.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion._forks import delaying_forks
from fusion._garbage import without_collection
from fusion.backends.aten import ATEN, evaluate_graph
from fusion.backends.code import KernelCode
from fusion.backends.cuda.archs import checked_arch
from fusion.backends.interface import CodegenBackend, CodegenTarget, LoadedKernel, ReplayBackend
from fusion.backends.torch_internals import is_out_of_memory
from fusion.ir.evaluate import Evaluator
from fusion.ir.extern import sdpfa
from fusion.ir.graph import Graph
from fusion.ir.limits import check_limits
from fusion.ir.passes.specialize import Specializer
from fusion.ir.tensor import ExternMatmul
from fusion.runtime.aliasing import guard_writes, needs_copy, resolved, through_copies
from fusion.runtime.caches import Bounded
from fusion.runtime.calls import CallChecker, CheckedCall
from fusion.runtime.estimates import program_cycles
from fusion.runtime.kernels import Builds, compile_all
from fusion.runtime.launcher import Launcher, match_function, plan_function, signature_function
from fusion.runtime.outputs import simplify_keeping_copies
from fusion.runtime.plan import Plan
from fusion.runtime.planner import Planner
from fusion.runtime.report import Report, report_aten, report_plan, report_replay
from fusion.runtime.seeding import is_capturing, seeded
from fusion.runtime.stats import COUNTS
from fusion.runtime.stored_plans import PlanStore, StoredPlan, name_of
from fusion.runtime.timing import Timer
from fusion.runtime.whole_graph import graph_launcher
from fusion.scheduler.partition.dispatch import allows_tf32, multiplies_floats
from fusion.scheduler.schedule.manual.tensors import ManualSchedule
from fusion.scheduler.schedule.manual.tuning import Tuning


def _never(_: Sequence[Any]) -> bool:
    return False


def _has_no_layout(x: object) -> bool:
    """True for a tensor without strides, which checking the call will refuse."""
    return isinstance(x, torch.Tensor) and (x.layout is not torch.strided or x.is_nested)


def _all_settings(readers: Sequence[Callable[[], bool]]) -> Callable[[], Hashable]:
    """A function that reads several of torch's settings."""
    needed = readers or [bool]
    return (lambda: tuple([each() for each in needed])) if needed[1:] else needed[0]


@dataclass(slots=True)
class _Ready:
    """A launcher in the cache, with the conditions under which it applies."""

    launcher: Launcher
    device: torch.device | None
    """The device that was asked for."""
    mode: Hashable
    matches: Callable[[Sequence[Any]], bool] = _never


@dataclass(frozen=True)
class BuiltPlan:
    """A plan whose kernels are ready to launch."""

    plan: Plan
    inputs: Graph
    """A graph with the inputs of the plan's program, and no outputs."""
    kernels: Mapping[KernelCode, LoadedKernel]


@dataclass(frozen=True)
class Failure:
    """A call whose kernels could not be built."""

    error: Exception
    graph: Graph
    arguments: Sequence[Any]
    device: torch.device
    backend: str


class Executor:
    """Compiles a graph for each class of call that it meets, and runs it.

    With `few_kernels`, sizes that vary share kernels far more widely, at some cost in speed. Without `fixes_lengths`,
    only the extents that the graph declares as constants are compiled in.

    `matmul` says whether our GEMM kernels or ATen run the matmuls that both could. `sm_count` plans for fewer SMs.
    With `autotune`, timings take the place of estimates wherever they can. `arch` names the generation of GPUs whose
    kernels are generated.

    If kernels cannot be built, `on_failure` is called. Unless it raises, the aten back end then runs such calls.

    The arguments at the positions `consumed` may be taken out of the list that `run` is given. If the caller holds no
    other reference to one, its memory is then freed after its last kernel.

    `plans` keeps the plans of calls that name their device. A pickle of an executor holds its constructor's arguments.
    """

    def __init__(
        self,
        graph: Graph,
        backend: str | None,
        manual: ManualSchedule | Tuning | None = None,
        *,
        arch: str | None = None,
        batch_invariant: bool = False,
        few_kernels: bool = False,
        fixes_lengths: bool = True,
        matmul: str = "auto",
        sm_count: int | None = None,
        autotune: bool = False,
        on_failure: Callable[[Failure], None] | None = None,
        plans: PlanStore | None = None,
        consumed: tuple[int, ...] = (),
    ) -> None:
        check_limits(graph)
        self._plans, self._consumed = plans, consumed
        self._graph, self._backend, self._on_failure = graph, backend, on_failure
        # The regions of `torch.compile` have exact sums, so they need none of the GPU schedulers' fixed orders.
        fixes_orders = batch_invariant and not few_kernels
        self._calls = CallChecker(
            graph, is_manual=manual is not None, batch_invariant=fixes_orders, arch=checked_arch(arch)
        )
        tf32 = allows_tf32 if any(map(multiplies_floats, graph.nodes)) else bool
        may_vary = autotune or any(map(sdpfa.is_backward, graph.nodes))
        deterministic = torch.are_deterministic_algorithms_enabled if may_vary else bool
        self.settings = [each for each in (tf32, deterministic) if each is not bool]
        """The functions that read those settings of torch which a plan depends on."""
        self._mode = _all_settings([*self.settings, is_capturing] if self._calls.draws else self.settings)
        specializer = Specializer(
            graph, batch_invariant=batch_invariant, few_kernels=few_kernels, fixes_lengths=fixes_lengths
        )
        specializer.forced.update(specializer.representative.get(x, x) for x in sdpfa.fixed_extents(graph.nodes))
        self._planner = Planner(specializer, manual, matmul, sm_count, tf32, deterministic, autotune and manual is None)
        self._shaping = specializer.shaping_inputs()
        self._signature = signature_function(self._calls.as_called, self._shaping)
        self._targets = [output.target for output in graph.outputs if output.target is not None]
        self._launchers: Bounded[Hashable, _Ready] = Bounded(512)
        self._latest: _Ready | None = None
        self._lock = threading.RLock()
        self._timer: Timer | None = None
        self._planned: Callable[[], Report] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        planner, specializer = self._planner, self._planner.specializer
        options: dict[str, Any] = {
            "arch": self._calls.arch,
            "batch_invariant": specializer.batch_invariant,
            "few_kernels": specializer.few_kernels,
            "fixes_lengths": specializer.fixes_lengths,
            "matmul": planner.matmul,
            "sm_count": planner.sm_count,
            "autotune": planner.autotunes,
            "on_failure": self._on_failure,
            "plans": self._plans,
            "consumed": self._consumed,
        }
        return functools.partial(Executor, **options), (self._graph, self._backend, planner.manual)

    @property
    def graph(self) -> Graph:
        return self._graph

    def run(self, arguments: Sequence[Any], device: torch.device | None = None) -> list[torch.Tensor]:
        try:
            ready = self._latest
            if ready is None or ready.device != device or ready.mode != self._mode() or not ready.matches(arguments):
                ready = self._find(arguments, device)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            ready = None  # The call is bad, and `bind` will say how.
        if ready is None:
            return self._new_launcher(arguments, device)(arguments)
        COUNTS.memory_hits += 1
        return ready.launcher(arguments)

    def _find(self, arguments: Sequence[Any], device: torch.device | None) -> _Ready | None:
        """Looks the call's signature up. One that has come back is likely to come again, so it is then tested first."""
        ready = self._launchers.get((self._signature(arguments), device, self._mode()))
        if ready is not None and ready.matches is _never:
            ready.matches = match_function(self._calls.as_called, self._shaping, arguments)
        self._latest = ready
        return ready

    def is_ready(self, arguments: Sequence[Any], device: torch.device | None = None) -> bool:
        """True if a launcher for this call is already cached."""
        self.device_for(arguments, device)
        return (self._signature(arguments), device, self._mode()) in self._launchers

    def device_for(self, arguments: Sequence[Any], device: torch.device | None = None) -> torch.device:
        """The device that the call would run on."""
        return self._calls.check(arguments, device, self._backend).device

    def timed_launcher(self, arguments: Sequence[Any], device: torch.device | None, timer: Timer) -> Launcher:
        """A launcher for this call, which reports each step to `timer`."""
        twin = object.__new__(Executor)
        vars(twin).update(vars(self), _launchers=Bounded(2), _latest=None, _timer=timer, _plans=None)
        return twin._new_launcher(arguments, device)

    def latest_report(self) -> Report | None:
        """The report of the latest plan that was made for a run, if there is one."""
        return self._planned() if self._planned else None

    def explain(
        self, arguments: Sequence[Any], device: torch.device | None = None, backend: str | None = None
    ) -> Report:
        """Compiles what `run` would, and runs nothing."""
        call = self._calls.check(arguments, device, backend or self._backend)
        if call.backend is not ATEN:
            call = self._calls.check(resolved(arguments), device, call.backend.name)
        return self._report(call)

    def plan(self, arguments: Sequence[Any]) -> Plan:
        """The plan for this call, on a back end that generates kernels. Nothing is compiled."""
        call = self._calls.check(resolved(arguments), None, self._backend)
        with self._planning():
            target, _ = call.codegen(may_describe=True)
            return self._planner.plan(call, target)[1]

    def explain_example(self, examples: Sequence[Any], device: torch.device) -> Report:
        """Like `explain`, for meta tensors that stand for tensors on `device`."""
        return self._report(self._calls.trust(examples, device, self._backend))

    def prepare(self, examples: Sequence[Any], device: torch.device, builds: Builds) -> None:
        """Starts to compile what a call like this one will need. A failure is left for that call to report."""
        call = self._calls.trust(examples, device, self._backend)
        if isinstance(call.backend, CodegenBackend):
            with self._planning(), contextlib.suppress(Exception):
                target, jit = call.codegen(may_describe=True)
                name, stored = self._stored(examples, device)
                if stored is None:
                    stored = self._new_plan(call, target)
                    builds.start(jit, stored.codes)
                if self._plans:
                    self._plans.expect(name, stored, jit, device)

    def look_ahead(self, examples: Sequence[Any], device: torch.device, builds: Builds, *, only_matmuls: bool) -> None:
        """`Planner.look_ahead` for a call like this one, unless its plan is stored. A failure is left for the call."""
        call = self._calls.trust(examples, device, self._backend)
        with self._planning(), contextlib.suppress(Exception):
            if isinstance(call.backend, CodegenBackend) and self._stored(examples, device)[1] is None:
                self._planner.look_ahead(call, call.codegen(may_describe=True)[0], builds, only_matmuls=only_matmuls)

    def built_plan(self, examples: Sequence[Any], device: torch.device) -> BuiltPlan | None:
        """The plan for a call like this one with its kernels loaded, for a caller that will take its steps itself.

        It is None if only `run` can make the call: on a back end without plans, with a draw from torch's generator,
        or after a failure, which `run` will report.
        """
        if self._calls.draws or self._plans is None or any(type(examples[each]) is not int for each in self._shaping):
            return None
        with self._planning(), contextlib.suppress(Exception):
            name, stored = self._stored(examples, device)
            call = self._calls.trust(examples, device, self._backend, is_built=self._is_built(stored))
            if isinstance(call.backend, CodegenBackend):
                target, jit = call.codegen()
                stored = stored or self._new_plan(call, target)
                kernels = self._plans.build(name, stored, jit, device)
                return BuiltPlan(stored.plan, stored.inputs, {code: each.loaded for code, each in kernels.items()})
        return None

    def library_calls(self, examples: Sequence[Any], device: torch.device) -> dict[tuple[int, ...], str]:
        """`Program.library_calls` for a call like this one. If segmenting fails, it is the call that reports it."""
        call = self._calls.trust(examples, device, self._backend)
        with self._planning(), contextlib.suppress(Exception):
            return self._planner.program(call, call.codegen(may_describe=True)[0]).library_calls()
        return {}

    def library_reasons(self, examples: Sequence[Any], device: torch.device) -> list[str]:
        """Why a library runs each matmul that it does in a call like this one. A failure is left for the call."""
        call = self._calls.trust(examples, device, self._backend)
        with self._planning(), contextlib.suppress(Exception):
            steps = self._planner.program(call, call.codegen(may_describe=True)[0]).steps
            return [step.reason for step in steps if isinstance(step, ExternMatmul)]
        return []

    def cycles(self, examples: Sequence[Any], device: torch.device) -> float:
        """`program_cycles` for a call like this one. Nothing is compiled."""
        call = self._calls.trust(examples, device, self._backend)
        with self._planning():
            return program_cycles(self._planner.program(call, call.codegen(may_describe=True)[0]), call.evaluate)

    def joins_siblings(self, examples: Sequence[Any], device: torch.device) -> bool:
        """Whether a call like this one runs GEMMs side by side in one launch. A failure is left for the call too."""
        call = self._calls.trust(examples, device, self._backend)
        with self._planning(), contextlib.suppress(Exception):
            return self._planner.joins_siblings(call, call.codegen(may_describe=True)[0])
        return False

    @contextlib.contextmanager
    def _planning(self) -> Iterator[None]:
        with delaying_forks(), self._lock, without_collection():
            yield

    def _report(self, call: CheckedCall) -> Report:
        if call.backend is ATEN:
            return report_aten(str(call.device), self._graph)
        with self._planning():
            if isinstance(call.backend, ReplayBackend):
                graph = simplify_keeping_copies(self._planner.specialize(call).graph())
                return report_replay(call.backend, str(call.device), graph)
            target, jit = call.codegen(may_describe=True)
            try:
                program, plan = self._planner.plan(call, target)
                compile_all(jit, (launch.code for launch in plan.launches))
            except Exception as error:
                self._fail(call, error)
                return report_aten(str(call.device), self._graph, f"its kernel could not be built: {error}")
        is_described = call.backend.generates_cuda and call.device.type != "cuda"
        return report_plan(call.backend.name, f"{'a described ' * is_described}{target.device.name}", program, plan)

    def _new_launcher(self, arguments: Sequence[Any], device: torch.device | None) -> Launcher:
        on_copies = through_copies(functools.partial(self.run, device=device), self._targets)
        with self._planning():
            name, stored = self._stored(arguments, device)
            call = self._calls.check(arguments, device, self._backend, is_built=self._is_built(stored))
            if any(map(needs_copy, arguments)):
                launcher = on_copies
            elif self._targets:
                launcher = guard_writes(self._launcher(call, name, stored), self._targets, arguments, on_copies)
            else:
                launcher = self._launcher(call, name, stored)
            ready = _Ready(launcher, device, self._mode())
            return self._launchers.put((self._signature(arguments), device, ready.mode), ready).launcher

    def _is_built(self, stored: StoredPlan | None) -> bool:
        return stored is not None or bool(self._plans and self._plans.received.binaries)

    def _stored(self, arguments: Sequence[Any], device: torch.device | None) -> tuple[str, StoredPlan | None]:
        """The name of the call's plan in the store, and that plan if the store has it."""
        if self._plans is None or device is None or any(map(_has_no_layout, arguments)):
            return "", None
        name = name_of(arguments, self._shaping, device, (self._calls.arch, self._mode()))
        return name, self._plans.find(name)

    def _new_plan(self, call: CheckedCall, target: CodegenTarget) -> StoredPlan:
        program, plan = self._planner.plan(call, target)
        self._planned = functools.partial(report_plan, call.backend.name, target.device.name, program, plan)
        return StoredPlan(plan, Graph(program.graph.inputs, ()), call.evaluate.symbols())

    def _launcher(self, call: CheckedCall, name: str, stored: StoredPlan | None) -> Launcher:
        launcher = self._backend_launcher(call, name, stored)
        if self._timer and not isinstance(call.backend, CodegenBackend):
            launcher = self._timer.library(launcher, call.backend.name)
        return seeded(launcher, self._calls.draws, call.device) if self._calls.draws else launcher

    def _backend_launcher(self, call: CheckedCall, name: str, stored: StoredPlan | None) -> Launcher:
        if call.backend is ATEN:
            return self._aten_launcher(call)
        if isinstance(backend := call.backend, ReplayBackend):
            written, replay = self._planner.for_class(
                self._planner.specialize(call), lambda graph: (graph, backend.compile(simplify_keeping_copies(graph)))
            )
            return graph_launcher(replay, written, call.evaluate, call.device)
        target, jit = call.codegen()
        try:
            stored, store = stored or self._new_plan(call, target), self._plans if name else None
            kernels = store.build(name, stored, jit, call.device) if store else compile_all(jit, stored.codes)
            sizes = Evaluator(stored.sizes)
            consumed = () if self._calls.draws else self._consumed  # A seed is appended to a copy of the arguments.
            given = call.arguments, call.device, self._timer, consumed
            return plan_function(stored.plan, stored.inputs, kernels, sizes, *given)
        except Exception as error:
            self._fail(call, error)
            return self._aten_launcher(call)

    def _aten_launcher(self, call: CheckedCall) -> Launcher:
        return graph_launcher(functools.partial(evaluate_graph, self._graph), self._graph, call.evaluate, call.device)

    def _fail(self, call: CheckedCall, error: Exception) -> None:
        # Memory may be there at the next call, which must not find ATen installed for good.
        if self._on_failure is None or is_out_of_memory(error):
            raise error
        self._on_failure(Failure(error, self._graph, call.arguments, call.device, call.backend.name))
