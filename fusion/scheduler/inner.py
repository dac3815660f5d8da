"""Reductions along the axis that is contiguous in memory: norms, softmax, losses, and sums of everything."""

from __future__ import annotations

import functools
import math

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ONE
from fusion.scheduler.access import ceil_div, loaded_bytes, next_power_of_two, row_count
from fusion.scheduler.contract import Scheduled
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.nest import Nest, ParallelType
from fusion.scheduler.online import fuse_dependent_totals
from fusion.scheduler.passes import Passes
from fusion.scheduler.rows import (
    PREFETCH_BYTES,
    Holding,
    Params,
    block_lanes,
    holdings,
    is_ragged,
    prefetches,
    row_vectors,
    tile_row,
)
from fusion.scheduler.schedule import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.splitting import split_first_pass
from fusion.scheduler.staging import Staging

NAME = "inner"

BLOCK_THREADS = 128
"""Short rows share a block until it has this many threads."""
HELD_BYTES = 64 << 10
"""What the blocks on one multiprocessor should hold between them, to keep its share of memory busy."""
STREAM_THREADS = 256


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.column_totals:
        return Rejection("it also reduces across rows")
    if len(formulas.blocks) > 1 or any(blocks.height > 1 for blocks in formulas.blocks):
        return Rejection("it reduces blocks of several rows, or of several shapes")
    return None if formulas.row_totals or formulas.columns.extent is not ONE else Rejection("it has no rows")


def choose(formulas: Formulas, sizes: Evaluator, device: Device) -> Params:
    return _choose(formulas, *row_vectors(formulas, sizes), row_count(formulas, sizes), device)


@functools.lru_cache(maxsize=1024)
def _choose(formulas: Formulas, width: int, vectors: int, rows: int, device: Device) -> Params:
    passes, online = Passes(formulas), Passes(fuse_dependent_totals(formulas))
    vector_bytes = width * loaded_bytes(formulas)
    row_bytes = vectors * vector_bytes
    spare = 28 + 8 * (is_ragged(formulas, width) or bool(formulas.blocks))
    lanes = block_lanes(formulas, width)
    fitting = [each for each in holdings(vectors, vector_bytes / 4, spare, device) if each.threads % lanes == 0]
    reads_once = online.reducing + bool(online.last_pass) == 1
    if not fitting or (reads_once and row_bytes > 16 << 10) or row_bytes > 512 << 10:
        each = min(max(64 // vector_bytes, 1), 8)
        wanted = 1 if formulas.joins_parts else (8 if passes.reducing else 64) * device.sm_count // rows
        splits = min(wanted, next_power_of_two(vectors) // (STREAM_THREADS * each))
        return Params(width, STREAM_THREADS, each, held=False, splits=splits if splits > 2 else 1)

    def together(holding: Holding) -> int:
        return min(max(BLOCK_THREADS // holding.threads, 1), 64)

    def resident(holding: Holding) -> int:
        return device.resident_blocks(holding.threads * together(holding), holding.registers)

    def block_bytes(holding: Holding) -> int:
        return ceil_div(together(holding) * row_bytes, holding.cluster)

    def cost(holding: Holding) -> float:
        idle = holding.threads * holding.cluster * holding.vectors / vectors - 1
        starved = max(math.log2(HELD_BYTES / (resident(holding) * block_bytes(holding))), 0)
        scattered = max(math.log2(min(4, vectors) / holding.threads), 0)
        unused = max(math.log2(512 * device.sm_count / (rows * holding.threads * holding.cluster)), 0)
        shape = 0.02 * abs(math.log2(holding.vectors * vector_bytes / 48)) + 0.03 * (holding.threads > 512)
        sharing = 0.06 * (holding.cluster > 1) + 0.01 * math.log2(holding.cluster) + 0.04 * (resident(holding) == 1)
        return 0.2 * (idle + starved + scattered) + shape + sharing + 0.03 * unused * (holding.vectors > 1)

    best = min(fitting, key=cost)
    kept_bytes = best.vectors * width * sum(x.dtype.itemsize for x in passes.repeated_work())
    return Params(
        width,
        best.threads,
        best.vectors,
        together(best),
        best.cluster,
        keep_work=0 < kept_bytes <= 128 and best.cluster == 1,
        min_blocks=min(resident(best), max(HELD_BYTES // block_bytes(best), 3), 8),
        ahead=PREFETCH_BYTES // row_bytes if rows * row_bytes > 2 * PREFETCH_BYTES else 0,
    )


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    together = ParallelType.block_z if formulas.blocks else ParallelType.block_y
    nest = Nest.over(formulas.rows, formulas.columns).tile(0, ParallelType.grid_x, (together, params.rows))
    nest = tile_row(formulas, nest, params)
    stages = prefetches(formulas, nest, params, nest.axes[0].index * params.rows)
    ragged = is_ragged(formulas, params.width)
    if params.cluster > 1 or not params.held:
        formulas = fuse_dependent_totals(formulas)
    rest: tuple[Formulas, ...] = ()
    if params.splits > 1 and formulas.row_totals:
        formulas, rest = split_first_pass(formulas, *nest.bound_to(ParallelType.grid_y), rows_inner=False)
    staging = Staging(formulas, nest)
    stages += staging.held(keep_work=params.keep_work) if params.held else staging.streamed()
    return Scheduled(Schedule(stages, str(params), params.min_blocks, ragged), rest)
