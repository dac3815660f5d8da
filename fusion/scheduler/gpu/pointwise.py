"""The pointwise scheduler, for segments without reductions: one flat loop, split over blocks, threads and vectors."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter, substitute
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import is_multiple, product
from fusion.ir.scalar import ONE, TRUE, ZERO, find_outermost, walk
from fusion.scheduler.access import (
    alignment_shift,
    loaded_bytes,
    major_accesses,
    size_class,
    stored_bytes,
    vector_width,
)
from fusion.scheduler.device import REGISTERS_PER_SM, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu.prefetching import PREFETCH_BYTES, distinct, prefetchable
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.computes import Define, Prefetch, expressions
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "pointwise"

THREADS = 128
MOST_THREADS = 512
"""The size up to which a block grows if it would move too few bytes to repay its launch."""
SPARE_REGISTERS = 32
"""The registers that a thread needs beside its vectors."""
WINDOW_LOADS = 3
"""From this many masked loads of one tensor on, an element counts as reading a window of it."""
LONG_ROW = 32
"""From this many vectors on, a row's two ragged ends cost less than a division for each element."""
BYTES_IN_FLIGHT = 32
"""The bytes that one thread should load before it needs a result, to keep the memory system busy."""


@dataclass(frozen=True)
class Params:
    """Each of a block's `threads` takes `unroll` vectors of `width` elements."""

    width: int
    unroll: int
    threads: int = THREADS
    by_rows: bool = False
    """True to hand the work to the inner scheduler as rows, because it can realign the vectors of each row."""
    prefetches: bool = False
    """True if each block prefetches the inputs of a later one, so that threads spend less time waiting for them."""


