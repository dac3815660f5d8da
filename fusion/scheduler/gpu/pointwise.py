"""The pointwise scheduler, for segments without reductions: one flat loop, split over blocks, threads and vectors."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import is_multiple, product
from fusion.ir.scalar import ONE, TRUE, ZERO, find_outermost, walk
from fusion.scheduler.access import alignment_shift, loaded_bytes, size_class, vector_width
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.computes import Define, expressions
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink, only_candidate

NAME = "pointwise"

THREADS = 128
WINDOW_LOADS = 3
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


def accept(formulas: Formulas) -> Rejection | None:
    return None if formulas.columns.extent is ONE and not formulas.row_reductions else Rejection("it has a reduction")


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    device = target.device
    width = 1 if _is_atomic(formulas) and not device.has_vector_atomics else vector_width(formulas, formulas.rows)
    unroll = min(max(BYTES_IN_FLIGHT // (width * loaded_bytes(formulas)), 1), _most_vectors(formulas))
    fills_the_device = size_class(formulas.rows, sizes) >= width * unroll * device.sm_count * device.threads_per_sm
    by_rows = _vectors_straddle_rows(formulas, width) and sizes(formulas.row_dims[-1]) >= LONG_ROW * width
    return Params(width, unroll if fills_the_device else 1, by_rows=by_rows)


candidates = only_candidate(choose)
shrink = cannot_shrink


@functools.lru_cache(maxsize=1024)
def _most_vectors(formulas: Formulas) -> int:
    """The most vectors that a thread has registers for. It has fewer if each loads a window, as in pooling."""
    guarded = Counter(x.attr for x in formulas.loads if x.args[1] is not TRUE)
    return 2 if max(guarded.values(), default=0) >= WINDOW_LOADS else 4


def _is_atomic(formulas: Formulas) -> bool:
    return any(store.buffer.atomic for store in formulas.stores)


@functools.lru_cache(maxsize=1024)
def _vectors_straddle_rows(formulas: Formulas, width: int) -> bool:
    """True if flat vectors cross the ends of rows, so that each lane must compute its own row and column."""
    if len(formulas.row_dims) < 2 or is_multiple(length := formulas.row_dims[-1], width):
        return False
    return any(x.op in ("//", "%") and x.args[1] is length for x in walk(expressions(formulas.stores)))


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
    return Scheduled(Schedule(stages, summary, launches_dependents_first=formulas.joins_key_splits))


def _loads_then_stores(formulas: Formulas, nest: Nest) -> list[Stage]:
    """Stages that start all of a thread's loads at once. The compiler moves none above the check of an index."""
    loads = find_outermost(expressions(formulas.stores), lambda x: x.op == "load")
    defines = tuple(Define(Buffer(f"regs{number}", x.dtype), x) for number, x in enumerate(loads))
    cached = formulas.map(Rewriter({define.value: read(define.buffer) for define in defines}))
    return [Stage(nest, defines), Stage(nest, cached.stores)]
