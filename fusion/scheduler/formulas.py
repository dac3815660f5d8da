"""A segment as formulas over a domain of rows and columns: what is reduced, and what is stored where.

Formulas name their buffers and symbols in order of use, and so know nothing of the graph that they came from. Equal
segments have equal formulas, which makes formulas the key under which kernels are scheduled and compiled once.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusion.ir.arithmetic import Rewriter, cast
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import dot
from fusion.ir.layout import Layout
from fusion.ir.scalar import Scalar, find, node, symbol, variable
from fusion.ir.tensor import Input, Tensor
from fusion.scheduler.contraction import Contraction
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer
from fusion.scheduler.schedule.computes import Accumulate, Compute, Rewrite, Store, expressions
from fusion.scheduler.schedule.intrinsics import is_random
from fusion.scheduler.schedule.nest import Axis


@dataclass(frozen=True)
class Blockwise:
    """Reductions over each `rows` x `columns` block of the domain, such as the amax of block quantisation."""

    rows: int
    columns: int
    reductions: tuple[Accumulate, ...]
    stores: tuple[Store, ...]
    """The stores that write one element for each block, such as a scale."""

    @property
    def computes(self) -> tuple[Compute, ...]:
        return *self.reductions, *self.stores

    def map(self, rewrite: Rewrite) -> Blockwise:
        reductions = tuple(reduction.map(rewrite) for reduction in self.reductions)
        return replace(self, reductions=reductions, stores=tuple(store.map(rewrite) for store in self.stores))


class Span(NamedTuple):
    """Where a row starts in the first dim of a segmented reduction's source, and how many columns it has."""

    start: Scalar
    length: Scalar


class Unfit(Exception):
    """Raised with the reason why a segment cannot be written as formulas."""


@dataclass(frozen=True)
class Formulas:
    """All that a segment computes, as scalar expressions of the indices of `rows` and `columns`."""

    rows: Axis
    columns: Axis
    stores: tuple[Store, ...]
    row_reductions: tuple[Accumulate, ...] = ()
    """Reductions along `columns`, with one result for each row. Each may read the results of those before it."""
    column_reductions: tuple[Accumulate, ...] = ()
    """Reductions along `rows`, with one result for each column."""
    row_dims: tuple[Scalar, ...] = ()
    """The extents that `rows` flattens, outermost first. Only segments without reductions or scans have them."""
    combines_partials: bool = False
    """True for the second kernel of a split reduction or scan, which must not be split again."""
    joins_key_splits: bool = False
    """True for the small kernel after attention whose keys are split. The kernel after it need not wait to start."""
    blockwise: tuple[Blockwise, ...] = ()
    """The blockwise reductions of each block shape. They may read row reductions, and only stores may read them."""
    batch_invariant: bool = False
    """True if a row must be reduced in the same order wherever it is, and however many rows there are."""
    scans: tuple[Accumulate, ...] = ()
    """Inclusive scans along `columns`. Only stores may read them."""
    partials_scanned: bool = False
    """True for the last kernel of a split scan: a workspace then holds the prefix of each part of a row."""
    allows_strides: bool = False
    """True once it is settled that the transposed tensors which remain are accessed where they are."""
    contraction: Contraction | None = None
    span: Span | None = None
    """For a segmented reduction, the part of its source that each row covers. `columns` is then only an upper bound."""

    @property
    def computes(self) -> tuple[Compute, ...]:
        """Everything that the formulas compute, with producers before their readers."""
        blockwise = (compute for each in self.blockwise for compute in each.computes)
        return *self.scans, *self.row_reductions, *self.column_reductions, *blockwise, *self.stores

    @property
    def streams(self) -> bool:
        """True for a matmul that streams its weight, which makes its kernel a GEMV."""
        return self.contraction is not None and self.contraction.streams

    @property
    def written(self) -> list[Buffer]:
        """The buffer of every store, including those of the blockwise reductions."""
        return [compute.buffer for compute in self.computes if isinstance(compute, Store)]

    @functools.cached_property
    def loads(self) -> list[Scalar]:
        return find("load", expressions(self.computes))

    @functools.cached_property
    def may_split(self) -> bool:
        """Whether several blocks may share a row. They may not if one would overwrite a value that all of them read."""
        loaded = {x.attr for x in self.loads}
        per_row = (store for store in self.stores if self.columns.index not in store.offset.variables)
        shared = (store.buffer for store in per_row if not self.only_updates(store))
        return not self.combines_partials and loaded.isdisjoint(shared)

    def only_updates(self, store: Store) -> bool:
        """True for a row's total, as in `d += x.sum(0)`, if no thread but the one that stores it uses the old value."""
        if not self.row_reductions or self.scans or any(self.columns.index in x.offset.variables for x in self.stores):
            return False
        others = expressions(each for each in self.computes if each is not store)
        return all(x.attr != store.buffer for x in find("load", others))

    @property
    def scatters(self) -> bool:
        """Whether data decides where a store goes."""
        return bool(find("checked", (store.offset for store in self.stores)))

    @functools.cached_property
    def is_random(self) -> bool:
        return is_random(expressions(self.computes))

    def map(self, rewrite: Rewrite) -> Formulas:
        return replace(
            self,
            stores=tuple(store.map(rewrite) for store in self.stores),
            row_reductions=tuple(reduction.map(rewrite) for reduction in self.row_reductions),
            column_reductions=tuple(reduction.map(rewrite) for reduction in self.column_reductions),
            scans=tuple(scan.map(rewrite) for scan in self.scans),
            blockwise=tuple(each.map(rewrite) for each in self.blockwise),
            span=self.span and Span(*map(rewrite, self.span)),
        )


class Interface:
    """Maps the names in formulas back to the graph: each buffer to a tensor, and each symbol to a scalar."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.scalars: dict[Scalar, Scalar] = {}
        self.origins: list[int] = []
        """The numbers of the library calls that the segment's matmuls stand for."""
        self._buffers: dict[Tensor, Buffer] = {}
        self._symbols: dict[Scalar, Scalar] = {}
        self.size = Rewriter(rule=self._rename)
        """Rewrites an expression of the graph's sizes in terms of the formulas' symbols."""

    def buffer(self, prefix: str, x: Tensor, layout: Layout, *, atomic: str | None = None) -> Buffer:
        """The global buffer of `x`. A new one is named `prefix` and a number, as in `in0` or `out1`."""
        if x not in self._buffers:
            name = f"{prefix}{sum(name.startswith(prefix) for name in self.tensors)}"
            span = self.size(dot((extent - 1 for extent in x.shape), layout.strides) + 1)
            self.tensors[name] = x
            steady = isinstance(x, Input) and x.steady
            self._buffers[x] = Buffer(name, x.dtype, GLOBAL, span, layout.misalignment, atomic, steady=steady)
        return self._buffers[x]

    def sizes(self, evaluate: Evaluator) -> Evaluator:
        """The values of the formulas' sizes, given those of the graph's."""
        return Evaluator((name, evaluate(size)) for name, size in self.scalars.items() if name.dtype is DataType.Index)

    def argument(self, value: Scalar) -> Scalar:
        """A scalar operand as the kernel sees it. Unless it is a constant, the host computes it and passes it in."""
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
        # An expression may simplify to one of its arguments, which has its new name already.
        if x.op != "symbol" or x.dtype is not DataType.Index or x in self.scalars:
            return None
        renamed = node("symbol", (), x.dtype, x.attr._replace(name=f"n{sum(s.dtype is x.dtype for s in self.scalars)}"))
        self.scalars[renamed] = x
        return renamed
