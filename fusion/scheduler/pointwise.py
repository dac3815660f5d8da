"""Segments without reductions: one flat loop, cut into blocks, threads and vectors."""

from __future__ import annotations

from dataclasses import dataclass

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ZERO
from fusion.scheduler.access import alignment_shift, loaded_bytes, size_class, vector_width
from fusion.scheduler.contract import Scheduled
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.nest import Nest, ParallelType
from fusion.scheduler.schedule import Schedule, Stage
from fusion.scheduler.segment import Rejection

NAME = "pointwise"

THREADS = 128
BYTES_IN_FLIGHT = 32
"""What one thread should load before it needs a result, to keep the memory system busy."""


@dataclass(frozen=True)
class Params:
    width: int
    unroll: int
    threads: int = THREADS


def accept(formulas: Formulas) -> Rejection | None:
    return Rejection("it has a reduction") if formulas.row_totals or formulas.column_totals else None


def choose(formulas: Formulas, sizes: Evaluator, device: Device) -> Params:
    width = vector_width(formulas, formulas.rows)
    unroll = min(max(BYTES_IN_FLIGHT // (width * loaded_bytes(formulas)), 1), 4)
    fills_the_device = size_class(formulas.rows, sizes) >= width * unroll * device.sm_count * device.threads_per_sm
    return Params(width, unroll if fills_the_device else 1)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    rows = formulas.rows
    shift = alignment_shift(formulas, rows, params.width)
    nest = Nest.over(rows).widen(0, rows.extent + (0 if shift is ZERO else params.width - 1), shift)
    nest = nest.tile(
        0,
        ParallelType.grid_x,
        (ParallelType.unswitch, params.unroll),
        (ParallelType.block_x, params.threads),
        (ParallelType.vectorize, params.width),
    )
    summary = f"{params.threads} threads, each with {params.unroll} x {params.width} elements"
    return Scheduled(Schedule([Stage(nest, formulas.stores)], summary))
