"""The schedulers, in the order that they are asked."""

from __future__ import annotations

import functools
from typing import Any

from fusion.scheduler import inner, inner_outer, outer, pointwise, scan, tile, transpose
from fusion.scheduler.contract import Scheduler
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.segment import Rejection

SCHEDULERS: tuple[Scheduler[Any], ...] = (scan, transpose, pointwise, tile, outer, inner, inner_outer)


@functools.lru_cache(maxsize=1024)
def scheduler_for(formulas: Formulas) -> Scheduler[Any] | Rejection:
    reasons = []
    for scheduler in SCHEDULERS:
        if (rejection := scheduler.accept(formulas)) is None:
            return scheduler
        reasons.append(f"{scheduler.NAME}: {rejection.reason}")
    return Rejection("; ".join(reasons))
