"""A segment as formulas over its domain: what is reduced, and what is stored where.

Formulas name their buffers and symbols in order of use, and so know nothing of the graph that they came from. Equal
segments have equal formulas, which makes them the key under which kernels are scheduled and compiled once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import dot, flatten
from fusion.ir.layout import Layout, Layouts
from fusion.ir.movement import Index
from fusion.ir.printer import format_type
from fusion.ir.scalar import TRUE, Scalar, find, node, symbol, variable
from fusion.ir.tensor import Reduce, Scatter, Tensor
from fusion.scheduler.domain import Domain, find_domain
from fusion.scheduler.inline import Inliner, TooLarge, replaced
from fusion.scheduler.nest import Axis
from fusion.scheduler.schedule import (
    GLOBAL,
    Accumulate,
    Buffer,
    Combiner,
    Compute,
    Rewrite,
    Store,
    buffers_in,
    checked,
    expressions,
    load,
    read,
)
from fusion.scheduler.segment import Rejection, Segment

RECOMPUTATION = 8
"""At how many different indices, on average, a segment may compute its values."""


@dataclass(frozen=True)
class Formulas:
    rows: Axis
    columns: Axis
    stores: tuple[Store, ...]
    row_totals: tuple[Accumulate, ...] = ()
    """Reductions along `columns`, one result a row. One may read those before it."""
    column_totals: tuple[Accumulate, ...] = ()
    """Reductions along `rows`, one result a column."""
    row_dims: tuple[Scalar, ...] = ()
    """The extents that `rows` flattens, where their order matters to a scheduler."""
    joins_parts: bool = False
    """Whether this is the second stage of a reduction, which is never split again."""

    @property
    def computes(self) -> tuple[Compute, ...]:
        return *self.row_totals, *self.column_totals, *self.stores

    @functools.cached_property
    def loads(self) -> list[Scalar]:
        return find("load", expressions(self.computes))

    def map(self, rewrite: Rewrite) -> Formulas:
        return replace(
            self,
            stores=tuple(store.map(rewrite) for store in self.stores),
            row_totals=tuple(total.map(rewrite) for total in self.row_totals),
            column_totals=tuple(total.map(rewrite) for total in self.column_totals),
        )


class Interface:
    """What the names in formulas stand for: a tensor for each buffer, and a graph's scalar for each symbol."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.scalars: dict[Scalar, Scalar] = {}
        self._buffers: dict[Tensor, Buffer] = {}
        self._symbols: dict[Scalar, Scalar] = {}
        self.size = Rewriter(rule=self._rename)
        """Renames the symbols in an expression of sizes."""

    def buffer(self, prefix: str, x: Tensor, layout: Layout) -> Buffer:
        if x not in self._buffers:
            name = f"{prefix}{sum(name.startswith(prefix) for name in self.tensors)}"
            span = self.size(dot((extent - 1 for extent in x.shape), layout.strides) + 1)
            self.tensors[name] = x
            self._buffers[x] = Buffer(name, x.dtype, GLOBAL, span, layout.misalignment)
        return self._buffers[x]

    def argument(self, value: Scalar) -> Scalar:
        """A scalar operand. Unless it is a constant, the host computes it and passes it in."""
        if value.is_constant:
            return value
        passed = cast(value, value.dtype.compute_type)
        if passed not in self._symbols:
            self._symbols[passed] = symbol(f"value{len(self._symbols)}", passed.dtype)
            self.scalars[self._symbols[passed]] = passed
        return cast(self._symbols[passed], value.dtype)

    def _rename(self, x: Scalar) -> Scalar | None:
        if x.op == "variable":
            return variable(x.name, self.size(x.args[0]))
        if x.op != "symbol" or x.dtype is not DataType.Index:
            return None
        renamed = node("symbol", (), x.dtype, x.attr._replace(name=f"n{sum(s.dtype is x.dtype for s in self.scalars)}"))
        self.scalars[renamed] = x
        return renamed


class _Unfit(Exception):
    pass


def formulate(segment: Segment, layouts: Layouts, *, thrifty: bool = False) -> tuple[Formulas, Interface] | Rejection:
    """If `thrifty`, it refuses to recompute much: the caller has smaller segments to fall back on."""
    try:
        return _Writer(segment, layouts, RECOMPUTATION * len(segment.nodes) + 256 if thrifty else math.inf).write()
    except _Unfit as unfit:
        return Rejection(str(unfit))
    except TooLarge:
        return Rejection("its values would be recomputed at too many different indices")


