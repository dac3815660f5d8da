"""`KernelExecutor`: runs a program as it was scheduled by hand, or by a scheduler that the user named."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple
from typing import Any

import torch

from fusion.backends.cuda.backend import current_gpu
from fusion.frontend.builder.execution.executors import Device, FusionExecutorCache
from fusion.frontend.builder.execution.options import flatten
from fusion.frontend.builder.fusions import Fusion
from fusion.frontend.builder.scheduling.params import CompileParams, LaunchParams, device_of, expect_default_compilation
from fusion.runtime.caches import Bounded
from fusion.scheduler.schedule.manual.tuning import SchedulerType, Tuning
from fusion.scheduler.schedule.nest import ScheduleError


class KernelExecutor:
    """Compiles and runs a manually scheduled program.

    Its ID arguments and `scheduler_type` only name kernels in nvFuser, and are accepted for compatibility. Launch
    constraints are checked against the schedule, and not imposed on it.
    """

    def __init__(self, fusion_id: int = 0, concrete_id: int = 0, runtime_id: int = 0, group_id: int = 0) -> None:
        self._id = fusion_id
        self._caches: Bounded[tuple[int, Tuning | None], FusionExecutorCache] = Bounded(16)
        self._latest: FusionExecutorCache | None = None
        self._device: Device = None
        """The device that `compile` was given, which holds for each run that names none."""
        self._unchecked: LaunchParams | None = None
        """The launch constraints of a `compile` without arguments, until a run has met them."""

    def _cache_for(self, fusion: Fusion, tuning: Tuning | None = None) -> FusionExecutorCache:
        key = id(fusion), tuning or fusion._recording.tuning
        cache = self._caches.get(key) or self._caches.put(
            key, FusionExecutorCache(fusion, self._id, auto_schedule=False, _tuning=tuning)
        )
        self._latest = cache
        return cache

    def compile(
        self,
        fusion: Fusion,
        args: Sequence[Any] = (),
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
        scheduler_type: SchedulerType = SchedulerType.none,
    ) -> None:
        """Compiles the kernel for `args`. Without any, the first run compiles it."""
        expect_default_compilation(compile_params)
        cache = FusionExecutorCache(fusion, self._id, auto_schedule=False)
        if args:
            _expect_launch(cache, args, launch_constraints)
            cache._explain(args, device_of(compile_params))
        self._latest = self._caches.put((id(fusion), fusion._recording.tuning), cache)
        self._device, self._unchecked = device_of(compile_params), None if args else launch_constraints

    def is_compiled(self) -> bool:
        return self._latest is not None

    def is_programmatic_dependent_launch_enabled(self) -> bool:
        """Whether the kernel may start before the previous one has ended, as every kernel does from sm_90 on."""
        return self._latest is not None and current_gpu(self._latest._settings.arch).has_dependent_launch

    def run(
        self,
        args: Iterable[Any],
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
    ) -> list[torch.Tensor]:
        if self._latest is None:
            raise RuntimeError("there is no kernel to run: call compile first")
        expect_default_compilation(compile_params)
        _expect_launch(self._latest, args := flatten(args), launch_constraints)
        _expect_launch(self._latest, args, self._unchecked)
        self._unchecked, device = None, device_of(compile_params)
        return self._latest._execute(args, self._device if device is None else device)


def _expect_launch(cache: FusionExecutorCache, args: Sequence[Any], constraints: LaunchParams | None) -> None:
    if constraints is not None and (launch := cache._plan(args).main_launch):
        needed = LaunchParams(*launch.grid, *launch.code.block)
        if any(given not in (-1, size) for given, size in zip(astuple(constraints), astuple(needed))):
            raise ScheduleError(f"the launch is constrained to {constraints}, but the schedule needs {needed}")
