"""Joins the reports of a rank's regions, and lists the collectives between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusion.distributed.packing import sizes_of
from fusion.ir import Scalar
from fusion.ir.binding import is_host_scalar
from fusion.ir.tensor import Operand
from fusion.runtime.communication import Collective
from fusion.runtime.report import Report
from fusion.runtime.sharded.program import RankProgram, Run
from fusion.runtime.sharded.timeline import Start


def report_rank(
    program: RankProgram, arguments: Sequence[Any], device: torch.device, rank: int, heading: Report
) -> Report:
    """The report of one rank's whole program. `heading` gives the back end and the device if there is no region."""
    known: dict[Any, Any] = {**program.numbers, **dict(zip(program.inputs, arguments))}

    def example(x: Operand) -> Any:
        if isinstance(x, Scalar) or x in known:
            return _without_memory(known.get(x, 0))
        return torch.empty_permuted(sizes_of(x), program.layouts.order(x), dtype=x.dtype.torch_dtype, device="meta")

    collectives = {x: Collective(x.kind.value, x.nbytes(rank), x.ranks, x.op) for x in program.transfers}
    numbers: dict[object, int] = {}
    regions: list[Report] = []
    plan = list(heading.plan)
    for step in program.steps:
        if isinstance(step, Run):
            report, name = (
                step.executor.explain_example([*map(example, step.arguments)], device),
                f"region {len(regions)}",
            )
            cuts, tuning = (tuple(f"{name}: {line}" for line in lines) for lines in (report.cuts, report.tuning))
            regions.append(replace(report, graph=f"{name}: {report.graph}", cuts=cuts, tuning=tuning))
            plan += [f"{name}:", *(f"  {line}" for line in report.plan)]
        elif isinstance(step, Start):
            plan.append(f"start c{numbers.setdefault(step.transfer, len(numbers))}: {collectives[step.transfer]}")
        else:
            plan.append(f"wait for c{numbers[step.transfer]}")
    return replace(
        regions[0] if regions else heading,
        graph="\n".join(each.graph for each in regions),
        kernels=_joined(each.kernels for each in regions),
        fallbacks=_joined(each.fallbacks for each in regions),
        collectives=tuple(collectives[each.transfer] for each in program.steps if isinstance(each, Start)),
        plan=(*plan, *program.notes),
        cuts=_joined(each.cuts for each in regions),
        tuning=_joined(each.tuning for each in regions),
        _programs=_joined(each._programs for each in regions),
    )


def _without_memory(x: Any) -> Any:
    if not isinstance(x, torch.Tensor) or is_host_scalar(x):
        return x
    return torch.empty(0, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), x.storage_offset())


def _joined(parts: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
    return tuple(each for part in parts for each in part)
