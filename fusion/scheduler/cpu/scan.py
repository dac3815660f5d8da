"""Running totals. A thread takes whole rows: one after another if they are contiguous, else a strip side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter, cast
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.scheduler.access import bytes_along
from fusion.scheduler.cpu.outer import in_strips, strip_width
from fusion.scheduler.cpu.simd import by_runs, to_a_thread
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import scan
from fusion.scheduler.schedule.buffers import read
from fusion.scheduler.schedule.nest import Nest, ParallelType
from fusion.scheduler.schedule.row_stages import Staging
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "scan"

CHUNK = 16
WIDEST_STRIP = 512

accept = scan.accept


@dataclass(frozen=True)
class Params:
    width: int | None
    """Of a strip, if rows lie side by side in memory."""
    grain: int


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Params:
    crosswise = bytes_along(formulas, formulas.rows) > bytes_along(formulas, formulas.columns)
    width = min(strip_width(formulas, sizes), WIDEST_STRIP) if crosswise else None
    return Params(width, to_a_thread((width or 1) * sizes(formulas.columns.extent)))


shrink = cannot_shrink


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    if params.width:
        nest, summary = in_strips(formulas, params.width), f"strips of {params.width} rows"
    else:
        nest = Nest.over(formulas.rows, formulas.columns).bind(0, ParallelType.grid_x)
        nest, summary = nest.split(1, CHUNK).bind(2, ParallelType.vectorize), f"a row, {CHUNK} elements at a time"
    formulas = _in_fp64(formulas)
    starts = [each.combiner.identity(x.dtype for x in each.buffers)[0] for each in formulas.scans]
    return Scheduled(Schedule(by_runs(Staging(formulas, nest).scanned(starts)), summary, grain=params.grain))


def _in_fp64(formulas: Formulas) -> Formulas:
    """As eager does on a CPU, which keeps a long scan accurate."""
    scans, reads = [], {}
    for each in formulas.scans:
        (buffer,), (value,) = each.buffers, each.values
        wide = replace(buffer, dtype=DataType.Double) if buffer.dtype is DataType.Float else buffer
        scans.append(replace(each, buffers=(wide,), values=(cast(value, wide.dtype),)))
        reads[read(buffer)] = cast(read(wide), buffer.dtype)
    return replace(formulas.map(Rewriter(reads)), scans=tuple(scans))
