"""The scheduler of GEMV kernels, which run matmuls with so few rows that their time is that of reading the weight."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusion.ir.evaluate import Evaluator
from fusion.scheduler.access import ceil_div, size_class
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemm.vectors import WORD_BYTES
from fusion.scheduler.gemv.problem import LEAST_WARPS, GemvConfig, GemvProblem, GemvSchedule, analyze
from fusion.scheduler.schedule.nest import Nest
from fusion.scheduler.schedule.stages import Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "gemv"

WARPS = 16
"""A CTA has this many warps, or half as many if they would not have room for two stages each."""
LEAST_STAGES = 2
MOST_RING_BYTES = 128 << 10
"""More copies in flight than this take so long to issue that they delay the prologue."""
MOST_PARTIAL_BYTES = 32 << 10
EARLY_BYTES = 64 << 10
"""What an SM's share of DRAM brings while the previous kernel ends. The loads of A would queue behind any more."""
OTHER_DIVISIONS = 3
"""The number of other ways to divide a CTA's warps that are worth timing."""


class _Job(NamedTuple):
    """One GEMV of a launch, at the sizes that it is scheduled for."""

    problem: GemvProblem
    batch: int
    columns: int

    @staticmethod
    def at(formulas: Formulas, sizes: Evaluator) -> _Job:
        problem = _problem(formulas)
        return _Job(problem, size_class(problem.contraction.batch, sizes), size_class(formulas.columns, sizes))

    def tiles(self, config: GemvConfig) -> int:
        """The number of tiles that the busiest CTA takes."""
        return ceil_div(ceil_div(self.columns, config.tile_columns), config.ctas)

    def steps(self, config: GemvConfig) -> int:
        """The number of k-tiles that each warp of the busiest CTA takes."""
        return self.tiles(config) * self.problem.k_steps(config)

    def warp_bytes(self, config: GemvConfig) -> int:
        return self.steps(config) * self.problem.k_tile_bytes

    def sm_bytes(self, config: GemvConfig, device: Device) -> int:
        """The bytes of weights that the busiest SM reads."""
        return ceil_div(self.batch * config.ctas, device.sm_count) * config.warps * self.warp_bytes(config)


def accept(formulas: Formulas) -> Rejection | None:
    return problem if isinstance(problem := analyze(formulas), Rejection) else None


def lacks_room(formulas: Formulas, target: Target[Device]) -> Rejection | None:
    has_room = _problem(formulas).most_stages(LEAST_WARPS, target.device) > 0
    return None if has_room else Rejection("its rows leave no room for its weights")


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> GemvConfig:
    return side_by_side([(formulas, sizes)], target)[0]


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Iterator[GemvConfig]:
    """The choice, then the other ways to divide the warps, and then fewer or more k-tiles loaded before the wait."""
    job, device = _Job.at(formulas, sizes), target.device
    yield (chosen := choose(formulas, sizes, target))
    best: dict[tuple[int, int], GemvConfig] = {}
    options = (x for warps in (chosen.warps, LEAST_WARPS) for x in _options(job, warps, device))
    for config in sorted(options, key=lambda x: (job.sm_bytes(x, device), x.ctas)):
        best.setdefault((config.warps, config.k_warps), config)
    del best[chosen.warps, chosen.k_warps]
    for config in list(best.values())[:OTHER_DIVISIONS]:
        yield _with_epilogue(job, _with_stages(job, config, device), device)
    if chosen.starts_early:
        yield from (replace(chosen, early_stages=n) for n in (chosen.stages, 1))


shrink = cannot_shrink


def schedule(formulas: Formulas, params: GemvConfig) -> Scheduled:
    problem = _problem(formulas)
    contraction = problem.contraction
    nest = Nest.over(contraction.batch, formulas.rows, formulas.columns)
    stages = [Stage(nest, (*contraction.statistics, *formulas.stores))]
    operands = tuple(contraction.loads)
    return Scheduled(GemvSchedule(stages, str(params), operands=operands, problem=problem, config=params))


