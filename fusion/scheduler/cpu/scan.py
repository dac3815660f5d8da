"""The CPU's scan scheduler. A thread takes whole rows: one at a time if they are contiguous, or else a tile of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter, cast
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.scheduler.access import bytes_along
from fusion.scheduler.cpu.outer import tile_width, tiled_nest
from fusion.scheduler.cpu.simd import grain_size, with_affine_indices
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import scan
from fusion.scheduler.schedule.buffers import read
from fusion.scheduler.schedule.computes import OrderedCombiner
from fusion.scheduler.schedule.nest import Nest, ParallelType
from fusion.scheduler.schedule.row_stages import RowStages
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.target import Scheduled, Target, cannot_shrink, only_candidate

NAME = "scan"

CHUNK = 16
"""The elements of a contiguous row that are loaded and stored together."""
MAX_TILE_WIDTH = 512

accept = scan.accept


@dataclass(frozen=True)
class Params:
    """How SIMD lanes and threads cover the rows."""

    width: int | None
    """The rows in one tile if the scanned axis is strided, and None if it is contiguous."""
    grain: int
    """The fewest blocks that are worth a thread."""


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Params:
    is_outer = bytes_along(formulas, formulas.rows) > bytes_along(formulas, formulas.columns)
    width = min(tile_width(formulas, sizes), MAX_TILE_WIDTH) if is_outer else None
    return Params(width, grain_size((width or 1) * sizes(formulas.columns.extent)))


candidates = only_candidate(choose)
shrink = cannot_shrink


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    if params.width:
        nest, summary = tiled_nest(formulas, params.width), f"tiles of {params.width} rows"
    else:
        nest = Nest.over(formulas.rows, formulas.columns).bind(0, ParallelType.grid_x)
        nest, summary = nest.split(1, CHUNK).bind(2, ParallelType.vectorize), f"a row, {CHUNK} elements at a time"
    formulas = _in_fp64(formulas)
    starts = scan.identities(formulas)
    return Scheduled(
        Schedule(with_affine_indices(RowStages(formulas, nest).scanned(starts)), summary, grain=params.grain)
    )


def _in_fp64(formulas: Formulas) -> Formulas:
    """Accumulates FP32 scans in FP64, as eager PyTorch does on a CPU. That keeps a long scan accurate.

    A scan over tuples keeps the types that its function was written for.
    """
    scans, reads = [], {}
    for each in formulas.scans:
        if isinstance(each.combiner, OrderedCombiner):
            scans.append(each)
            continue
        (buffer,), (value,) = each.buffers, each.values
        wide = replace(buffer, dtype=DataType.Double) if buffer.dtype is DataType.Float else buffer
        scans.append(replace(each, buffers=(wide,), values=(cast(value, wide.dtype),)))
        reads[read(buffer)] = cast(read(wide), buffer.dtype)
    return replace(formulas.map(Rewriter(reads)), scans=tuple(scans))