class _Writer:
    def __init__(self, segment: Segment, layouts: Layouts, budget: float) -> None:
        self.segment, self.layouts = segment, layouts
        self.interface = Interface()
        self.inliner = Inliner(self._leaf, self.interface.argument, budget)
        reductions = (each for each in segment.computed if isinstance(each, Reduce))
        self.totals = {x: Buffer(f"{x.op}{number}", x.dtype) for number, x in enumerate(reductions)}

    def write(self) -> tuple[Formulas, Interface]:
        written = next(iter(self.segment.writes))
        if isinstance(written, Scatter):
            self.domain = find_domain(
                Segment({written.tensors[1]: Layout(())}, {written.tensors[1]: Layout(())}), self.layouts
            )
            formulas = Formulas(self.domain.rows, self.domain.columns, (self._scatter(written),))
        else:
            self.domain = find_domain(self.segment, self.layouts)
            formulas = self._over(self.domain)
            self._check_in_place(formulas)
        size = self.interface.size
        rows, columns = (Axis(axis.name, size(axis.extent)) for axis in (formulas.rows, formulas.columns))
        formulas = replace(formulas.map(size), rows=rows, columns=columns, row_dims=tuple(map(size, formulas.row_dims)))
        return formulas, self.interface

    def _over(self, domain: Domain) -> Formulas:
        everywhere = domain.rows.index.variables | domain.columns.index.variables
        totals: dict[bool, list[Accumulate]] = {True: [], False: []}
        for x, buffer in self.totals.items():
            if x not in domain.index or x.source not in domain.index or domain.axes_of(x.source) != everywhere:
                raise _Unfit(f"the {x.op} of {format_type(x.source)} over dims {list(x.dims)} needs loops of its own")
            kept = [position for dim, position in enumerate(domain.index[x.source]) if dim not in x.dims]
            in_line = flatten(kept, x.shape) is flatten(domain.index[x], x.shape)
            if not in_line or domain.axes_of(x) not in (domain.rows.index.variables, domain.columns.index.variables):
                raise _Unfit(f"the {x.op} over dims {list(x.dims)} reduces neither the rows nor the columns")
            value = self.inliner.element(x.source, domain.index[x.source])
            totals[domain.columns.index not in domain.axes_of(x)].append(
                Accumulate((buffer,), (value,), Combiner((x.op,)))
            )
        crosswise = {total.buffers[0] for total in totals[False]}
        stores = tuple(self._stores(crosswise, everywhere))
        if crosswise.intersection(buffers_in(expressions([*totals[True], *totals[False]]))):
            raise _Unfit("a reduction needs the result of one in the other direction")
        row_dims = () if self.totals else domain.row_dims
        return Formulas(domain.rows, domain.columns, stores, tuple(totals[True]), tuple(totals[False]), row_dims)

    def _stores(self, crosswise: set[Buffer], everywhere: frozenset[Scalar]) -> Iterator[Store]:
        domain = self.domain
        for x, layout in self.segment.writes.items():
            if x not in domain.index:
                raise _Unfit(f"the result {format_type(x)} does not map onto the loops of the others")
            value = self.inliner.element(x, domain.index[x])
            fitting = (
                [domain.columns.index.variables]
                if crosswise.intersection(buffers_in([value]))
                else [everywhere, domain.rows.index.variables]
            )
            if domain.axes_of(x) not in fitting:
                raise _Unfit(f"the result {format_type(x)} is not computed once in the loops of the others")
            buffer = self.interface.buffer("out", self.segment.in_place.get(x, x), layout)
            yield Store(buffer, dot(domain.index[x], layout.strides), value)

    def _scatter(self, x: Scatter) -> Store:
        base, positions, updates = x.tensors
        index, layout = self.domain.index[positions], self.segment.writes[x]
        position = checked(cast(self.inliner.element(positions, index), DataType.Int), x.shape[x.dim], TRUE)
        offset = dot(replaced(index, x.dim, position), layout.strides)
        return Store(self.interface.buffer("out", base, layout), offset, self.inliner.element(updates, index))

    def _leaf(self, x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        if (layout := self.segment.reads.get(x)) is not None:
            return load(self.interface.buffer("in", x, layout), dot(index, layout.strides), guard)
        if not isinstance(x, Reduce):
            return None
        if x not in self.domain.index or flatten(index, x.shape) is not flatten(self.domain.index[x], x.shape):
            raise _Unfit(f"the {x.op} of one row is needed in another")
        return read(self.totals[x])

    def _check_in_place(self, formulas: Formulas) -> None:
        """A thread may overwrite an element only if no other thread reads it."""
        for store in formulas.stores:
            loads = [each for each in formulas.loads if each.attr == store.buffer]
            if any(each.args[0] is not store.offset for each in loads):
                raise _Unfit("an input is overwritten while other threads read it")
            if loads and (
                (self.totals and self.domain.columns.index not in store.offset.variables) or formulas.column_totals
            ):
                raise _Unfit("an input is overwritten by one of several threads that read it")
