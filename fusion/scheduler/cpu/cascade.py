"""Builds the stages of a CPU kernel that reduces. Each row pass reads the row again, from the cache.

A reduction is a cascade sum. Each SIMD lane adds up a few terms, then adds those sums up in FP64, and only at the end
are the lanes combined. So no lane waits for another, and the error of a sum does not grow with its length.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from fusion.ir.arithmetic import Rewriter, cast
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import ONE, Scalar
from fusion.scheduler.cpu.simd import SCRATCH_BYTES
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.computes import Accumulate, Define, Store
from fusion.scheduler.schedule.nest import BLOCKS, Axis, Nest, ParallelType
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.schedule.stages import Stage

TERMS = 32
"""The most terms that a lane adds up in their own type, before their sum goes on in FP64."""
FOLDED_LANES = 8
"""Wider accumulators are first folded to this many lanes by vector ops, before the horizontal reduction."""

AnyCompute = TypeVar("AnyCompute", Store, Define, Accumulate)


def cascade(
    reductions: Sequence[Accumulate], nest: Nest, reduced: Axis, terms: Axis, stores: Sequence[Store] = ()
) -> Iterator[Stage]:
    """The stages that reduce the loops made from `reduced`: `terms` first, then the other serial loops, then lanes.

    The first stage also makes the `stores`.
    """
    loops = [loop for loop in nest.loops if loop.axis in nest.descendants(reduced) and loop.binding not in BLOCKS]
    lanes = [loop.axis for loop in loops if loop.binding is ParallelType.vectorize]
    remaining = [loop.axis for loop in loops if loop.axis not in (terms, *lanes) and loop.axis.extent is not ONE]
    position = nest.axes.index(loops[0].axis)
    values = [reduction.values[0] for reduction in reductions]
    numbers = iter(range(4))

    def level(axes: Iterable[Axis], shared: int, *, widens: bool = False) -> Stage:
        """The stage that reduces the previous level's results over `axes`, and shares `shared` outer loops."""
        nonlocal nest, values, stores
        stem, dropped = f"level{next(numbers)}", frozenset(axes)
        partials = []
        for reduction, value in zip(reductions, values, strict=True):
            is_float_sum = reduction.combiner.ops == ("sum",) and value.dtype is DataType.Float
            term = cast(value, DataType.Double) if widens and is_float_sum else value
            buffer = Buffer(f"{stem}_{reduction.buffers[0].name}", term.dtype)
            partials.append(Accumulate((buffer,), (term,), reduction.combiner))
        stage = Stage(nest, (*stores, *partials), dropped, shared, max_buffer_bytes=SCRATCH_BYTES)
        nest, values, stores = nest.without(dropped), [read(partial.buffers[0]) for partial in partials], ()
        return stage

    yield level([terms], nest.axes.index(terms) if remaining else position)
    if remaining:
        yield level(remaining, position, widens=True)
    if lanes and lanes[0].extent.value > FOLDED_LANES:
        at = nest.axes.index(lanes[0])
        nest = nest.split(at, FOLDED_LANES).bind(at, ParallelType.unroll).bind(at + 1, ParallelType.vectorize)
        lanes = [nest.axes[at + 1]]
        yield level([nest.axes[at]], position)
    if lanes:
        yield level(lanes, position)
    results = tuple(Define(each.buffers[0], cast(x, each.buffers[0].dtype)) for each, x in zip(reductions, values))
    yield Stage(nest.without(loop.axis for loop in loops), results, position=position, max_buffer_bytes=SCRATCH_BYTES)


class CascadeStages:
    """Builds the row passes of some formulas, as `RowStages` does for a GPU.

    In `nest`, the loops over rows are outside the loops over columns, except for SIMD lanes. `terms` is the loop over
    columns that the first level of each cascade reduces.
    """

    def __init__(self, formulas: Formulas, nest: Nest, terms: Axis) -> None:
        self.formulas, self.nest, self.terms = formulas, nest, terms
        self.passes = RowPasses(formulas)
        along_row = nest.descendants(formulas.columns) - set(nest.bound_to(*BLOCKS))
        self.row_nest = nest.without(along_row)
        self.position = min(map(nest.axes.index, along_row))
        self._cached: dict[Scalar, Scalar] = {}

    def reduction_stages(self, *, cache_intermediates: bool = False, stores: Sequence[Store] = ()) -> list[Stage]:
        """The row passes that reduce, and the per-row stores. The first row pass also makes `stores`.

        With `cache_intermediates`, costly values that later row passes need are cached on the stack.
        """
        passes = self.passes
        stages: list[Stage] = []
        intermediates = passes.shared_intermediates() if cache_intermediates else []
        for number in range(passes.reduction_passes + 1):
            stages += self._cache([x for x in passes.row_values if passes.earliest[x] == number], self.row_nest)
            stages += self._cache([x for x in intermediates if passes.earliest[x] == number], self.nest)
            if reductions := self.rewritten(passes.reductions_in(number)):
                early = self.rewritten(stores if number == 0 else ())
                stages += cascade(reductions, self.nest, self.formulas.columns, self.terms, early)
        if passes.row_stores:
            whole_rows = self.nest.without(self.nest.descendants(self.formulas.columns))
            nest = self.row_nest if passes.reduction_passes else whole_rows
            stages.append(Stage(nest, self.rewritten(passes.row_stores)))
        return stages

    def stages(self, *, cache_intermediates: bool = False) -> list[Stage]:
        """All the row passes."""
        stages = self.reduction_stages(cache_intermediates=cache_intermediates, stores=self.passes.early_stores)
        if self.passes.element_stores and not self.passes.early_stores:
            stages.append(Stage(self.nest, self.rewritten(self.passes.element_stores)))
        return stages

    def rewritten(self, computes: Iterable[AnyCompute]) -> tuple[AnyCompute, ...]:
        """The computes, changed to read the values that earlier stages have cached."""
        rewrite = Rewriter(self._cached)
        return tuple(compute.map(rewrite) for compute in computes)

    def _cache(self, values: Sequence[Scalar], nest: Nest) -> Iterator[Stage]:
        if values:
            defines = [Define(Buffer(f"temp{len(self._cached) + n}", x.dtype), x) for n, x in enumerate(values)]
            stage = Stage(nest, self.rewritten(defines), position=self.position, max_buffer_bytes=SCRATCH_BYTES)
            self._cached.update({define.value: read(define.buffer) for define in defines})
            yield stage
