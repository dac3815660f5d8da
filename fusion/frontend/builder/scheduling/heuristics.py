"""Asks one automatic scheduler whether it can run a whole program, and with what parameters."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fusion.frontend.builder.execution.executors import FusionExecutorCache
from fusion.frontend.builder.fusions import Fusion, as_fusion
from fusion.frontend.builder.literals import wrong_type
from fusion.frontend.builder.scheduling.params import (
    HeuristicParams,
    LaunchParams,
    MatmulParams,
    PointwiseParams,
    ReductionParams,
    as_params,
)
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gpu import outer, pointwise, rows
from fusion.scheduler.schedule.manual.tuning import SchedulerType, Tuning, knobs
from fusion.scheduler.schedule.nest import ScheduleError


def compute_heuristics(fusion: Fusion, scheduler_type: SchedulerType, inputs: Iterable[Any]) -> HeuristicParams:
    """The scheduler's parameters for these inputs. It raises if the scheduler declines, and changes nothing."""
    if not isinstance(scheduler_type, SchedulerType):
        raise wrong_type("scheduler_type", "a SchedulerType", scheduler_type)
    launch = FusionExecutorCache(fusion, _tuning=Tuning(scheduler_type))._plan(inputs).main_launch
    chosen = launch.kernel.params if launch else None
    params = HeuristicParams(scheduler_type)
    if isinstance(chosen, pointwise.Params):
        params = PointwiseParams(scheduler_type)
    elif isinstance(chosen, rows.Params | outer.Params):
        params = ReductionParams(
            scheduler_type, fastest_dim=isinstance(chosen, rows.Params), persistent_kernel=chosen.cached
        )
    elif isinstance(chosen, GemmConfig):
        params = MatmulParams(scheduler_type)
    if launch:
        params.lparams = LaunchParams(*launch.grid, *launch.code.block)
    params._start_from(knobs(chosen))
    return params


def can_schedule(fusion: Fusion, scheduler_type: SchedulerType, inputs: Iterable[Any]) -> tuple[bool, str]:
    """Returns whether the scheduler can run the whole program, and the reason if it cannot."""
    try:
        compute_heuristics(fusion, scheduler_type, inputs)
    except ScheduleError as refusal:
        return False, str(refusal)
    return True, ""


def find_compatible_schedulers(fusion: Fusion, inputs: Iterable[Any]) -> list[SchedulerType]:
    """The schedulers that can run the whole program, in order of priority."""
    inputs = list(inputs)
    return [kind for kind in SchedulerType if can_schedule(fusion, kind, inputs)[0]]


def schedule(
    fusion: Fusion,
    scheduler_type: SchedulerType,
    inputs: Iterable[Any] | HeuristicParams | None = None,
    *,
    heuristic_params: HeuristicParams | None = None,
) -> Any:
    """Makes `manual_execute` use this scheduler, with the given parameters or with those that it picks for `inputs`.

    It returns the parameters if it picked them.
    """
    if (inputs is None) == (heuristic_params is None):
        raise TypeError("schedule takes either inputs or heuristic_params")
    inputs = as_params(heuristic_params) if inputs is None else inputs
    params = inputs if isinstance(inputs, HeuristicParams) else compute_heuristics(fusion, scheduler_type, inputs)
    if params.scheduler_type is not scheduler_type:
        raise ScheduleError(f"the parameters are those of {params.scheduler_type}, not of {scheduler_type}")
    as_fusion(fusion)._recording.tuning = params._tuning()
    return None if params is inputs else params
