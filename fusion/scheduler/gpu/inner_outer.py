"""Reductions along rows and across them from one read, as in the backward pass of a norm.

A fixed number of blocks walks the rows. Each thread stays on the same columns, and keeps their totals in registers.
A second kernel joins the blocks' totals.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import flatten, product
from fusion.ir.scalar import ZERO, Scalar, find_outermost
from fusion.scheduler.access import alignment_shift, ceil_div, loaded_bytes, repeats_every, row_count, shortfall
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import rows
from fusion.scheduler.schedule.buffers import buffers_in
from fusion.scheduler.schedule.computes import Store, expressions
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.schedule.row_stages import Staging
from fusion.scheduler.schedule.split_reduction import spill_row_values, through_workspace
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target

NAME = "inner_outer"

SPARE_REGISTERS = 36


@dataclass(frozen=True)
class Params:
    row: rows.Params | None
    """How a row is held. None if it fits nowhere, and the two directions run as kernels of their own."""
    walkers: int = 1
    """The blocks, or clusters, that walk the rows."""


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.blockwise or not (formulas.row_reductions and formulas.column_reductions):
        return Rejection("it does not reduce just rows and columns")
    return None


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    width, vectors = rows.row_vectors(formulas, sizes)
    shift = alignment_shift(formulas, formulas.columns, width)
    total_bytes = sum(buffer.dtype.itemsize for total in formulas.column_reductions for buffer in total.buffers)
    held_bytes = sum(x.dtype.itemsize for x in RowPasses(formulas).element_loads(formulas.computes, major=False))
    vector_registers = width * (held_bytes + total_bytes) / 4
    fitting = list(rows.holdings(vectors, vector_registers, SPARE_REGISTERS + 8 * (shift is not ZERO), target.device))
    # A thread keeps its columns only if all the rows that it walks are misaligned alike.
    if not fitting or not repeats_every(shift, formulas.rows, width):
        return Params(None)

    def together(holding: rows.Holding) -> int:
        return max(256 // holding.threads, 1)

    def resident(holding: rows.Holding) -> int:
        return max(target.device.resident_blocks(holding.threads * together(holding), holding.registers), 1)

    def cost(holding: rows.Holding) -> float:
        idle = holding.threads * holding.cluster * holding.vectors / vectors - 1
        in_flight = resident(holding) * together(holding) * vectors / holding.cluster * width * loaded_bytes(formulas)
        scattered = shortfall(holding.threads, rows.least_threads(formulas, width, vectors))
        sharing = 0.03 * math.log2(holding.cluster) + 0.1 * (resident(holding) == 1)
        return (
            0.2 * (idle + scattered + shortfall(in_flight, 48 << 10))
            + sharing
            + 0.01 * abs(holding.vectors * width / 8 - 3)
        )

    best = min(fitting, key=cost)
    count, blocks = together(best), resident(best)
    walkers = min(
        target.device.usable_sms(best.cluster) * blocks // best.cluster, ceil_div(row_count(formulas, sizes), count)
    )
    multiple = 1 if shift is ZERO else width // math.gcd(width, count)
    walkers = max(walkers // multiple, 1) * multiple
    ahead = walkers * count if vectors * width * loaded_bytes(formulas) >= 2 << 10 else 0
    row = rows.Params(width, best.threads, best.vectors, count, best.cluster, min_blocks=blocks, ahead=ahead)
    return Params(row, walkers)


def shrink(params: Params) -> Params:
    """Parameters that leave the columns' totals, and their shared memory, to a kernel of their own."""
    return Params(None)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    walking, column_stores = take_column_stores(formulas)
    if params.row is None:
        return Scheduled(None, apart(walking, column_stores))
    walkers = (ParallelType.grid_x, params.walkers), (ParallelType.block_y, params.row.rows)
    nest = Nest.over(formulas.rows, formulas.columns).tile(0, ParallelType.serial, *walkers)
    nest = rows.tile_row(formulas, nest, params.row)
    ragged = rows.is_ragged(formulas, params.row.width)
    reduced = frozenset(nest.bound_to(ParallelType.serial, *([] if ragged else [ParallelType.block_y])))
    unjoined = [axis for axis in nest.axes if axis in nest.descendants(formulas.rows) - reduced]
    partials, join = through_workspace(
        formulas.column_reductions, formulas.columns, _flat(unjoined), product(x.extent for x in unjoined)
    )

    staging = Staging(walking, nest)
    first_row = _flat(nest.bound_to(ParallelType.serial, ParallelType.grid_x)) * params.row.rows
    stages = rows.prefetches(formulas, nest, params.row, first_row) + staging.held(keep_work=False)
    # The last pass over a row both stores it and adds it to the columns' totals.
    stores = stages.pop().computes if staging.passes.element_stores else ()
    stages.append(Stage(nest, stores + staging.rewritten(formulas.column_reductions), reduced, leader_only=True))
    stages.append(Stage(nest.without(reduced), partials))
    summary = f"{params.walkers} walkers keep column totals in registers; {params.row}"
    return Scheduled(Schedule(stages, summary, params.row.min_blocks, ragged), (replace(join, stores=column_stores),))


def _flat(axes: Sequence[Axis]) -> Scalar:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def take_column_stores(formulas: Formulas) -> tuple[Formulas, tuple[Store, ...]]:
    """The formulas without the stores that need a column's total, and those stores."""
    crosswise = {buffer for total in formulas.column_reductions for buffer in total.buffers}
    taken = tuple(store for store in formulas.stores if crosswise.intersection(buffers_in([store.value])))
    return replace(formulas, stores=tuple(store for store in formulas.stores if store not in taken)), taken


def apart(formulas: Formulas, column_stores: tuple[Store, ...]) -> tuple[Formulas, Formulas]:
    """The work along the rows and that across them, as a kernel each."""
    passes = RowPasses(formulas)

    def needs_row_total(x: Scalar) -> bool:
        return passes.first[x] > 0 and not passes.per_element(x) and x.dtype is not DataType.Index

    spills, reload = spill_row_values(
        find_outermost(expressions(formulas.column_reductions), needs_row_total), formulas.rows, "across"
    )
    along = replace(formulas, stores=formulas.stores + spills, column_reductions=())
    return along, Formulas(formulas.columns, formulas.rows, column_stores, formulas.column_reductions).map(reload)
