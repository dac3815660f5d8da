"""Estimates how long a program takes on a GPU, for a rewrite that has to compare whole plans."""

from __future__ import annotations

import math
from typing import Any

from fusion.ir.evaluate import Evaluator
from fusion.runtime.program import Fused, Program
from fusion.scheduler import gemm
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.partition.segmenter import stored_bytes
from fusion.scheduler.target import Target


def program_cycles(program: Program, sizes: Evaluator) -> float:
    """The time of a program of GEMMs and memory-bound kernels. With any other step, it is NaN."""
    return sum(_cycles(x, sizes, program.target) if isinstance(x, Fused) else math.nan for x in program.steps)


def _cycles(step: Fused, sizes: Evaluator, target: Target[Any]) -> float:
    costs = target.costs
    if costs is None or not isinstance(step.work, Formulas):
        return math.nan
    if step.work.contraction is not None and not step.work.streams:
        return gemm.cycles(step.work, step.interface.sizes(sizes), target)
    moved = sum(stored_bytes(x, sizes) for x in (*step.segment.reads, *step.segment.writes))
    return costs.launch + moved / costs.dram_bytes
