"""Running totals along one dim, with the elementwise work before and after them.

A block walks its rows a chunk at a time, and carries each total from one chunk to the next. Few, long rows are cut into
parts, and take three kernels: the total of each part, a scan of those, and the scan of each part from there on. No
block waits for another, so values are joined in the same order on every run.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir.arithmetic import apply, substitute
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import less
from fusion.ir.scalar import ZERO, Scalar
from fusion.scheduler.access import (
    aligned_width,
    alignment_shift,
    bytes_along,
    ceil_div,
    loaded_bytes,
    next_power_of_two,
    row_count,
    size_class,
    vector_width,
)
from fusion.scheduler.device import WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu.rows import is_ragged, row_vectors
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Nest, ParallelType
from fusion.scheduler.schedule.row_stages import Staging
from fusion.scheduler.schedule.split_reduction import through_workspace
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "scan"

MAX_SCANS = 4
THREADS = 256
HELD_BYTES = 128
"""The running totals that a thread keeps in registers."""
BUSY_THREADS = 1024
"""The threads that keep a multiprocessor's loads in flight while others of them scan."""
FEW_CHUNKS = 8
"""One block walks this many in less time than two more kernels take."""


@dataclass(frozen=True)
class Params:
    width: int
    along: int
    """Threads that share a row."""
    unroll: int
    """A thread's vectors in one chunk."""
    beside: int
    """Threads side by side, each with rows of its own."""
    crosswise: bool
    """Whether rows lie side by side in memory, so that a vector holds one element each of several."""
    part_chunks: int = 0
    """If blocks share a row, the chunks that each takes."""

    def __str__(self) -> str:
        rows = f"{self.width} rows across memory" if self.crosswise else "a row"
        each = f"{self.unroll} x {self.width} elements each to a chunk"
        parts = f", in parts of {self.part_chunks} chunks" * bool(self.part_chunks)
        return f"{self.beside} x {self.along} threads, of which {self.along} share {rows}, with {each}{parts}"


def accept(formulas: Formulas) -> Rejection | None:
    if not formulas.scans:
        return Rejection("it has no scan")
    return None if len(formulas.scans) <= MAX_SCANS else Rejection(f"it has more than {MAX_SCANS} scans")


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    """It is blind to `parts_scanned`, so that the first and the last kernel of a shared row cut it alike."""
    crosswise = bytes_along(formulas, formulas.rows) > bytes_along(formulas, formulas.columns)
    params, blocks, chunks = (_across_memory if crosswise else _along_memory)(formulas, sizes, target.device)
    if formulas.combines_partials or chunks <= FEW_CHUNKS or 2 * blocks > target.device.sm_count:
        return params
    return replace(params, part_chunks=next_power_of_two(ceil_div(blocks * chunks, 32 * target.device.sm_count)))


shrink = cannot_shrink


