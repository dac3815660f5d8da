"""The scan scheduler, for prefix scans along one dim, with the elementwise work before and after them.

A block scans its rows a chunk at a time, and carries each total from one chunk to the next. A few long rows are split
across blocks, and take three kernels (reduce-then-scan): one reduces each split, one scans those partial results, and
one scans each split from its prefix on. No block waits for another, so values combine in the same order on every run.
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
from fusion.scheduler.schedule.buffers import Buffer, load
from fusion.scheduler.schedule.computes import Accumulate, OrderedCombiner, Store, expressions
from fusion.scheduler.schedule.nest import Nest, ParallelType
from fusion.scheduler.schedule.row_stages import RowStages
from fusion.scheduler.schedule.split_reduction import through_workspace
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink, only_candidate

NAME = "scan"

MAX_SCANS = 4
MAX_COMPONENTS = 20
"""The most components that the scans of one kernel have in all. Each takes registers and shared memory."""
THREADS = 256
REGISTER_BYTES = 128
"""The most bytes of scan results that a thread holds in registers."""
BUSY_THREADS = 1024
"""The threads that an SM needs for some to have loads in flight while the others scan."""
FEW_CHUNKS = 8
"""One block scans this many chunks in less time than two more kernels would take."""


@dataclass(frozen=True)
class Params:
    """How the threads of a kernel cover its rows."""

    width: int
    """The elements in one vector."""
    scan_threads: int
    """The threads that share a row."""
    unroll: int
    """The vectors that a thread takes of one chunk."""
    iter_threads: int
    """The threads side by side, each with rows of its own."""
    is_outer: bool
    """True if the scanned axis is strided in memory, so that a vector holds one element each of several rows."""
    chunks_per_split: int = 0
    """The chunks that each block takes if rows are split across blocks, and otherwise 0."""

    def __str__(self) -> str:
        threads = f"{self.iter_threads} x {self.scan_threads} threads"
        rows = f"{self.width} interleaved rows" if self.is_outer else "a row"
        chunk = f"{self.unroll} x {self.width} elements per thread and chunk"
        splits = f", in splits of {self.chunks_per_split} chunks" * bool(self.chunks_per_split)
        return f"{threads}, of which {self.scan_threads} scan {rows}, with {chunk}{splits}"


def accept(formulas: Formulas) -> Rejection | None:
    if not formulas.scans:
        return Rejection("it has no scan")
    if len(_components(formulas)) > MAX_COMPONENTS:
        return Rejection(f"its scans have more than {MAX_COMPONENTS} components")
    return None if len(formulas.scans) <= MAX_SCANS else Rejection(f"it has more than {MAX_SCANS} scans")


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    """The choice ignores `partials_scanned`, so that the first and the last kernel of a split scan split it alike."""
    is_outer = bytes_along(formulas, formulas.rows) > bytes_along(formulas, formulas.columns)
    params, blocks, chunks = (_outer_layout if is_outer else _inner_layout)(formulas, sizes, target.device)
    if formulas.combines_partials or chunks <= FEW_CHUNKS or 2 * blocks > target.device.sm_count:
        return params
    return replace(params, chunks_per_split=next_power_of_two(ceil_div(blocks * chunks, 32 * target.device.sm_count)))


candidates = only_candidate(choose)
shrink = cannot_shrink


def _inner_layout(formulas: Formulas, sizes: Evaluator, device: Device) -> tuple[Params, int, int]:
    """For a contiguous scanned axis: the parameters, the blocks that cover the rows, and the chunks in a row."""
    (width, vectors), rows = row_vectors(formulas, sizes), row_count(formulas, sizes)
    unroll = _unroll(formulas, width, REGISTER_BYTES // 2)
    # Fewer than four threads would use too little of a cache line. With few rows, more threads beat more vectors.
    wanted = max(ceil_div(vectors, unroll), 4, BUSY_THREADS * device.sm_count // (4 * rows))
    scan_threads = min(next_power_of_two(min(wanted, vectors)), THREADS)
    unroll, iter_threads = min(unroll, ceil_div(vectors, scan_threads)), max(THREADS // 2 // scan_threads, 1)
    params = Params(width, scan_threads, unroll, iter_threads, is_outer=False)
    return params, ceil_div(rows, iter_threads), ceil_div(vectors, scan_threads * unroll)


def _outer_layout(formulas: Formulas, sizes: Evaluator, device: Device) -> tuple[Params, int, int]:
    """For a strided scanned axis: the parameters, the blocks that cover the rows, and the chunks in a row."""
    rows = row_count(formulas, sizes) if formulas.batch_invariant else size_class(formulas.rows, sizes)
    length = next_power_of_two(sizes(formulas.columns.extent))
    fitting = max(REGISTER_BYTES // 2 // next_power_of_two(_result_bytes(formulas)), 1)
    width = min(vector_width(formulas, formulas.rows), next_power_of_two(rows), fitting)
    width = aligned_width(formulas, formulas.rows, width)
    unroll, vectors = min(_unroll(formulas, width, REGISTER_BYTES), length), ceil_div(rows, width)
    iter_threads = min(next_power_of_two(vectors), WARP)
    while iter_threads > 8 and ceil_div(vectors, iter_threads) < 2 * device.sm_count:
        iter_threads //= 2
    wanted = min(ceil_div(length, unroll), ceil_div(BUSY_THREADS * device.sm_count, vectors))
    scan_threads = min(next_power_of_two(wanted), THREADS // iter_threads)
    iter_threads = max(min(THREADS // scan_threads, next_power_of_two(vectors)), WARP // scan_threads)
    params = Params(width, scan_threads, unroll, iter_threads, is_outer=True)
    return params, ceil_div(vectors, iter_threads), ceil_div(length, scan_threads * unroll)


def _components(formulas: Formulas) -> list[Buffer]:
    """The components of all the scans, without the flag that an ordered combiner adds, which takes only a predicate."""
    return [x for scan in formulas.scans for x in (scan.buffers[:-1] if _is_ordered(scan) else scan.buffers)]


def _is_ordered(scan: Accumulate) -> bool:
    return isinstance(scan.combiner, OrderedCombiner)


def _result_bytes(formulas: Formulas) -> int:
    return sum(buffer.dtype.itemsize for buffer in _components(formulas))


def identities(formulas: Formulas) -> list[Scalar]:
    """The identity of each component of each scan."""
    return [x for scan in formulas.scans for x in scan.combiner.identity(buffer.dtype for buffer in scan.buffers)]


def _unroll(formulas: Formulas, width: int, bytes_in_flight: int) -> int:
    most = min(bytes_in_flight // loaded_bytes(formulas), REGISTER_BYTES // _result_bytes(formulas))
    return min(max(most // width, 1), 8)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    nest = _nest(formulas, params)
    ragged = not params.is_outer and is_ragged(formulas, params.width)
    starts = identities(formulas)
    if params.chunks_per_split:
        (split,) = nest.bound_to(ParallelType.grid_y)
        partials, combine = through_workspace(
            formulas.scans, formulas.rows, split.index, split.extent, splits_inner=not params.is_outer
        )
        if not formulas.partials_scanned:
            stages = _reduce_splits(formulas, partials, nest)
            rest = _scan_in_place(combine, partials, formulas.batch_invariant), replace(formulas, partials_scanned=True)
            return Scheduled(Schedule(stages, f"partial results of a split scan: {params}", ragged=ragged), rest)
        starts = [_prefix_of(split.index, partial, first) for partial, first in zip(partials, starts, strict=True)]
    return Scheduled(Schedule(RowStages(formulas, nest).scanned(starts), str(params), min_blocks=2, ragged=ragged))


def _nest(formulas: Formulas, params: Params) -> Nest:
    unroll, vector = (ParallelType.unswitch, params.unroll), (ParallelType.vectorize, params.width)
    if params.is_outer:
        nest = Nest.over(formulas.columns, formulas.rows)
        nest = nest.split_and_bind(1, ParallelType.grid_x, (ParallelType.block_x, params.iter_threads), vector)
        position, scan_threads = 0, (ParallelType.block_y, params.scan_threads)
        # A blocked layout needs fewer shuffles. But with few threads side by side, only a striped one fills sectors.
        factors = [scan_threads, unroll] if params.iter_threads >= 4 else [unroll, scan_threads]
    else:
        nest = Nest.over(formulas.rows, formulas.columns)
        nest = nest.split_and_bind(0, ParallelType.grid_x, (ParallelType.block_y, params.iter_threads))
        position, shift = len(nest.loops) - 1, alignment_shift(formulas, formulas.columns, params.width)
        nest = nest.widen(position, formulas.columns.extent + (0 if shift is ZERO else params.width - 1), shift)
        factors = [unroll, (ParallelType.block_x, params.scan_threads), vector]
    if params.chunks_per_split:
        chunks = ParallelType.serial, params.chunks_per_split
        return nest.split_and_bind(position, ParallelType.grid_y, chunks, *factors)
    return nest.split_and_bind(position, ParallelType.serial, *factors)


def _reduce_splits(formulas: Formulas, partials: tuple[Store, ...], nest: Nest) -> list[Stage]:
    """Stages that store the total of each split. A reduction reorders its terms, so an ordered combiner scans them."""
    rows, columns, scans = formulas.rows, formulas.columns, formulas.scans
    if any(map(_is_ordered, scans)):
        return RowStages(Formulas(rows, columns, (), scans=scans), nest).scanned(identities(formulas), partials)
    return RowStages(Formulas(rows, columns, partials, scans), nest).streamed()


def _scan_in_place(combine: Formulas, partials: tuple[Store, ...], batch_invariant: bool) -> Formulas:
    """Formulas that scan the workspace of partial results in place, where `combine` would reduce it."""
    pairs = zip(partials, expressions(combine.row_reductions), strict=True)
    stores = tuple(replace(store, offset=loaded.args[0]) for store, loaded in pairs)
    return replace(
        combine, stores=stores, row_reductions=(), scans=combine.row_reductions, batch_invariant=batch_invariant
    )


def _prefix_of(split: Scalar, partial: Store, identity: Scalar) -> Scalar:
    """The total of all the splits before `split`, loaded from the scanned workspace."""
    is_not_first = less(0, split)
    previous = load(partial.buffer, substitute(partial.offset, {split: split - 1}), is_not_first)
    return apply("where", is_not_first, previous, identity)
