"""Writes a segment as formulas, or says why its values do not fit one iteration domain."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from fusion.ir.arithmetic import cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import dot, flatten
from fusion.ir.layout import Layout, Layouts
from fusion.ir.movement import Index
from fusion.ir.ops import REDUCTIONS
from fusion.ir.printer import format_type, op_name
from fusion.ir.scalar import TRUE, Scalar, walk
from fusion.ir.tensor import Matmul, Reduce, Scan, Scatter, SegmentedReduce, Tensor, TupleScan
from fusion.scheduler.access import major_accesses
from fusion.scheduler.domain import BlockShape, Domain, find_blockwise_domain, find_domain
from fusion.scheduler.formulas import Blockwise, Formulas, Interface, Unfit
from fusion.scheduler.formulate_segmented import formulate_segmented
from fusion.scheduler.gemm.formulate import formulate_matmul
from fusion.scheduler.gpu.block_quantize import transposed_stores
from fusion.scheduler.inline import Inliner, TooLarge, replaced
from fusion.scheduler.schedule.buffers import Buffer, buffers_in, load, read
from fusion.scheduler.schedule.computes import Accumulate, Combiner, OrderedCombiner, Store, expressions
from fusion.scheduler.schedule.intrinsics import apply_with_fma, checked
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.segment import Rejection, Segment
from fusion.scheduler.short_rows import find_short_rows, reduced_indices, short_row_indices

BLOCK_SIDES = (1, 16, 32, 64, 128)
"""The numbers of rows and of columns that a block of a blockwise reduction may have."""
MAX_UNSPLIT_LENGTH = 8192
"""The longest row that is worth keeping in one block, so that a value of the row can be updated in place."""
RECOMPUTATION = 8
"""The most indices, on average, at which a segment may compute each of its values."""


def formulate(segment: Segment, layouts: Layouts, *, thrifty: bool = False) -> tuple[Formulas, Interface] | Rejection:
    """The formulas of a segment and what their names stand for, or the reason why there are none.

    With `thrifty`, it also refuses what would be slow: much recomputation, or a strided store. That is for a caller who
    has smaller segments to fall back on.
    """
    budget = RECOMPUTATION * len(segment.nodes) + 256 if thrifty else math.inf
    has_matmul = any(isinstance(x, Matmul) for x in segment.computed)
    scatters = [x for x in segment.computed if isinstance(x, Scatter)]
    if scatters and not has_matmul and (len(scatters) > 1 or list(segment.writes) != scatters):
        return Rejection("a scatter is the only result of its kernel")
    is_segmented = any(isinstance(x, SegmentedReduce) for x in segment.computed)
    if scatters and is_segmented:
        return Rejection("a scatter does not fuse with a segmented reduction")
    if (
        len(segment.writes) > 1
        and not (has_matmul or is_segmented)
        and (domain := find_blockwise_domain(segment, layouts)) is not None
        and domain.blocks
    ):
        with contextlib.suppress(Unfit, TooLarge):
            found = _Writer(segment, domain, budget).write()
            if _needs_blockwise_domain(found[0]):
                return found
    try:
        if is_segmented:
            return formulate_segmented(segment, layouts, budget)
        if has_matmul:
            return formulate_matmul(segment, budget)
        found = _Writer(segment, find_domain(segment, layouts), budget).write()
    except Unfit as unfit:
        return Rejection(str(unfit))
    except TooLarge:
        return Rejection("its values would be recomputed at too many different indices")
    if thrifty and _has_strided_store(found[0]):
        return Rejection("a transposed result would be stored one element at a time")
    return found


def _has_strided_store(formulas: Formulas) -> bool:
    """True if a kernel that reduces also stores an elementwise result along another axis than it loads along."""
    if not formulas.row_reductions or formulas.blockwise:
        return False
    accesses = major_accesses(formulas)
    loads = [x for x in accesses if not x.writes]
    axes = [axis for axis in (formulas.rows, formulas.columns) if any(x.is_contiguous_along(axis) for x in loads)]
    per_element = {store.buffer for store in RowPasses(formulas).element_stores}
    stores = (x for x in accesses if x.writes and x.buffer in per_element)
    return bool(axes) and not all(any(map(store.is_contiguous_along, axes)) for store in stores)


def _follows_all_reads(store: Store, formulas: Formulas) -> bool:
    """True if a row's value, such as a block's scale, is stored only once all the row's threads have its old value.

    That holds if each thread keeps the old value in a register, and has put it into a reduction that the store needs.
    """
    length = formulas.columns.extent
    if formulas.blockwise or formulas.scans or not (length.is_constant and length.value <= MAX_UNSPLIT_LENGTH):
        return False
    passes, needed = RowPasses(formulas), buffers_in([store.value])
    awaited = set(walk(expressions(each for each in formulas.row_reductions if each.buffers[0] in needed)))
    along = expressions([*formulas.row_reductions, *passes.last_pass])
    kept = [x for x in passes.row_values if x in awaited]
    loaded_again = (x.attr for x in walk(along, kept) if x.op == "load" and x not in kept)
    return store.buffer in buffers_in(kept) and store.buffer not in loaded_again


def _needs_blockwise_domain(formulas: Formulas) -> bool:
    """True if each block cannot simply be a row: the blocks differ in shape, or a result is transposed."""
    transposes = bool(transposed_stores(formulas))
    return not (formulas.row_reductions or formulas.column_reductions) and (len(formulas.blockwise) > 1 or transposes)


def _scan_buffers(scans: Iterable[Scan]) -> dict[Scan, tuple[Buffer, ...]]:
    """The buffers of each scan. The components of a scan over tuples share theirs, the last of which is its flag."""
    buffers: dict[Scan, tuple[Buffer, ...]] = {}
    shared: dict[object, tuple[Buffer, ...]] = {}
    for number, x in enumerate(scans):
        if isinstance(x, TupleScan):
            components = (Buffer(f"scan{number}_{n}", operand.dtype) for n, operand in enumerate(x.tensors))
            flag = Buffer(f"scan{number}_any", DataType.Bool)
            buffers[x] = shared.setdefault((x.operands, x.dim, x.combiner), (*components, flag))
        else:
            buffers[x] = (Buffer(f"cum{x.op}{number}", x.dtype),)
    return buffers


class _Writer:
    """Writes the formulas of one segment over a given domain. It raises `Unfit` if a value has no place there."""

    def __init__(self, segment: Segment, domain: Domain, budget: float) -> None:
        self.segment, self.domain = segment, domain
        self.interface = Interface()
        self.inliner = Inliner(self._leaf, self.interface.argument, budget)
        self.short_rows = find_short_rows(segment, domain)
        reductions = (each for each in segment.computed if isinstance(each, Reduce) and not self._is_unrolled(each))
        self.reductions = {x: Buffer(f"{x.op}{number}", x.dtype) for number, x in enumerate(reductions)}
        scans = (each for each in segment.computed if isinstance(each, Scan))
        self.scans = _scan_buffers(scans)
        self.rows, self.columns = domain.rows.index.variables, domain.columns.index.variables

    def write(self) -> tuple[Formulas, Interface]:
        written = next(iter(self.segment.writes))
        if isinstance(written, Scatter):
            formulas = self._scattering(written)
        else:
            formulas = self._formulas()
            self._check_in_place(formulas)
        size = self.interface.size
        rows, columns = (Axis(axis.name, size(axis.extent)) for axis in (formulas.rows, formulas.columns))
        formulas = replace(formulas.map(size), rows=rows, columns=columns, row_dims=tuple(map(size, formulas.row_dims)))
        return formulas, self.interface

    def _is_unrolled(self, x: Reduce) -> bool:
        return x.dims == (self.short_rows.get(x.source),)

    def _granularity(self, x: Tensor) -> BlockShape | frozenset[Scalar]:
        """What `x` has one element for: each block of some shape, or each value of a set of index variables."""
        return self.domain.blocks.get(x) or self.domain.axes_of(x)

    def _formulas(self) -> Formulas:
        scans = tuple(dict.fromkeys(map(self._scan, self.scans)))
        if set(itertools.chain(*self.scans.values())).intersection(buffers_in(expressions(scans))):
            raise Unfit("a scan needs the results of another")
        by_granularity: defaultdict[object, list[Accumulate]] = defaultdict(list)
        for reduction in self.reductions:
            accumulate = self._reduction(reduction)
            by_granularity[self._granularity(reduction)].append(accumulate)
        row_reductions, column_reductions = (tuple(by_granularity.pop(axis, ())) for axis in (self.rows, self.columns))
        block_reductions = list(itertools.chain(*by_granularity.values()))
        column_results = {each.buffers[0] for each in column_reductions}
        block_results = {each.buffers[0] for each in block_reductions}
        reduced = expressions([*row_reductions, *column_reductions, *block_reductions])
        if (column_results | block_results).intersection(buffers_in(reduced)):
            raise Unfit("a reduction needs the result of one over other elements")

        stores: defaultdict[object, list[Store]] = defaultdict(list)
        for x, layout in self.segment.writes.items():
            if x in self.short_rows and not column_reductions:
                indices = short_row_indices(x, self.short_rows[x], self.domain)
                stores[None] += (self._store(x, layout, index) for index in indices)
                continue
            if x not in self.domain.index:
                raise Unfit(f"the result {format_type(x)} does not map onto the loops of the others")
            store = self._store(x, layout, self.domain.index[x])
            reads_column_result = column_results.intersection(buffers_in([store.value]))
            allowed = [self.columns] if reads_column_result else [self.rows | self.columns, self.rows, *by_granularity]
            if self._granularity(x) not in allowed:
                raise Unfit(f"the result {format_type(x)} is not computed once in the loops of the others")
            stores[self.domain.blocks.get(x)].append(store)
        shapes = dict.fromkeys(self.domain.blocks[x] for x in self.reductions if x in self.domain.blocks)
        blocks = tuple(Blockwise(*shape, tuple(by_granularity[shape]), tuple(stores[shape])) for shape in shapes)
        if any(side not in BLOCK_SIDES for shape in shapes for side in shape):
            raise Unfit(f"it reduces blocks whose sides are not among {BLOCK_SIDES}")
        row_dims = () if self.reductions or scans else self.domain.row_dims
        formulas = Formulas(
            self.domain.rows,
            self.domain.columns,
            tuple(stores[None]),
            row_reductions,
            column_reductions,
            row_dims,
            blockwise=blocks,
            scans=scans,
        )
        if blocks and row_reductions and transposed_stores(formulas):
            raise Unfit("threads that hold whole rows would store a transposed result one element at a time")
        return formulas

    def _reduction(self, x: Reduce) -> Accumulate:
        domain = self.domain
        if (
            x not in domain.index
            or x.source not in domain.index
            or self._granularity(x.source) != self.rows | self.columns
        ):
            raise Unfit(f"the {x.op} of {format_type(x.source)} over dims {list(x.dims)} needs loops of its own")
        remaining = [position for dim, position in enumerate(domain.index[x.source]) if dim not in x.dims]
        is_own_index = flatten(remaining, x.shape) is flatten(domain.index[x], x.shape)
        if not is_own_index or not (x in domain.blocks or domain.axes_of(x) in (self.rows, self.columns)):
            raise Unfit(f"the {x.op} over dims {list(x.dims)} reduces neither the rows nor the columns")
        term = self.inliner.element(x.source, domain.index[x.source])
        return Accumulate((self.reductions[x],), (term,), Combiner((x.op,)))

    def _scan(self, x: Scan) -> Accumulate:
        if self.reductions:
            raise Unfit("a scan and a reduction do not share a kernel")
        index = self.domain.index.get(x, ())
        along = [(dim, position) for dim, position in enumerate(index) if position.variables & self.columns]
        if along != [(x.dim, self.domain.columns.index)] or self._granularity(x) != self.rows | self.columns:
            raise Unfit(f"the {op_name(x)} of {format_type(x.source)} along dim {x.dim} needs loops of its own")
        values = tuple(self.inliner.element(operand, index) for operand in x.tensors)
        if isinstance(x, TupleScan):
            return Accumulate(self.scans[x], (*values, TRUE), OrderedCombiner(x.combiner.ops, function=x.combiner))
        return Accumulate(self.scans[x], values, Combiner((x.op,)))

    def _store(self, x: Tensor, layout: Layout, index: Index) -> Store:
        value = self.inliner.element(x, index)
        buffer = self.interface.buffer("out", *self.segment.home(x))
        return Store(buffer, dot(index, layout.strides), value)

    def _scattering(self, x: Scatter) -> Formulas:
        """A scatter, after any reductions along the rows of its updates, such as the norm of a key before its cache."""
        domain, (base, positions, updates) = self.domain, x.tensors
        if not any(isinstance(each, Reduce | Scan) for each in self.segment.computed):
            return Formulas(domain.rows, domain.columns, (self._scatter(x, domain.index[positions]),))
        reductions = tuple(map(self._reduction, self.reductions))
        is_by_rows = not self.scans and all(self._granularity(each) == self.rows for each in self.reductions)
        fills = updates in domain.index and self._granularity(updates) == self.rows | self.columns
        if not (reductions and is_by_rows and fills and base in self.segment.reads):
            raise Unfit("a scatter fuses only with reductions along the rows of its updates")
        return Formulas(domain.rows, domain.columns, (self._scatter(x, domain.index[updates]),), reductions)

    def _scatter(self, x: Scatter, index: Index) -> Store:
        (base, positions, updates), layout = x.tensors, self.segment.writes[x]
        position = checked(cast(self.inliner.element(positions, index), DataType.Int), x.shape[x.dim], TRUE)
        offset = dot(replaced(index, x.dim, position), layout.strides)
        buffer = self.interface.buffer("out", base, layout, atomic=x.op)
        return Store(buffer, offset, self.inliner.element(updates, index))

    def _leaf(self, x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        """The elements that are not inlined: loads of the segment's inputs, and results of reductions and scans."""
        if (layout := self.segment.reads.get(x)) is not None:
            return load(self.interface.buffer("in", x, layout), dot(index, layout.strides), guard)
        if not isinstance(x, Reduce | Scan):
            return None
        if isinstance(x, Reduce) and self._is_unrolled(x):
            terms = (self.inliner.element(x.source, each, guard) for each in reduced_indices(x, index))
            return functools.reduce(functools.partial(apply_with_fma, REDUCTIONS[x.op].combine), terms)
        if x not in self.domain.index or flatten(index, x.shape) is not flatten(self.domain.index[x], x.shape):
            place = "row is needed in another" if isinstance(x, Reduce) else "element is needed at another"
            raise Unfit(f"the {op_name(x)} of one {place}")
        if isinstance(x, Reduce):
            return read(self.reductions[x])
        return read(self.scans[x][x.component if isinstance(x, TupleScan) else 0])

    def _check_in_place(self, formulas: Formulas) -> None:
        """A thread may overwrite an element only if no other thread reads it."""
        for store in (each for each in formulas.computes if isinstance(each, Store)):
            loads = [each for each in formulas.loads if each.attr == store.buffer]
            if any(each.args[0] is not store.offset for each in loads):
                raise Unfit("an input is overwritten while other threads read it")
            per_element = store in formulas.stores and self.columns <= store.offset.variables
            if formulas.column_reductions:  # At some sizes they get a kernel of their own, which reads the input again.
                is_safe = per_element and self.segment.is_tentative
            else:
                is_safe = (
                    per_element or not loads or formulas.only_updates(store) or _follows_all_reads(store, formulas)
                )
            if loads and not is_safe:
                raise Unfit("an input is overwritten by one of several threads that read it")
