"""Builds the stages of a kernel that reduces: pass after pass over data that the first leaves in the cache.

A pass reduces in levels. Each lane adds up a few terms, then adds those sums up in FP64, and only then do lanes meet.
So lanes never wait for each other, and the error of a sum does not grow with its length.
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
"""How many a lane adds up in the terms' own type."""
FOLDED_LANES = 8

Kind = TypeVar("Kind", Store, Define, Accumulate)


def in_levels(
    totals: Sequence[Accumulate], nest: Nest, reduced: Axis, terms: Axis, stores: Sequence[Store] = ()
) -> Iterator[Stage]:
    """Reduces the loops that come from `reduced`, starting with `terms`. The first stage also makes the `stores`."""
    loops = [loop for loop in nest.loops if loop.axis in nest.descendants(reduced) and loop.binding not in BLOCKS]
    lanes = [loop.axis for loop in loops if loop.binding is ParallelType.vectorize]
    long = [loop.axis for loop in loops if loop.axis not in (terms, *lanes) and loop.axis.extent is not ONE]
    position = nest.axes.index(loops[0].axis)
    values = [total.values[0] for total in totals]
    numbers = iter(range(4))

    def level(axes: Iterable[Axis], shared: int, *, widens: bool = False) -> Stage:
        nonlocal nest, values, stores
        stem, gone = f"level{next(numbers)}", frozenset(axes)
        parts = []
        for total, value in zip(totals, values, strict=True):
            is_float_sum = total.combiner.ops == ("sum",) and value.dtype is DataType.Float
            term = cast(value, DataType.Double) if widens and is_float_sum else value
            parts.append(Accumulate((Buffer(f"{stem}_{total.buffers[0].name}", term.dtype),), (term,), total.combiner))
        stage = Stage(nest, (*stores, *parts), gone, shared, max_buffer_bytes=SCRATCH_BYTES)
        nest, values, stores = nest.without(gone), [read(part.buffers[0]) for part in parts], ()
        return stage

    yield level([terms], nest.axes.index(terms) if long else position)
    if long:
        yield level(long, position, widens=True)
    if lanes and lanes[0].extent.value > FOLDED_LANES:
        at = nest.axes.index(lanes[0])
        nest = nest.split(at, FOLDED_LANES).bind(at, ParallelType.unroll).bind(at + 1, ParallelType.vectorize)
        lanes = [nest.axes[at + 1]]
        yield level([nest.axes[at]], position)
    if lanes:
        yield level(lanes, position)
    results = (Define(total.buffers[0], cast(x, total.buffers[0].dtype)) for total, x in zip(totals, values))
    yield Stage(
        nest.without(loop.axis for loop in loops), tuple(results), position=position, max_buffer_bytes=SCRATCH_BYTES
    )


class Walk:
    """`nest` has the loops over rows outside those over columns, but for SIMD lanes. `terms` is one of the latter."""

    def __init__(self, formulas: Formulas, nest: Nest, terms: Axis) -> None:
        self.formulas, self.nest, self.terms = formulas, nest, terms
        self.passes = RowPasses(formulas)
        along_row = nest.descendants(formulas.columns) - set(nest.bound_to(*BLOCKS))
        self.row_nest = nest.without(along_row)
        self.position = min(map(nest.axes.index, along_row))
        self._kept: dict[Scalar, Scalar] = {}

    def reducing(self, *, keep_work: bool = False, stores: Sequence[Store] = ()) -> list[Stage]:
        """All but the last pass. If `keep_work`, costly values are kept for later passes. The first makes `stores`."""
        passes = self.passes
        stages: list[Stage] = []
        work = passes.repeated_work() if keep_work else []
        for number in range(passes.reducing + 1):
            stages += self._keep([x for x in passes.row_values if passes.first[x] == number], self.row_nest)
            stages += self._keep([x for x in work if passes.first[x] == number], self.nest)
            if totals := self.rewritten(passes.totals(number)):
                early = self.rewritten(stores if number == 0 else ())
                stages += in_levels(totals, self.nest, self.formulas.columns, self.terms, early)
        if passes.row_stores:
            whole_rows = self.nest.without(self.nest.descendants(self.formulas.columns))
            stages.append(Stage(self.row_nest if passes.reducing else whole_rows, self.rewritten(passes.row_stores)))
        return stages

    def stages(self, *, keep_work: bool = False) -> list[Stage]:
        stages = self.reducing(keep_work=keep_work, stores=self.passes.early_stores)
        if self.passes.element_stores and not self.passes.early_stores:
            stages.append(Stage(self.nest, self.rewritten(self.passes.element_stores)))
        return stages

    def rewritten(self, computes: Iterable[Kind]) -> tuple[Kind, ...]:
        rewrite = Rewriter(self._kept)
        return tuple(compute.map(rewrite) for compute in computes)

    def _keep(self, values: Sequence[Scalar], nest: Nest) -> Iterator[Stage]:
        if values:
            defines = [Define(Buffer(f"kept{len(self._kept) + n}", x.dtype), x) for n, x in enumerate(values)]
            stage = Stage(nest, self.rewritten(defines), position=self.position, max_buffer_bytes=SCRATCH_BYTES)
            self._kept.update({define.value: read(define.buffer) for define in defines})
            yield stage
