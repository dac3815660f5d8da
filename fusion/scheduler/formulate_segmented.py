"""Writes a segment that has a `SegmentedReduce` as formulas whose rows differ in length.

There is a row for each result. Its columns are the elements of that result's span, and the work that follows the
reduction is the row's store.
"""

from __future__ import annotations

from fusion.ir.arithmetic import apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import dot, less, maximum, minimum, same_count
from fusion.ir.layout import Layouts
from fusion.ir.movement import Index
from fusion.ir.ops import REDUCTIONS
from fusion.ir.printer import format_type
from fusion.ir.scalar import TRUE, ZERO, Scalar, constant, find
from fusion.ir.tensor import Matmul, Reduce, Scan, SegmentedReduce, Tensor
from fusion.scheduler.domain import find_domain
from fusion.scheduler.formulas import Formulas, Interface, Span, Unfit
from fusion.scheduler.inline import Inliner
from fusion.scheduler.schedule.buffers import Buffer, load, read
from fusion.scheduler.schedule.computes import Accumulate, Combiner, Store
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Segment


def formulate_segmented(segment: Segment, layouts: Layouts, budget: float) -> tuple[Formulas, Interface]:
    """Raises `Unfit` unless all the reductions are over the same spans, and all the results have one size."""
    if any(isinstance(x, Reduce | Scan | Matmul) for x in segment.computed):
        raise Unfit("a segmented reduction shares a kernel only with elementwise work")
    if any(home in segment.reads for home in segment.in_place.values()):
        raise Unfit("an input is overwritten while other threads read it")
    return _Writer(segment, layouts, budget).write()


class _Writer:
    def __init__(self, segment: Segment, layouts: Layouts, budget: float) -> None:
        self.segment, self.domain = segment, find_domain(segment, layouts)
        self.interface = Interface()
        self.inliner = Inliner(self._leaf, self.interface.argument, budget)
        self.nodes = [x for x in segment.computed if isinstance(x, SegmentedReduce)]
        self.columns = Axis("column", self.nodes[0].source.shape[0])
        self.spans: set[Span] = set()
        self.reductions: list[Accumulate] = []

    def write(self) -> tuple[Formulas, Interface]:
        rows = self.domain.rows
        if not any(same_count(x.numel, rows.extent) for x in self.nodes):
            raise Unfit("the result of a segmented reduction would be computed several times, or only in part")
        stores = tuple(map(self._store, self.segment.writes))
        if len(self.spans) != 1:
            raise Unfit("its segmented reductions are over different spans")
        size = self.interface.size
        rows, columns = (Axis(axis.name, size(axis.extent)) for axis in (rows, self.columns))
        return Formulas(rows, columns, stores, tuple(self.reductions), span=self.spans.pop()).map(size), self.interface

    def _store(self, x: Tensor) -> Store:
        if x not in self.domain.index or not same_count(x.numel, self.domain.rows.extent):
            raise Unfit(f"the result {format_type(x)} does not map onto the loops of the others")
        index, layout = self.domain.index[x], self.segment.writes[x]
        value = self.inliner.element(x, index)
        return Store(
            self.interface.buffer("out", self.segment.in_place.get(x, x), layout), dot(index, layout.strides), value
        )

    def _leaf(self, x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        if (layout := self.segment.reads.get(x)) is not None:
            return load(self.interface.buffer("in", x, layout), dot(index, layout.strides), guard)
        if not isinstance(x, SegmentedReduce):
            return None
        if guard is not TRUE or find("load", index) or find("read", index):
            raise Unfit("the result of a segmented reduction is padded, gathered or reduced again")
        start, end = (self._bound(each, index[0]) for each in x.tensors[1:])
        span = Span(start, maximum(end - start, ZERO))
        inside = less(self.columns.index, span.length)
        term = self.inliner.element(x.source, (start + self.columns.index, *index[1:]), inside)
        if find("read", [term, *span]):
            raise Unfit("a segmented reduction needs the result of another")
        term = apply("where", inside, term, constant(REDUCTIONS[x.op].identity(x.dtype), x.dtype))
        total = Buffer(f"{x.op}{len(self.reductions)}", x.dtype)
        self.spans.add(span)
        self.reductions.append(Accumulate((total,), (term,), Combiner((x.op,))))
        return read(total)

    def _bound(self, bounds: Tensor, position: Scalar) -> Scalar:
        return maximum(
            minimum(cast(self.inliner.element(bounds, (position,)), DataType.Index), self.columns.extent), ZERO
        )
