"""Reductions along the axis that is contiguous in memory: norms, softmax, losses, and sums of everything."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ZERO, as_index
from fusion.scheduler.access import alignment_shift, ceil_div, loaded_bytes, next_power_of_two, size_class, vector_width
from fusion.scheduler.contract import Scheduled
from fusion.scheduler.device import MAX_THREADS, WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.nest import Nest, ParallelType
from fusion.scheduler.online import fuse_dependent_totals
from fusion.scheduler.passes import Passes
from fusion.scheduler.schedule import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.splitting import split_first_pass
from fusion.scheduler.staging import Staging

NAME = "inner"

BLOCK_THREADS = 128
"""Short rows share a block until it has this many threads."""
BASE_REGISTERS = 32
"""What a thread needs beside the row: addresses, accumulators and temporaries."""
ROW_THREADS = (1, 2, 4, 8, 16, *range(WARP, 512, WARP), 512, 640, 768, 896, MAX_THREADS)


@dataclass(frozen=True)
class Params:
    width: int
    threads: int
    """The threads of one block that share a row."""
    vectors: int
    """A thread's vectors: of the whole row if it is held, else of one chunk."""
    rows: int = 1
    """Rows to a block."""
    cluster: int = 1
    held: bool = True
    keep_work: bool = False
    splits: int = 1
    """Blocks that share a row through a workspace."""
    min_blocks: int = 1


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.column_totals:
        return Rejection("it also reduces across rows")
    return None if formulas.row_totals else Rejection("it has no reduction")


def choose(formulas: Formulas, sizes: Evaluator, device: Device) -> Params:
    width, vectors = row_vectors(formulas, sizes)
    rows = next_power_of_two(sizes(formulas.rows.extent))
    passes = Passes(formulas)
    vector_registers = width * loaded_bytes(formulas) / 4
    work_registers = width * sum(x.dtype.itemsize for x in passes.repeated_work()) / 4
    fitting = list(held_layouts(vectors, vector_registers, device))
    rereads = bool(passes.element_stores) or Passes(fuse_dependent_totals(formulas)).reducing > 1
    if not fitting or (not rereads and vectors * vector_registers > 4096):
        return _streamed(width, vectors, vector_registers, 0 if formulas.joins_parts else 8 * device.sm_count // rows)
    threads, cluster, each = min(fitting, key=lambda layout: _cost(layout, vectors, vector_registers, rows, device))
    keep_work = 0 < each * work_registers <= 32 and cluster == 1
    return Params(width, threads, each, max(BLOCK_THREADS // threads, 1), cluster, keep_work=keep_work)


def row_vectors(formulas: Formulas, sizes: Evaluator) -> tuple[int, int]:
    """The vector width, and how many vectors cover a row."""
    length = size_class(formulas.columns, sizes)
    width = min(vector_width(formulas, formulas.columns), next_power_of_two(length))
    if alignment_shift(formulas, formulas.columns, width) is ZERO:
        return width, ceil_div(length, width)
    # The vectors at the ends of a misaligned row are moved element by element. In a short row, that is most of them.
    return (width, ceil_div(length + width - 1, width)) if length >= 4 * width else (1, length)


def held_layouts(vectors: int, vector_registers: float, device: Device) -> Iterator[tuple[int, int, int]]:
    """Each `(threads, cluster, vectors a thread)` under which a row fits in registers."""
    for cluster in (size for size in (1, 2, 4, 8) if size <= device.max_cluster):
        for threads in (count for count in ROW_THREADS if cluster == 1 or count >= BLOCK_THREADS):
            each = ceil_div(vectors, threads * cluster)
            registers = math.ceil(each * vector_registers) + BASE_REGISTERS
            if each <= 16 and registers <= 128 and device.resident_blocks(threads, registers):
                yield threads, cluster, each


def _cost(layout: tuple[int, int, int], vectors: int, vector_registers: float, rows: int, device: Device) -> float:
    threads, cluster, each = layout
    held = each * vector_registers
    cost = threads * cluster * each / vectors
    cost += 0.05 * abs(math.log2(held / 16)) + 0.04 * math.log2(cluster) + 0.05 * max(math.log2(threads / 256), 0)
    cost += 0.1 * max(math.log2(min(8, vectors) / threads), 0)
    busy = rows * threads * cluster / (device.sm_count * 512)
    return cost + 0.2 * max(-math.log2(busy), 0) * (each > 1)


def _streamed(width: int, vectors: int, vector_registers: float, wanted: int) -> Params:
    threads, each = 256, min(max(int(16 / vector_registers), 1), 8)
    splits = min(wanted, next_power_of_two(vectors) // (threads * each))
    return Params(width, threads, each, held=False, splits=splits if splits > 2 else 1)


def tile_row(formulas: Formulas, nest: Nest, params: Params) -> Nest:
    """Shapes the last loop of `nest`, which runs along a row."""
    position, columns = len(nest.loops) - 1, formulas.columns
    shift = alignment_shift(formulas, columns, params.width)
    lanes = (ParallelType.block_x, params.threads), (ParallelType.vectorize, params.width)
    if params.held:
        capacity = params.cluster * params.vectors * params.threads * params.width
        nest = nest.widen(position, as_index(capacity), shift)
        return nest.tile(position, ParallelType.cluster, (ParallelType.unroll, params.vectors), *lanes)
    nest = nest.widen(position, columns.extent + (0 if shift is ZERO else params.width - 1), shift)
    blocks = (ParallelType.grid_y, params.splits), (ParallelType.cluster, params.cluster)
    return nest.tile(position, ParallelType.serial, *blocks, (ParallelType.unswitch, params.vectors), *lanes)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    nest = Nest.over(formulas.rows, formulas.columns).tile(0, ParallelType.grid_x, (ParallelType.block_y, params.rows))
    nest = tile_row(formulas, nest, params)
    if params.cluster > 1 or not params.held:
        formulas = fuse_dependent_totals(formulas)
    rest: tuple[Formulas, ...] = ()
    if params.splits > 1:
        formulas, rest = split_first_pass(formulas, *nest.bound_to(ParallelType.grid_y), rows_inner=False)
    staging = Staging(formulas, nest)
    stages = staging.held(keep_work=params.keep_work) if params.held else staging.streamed()
    return Scheduled(Schedule(stages, describe(params), params.min_blocks), rest)


def describe(params: Params) -> str:
    blocks = params.cluster * params.splits
    sharers = f"{blocks} blocks of {params.threads} threads" if blocks > 1 else f"{params.threads} threads"
    how = "hold a row in registers" if params.held else "stream a row"
    return f"{sharers} {how}, each with {params.vectors} x {params.width} elements; {params.rows} rows a block"