def _along_memory(formulas: Formulas, sizes: Evaluator, device: Device) -> tuple[Params, int, int]:
    """The layout of a block, how many blocks cover the rows, and how many chunks cover a row."""
    (width, vectors), rows = row_vectors(formulas, sizes), row_count(formulas, sizes)
    unroll = _unroll(formulas, width, HELD_BYTES // 2)
    # Fewer than four threads would use too little of a cache line. With few rows, more threads beat more vectors.
    wanted = max(ceil_div(vectors, unroll), 4, BUSY_THREADS * device.sm_count // (4 * rows))
    along = min(next_power_of_two(min(wanted, vectors)), THREADS)
    unroll, beside = min(unroll, ceil_div(vectors, along)), max(THREADS // 2 // along, 1)
    params = Params(width, along, unroll, beside, crosswise=False)
    return params, ceil_div(rows, beside), ceil_div(vectors, along * unroll)


def _across_memory(formulas: Formulas, sizes: Evaluator, device: Device) -> tuple[Params, int, int]:
    rows = row_count(formulas, sizes) if formulas.batch_invariant else size_class(formulas.rows, sizes)
    length = next_power_of_two(sizes(formulas.columns.extent))
    fitting = HELD_BYTES // 2 // next_power_of_two(_total_bytes(formulas))
    width = min(vector_width(formulas, formulas.rows), next_power_of_two(rows), fitting)
    width = aligned_width(formulas, formulas.rows, width)
    unroll, vectors = min(_unroll(formulas, width, HELD_BYTES), length), ceil_div(rows, width)
    beside = min(next_power_of_two(vectors), WARP)
    while beside > 8 and ceil_div(vectors, beside) < 2 * device.sm_count:
        beside //= 2
    wanted = min(ceil_div(length, unroll), ceil_div(BUSY_THREADS * device.sm_count, vectors))
    along = min(next_power_of_two(wanted), THREADS // beside)
    beside = max(min(THREADS // along, next_power_of_two(vectors)), WARP // along)
    params = Params(width, along, unroll, beside, crosswise=True)
    return params, ceil_div(vectors, beside), ceil_div(length, along * unroll)


def _total_bytes(formulas: Formulas) -> int:
    return sum(buffer.dtype.itemsize for scan in formulas.scans for buffer in scan.buffers)


def _unroll(formulas: Formulas, width: int, bytes_in_flight: int) -> int:
    most = min(bytes_in_flight // loaded_bytes(formulas), HELD_BYTES // _total_bytes(formulas))
    return min(max(most // width, 1), 8)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    nest = _nest(formulas, params)
    ragged = not params.crosswise and is_ragged(formulas, params.width)
    starts = [scan.combiner.identity(x.dtype for x in scan.buffers)[0] for scan in formulas.scans]
    if params.part_chunks:
        (part,) = nest.bound_to(ParallelType.grid_y)
        inner = not params.crosswise
        totals, join = through_workspace(formulas.scans, formulas.rows, part.index, part.extent, parts_inner=inner)
        if not formulas.partials_scanned:
            stages = Staging(Formulas(formulas.rows, formulas.columns, totals, formulas.scans), nest).streamed()
            rest = _scan_in_place(join, totals, formulas.batch_invariant), replace(formulas, partials_scanned=True)
            return Scheduled(Schedule(stages, f"totals only: {params}", ragged=ragged), rest)
        starts = [_before(part.index, total, first) for total, first in zip(totals, starts, strict=True)]
    return Scheduled(Schedule(Staging(formulas, nest).scanned(starts), str(params), min_blocks=2, ragged=ragged))


def _nest(formulas: Formulas, params: Params) -> Nest:
    unroll, vector = (ParallelType.unswitch, params.unroll), (ParallelType.vectorize, params.width)
    if params.crosswise:
        nest = Nest.over(formulas.columns, formulas.rows)
        nest = nest.tile(1, ParallelType.grid_x, (ParallelType.block_x, params.beside), vector)
        position, along = 0, (ParallelType.block_y, params.along)
        # Longer runs need fewer shuffles. But a few threads side by side leave it to the next ones to fill a sector.
        levels = [along, unroll] if params.beside >= 4 else [unroll, along]
    else:
        nest = Nest.over(formulas.rows, formulas.columns)
        nest = nest.tile(0, ParallelType.grid_x, (ParallelType.block_y, params.beside))
        position, shift = len(nest.loops) - 1, alignment_shift(formulas, formulas.columns, params.width)
        nest = nest.widen(position, formulas.columns.extent + (0 if shift is ZERO else params.width - 1), shift)
        levels = [unroll, (ParallelType.block_x, params.along), vector]
    if params.part_chunks:
        return nest.tile(position, ParallelType.grid_y, (ParallelType.serial, params.part_chunks), *levels)
    return nest.tile(position, ParallelType.serial, *levels)


def _scan_in_place(join: Formulas, totals: tuple[Store, ...], batch_invariant: bool) -> Formulas:
    """Formulas that replace the parts' totals by their running totals, where `join` would add them all up."""
    pairs = zip(totals, join.row_reductions, strict=True)
    stores = tuple(replace(store, offset=scan.values[0].args[0]) for store, scan in pairs)
    return replace(join, stores=stores, row_reductions=(), scans=join.row_reductions, batch_invariant=batch_invariant)


def _before(part: Scalar, total: Store, identity: Scalar) -> Scalar:
    """The running total of the parts before this one."""
    follows = less(0, part)
    return apply("where", follows, load(total.buffer, substitute(total.offset, {part: part - 1}), follows), identity)
