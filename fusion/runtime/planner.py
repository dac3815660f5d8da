"""Plans the calls of one graph. Calls of one class share a program, so a new size only needs a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from fusion.backends.interface import CodegenTarget
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.passes.specialize import Specialization, Specializer
from fusion.runtime.autotuning.autotuner import Autotuner
from fusion.runtime.caches import Bounded
from fusion.runtime.calls import CheckedCall
from fusion.runtime.donation import overwriting_donations
from fusion.runtime.kernels import Builds
from fusion.runtime.plan import Launch, Plan
from fusion.runtime.plan_builder import make_plan
from fusion.runtime.program import Fused, Program, build_program, manual_program
from fusion.runtime.siblings import Siblings, with_siblings
from fusion.runtime.stats import COUNTS
from fusion.scheduler.access import NOMINAL_BATCH
from fusion.scheduler.device import Device, Processor
from fusion.scheduler.partition.dispatch import Dispatcher
from fusion.scheduler.schedule.manual.tensors import ManualSchedule
from fusion.scheduler.schedule.manual.tuning import Tuning
from fusion.scheduler.schedule.nest import ScheduleError

Built = TypeVar("Built")


@dataclass(frozen=True, eq=False)
class Planner:
    """Makes the plans of one graph, and caches its programs. Only one thread may use it at a time."""

    specializer: Specializer
    manual: ManualSchedule | Tuning | None
    matmul: str
    sm_count: int | None
    allows_tf32: Callable[[], bool]
    is_deterministic: Callable[[], bool]
    autotunes: bool = False
    _programs: Bounded[Hashable, Any] = field(default_factory=lambda: Bounded(64))

    def plan(self, call: CheckedCall, target: CodegenTarget) -> tuple[Program, Plan]:
        COUNTS.planned += 1
        if self.manual is not None:
            return self._plan_by_hand(self.manual, call, target)
        specialization = self.specialize(call)
        program = self.program(call, target, specialization)
        for_class = specialization if self.specializer.few_kernels else None
        make = functools.partial(make_plan, program, call.evaluate, for_class=for_class)
        if tuner := self._tuner(call, program.target):
            plan = tuner.annotated(tuner.settled(lambda: make(winners=tuner.params)), program)
        else:
            plan = make()
        _expect_grids(plan, target.device)
        return program, plan

    def program(
        self, call: CheckedCall, target: CodegenTarget, specialization: Specialization | None = None
    ) -> Program:
        """The automatically segmented program for the call's class."""
        if self.sm_count:
            target = replace(target, device=target.device.with_sm_count(self.sm_count))
        return self._program_for_class(call, target, specialization or self.specialize(call))

    def look_ahead(self, call: CheckedCall, target: CodegenTarget, builds: Builds, *, only_matmuls: bool) -> None:
        """Starts to compile the candidates that will race when the call is segmented, or else when it is planned."""
        tuner = self._tuner(call, target)
        assert tuner is not None
        if only_matmuls:
            self._segment(self.specialize(call).graph(), call, target, tuner)
        else:
            make_plan(self.program(call, target), call.evaluate, winners=tuner.params)
        tuner.look_ahead(builds)

    def joins_siblings(self, call: CheckedCall, target: CodegenTarget) -> bool:
        """Whether the call's plan would have a launch of sibling GEMMs. No kernel is lowered to find that out."""
        program = self.program(call, target)
        steps = with_siblings(program.steps, program, call.evaluate, few_kernels=self.specializer.few_kernels)
        return any(isinstance(step, Siblings) for step in steps)

    def specialize(self, call: CheckedCall) -> Specialization:
        return Specialization(self.specializer, call.arguments, call.evaluate, on_host=call.device.type == "cpu")

    def for_class(
        self, specialization: Specialization, build: Callable[[Graph], Built], target: Hashable = None
    ) -> Built:
        """What `build` makes of the specialised graph, once for each class of call and each target."""
        key = (specialization.key, target)
        built: Built = self._programs.get(key) or self._programs.put(key, build(specialization.graph()))
        return built

    def _program_for_class(self, call: CheckedCall, target: CodegenTarget, specialization: Specialization) -> Program:
        settings = target, self.allows_tf32(), self.is_deterministic()
        return self.for_class(specialization, lambda graph: self._program(graph, call, target), settings)

    def _tuner(self, call: CheckedCall, target: CodegenTarget) -> Autotuner | None:
        if not self.autotunes:
            return None
        is_described = call.backend.needs_gpu and call.device.type != "cuda"
        jit = None if is_described else call.codegen()[1]
        few_kernels = self.specializer.few_kernels
        return Autotuner(target, jit, call.device, few_kernels=few_kernels, is_deterministic=self.is_deterministic())

    def _program(self, graph: Graph, call: CheckedCall, target: CodegenTarget) -> Program:
        if tuner := self._tuner(call, target):
            program = tuner.settled(lambda: self._segment(graph, call, target, tuner))
            return replace(program, is_provisional=tuner.is_provisional)
        return self._segment(graph, call, target)

    def _segment(
        self, graph: Graph, call: CheckedCall, target: CodegenTarget, tuner: Autotuner | None = None
    ) -> Program:
        sizes, batch_invariant = call.evaluate, self.specializer.batch_invariant
        if batch_invariant:
            # Segments are weighed at a fixed batch size, so that the first call's does not decide where they are cut.
            given, names = sizes.symbols(), {extent.name for extent in self.specializer.batch}
            sizes = Evaluator(given | {x: NOMINAL_BATCH for x in given if x.name in names})
        deterministic = batch_invariant or self.is_deterministic()
        measure = tuner.against_library if tuner else None
        dispatcher = Dispatcher(target, self.matmul, self.allows_tf32(), sizes, deterministic, batch_invariant, measure)
        return overwriting_donations(build_program(graph, sizes, target, dispatcher, batch_invariant=batch_invariant))

    def _plan_by_hand(
        self, manual: ManualSchedule | Tuning, call: CheckedCall, target: CodegenTarget
    ) -> tuple[Program, Plan]:
        if isinstance(manual, Tuning):
            program = self._program_for_class(call, target, self.specialize(call))
            segments = sum(isinstance(step, Fused) for step in program.steps)
            manual.expect_whole(program.graph, segments, len(program.steps) - segments)
            plan = make_plan(program, call.evaluate, tuning=manual)
        else:
            program = manual_program(manual, self.specialize(call), call.evaluate, target)
            plan = make_plan(program, call.evaluate)
        for launch in plan.launches:
            _expect_launchable(launch, target.device)
        return program, plan


