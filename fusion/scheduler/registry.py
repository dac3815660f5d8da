"""The schedulers, in the order that they are asked."""

from __future__ import annotations

import functools
from typing import Any

from fusion.scheduler import gemm
from fusion.scheduler.contract import Scheduler
from fusion.scheduler.cpu import inner as cpu_inner
from fusion.scheduler.cpu import outer as cpu_outer
from fusion.scheduler.cpu import pointwise as cpu_pointwise
from fusion.scheduler.cpu import scan as cpu_scan
from fusion.scheduler.cpu import transpose as cpu_transpose
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import block_quantize, inner, inner_outer, outer, pointwise, scan, transpose
from fusion.scheduler.segment import Rejection

SCHEDULERS: tuple[Scheduler[Any], ...] = (scan, transpose, pointwise, block_quantize, outer, inner, inner_outer)
CPU_SCHEDULERS: tuple[Scheduler[Any], ...] = (cpu_scan, cpu_transpose, cpu_pointwise, cpu_outer, cpu_inner)


@functools.lru_cache(maxsize=1024)
def scheduler_for(formulas: Formulas, on_cpu: bool = False) -> Scheduler[Any] | Rejection:
    if formulas.contraction is not None:
        return gemm.accept(formulas) or gemm
    reasons = []
    for scheduler in CPU_SCHEDULERS if on_cpu else SCHEDULERS:
        if (rejection := scheduler.accept(formulas)) is None:
            return scheduler
        reasons.append(f"{scheduler.NAME}: {rejection.reason}")
    return Rejection("; ".join(reasons))
