"""The scheduler of GEMV kernels, which run matmuls with so few rows that their time is that of reading the weight."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusion.ir.evaluate import Evaluator
from fusion.scheduler.access import ceil_div, size_class
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemv.problem import GemvConfig, GemvProblem, GemvSchedule, analyze
from fusion.scheduler.schedule.nest import Nest
from fusion.scheduler.schedule.stages import Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "gemv"

WARPS = 8
DEQUANTIZING_WARPS = 8
LEAST_STAGES = 2
RESERVED_BYTES = 1024
"""The shared memory that the hardware takes for each CTA."""
CTAS_PER_SM = 2
"""A CTA leaves room for one of the next kernel, which then starts its stream while this one's drains."""


class _Job(NamedTuple):
    """One GEMV of a launch, at the sizes that it is scheduled for."""

    problem: GemvProblem
    batch: int
    columns: int

    @staticmethod
    def at(formulas: Formulas, sizes: Evaluator) -> _Job:
        problem = _problem(formulas)
        return _Job(problem, size_class(problem.contraction.batch, sizes), size_class(formulas.columns, sizes))

    def steps(self, config: GemvConfig) -> int:
        """The number of k-tiles that each warp of the busiest CTA takes."""
        return ceil_div(ceil_div(self.columns, config.tile_columns), config.ctas) * self.problem.k_steps(config)

    def warp_bytes(self, config: GemvConfig) -> int:
        return self.steps(config) * self.problem.k_tile_bytes


def accept(formulas: Formulas) -> Rejection | None:
    return problem if isinstance(problem := analyze(formulas), Rejection) else None


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> GemvConfig:
    return side_by_side([(formulas, sizes)], target)[0]


shrink = cannot_shrink


def schedule(formulas: Formulas, params: GemvConfig) -> Scheduled:
    problem = _problem(formulas)
    contraction = problem.contraction
    nest = Nest.over(contraction.batch, formulas.rows, formulas.columns)
    stages = [Stage(nest, (*contraction.statistics, *formulas.stores))]
    operands = tuple(contraction.loads)
    min_blocks = CTAS_PER_SM if params.warps <= WARPS else 1
    return Scheduled(GemvSchedule(stages, str(params), min_blocks, operands=operands, problem=problem, config=params))


def side_by_side(members: Sequence[tuple[Formulas, Evaluator]], target: Target[Device]) -> list[GemvConfig]:
    """The configurations of GEMVs that share a launch. They share out the SMs so that the busiest warp reads least."""
    jobs, device = [_Job.at(*each) for each in members], target.device
    warps = DEQUANTIZING_WARPS if any(job.problem.contraction.dequantizes for job in jobs) else WARPS
    options = [sorted(_options(job, warps, device), key=lambda x: (x.ctas, job.warp_bytes(x))) for job in jobs]
    limits = {job.warp_bytes(x) for job, own in zip(jobs, options, strict=True) for x in own}
    chosen = [own[0] for own in options]
    for limit in sorted(limits):
        fewest = [next((x for x in own if job.warp_bytes(x) <= limit), None) for job, own in zip(jobs, options)]
        if all(fewest) and sum(x.ctas * job.batch for job, x in zip(jobs, fewest) if x) <= device.sm_count:
            chosen = [*filter(None, fewest)]
            break
    return [_with_stages(job, config, device) for job, config in zip(jobs, chosen, strict=True)]


def _options(job: _Job, warps: int, device: Device) -> Iterator[GemvConfig]:
    """Each way to divide the warps, with each number of CTAs. A tile has no more elements than a CTA has threads."""
    k_warps = (n for n in range(warps, 0, -1) if warps % n == 0)
    for each in itertools.product(k_warps, range(1, max(device.sm_count // job.batch, 1) + 1)):
        config = GemvConfig(warps, each[0], LEAST_STAGES, each[1])
        if config.tile_columns * job.problem.rows <= config.threads:
            yield config


def _with_stages(job: _Job, config: GemvConfig, device: Device) -> GemvConfig:
    """Takes as many stages as fit in a CTA's share of an SM, or in the whole SM if A leaves too little of that."""
    stage_bytes, fixed = job.problem.k_tile_bytes * config.warps, job.problem.fixed_shared_bytes(config)
    share = (device.shared_bytes + RESERVED_BYTES) // CTAS_PER_SM - RESERVED_BYTES
    if (stages := (share - fixed) // stage_bytes) < LEAST_STAGES:
        stages = (device.shared_bytes - fixed) // stage_bytes
    return replace(config, stages=min(stages, job.steps(config)))


def _problem(formulas: Formulas) -> GemvProblem:
    problem = analyze(formulas)
    assert isinstance(problem, GemvProblem), problem
    return problem
