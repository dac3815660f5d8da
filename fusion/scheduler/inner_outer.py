"""Reductions along rows and across them from one read, as in the backward pass of a norm.

A fixed number of blocks walks the rows. Each thread stays on the same columns, and keeps their totals in registers.
A second kernel joins the blocks' totals.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import flatten, product
from fusion.ir.scalar import ZERO, Scalar
from fusion.scheduler import inner
from fusion.scheduler.access import alignment_shift, ceil_div, loaded_bytes, next_power_of_two
from fusion.scheduler.contract import Scheduled
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.nest import Nest, ParallelType
from fusion.scheduler.passes import Passes, frontier
from fusion.scheduler.schedule import Schedule, Stage, Store, buffers_in, expressions
from fusion.scheduler.segment import Rejection
from fusion.scheduler.splitting import spill_row_values, through_workspace
from fusion.scheduler.staging import Staging

NAME = "inner_outer"


@dataclass(frozen=True)
class Params:
    row: inner.Params | None
    """How a row is held. None if it fits nowhere, and the two directions run as kernels of their own."""
    walkers: int = 1
    """The blocks, or clusters, that walk the rows."""


def accept(formulas: Formulas) -> Rejection | None:
    return (
        None if formulas.row_totals and formulas.column_totals else Rejection("it does not reduce in both directions")
    )


def choose(formulas: Formulas, sizes: Evaluator, device: Device) -> Params:
    width, vectors = inner.row_vectors(formulas, sizes)
    total_bytes = sum(buffer.dtype.itemsize for total in formulas.column_totals for buffer in total.buffers)
    vector_registers = width * (loaded_bytes(formulas) + total_bytes) / 4
    fitting = list(inner.held_layouts(vectors, vector_registers, device))
    if not fitting:
        return Params(None)

    def cost(layout: tuple[int, int, int]) -> float:
        threads, cluster, each = layout
        idle = threads * cluster * each / vectors
        narrow = 0.1 * max(math.log2(min(8, vectors) / threads), 0)
        return idle + narrow + 0.05 * abs(math.log2(each * vector_registers / 40)) + 0.1 * math.log2(cluster)

    threads, cluster, each = min(fitting, key=cost)
    rows = max(256 // threads, 1)
    resident = max(
        device.resident_blocks(threads * rows, math.ceil(each * vector_registers) + inner.BASE_REGISTERS + 16), 1
    )
    walkers = min(device.sm_count * resident // cluster, ceil_div(next_power_of_two(sizes(formulas.rows.extent)), rows))
    if alignment_shift(formulas, formulas.columns, width) is not ZERO:
        # A thread keeps its columns only if all its rows are misaligned alike.
        multiple = width // math.gcd(width, rows)
        walkers = max(walkers // multiple, 1) * multiple
    return Params(inner.Params(width, threads, each, rows, cluster, min_blocks=resident), walkers)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    crosswise = {buffer for total in formulas.column_totals for buffer in total.buffers}
    column_stores = tuple(store for store in formulas.stores if crosswise.intersection(buffers_in([store.value])))
    formulas = replace(formulas, stores=tuple(store for store in formulas.stores if store not in column_stores))
    if params.row is None:
        return Scheduled(None, _apart(formulas, column_stores))
    walkers = (ParallelType.grid_x, params.walkers), (ParallelType.block_y, params.row.rows)
    nest = Nest.over(formulas.rows, formulas.columns).tile(0, ParallelType.serial, *walkers)
    nest = inner.tile_row(formulas, nest, params.row)
    aligned = alignment_shift(formulas, formulas.columns, params.row.width) is ZERO
    reduced = frozenset(nest.bound_to(ParallelType.serial, *([ParallelType.block_y] if aligned else [])))
    apart = [axis for axis in nest.axes if axis in nest.descendants(formulas.rows) - reduced]
    extents = [axis.extent for axis in apart]
    part = flatten([axis.index for axis in apart], extents)
    partials, join = through_workspace(formulas.column_totals, formulas.columns, part, product(extents))

    staging = Staging(formulas, nest)
    stages = staging.held(keep_work=False)
    stages.append(Stage(nest, staging.rewritten(formulas.column_totals), reduced, leader_only=True))
    stages.append(Stage(nest.without(reduced), partials))
    summary = f"{params.walkers} walkers with column totals in registers; {inner.describe(params.row)}"
    return Scheduled(Schedule(stages, summary, params.row.min_blocks), (replace(join, stores=column_stores),))


def _apart(formulas: Formulas, column_stores: tuple[Store, ...]) -> tuple[Formulas, Formulas]:
    passes = Passes(formulas)

    def needs_row_total(x: Scalar) -> bool:
        return passes.first[x] > 0 and not passes.per_element(x) and x.dtype is not DataType.Index

    spills, reload = spill_row_values(
        frontier(expressions(formulas.column_totals), needs_row_total), formulas.rows, "across"
    )
    along = Formulas(formulas.rows, formulas.columns, formulas.stores + spills, formulas.row_totals)
    return along, Formulas(formulas.columns, formulas.rows, column_stores, formulas.column_totals).map(reload)
