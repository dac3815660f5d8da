"""Running totals. A thread takes whole rows: one after another if they are contiguous, else a strip side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter, cast
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.scheduler import scan
from fusion.scheduler.access import bytes_along, next_power_of_two
from fusion.scheduler.contract import Scheduled
from fusion.scheduler.cpu.outer import in_strips, strip_width
from fusion.scheduler.cpu.runs import to_a_block
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.nest import Nest, ParallelType
from fusion.scheduler.schedule import Schedule, read
from fusion.scheduler.staging import Staging

NAME = "scan"

CHUNK = 16
WIDEST_STRIP = 512
MOST_ROWS = 16
"""To a block, which keeps a carry for each."""

accept = scan.accept


@dataclass(frozen=True)
class Params:
    rows: int
    crosswise: bool


def choose(formulas: Formulas, sizes: Evaluator, device: Processor) -> Params:
    if bytes_along(formulas, formulas.rows) > bytes_along(formulas, formulas.columns):
        return Params(min(strip_width(formulas, sizes), WIDEST_STRIP), crosswise=True)
    return Params(min(to_a_block(next_power_of_two(sizes(formulas.columns.extent))), MOST_ROWS), crosswise=False)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    if params.crosswise:
        nest, summary = in_strips(formulas, params.rows, 1), f"strips of {params.rows} rows"
    else:
        nest = Nest.over(formulas.rows, formulas.columns).split(0, params.rows).bind(0, ParallelType.grid_x)
        nest, summary = nest.split(2, CHUNK).bind(3, ParallelType.vectorize), f"{params.rows} rows to a block"
    formulas = _in_fp64(formulas)
    starts = [each.combiner.identity(x.dtype for x in each.buffers)[0] for each in formulas.scans]
    return Scheduled(Schedule(Staging(formulas, nest).scanned(starts), summary))


def _in_fp64(formulas: Formulas) -> Formulas:
    """As eager does on a CPU, which keeps a long scan accurate."""
    scans, reads = [], {}
    for each in formulas.scans:
        (buffer,), (value,) = each.buffers, each.values
        wide = replace(buffer, dtype=DataType.Double) if buffer.dtype is DataType.Float else buffer
        scans.append(replace(each, buffers=(wide,), values=(cast(value, wide.dtype),)))
        reads[read(buffer)] = cast(read(wide), buffer.dtype)
    return replace(formulas.map(Rewriter(reads)), scans=tuple(scans))
