"""Writes a segment that has matmuls as formulas. Their domain is the matmuls' result: batch x M x N.

A gated pair, such as SwiGLU's gate and value, may be two matmuls, or two interleaved sets of columns of one. In the
second case the domain has the columns of one set, and each set becomes a matmul of its own. Either way, a thread ends
up with both elements of a pair in its registers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from fusion.ir.arithmetic import cast, substitute
from fusion.ir.dtypes import DataType
from fusion.ir.graph import topological
from fusion.ir.index import dot, flatten, product, unflatten, within
from fusion.ir.movement import Index, reshape_index, source_index, stretches
from fusion.ir.printer import format_type, op_name
from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar, constant
from fusion.ir.tensor import (
    Assert,
    Broadcast,
    Cat,
    Copy,
    Matmul,
    Membership,
    Permute,
    Pointwise,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Slice,
    Tensor,
)
from fusion.scheduler.contraction import Contraction, Term
from fusion.scheduler.formulas import Blockwise, Formulas, Interface, Unfit
from fusion.scheduler.gemm.config import MAX_TILE_N
from fusion.scheduler.gemm.dequantization import FLOAT8S
from fusion.scheduler.gemm.groups import MEMBER, count_groups, is_own_membership, with_groups
from fusion.scheduler.gemm.operands import matrix_element, operands_in_memory, view_element, weight_element
from fusion.scheduler.gemm.prologue import PrologueWriter
from fusion.scheduler.inline import Inliner, replaced
from fusion.scheduler.schedule.buffers import Buffer, buffers_in, load, read
from fusion.scheduler.schedule.computes import Accumulate, Combiner, Store
from fusion.scheduler.schedule.intrinsics import checked
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Segment

MAX_MATMULS = 2
PROMOTION_K = 128
"""Tensor cores add FP8 products at reduced precision, so their sum is promoted to FP32 after at most this many."""
BLOCK_WIDTHS = (8, 16, 32, 64, 128)
"""The numbers of adjacent columns that an epilogue can reduce."""
_OTHER_REDUCTION = "a GEMM kernel reduces only short blocks of its result's rows, its columns, and whole rows of A"
_UNFINISHED_SUM = "a sum down the columns of a matmul's result is not finished until all its tiles are"


def formulate_matmul(segment: Segment, budget: float) -> tuple[Formulas, Interface]:
    matmuls = [x for x in segment.computed if isinstance(x, Matmul)]
    if any(isinstance(x, Scan) for x in segment.computed):
        raise Unfit("a scan does not fuse with a matmul")
    # The bounds of groups are evaluated for real groups only, so they may carry checks.
    grouped = (x for x in segment.computed if isinstance(x, Matmul | Membership))
    epilogue = topological(segment.writes, leaves={*segment.reads, *grouped})
    if not matmuls[0].streams and any(isinstance(x, Assert) and x not in segment.reads for x in epilogue):
        raise Unfit("a check on data would see the padding of a matmul's tiles")
    if any(base not in segment.reads for x in matmuls for base in operands_in_memory(x)):
        raise Unfit("the operands of a matmul must be in memory")
    if len(matmuls) > MAX_MATMULS or len(set(map(_form, matmuls))) > 1:
        raise Unfit("only two matmuls of the same sizes share a kernel")
    try:
        return _Writer(segment, matmuls, None, budget).write()
    except Unfit:
        for period in _interleavings(segment, matmuls):
            try:
                return _Writer(segment, matmuls, period, budget).write()
            except Unfit:
                continue
        raise


def _form(x: Matmul) -> Hashable:
    """All that two matmuls must have in common to share a kernel."""
    return (
        x.shape,
        *(a.shape for a, _ in x.terms),
        *(each.dtype for each in x.matrices),
        x.block,
        x.fast,
        x.dequantizes,
        x.streams,
        x.grouping,
        x.bounds,
    )


def _length(k: Axis) -> float:
    return k.extent.value if k.extent.is_constant else math.inf


def _interleavings(segment: Segment, matmuls: Sequence[Matmul]) -> list[Scalar]:
    """The numbers of adjacent columns after which a lone matmul's columns may alternate between gate and value."""
    columns = matmuls[0].shape[-1]
    cut = (extent for x in segment.computed if isinstance(x, Slice) for extent in (*x.shape, ONE))
    fitting = (period for period in dict.fromkeys(cut) if columns // (2 * period) * (2 * period) is columns)
    return list(fitting) if len(matmuls) == 1 else []


class _Writer:
    """Writes the formulas. With a `period`, the matmul's columns alternate between two sets after that many."""

    def __init__(self, segment: Segment, matmuls: Sequence[Matmul], period: Scalar | None, budget: float) -> None:
        self.segment, self.interface, self.first = segment, Interface(), matmuls[0]
        self.inliner = Inliner(self._leaf, self.interface.argument, budget)
        self.interface.origins += (x.origin for x in matmuls if x.origin is not None)
        *batch, rows, columns = self.first.shape
        self.batch = Axis("batch", count_groups(self.first) if self.first.grouping else product(batch))
        self.rows, self.columns = Axis("row", rows), Axis("column", columns if period is None else columns // 2)
        ks = {number: Axis("k", a.shape[-1]) for number, (a, _) in enumerate(self.first.terms)}
        self.ks = dict(sorted(ks.items(), key=lambda item: _length(item[1])))
        """The K of each term of a sum of products, by the term's number, shortest first."""
        *_, self.k = self.ks.values()
        self.prologue = PrologueWriter(self.k, segment.reads, self._stored, self.interface.argument)
        in_prologue = set(topological((x.source for x in matmuls if x.streams), segment.reads))
        computed = [x for x in segment.computed if x not in in_prologue]
        self.points = product(batch) * rows * self.columns.extent
        column = self.columns.index
        sets = (
            [column]
            if period is None
            else [(column // period * 2 + second) * period + column % period for second in (0, 1)]
        )
        indices = [self._in_batch(self.first, self.rows.index, each) for each in sets]
        pairs = ((x, index) for x in matmuls for index in indices)
        self.results = {pair: Buffer(f"matmul{number}", pair[0].dtype) for number, pair in enumerate(pairs)}
        self.row_sums = {x: indices[0][:-1] for x in computed if self._sums_rows(x)}
        self.indices = self._propagate()
        reductions = [x for x in computed if isinstance(x, Reduce) and x not in self.row_sums]
        if self.first.streams and (reductions or self.row_sums):
            raise Unfit("a matmul that streams its weight does not reduce its result")
        self.column_sums = reductions if not self.row_sums and all(map(self._sums_columns, reductions)) else []
        self.reduced: dict[tuple[Reduce, Index], list[Index]] = {}
        """For each element of a reduction in the epilogue, the elements of its source that a point contributes."""
        for x in reductions:
            for index in self.indices.get(x.source, ()):
                self.reduced.setdefault((x, _kept(x, index)), []).append(index)
        self.width = 1 if self.column_sums else self._block_width(reductions)
        reduced = *self.row_sums.items(), *self.reduced
        self.totals = {
            pair: Buffer(f"{op_name(pair[0])}{number}", pair[0].dtype) for number, pair in enumerate(reduced)
        }

    def write(self) -> tuple[Formulas, Interface]:
        formulas = self._formulas()
        if self.first.grouping is not None:
            formulas = with_groups(formulas, self.first, self.inliner)
        contraction = formulas.contraction
        assert contraction is not None
        if not any(set(contraction.results).issubset(buffers_in(each.expressions)) for each in formulas.computes):
            raise Unfit("two matmuls share a kernel only if one result needs both")
        stores = [each for each in formulas.computes if isinstance(each, Store)]
        for store in stores:
            # Several threads compute each element of a block's or a row's store.
            pointwise = (x for x in formulas.stores if self.columns.index.variables <= x.offset.variables)
            own = {each.offset for each in pointwise if each.buffer == store.buffer}
            overwritten = (x for x in (*formulas.loads, *contraction.loads) if x.attr == store.buffer)
            if any(x.args[0] not in own or x in contraction.loads for x in overwritten):
                raise Unfit("an input is overwritten while other threads read it")
        size = self.interface.size
        batch, rows, columns, k = (
            Axis(axis.name, size(axis.extent)) for axis in (self.batch, self.rows, self.columns, self.k)
        )
        contraction = replace(contraction.map(size), batch=batch, k=k)
        return replace(formulas.map(size), rows=rows, columns=columns, contraction=contraction), self.interface

    def _formulas(self) -> Formulas:
        contraction = self._contraction()
        row_reductions = tuple(self._row_total(x, contraction) for x in self.row_sums if isinstance(x, Reduce))
        totals = tuple(self._total(x, own) for x, own in self.reduced)
        if self.column_sums:
            return self._with_column_sums(totals, contraction)
        stores: list[Store] = []
        by_block: list[Store] = []
        for x in self.segment.writes:
            if isinstance(x, Scatter):
                stores += self._scattered(x)
            elif totals and self._fills(x, self.width):
                by_block += self._stores(x)
            elif self._fills(x, 1) or (row_reductions and self._fills(x, self.columns.extent)):
                stores += self._stores(x)
            else:
                raise Unfit(f"the result {format_type(x)} does not map onto the tiles of the matmul")
        blockwise = (Blockwise(1, self.width, totals, tuple(by_block)),) if totals else ()
        return Formulas(
            self.rows, self.columns, tuple(stores), row_reductions, blockwise=blockwise, contraction=contraction
        )

    def _with_column_sums(self, sums: tuple[Accumulate, ...], contraction: Contraction) -> Formulas:
        """The sums are finished by a later kernel. So only what has one element for each column may read them."""
        totals, stores = set(self.totals.values()), []
        if any(totals.intersection(buffers_in(each.values)) for each in sums):
            raise Unfit(_UNFINISHED_SUM)
        for x in self.segment.writes:
            if not (self._fills(x, 1) or self._fills(x, self.rows.extent)):
                raise Unfit(f"the result {format_type(x)} does not map onto the tiles of the matmul")
            for store in self._stores(x):
                is_per_column = all(self.rows.index not in each.variables for each in store.expressions)
                needed = set(buffers_in(store.expressions))
                if is_per_column == totals.isdisjoint(needed) or (is_per_column and needed & {*contraction.results}):
                    raise Unfit(_UNFINISHED_SUM)
                stores.append(store)
        return Formulas(self.rows, self.columns, tuple(stores), column_reductions=sums, contraction=contraction)

    def _contraction(self) -> Contraction:
        first = self.first
        pairs = [(self._operands(x, 0, row), self._operands(x, 1, column)) for x, (*_, row, column) in self.results]
        sides = [list(side) for side in zip(*pairs, strict=True)]
        if (shared := next((side for side in sides if len(set(side)) == 1), None)) is None:
            raise Unfit("two matmuls share a kernel only if they share an operand")
        if first.streams and shared is not sides[0]:
            raise Unfit("two matmuls that stream their weights share a kernel only if they share their rows")
        del shared[1:]
        *others, last = (
            Term(k, *(tuple(each[number] for each in side) for side in sides))
            for number, k in enumerate(self.ks.values())
        )
        a_scales, b_scales = (tuple(scale for each in side for scale in each[len(self.ks) :]) for side in sides)
        is_promoted = first.block is not None or (first.source.dtype in FLOAT8S and not first.fast)
        promotion_k = min(first.block or PROMOTION_K, PROMOTION_K) if is_promoted else None
        results = tuple(self.results.values())
        contraction = Contraction(self.batch, self.k, results, last.a, last.b, a_scales, b_scales, promotion_k)
        statistics = self.prologue.statistics
        return replace(contraction, other_terms=tuple(others), streams=first.streams, statistics=statistics)

    def _in_batch(self, x: Tensor, row: Scalar, column: Scalar) -> Index:
        return *unflatten(self.batch.index, x.shape[:-2]), row, column

    def _operands(self, x: Matmul, side: int, position: Scalar) -> tuple[Scalar, ...]:
        """The loads of each term's left or right matrix at a row or a column, and then that of any scale."""

        def at(operand: Tensor, k: Scalar) -> Index:
            return self._in_batch(operand, k, position) if side else self._in_batch(operand, position, k)

        if side and (x.dequantizes or x.streams):
            weight, in_memory = x.matrices[side], list(operands_in_memory(x))
            return (weight_element(weight, at(weight, self.k.index), in_memory, self._stored, self.interface.argument),)
        if x.streams:
            return (self.prologue.element(x.source, at(x.source, self.k.index)),)
        matrices = ((x.terms[number][side], k) for number, k in self.ks.items())
        elements = tuple(matrix_element(matrix, at(matrix, k.index), self._stored) for matrix, k in matrices)
        if x.block is None:
            return elements
        return *elements, view_element(x.scales[side], at(x.scales[side], self.k.index // x.block), self._stored)

    def _stored(self, x: Tensor, index: Index, guard: Scalar = TRUE) -> Scalar:
        layout = self.segment.reads[x]
        return load(self.interface.buffer("in", x, layout), dot(index, layout.strides), guard)

    def _total(self, x: Reduce, own: Index) -> Accumulate:
        combiner = Combiner((op_name(x),))
        terms = ((self.inliner.element(x.source, index),) for index in self.reduced[x, own])
        return Accumulate((self.totals[x, own],), functools.reduce(combiner.combine, terms), combiner)

    def _row_total(self, x: Reduce, contraction: Contraction) -> Accumulate:
        """A sum along K of a function of A. That function must map 0 to 0, as TMA pads the last k-tile with zeros."""
        value, left = self.inliner.element(x.source, (*self.indices[x][0], self.k.index)), contraction.a[0]
        if len(contraction.a) > 1 or substitute(value, {left: constant(0, left.dtype)}) is not constant(0, x.dtype):
            raise Unfit(_OTHER_REDUCTION)
        return Accumulate((self.totals[x, self.indices[x][0]],), (value,), Combiner((x.op,)))

    def _sums_rows(self, x: Tensor) -> bool:
        """True if the mainloop can compute `x` from A. Each tile along N repeats that work, so N must be small."""
        if not isinstance(x, Reduce) or (x.op, x.dtype, x.dims) != ("sum", DataType.Float, (x.rank,)):
            return False
        columns, is_own = self.columns.extent, x.source.shape == self.first.source.shape and not self.first.grouping
        is_independent = not any(isinstance(each, Matmul) for each in topological([x], self.segment.reads))
        return is_own and is_independent and len(self.ks) == 1 and columns.is_constant and columns.value <= MAX_TILE_N

    def _sums_columns(self, x: Reduce) -> bool:
        """True if `x` adds up all the rows of a value that has the shape of one matrix's result."""
        row, column = self.rows.index.variables, self.columns.index.variables
        if (x.op, x.dtype) != ("sum", DataType.Float) or self.batch.extent is not ONE or self.first.grouping:
            return False
        is_split = all(
            position.variables <= (row if dim in x.dims else column)
            for index in self.indices.get(x.source, ())
            for dim, position in enumerate(index)
        )
        return bool(row and column) and is_split and self._fills(x.source, 1) and self._fills(x, self.rows.extent)

    def _block_width(self, reductions: Sequence[Reduce]) -> int:
        """The number of the domain's adjacent columns that each of the reductions covers. All must agree.

        A reduction may span both sets of columns, as the norm of a head does whose halves RoPE then pairs.
        """
        if not all(self._fills(x.source, 1) for x in reductions):
            raise Unfit(_OTHER_REDUCTION)
        widths = set()
        for (x, _), indices in self.reduced.items():
            extent = x.source.shape[-1]
            widths.add(width := extent.value // len(indices) if extent.is_constant else 0)
            if x.dims != (x.source.rank - 1,) or width not in BLOCK_WIDTHS or len(widths) > 1:
                raise Unfit(_OTHER_REDUCTION)
            places = {self.columns.index % width + start for start in range(0, extent.value, width)}
            if {index[-1] for index in indices} != places:
                raise Unfit(_OTHER_REDUCTION)
        return max(widths, default=1)

    def _fills(self, x: Tensor, width: Scalar | int) -> bool:
        """True if each of its indices reaches one distinct element of `x` for every `width` points of the domain."""
        return x.numel * width is self.points * len(self.indices.get(x, ()))

    def _stores(self, x: Tensor) -> Iterator[Store]:
        layout = self.segment.writes[x]
        for index in self.indices[x]:
            value = self.inliner.element(x, index)
            buffer = self.interface.buffer("out", *self.segment.home(x))
            yield Store(buffer, dot(index, layout.strides), value)

    def _scattered(self, x: Scatter) -> Iterator[Store]:
        """The stores that set the scatter's elements, in the memory of its source."""
        (source, positions, updates), layout = x.tensors, self.segment.writes[x]
        if source not in self.segment.reads or not self._fills(updates, 1):
            raise Unfit(f"the updates of the scatter {format_type(x)} do not map onto the result of the matmul")
        for index in self.indices[updates]:
            position = checked(cast(self.inliner.element(positions, index), DataType.Int), x.shape[x.dim], TRUE)
            value, offset = self.inliner.element(updates, index), dot(replaced(index, x.dim, position), layout.strides)
            yield Store(self.interface.buffer("out", source, layout), offset, value)

    def _leaf(self, x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        if x in self.segment.reads:
            return self._stored(x, index, guard)
        if is_own_membership(x, index, *next(iter(self.results))):
            return MEMBER
        if isinstance(x, Scatter):
            raise Unfit("a scatter must be finished before it is read")
        if not isinstance(x, Matmul | Reduce):
            return None
        for (source, own), buffer in (*self.results.items(), *self.totals.items()):
            if source is x and flatten(own, x.shape) is flatten(index, x.shape):
                return read(buffer)
        raise Unfit("an element of the matmul is needed in another place than its own")

    def _propagate(self) -> dict[Tensor, list[Index]]:
        """The indices at which a point of the domain touches each value that maps onto it one to one."""
        indices: dict[Tensor, list[Index]] = {}
        for x in self.segment.computed:
            own = [index for source, index in (*self.results, *self.row_sums.items()) if source is x]
            if found := own or [*dict.fromkeys(_carried(x, indices))]:
                indices[x] = found
        # What only meets the matmuls, such as a dropout mask, is computed where it is needed.
        for x in reversed(self.segment.computed):
            if isinstance(x, Pointwise | Copy | Reshape | Permute) and x in indices:
                for operand in (each for each in x.tensors if each not in indices):
                    moves = isinstance(x, Reshape | Permute)
                    indices[operand] = [source_index(x, index) if moves else index for index in indices[x]]
        return indices


def _kept(x: Reduce, index: Index) -> Index:
    """The element of a reduction into which this element of its source goes."""
    return tuple(position for dim, position in enumerate(index) if dim not in x.dims)


def _carried(x: Tensor, indices: dict[Tensor, list[Index]]) -> Iterator[Index]:
    """Where the elements of its operands at `indices` end up in `x`."""
    start = ZERO
    for operand in x.tensors:
        for index in indices.get(operand, ()):
            match x:
                case Pointwise() | Copy():
                    yield index
                case Permute():
                    yield tuple(index[dim] for dim in x.dims)
                case Reshape() | Broadcast() if isinstance(x, Reshape) or not stretches(x):
                    yield reshape_index(index, operand.shape, x.shape)
                case Reduce():
                    yield _kept(x, index)
                case Cat():
                    yield replaced(index, x.dim, index[x.dim] + start)
                case Slice():
                    inside = tuple(position - first for position, first in zip(index, x.scalars, strict=True))
                    if all(map(within, inside, x.shape)):
                        yield inside
        if isinstance(x, Cat):
            start += operand.shape[x.dim]
