"""The CPU's pointwise scheduler, for segments without reductions. Each block is one SIMD loop."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import is_multiple, less
from fusion.ir.scalar import walk
from fusion.scheduler.access import next_power_of_two
from fusion.scheduler.cpu.simd import affine_extent, grain_size, split_affine, with_affine_indices
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import pointwise
from fusion.scheduler.schedule.computes import expressions
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "pointwise"

MAX_LOOP_LENGTH = 4096

accept = pointwise.accept


@dataclass(frozen=True)
class Params:
    """The number of elements in one SIMD loop."""

    length: int
    in_pairs: bool = False
    """True to compute two elements in each lane, as even and odd ones have different formulas."""


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Params:
    flat = formulas.rows
    is_even = less(flat.index % 2, 1)
    if is_even.variables and is_multiple(flat.extent, 2) and is_even in walk(expressions(formulas.stores)):
        return Params(0, in_pairs=True)
    extent = affine_extent(formulas, flat)
    return Params(
        min(extent.value if extent.is_constant else max(next_power_of_two(sizes(extent)), 256), MAX_LOOP_LENGTH)
    )


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Iterator[Params]:
    """The choice, and then shorter loops, which divide a small tensor more evenly among the threads."""
    yield (chosen := choose(formulas, sizes, target))
    if chosen.length == MAX_LOOP_LENGTH:
        yield Params(MAX_LOOP_LENGTH // 4)


shrink = cannot_shrink


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    if params.in_pairs:
        return Scheduled(None, (_in_pairs(formulas),))
    nest = split_affine(Nest.over(formulas.rows), 0, affine_extent(formulas, formulas.rows))
    nest = nest.split(1, params.length).bind(2, ParallelType.vectorize).merge(0, 1)
    if formulas.scatters:
        # Updates of one element then come in order, with no atomics.
        return Scheduled(Schedule(with_affine_indices([Stage(nest, formulas.stores)]), "one thread scatters"))
    stage = Stage(nest.bind(0, ParallelType.grid_x), formulas.stores)
    return Scheduled(
        Schedule(with_affine_indices([stage]), f"blocks of {params.length} elements", grain=grain_size(params.length))
    )


def _in_pairs(formulas: Formulas) -> Formulas:
    """The same formulas over half as many points, with a store for the even element and one for the odd element."""
    pairs = Axis("row", formulas.rows.extent // 2)
    rewrites = [Rewriter({formulas.rows.index: pairs.index * 2 + parity}) for parity in (0, 1)]
    stores = tuple(store.map(rewrite) for store in formulas.stores for rewrite in rewrites)
    return replace(formulas, rows=pairs, stores=stores, row_dims=())