def _overlong_axis(launch: Launch, device: Device | Processor) -> tuple[str, int, int] | None:
    """The name, blocks and limit of the first axis of the grid that has too many blocks."""
    axes = zip("xyz", launch.grid, device.max_grid, strict=True)
    return next(((axis, blocks, limit) for axis, blocks, limit in axes if blocks > limit), None)


def _expect_grids(plan: Plan, device: Device | Processor) -> None:
    for launch in plan.launches:
        if overlong := _overlong_axis(launch, device):
            axis, blocks, limit = overlong
            raise RuntimeError(
                f"the tensors are too large: {launch.code.name} would need {blocks:,} blocks along grid_{axis}, "
                f"but {device.name} launches at most {limit:,}"
            )


def _expect_launchable(launch: Launch, device: Device | Processor) -> None:
    """Raises if a launch exceeds the device's limits, which a manual schedule may do at any size."""
    if overlong := _overlong_axis(launch, device):
        axis, blocks, limit = overlong
        raise ScheduleError(f"an axis of {blocks} is bound to grid_{axis}, but at most {limit} blocks fit along it")
    if launch.code.maps and not (isinstance(device, Device) and device.has_wgmma):
        raise ScheduleError(f"a copy by TMA needs a Hopper GPU, which {device.name} is not")
    needed, cluster = launch.code.shared_bytes, launch.code.cluster
    if needed > device.shared_bytes:
        raise ScheduleError(f"a block needs {needed} bytes of shared memory, but can have {device.shared_bytes}")
    if cluster > device.max_cluster:
        raise ScheduleError(f"a cluster has {cluster} blocks, but {device.name} launches at most {device.max_cluster}")