def side_by_side(members: Sequence[tuple[Formulas, Evaluator]], target: Target[Device]) -> list[GemvConfig]:
    """The configurations of GEMVs that share a launch. They share out the SMs so that the busiest warp reads least."""
    jobs, device = [_Job.at(*each) for each in members], target.device
    has_room = all(job.problem.most_stages(WARPS, device) >= LEAST_STAGES for job in jobs)
    warps = WARPS if has_room else LEAST_WARPS
    options = [sorted(_options(job, warps, device), key=lambda x: (x.ctas, job.warp_bytes(x))) for job in jobs]
    limits = {job.warp_bytes(x) for job, own in zip(jobs, options, strict=True) for x in own}
    chosen = [own[0] for own in options]
    for limit in sorted(limits):
        fewest = [next((x for x in own if job.warp_bytes(x) <= limit), None) for job, own in zip(jobs, options)]
        if all(fewest) and sum(x.ctas * job.batch for job, x in zip(jobs, fewest) if x) <= device.sm_count:
            chosen = [*filter(None, fewest)]
            break
    return [
        _with_epilogue(job, _with_stages(job, config, device), device) for job, config in zip(jobs, chosen, strict=True)
    ]


def starves_a_member(members: Sequence[tuple[Formulas, Evaluator]], target: Target[Device]) -> bool:
    """Whether one launch would take over twice as long as a launch each.

    Every member of a batch takes a CTA, so a large batch may leave too few SMs for a large sibling.
    """
    jobs, device = [_Job.at(*each) for each in members], target.device
    together = max(job.sm_bytes(x, device) for job, x in zip(jobs, side_by_side(members, target), strict=True))
    apart = sum(job.sm_bytes(choose(*each, target), device) for job, each in zip(jobs, members, strict=True))
    return together > 2 * apart


def _options(job: _Job, warps: int, device: Device) -> Iterator[GemvConfig]:
    """Each way to divide the warps, with each number of CTAs. A tile has no more elements than a CTA has threads."""
    for k_warps in (n for n in range(warps, 0, -1) if warps % n == 0):
        for ctas in range(1, max(device.sm_count // job.batch, 1) + 1):
            config = GemvConfig(warps, k_warps, ctas, starts_early=device.has_dependent_launch)
            if config.tile_columns * job.problem.rows <= config.threads:
                yield config


def _with_stages(job: _Job, config: GemvConfig, device: Device) -> GemvConfig:
    """A CTA that leaves no SM to wait takes over half the shared memory, even if it has no use for that.

    Otherwise the first SM to finish the previous kernel would take two, and be twice as slow as the rest.
    """
    stage_bytes, fixed = job.problem.k_tile_bytes * config.warps, job.problem.fixed_shared_bytes(config.warps)
    is_one_wave = job.batch * config.ctas <= device.sm_count
    over_half = (device.shared_bytes // 2 - fixed) // stage_bytes + 1 if is_one_wave else 1
    wanted = max(min(job.steps(config), MOST_RING_BYTES // stage_bytes), over_half)
    stages = min(wanted, job.problem.most_stages(config.warps, device))
    return replace(config, stages=stages, early_stages=min(max(round(EARLY_BYTES / stage_bytes), 1), stages))


def _with_epilogue(job: _Job, config: GemvConfig, device: Device) -> GemvConfig:
    """Finishes as many tiles at a time as the CTA has threads and spare shared memory for."""
    problem = job.problem
    taken = problem.fixed_shared_bytes(config.warps) + config.stages * config.warps * problem.k_tile_bytes
    room = 1 + min(device.shared_bytes - taken, MOST_PARTIAL_BYTES) // (2 * problem.partials(config.warps) * WORD_BYTES)
    threads = config.threads // (config.tile_columns * problem.rows)
    return replace(config, tiles_per_epilogue=max(min(job.tiles(config), threads, room), 1))


def _problem(formulas: Formulas) -> GemvProblem:
    problem = analyze(formulas)
    assert isinstance(problem, GemvProblem), problem
    return problem