def accept(formulas: Formulas) -> Rejection | None:
    return None if formulas.columns.extent is ONE and not formulas.row_reductions else Rejection("it has a reduction")


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    device, elements = target.device, size_class(formulas.rows, sizes)
    width = 1 if _is_atomic(formulas) and not device.has_vector_atomics else vector_width(formulas, formulas.rows)
    by_rows = _divides_slowly(formulas, width) and sizes(formulas.row_dims[-1]) >= LONG_ROW * width
    loaded, stored = width * loaded_bytes(formulas), width * stored_bytes(formulas)
    only_stores = all(access.writes for access in major_accesses(formulas))
    unroll = min(max(BYTES_IN_FLIGHT // (stored if only_stores else loaded), 1), _most_vectors(formulas))
    fills_the_device = elements >= width * unroll * device.sm_count * device.threads_per_sm
    unroll, threads = unroll if fills_the_device else 1, THREADS
    each, moved = unroll * width, _bytes_moved(formulas, sizes)
    while threads < MOST_THREADS and device.is_launch_bound(elements // (threads * each), threads * each * moved):
        threads *= 2
    # Random numbers take about as long as the loads, and the two overlap best if the loads find their data in L2.
    prefetches = formulas.is_random and elements * loaded_bytes(formulas) > 2 * PREFETCH_BYTES and not only_stores
    return Params(width, unroll, threads, by_rows, prefetches)


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Iterator[Params]:
    yield (first := choose(formulas, sizes, target))
    if not first.by_rows:
        yield replace(first, prefetches=not first.prefetches)
        yield from (replace(first, unroll=each) for each in (1, 2, 4) if each <= _most_vectors(formulas))
        yield from (replace(first, threads=each) for each in (2 * THREADS, THREADS, MOST_THREADS))


shrink = cannot_shrink


@functools.lru_cache(maxsize=1024)
def _most_vectors(formulas: Formulas) -> int:
    """The most vectors that a thread has registers for. It has fewer if each loads a window, as in pooling."""
    guarded = Counter(x.attr for x in formulas.loads if x.args[1] is not TRUE)
    return 2 if max(guarded.values(), default=0) >= WINDOW_LOADS else 4


def _bytes_moved(formulas: Formulas, sizes: Evaluator) -> int:
    """The bytes of memory that each element moves. A tensor counts once, and a table that many share not at all."""
    elements = sizes(formulas.rows.extent)
    large = (x for x in major_accesses(formulas) if x.writes or 2 * sizes(x.buffer.size) > elements)
    return sum({(access.buffer, access.writes): access.itemsize for access in large}.values())


def _is_atomic(formulas: Formulas) -> bool:
    return any(store.buffer.atomic for store in formulas.stores)


@functools.lru_cache(maxsize=1024)
def _divides_slowly(formulas: Formulas, width: int) -> bool:
    """True if flat vectors cross the ends of rows, and finding each lane's row and column is costly.

    It is cheap if the length of a row is a constant, and only broadcast operands and positions need them.
    """
    if len(formulas.row_dims) < 2 or is_multiple(length := formulas.row_dims[-1], width):
        return False
    users = [x.offset for x in major_accesses(formulas)] if length.is_constant else expressions(formulas.stores)
    return any(x.op in ("//", "%") and x.args[1] is length for x in walk(users))


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    flat = formulas.rows
    if params.by_rows:
        rows, columns = Axis("row", product(formulas.row_dims[:-1])), Axis("column", formulas.row_dims[-1])
        in_rows = formulas.map(Rewriter({flat.index: rows.index * columns.extent + columns.index}))
        return Scheduled(None, (replace(in_rows, rows=rows, columns=columns, row_dims=()),))
    shift = alignment_shift(formulas, flat, params.width)
    nest = Nest.over(flat).widen(0, flat.extent + (0 if shift is ZERO else params.width - 1), shift)
    nest = nest.split_and_bind(
        0,
        ParallelType.grid_x,
        (ParallelType.unswitch, params.unroll),
        (ParallelType.block_x, params.threads),
        (ParallelType.vectorize, params.width),
    )
    summary = f"{params.threads} threads, each with {params.unroll} x {params.width} elements"
    loads_ahead = _is_atomic(formulas) and params.width == 1 and params.unroll > 1
    stages = _loads_then_stores(formulas, nest) if loads_ahead else [Stage(nest, formulas.stores)]
    min_blocks = 1
    if params.prefetches:
        stages = _prefetches(formulas, nest, params.unroll * params.threads * params.width) + stages
        # Left alone, the compiler spends many registers to interleave the draws, which leaves too few warps.
        min_blocks = max(REGISTERS_PER_SM // (params.threads * _registers(formulas, params)), 1)
    return Scheduled(Schedule(stages, summary, min_blocks, launches_dependents_first=formulas.joins_key_splits))


def _registers(formulas: Formulas, params: Params) -> int:
    """An estimate of the registers that a thread needs for its vectors, and for all else."""
    return SPARE_REGISTERS + params.unroll * params.width * (loaded_bytes(formulas) + stored_bytes(formulas)) // 4


def _prefetches(formulas: Formulas, nest: Nest, count: int) -> list[Stage]:
    """A stage in which one thread prefetches the `count` elements of a later block."""
    block, *in_block = nest.axes
    ahead = {formulas.rows.index: (block.index + PREFETCH_BYTES // (count * loaded_bytes(formulas))) * count}
    accesses = prefetchable(formulas, formulas.rows)
    computes = distinct([Prefetch(x.buffer, substitute(x.offset, ahead), count) for x in accesses])
    return [Stage(nest.without(in_block), computes)] if computes else []


def _loads_then_stores(formulas: Formulas, nest: Nest) -> list[Stage]:
    """Stages that start all of a thread's loads at once. The compiler moves none above the check of an index."""
    loads = find_outermost(expressions(formulas.stores), lambda x: x.op == "load")
    defines = tuple(Define(Buffer(f"regs{number}", x.dtype), x) for number, x in enumerate(loads))
    cached = formulas.map(Rewriter({define.value: read(define.buffer) for define in defines}))
    return [Stage(nest, defines), Stage(nest, cached.stores)]
