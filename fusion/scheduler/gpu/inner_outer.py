"""The inner_outer scheduler, for row and column reductions from one read, as in the backward pass of a norm.

A fixed number of persistent blocks loops over the rows. Each thread stays on the same columns, and accumulates their
sums in registers. A second kernel combines the blocks' partial results.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import flatten, product
from fusion.ir.scalar import ZERO, Scalar, find_outermost
from fusion.scheduler.access import (
    alignment_shift,
    ceil_div,
    loaded_bytes,
    repeats_every,
    row_count,
    shortfall,
    stored_bytes,
)
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import rows
from fusion.scheduler.schedule.buffers import buffers_in
from fusion.scheduler.schedule.computes import Store, expressions
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.schedule.row_stages import RowStages
from fusion.scheduler.schedule.split_reduction import spill_row_values, through_workspace
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, unique

NAME = "inner_outer"

SPARE_REGISTERS = 36
"""The registers that a thread needs beside the cached row and the column accumulators."""
BUSY_THREADS = 768
"""The threads on an SM beyond which more are not worth a tighter limit on registers."""
BYTES_IN_FLIGHT = 48 << 10
"""The bytes of rows that the resident blocks of an SM should load at a time."""


@dataclass(frozen=True)
class Params:
    """The layout of a row, and the size of the persistent grid."""

    row: rows.Params | None
    """How a row is register-cached. None if it cannot be: row and column reductions then get a kernel each."""
    persistent_blocks: int = 1
    """The number of blocks, or of clusters, that loop over the rows. For ragged rows, a multiple of the width."""


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.blockwise or not (formulas.row_reductions and formulas.column_reductions):
        return Rejection("it does not reduce just rows and columns")
    return None


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    return next(_layouts(formulas, sizes, target.device), Params(None))


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Iterator[Params]:
    yield (first := choose(formulas, sizes, target))
    if (row := first.row) is not None:
        distance = 0 if row.prefetch_distance else first.persistent_blocks * row.rows
        yield replace(first, row=replace(row, prefetch_distance=distance))
        yield from unique(_layouts(formulas, sizes, target.device), key=lambda each: each.row and each.row.vectors)


def _layouts(formulas: Formulas, sizes: Evaluator, device: Device) -> Iterator[Params]:
    """The parameters of each register layout that fits, from the cheapest on."""
    width, vectors = rows.row_vectors(formulas, sizes)
    shift = alignment_shift(formulas, formulas.columns, width)
    # A thread keeps its columns only if all the rows that it takes are misaligned alike.
    if not repeats_every(shift, formulas.rows, width):
        return
    accumulator_bytes = sum(buffer.dtype.itemsize for each in formulas.column_reductions for buffer in each.buffers)
    cached_bytes = sum(x.dtype.itemsize for x in RowPasses(formulas).element_loads(formulas.computes, major=False))
    vector_registers = width * (cached_bytes + accumulator_bytes) / 4
    fitting = rows.register_layouts(vectors, vector_registers, SPARE_REGISTERS + 8 * (shift is not ZERO), device)
    row_bytes = vectors * width * loaded_bytes(formulas)
    stores_little = loaded_bytes(formulas) >= 4 * stored_bytes(formulas)

    def rows_per_block(layout: rows.RegisterLayout) -> int:
        return max(256 // layout.threads, 1)

    def resident(layout: rows.RegisterLayout) -> int:
        threads = layout.threads * rows_per_block(layout)
        blocks = max(device.resident_blocks(threads, layout.registers), 1)
        if layout.vectors > 2:
            return blocks
        lean = device.resident_blocks(threads, layout.registers - SPARE_REGISTERS // 3)  # It has few addresses.
        return max(blocks, min(lean, BUSY_THREADS // threads))

    def bytes_in_flight(layout: rows.RegisterLayout) -> float:
        return resident(layout) * rows_per_block(layout) * row_bytes / layout.cluster

    def cost(layout: rows.RegisterLayout) -> float:
        idle = layout.threads * layout.cluster * layout.vectors / vectors - 1
        uncoalesced = shortfall(layout.threads, rows.min_coalesced_threads(formulas, width, vectors))
        too_few_bytes = shortfall(bytes_in_flight(layout), BYTES_IN_FLIGHT)
        sharing = 0.03 * math.log2(layout.cluster) + 0.1 * (resident(layout) == 1)
        per_thread = abs(layout.vectors * width / 8 - 3)
        # The warps at a ragged row's ends are slow, and only other warps hide that.
        threads = resident(layout) * rows_per_block(layout) * layout.threads
        exposed = 0 if shift is ZERO else 0.1 * shortfall(threads, BUSY_THREADS)
        return 0.2 * (idle + uncoalesced + too_few_bytes) + sharing + exposed + 0.01 * per_thread

    for layout in sorted(fitting, key=cost):
        block_rows, per_sm = rows_per_block(layout), resident(layout)
        one_wave = device.usable_sms(layout.cluster) * per_sm // layout.cluster
        blocks = min(one_wave, ceil_div(row_count(formulas, sizes), block_rows))
        # The stride between a block's rows must be a multiple of the period of their misalignment.
        blocks = blocks if shift is ZERO else max(blocks // width, 1) * width
        # A kernel that stores little is better off without prefetches, if its own loads keep memory busy.
        is_busy = bytes_in_flight(layout) >= BYTES_IN_FLIGHT and layout.cluster == 1
        prefetches = block_rows * row_bytes >= 2 << 10 and not (is_busy and stores_little)
        row = rows.Params(width, layout.threads, layout.vectors, block_rows, layout.cluster, min_blocks=per_sm)
        yield Params(replace(row, prefetch_distance=blocks * block_rows * prefetches), blocks)


def shrink(params: Params) -> Params:
    """Moves the column reductions, and so their shared memory, to a kernel of their own."""
    return Params(None)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    row_formulas, column_stores = take_column_stores(formulas)
    if params.row is None:
        return Scheduled(None, as_two_kernels(row_formulas, column_stores))
    ragged = rows.is_ragged(formulas, params.row.width)
    assert not ragged or params.persistent_blocks % params.row.width == 0
    factors = [(ParallelType.grid_x, params.persistent_blocks), (ParallelType.block_y, params.row.rows)]
    # Ragged rows that share a block lie a whole grid apart. They are then misaligned alike, so the block can add them.
    nest = Nest.over(formulas.rows, formulas.columns)
    nest = nest.split_and_bind(0, ParallelType.serial, *(factors[::-1] if ragged else factors))
    nest = rows.split_row(formulas, nest, params.row)
    reduced = frozenset(nest.bound_to(ParallelType.serial, ParallelType.block_y))
    unreduced = nest.bound_to(ParallelType.grid_x)
    partials, combine = through_workspace(
        formulas.column_reductions, formulas.columns, _flat(unreduced), product(x.extent for x in unreduced)
    )

    builder = RowStages(row_formulas, nest)
    stages = rows.prefetches(formulas, nest, params.row, ahead=False) + rows.prefetches(formulas, nest, params.row)
    stages += builder.register_cached(cache_intermediates=False, cache_rounded=True)
    # The last row pass both stores the row and adds it to the column accumulators.
    stores = stages.pop().computes if builder.passes.element_stores else ()
    stages.append(Stage(nest, stores + builder.rewritten(formulas.column_reductions), reduced, leader_only=True))
    stages.append(Stage(nest.without(reduced), partials))
    workers = "clusters" if params.row.cluster > 1 else "blocks"
    summary = f"{params.persistent_blocks} persistent {workers} accumulate columns in registers; {params.row}"
    kernel = Schedule(stages, summary, params.row.min_blocks, ragged, prefetches_first=True)
    return Scheduled(kernel, (replace(combine, stores=column_stores),))


def _flat(axes: Sequence[Axis]) -> Scalar:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def take_column_stores(formulas: Formulas) -> tuple[Formulas, tuple[Store, ...]]:
    """The formulas without the stores that read a column reduction, and those stores."""
    results = {buffer for reduction in formulas.column_reductions for buffer in reduction.buffers}
    taken = tuple(store for store in formulas.stores if results.intersection(buffers_in([store.value])))
    return replace(formulas, stores=tuple(store for store in formulas.stores if store not in taken)), taken


def as_two_kernels(formulas: Formulas, column_stores: tuple[Store, ...]) -> tuple[Formulas, Formulas]:
    """Formulas for the row reductions and for the column reductions. Per-row results pass through a workspace."""
    passes = RowPasses(formulas)

    def needs_row_reduction(x: Scalar) -> bool:
        return passes.earliest[x] > 0 and not passes.per_element(x) and x.dtype is not DataType.Index

    spills, reload = spill_row_values(
        find_outermost(expressions(formulas.column_reductions), needs_row_reduction), formulas.rows, "across"
    )
    by_rows = replace(formulas, stores=formulas.stores + spills, column_reductions=())
    by_columns = Formulas(formulas.columns, formulas.rows, column_stores, formulas.column_reductions)
    return by_rows, replace(by_columns, allows_strides=formulas.allows_strides).map(reload)
