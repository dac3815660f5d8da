"""Lays threads out over rows that are contiguous in memory, for the inner, inner_outer and scan schedulers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fusion.ir.arithmetic import substitute
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import flatten, stride_of
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, ZERO, as_index, walk
from fusion.scheduler.access import (
    aligned_width,
    alignment_shift,
    ceil_div,
    next_power_of_two,
    size_class,
    vector_width,
)
from fusion.scheduler.device import MAX_THREADS, WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu.prefetching import distinct, prefetchable
from fusion.scheduler.schedule.computes import Prefetch, expressions
from fusion.scheduler.schedule.nest import THREADS, Nest, ParallelType
from fusion.scheduler.schedule.stages import Stage

ROW_THREADS = (1, 2, 4, 8, 16, *range(WARP, 256, WARP), 256, 320, 384, 448, 512, 640, 768, 896, MAX_THREADS)
"""The numbers of threads that may share a row in one block."""
MAX_REGISTERS = 128
"""The most registers that a thread may need, by our estimate, for a row to be register-cached."""
MAX_VECTORS = 16
"""The most vectors of a register-cached row that one thread takes."""


@dataclass(frozen=True)
class Params:
    """How the threads of a kernel cover its rows."""

    width: int
    """The elements in one vector."""
    threads: int
    """The threads of one block that share a row."""
    vectors: int
    """The vectors that each thread takes: of the whole row if it is register-cached, and otherwise of one chunk."""
    rows: int = 1
    """The rows that each block takes at a time."""
    cluster: int = 1
    """The blocks of a cluster, which share a row and reduce through distributed shared memory."""
    cached: bool = True
    """True if a row is register-cached, and False if it is streamed."""
    cache_intermediates: bool = False
    """True if costly values that several row passes need also stay in registers, instead of being recomputed."""
    splits: int = 1
    """The blocks that share a row through a workspace, whose partial results a second kernel combines."""
    min_blocks: int = 1
    """The blocks that must fit one SM."""
    prefetch_distance: int = 0
    """How many rows ahead of its own a block prefetches into L2. 0 turns prefetching off."""

    def __str__(self) -> str:
        blocks = self.cluster * self.splits
        sharers = f"{blocks} blocks of " * (blocks > 1) + f"{self.threads} threads"
        how = "cache a row in registers" if self.cached else "stream a row"
        shared = f", {self.rows} rows per block" * (self.rows > 1)
        return f"{sharers} {how}, each with {self.vectors} x {self.width} elements{shared}"


@dataclass(frozen=True)
class RegisterLayout:
    """One way to cache a row in the registers of a block or a cluster. The fields are as in `Params`."""

    threads: int
    cluster: int
    vectors: int
    registers: int
    """An estimate of the registers that a thread needs, for the row and for everything else."""


def row_vectors(formulas: Formulas, sizes: Evaluator) -> tuple[int, int]:
    """The vector width, and how many vectors cover a row."""
    length = size_class(formulas.columns, sizes)
    width = min(vector_width(formulas, formulas.columns), next_power_of_two(length))
    aligned = aligned_width(formulas, formulas.columns, width)
    # Each ragged end costs a fixed number of instructions. A short row is better off with narrow, aligned vectors.
    aligned_bytes = VECTOR_BYTES * aligned // vector_width(formulas, formulas.columns)
    wastes_draws = formulas.is_random and aligned < 4 <= length // width  # Philox gives four numbers at a time.
    short = (
        32 if formulas.column_reductions else 64
    ) * aligned_bytes**2  # Persistent blocks amortise part of that cost.
    if aligned == width or (length <= short and not wastes_draws):
        return aligned, ceil_div(length, aligned)
    return width, ceil_div(length + width - 1, width)


def is_ragged(formulas: Formulas, width: int) -> bool:
    """True if rows begin or end in the middle of an aligned vector of `width` elements."""
    return alignment_shift(formulas, formulas.columns, width) is not ZERO


def min_coalesced_threads(formulas: Formulas, width: int, vectors: int) -> float:
    """The fewest threads per row whose accesses coalesce well.

    With fewer, one instruction touches too many cache lines. That hurts ragged stores most.
    """
    narrowing = vector_width(formulas, formulas.columns) // width
    return min(vectors / 2, 8 if is_ragged(formulas, width) else min(4 * narrowing, 16))


def threads_per_scale_block(formulas: Formulas, width: int) -> int:
    """The threads that share each block of a blockwise reduction, or 1 if there is no such reduction."""
    return max(formulas.blockwise[0].columns // width, 1) if formulas.blockwise else 1


def spare_registers(formulas: Formulas, width: int) -> int:
    """The registers that a thread needs beside the row, for addresses, accumulators and temporaries."""
    values = [x for x in walk(expressions(formulas.computes)) if x.args and x.dtype is not DataType.Index]
    is_long = len(values) > 40 or formulas.is_random
    return 28 + 8 * (is_ragged(formulas, width) or bool(formulas.blockwise)) + 16 * is_long


def register_layouts(vectors: int, vector_registers: float, spare: int, device: Device) -> Iterator[RegisterLayout]:
    """Each layout in which a row of `vectors` fits, if one vector takes `vector_registers` registers."""
    for cluster in (size for size in (1, 2, 4, 8) if size <= device.max_cluster):
        for threads in (count for count in ROW_THREADS if cluster == 1 or count >= 4 * WARP):
            each = ceil_div(vectors, threads * cluster)
            registers = math.ceil(each * vector_registers) + spare
            if each <= MAX_VECTORS and registers <= MAX_REGISTERS and device.resident_blocks(threads, registers):
                yield RegisterLayout(threads, cluster, each, registers)


def split_row(formulas: Formulas, nest: Nest, params: Params) -> Nest:
    """Splits the last loop of `nest`, which runs along a row, over blocks, threads and vector lanes."""
    position, unit = len(nest.loops) - 1, params.width
    lanes = [(ParallelType.block_x, params.threads), (ParallelType.vectorize, params.width)]
    if formulas.blockwise:
        # Each scale block goes to adjacent threads along x, and the row's scale blocks run along y.
        unit = formulas.blockwise[0].columns
        nest = nest.split(position, unit).split_and_bind(position + 1, ParallelType.block_x, lanes[1])
        lanes, unit = [(ParallelType.block_y, params.threads * params.width // unit)], 1
    shift, extent = alignment_shift(formulas, formulas.columns, unit), nest.axes[position].extent
    if params.cached:
        capacity = params.cluster * params.vectors * math.prod(count for _, count in lanes)
        nest = nest.widen(position, as_index(capacity), shift)
        return nest.split_and_bind(position, ParallelType.cluster, (ParallelType.unroll, params.vectors), *lanes)
    nest = nest.widen(position, extent + (0 if shift is ZERO else unit - 1), shift)
    blocks = (ParallelType.grid_y, params.splits), (ParallelType.cluster, params.cluster)
    return nest.split_and_bind(position, ParallelType.serial, *blocks, (ParallelType.unswitch, params.vectors), *lanes)


def prefetches(formulas: Formulas, nest: Nest, params: Params, *, ahead: bool = True) -> list[Stage]:
    """A stage in which each block prefetches the rows of a later one, to keep memory busy while blocks reduce.

    Without `ahead`, a block that loops over rows prefetches its own first ones instead.
    """
    rows, columns = formulas.rows, formulas.columns
    if not params.prefetch_distance or rows.extent is ONE:
        return []
    capacity = params.vectors * params.threads * params.width
    length = columns.extent.value if columns.extent.is_constant else capacity * params.cluster
    # If the rows of a block are adjacent, one thread prefetches them all.
    axes = nest.in_order_within(rows)
    adjacent = [axis for axis in axes[-1:] if axis in nest.bound_to(*THREADS)]
    share = length * params.rows if adjacent else min(capacity, length)
    along_row = nest.descendants(columns) - set(nest.bound_to(ParallelType.cluster))
    issuers = nest.without([*along_row, *adjacent, *(() if ahead else nest.bound_to(ParallelType.serial))])
    row = flatten([axis.index if axis in issuers.axes else ZERO for axis in axes], [axis.extent for axis in axes])
    start = {
        rows.index: row + params.prefetch_distance * ahead,
        columns.index: nest.bound_to(ParallelType.cluster)[0].index * capacity,
    }
    computes = [
        Prefetch(access.buffer, substitute(access.offset, start), share)
        for access in prefetchable(formulas, columns)
        if not adjacent or stride_of(access.offset, rows.index) is columns.extent
    ]
    in_serial_loop = len(issuers.bound_to(ParallelType.serial))
    return [Stage(issuers, distinct(computes), position=in_serial_loop)] if computes else []
