"""A segment as formulas over its domain: what is reduced, and what is stored where.

Formulas name their buffers and symbols in order of use, and so know nothing of the graph that they came from. Equal
segments have equal formulas, which makes them the key under which kernels are scheduled and compiled once.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter, cast
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import dot
from fusion.ir.layout import Layout
from fusion.ir.scalar import Scalar, find, node, symbol, variable
from fusion.ir.tensor import Tensor
from fusion.scheduler.contraction import Contraction
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.schedule.stages import (
    GLOBAL,
    Accumulate,
    Buffer,
    Compute,
    Rewrite,
    Store,
    expressions,
    is_random,
)


@dataclass(frozen=True)
class Blocks:
    """Reductions over each block of some rows and columns, and the stores that have one element a block."""

    height: int
    width: int
    totals: tuple[Accumulate, ...]
    stores: tuple[Store, ...]

    @property
    def computes(self) -> tuple[Compute, ...]:
        return *self.totals, *self.stores

    def map(self, rewrite: Rewrite) -> Blocks:
        totals = tuple(total.map(rewrite) for total in self.totals)
        return replace(self, totals=totals, stores=tuple(store.map(rewrite) for store in self.stores))


class Unfit(Exception):
    """Why a segment cannot be written as formulas."""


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
    """Whether this is the second stage of a reduction or a scan, which is never split again."""
    blocks: tuple[Blocks, ...] = ()
    """They may read the rows' totals, and only stores read theirs."""
    batch_invariant: bool = False
    """Whether a row must be reduced in the same order wherever it is, and however many rows there are."""
    scans: tuple[Accumulate, ...] = ()
    """Running totals along `columns`, one result a point. Only stores read them."""
    parts_scanned: bool = False
    """Whether this is the last stage of a scan that blocks share, so that a workspace has what precedes each part."""
    contraction: Contraction | None = None

    @property
    def computes(self) -> tuple[Compute, ...]:
        by_block = (compute for blocks in self.blocks for compute in blocks.computes)
        return *self.scans, *self.row_totals, *self.column_totals, *by_block, *self.stores

    @functools.cached_property
    def loads(self) -> list[Scalar]:
        return find("load", expressions(self.computes))

    @functools.cached_property
    def is_random(self) -> bool:
        return is_random(expressions(self.computes))

    def map(self, rewrite: Rewrite) -> Formulas:
        return replace(
            self,
            stores=tuple(store.map(rewrite) for store in self.stores),
            row_totals=tuple(total.map(rewrite) for total in self.row_totals),
            column_totals=tuple(total.map(rewrite) for total in self.column_totals),
            scans=tuple(scan.map(rewrite) for scan in self.scans),
            blocks=tuple(each.map(rewrite) for each in self.blocks),
        )


class Interface:
    """What the names in formulas stand for: a tensor for each buffer, and a graph's scalar for each symbol."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.scalars: dict[Scalar, Scalar] = {}
        self.origins: list[int] = []
        """The numbers of the calls that its matrix products stand for."""
        self._buffers: dict[Tensor, Buffer] = {}
        self._symbols: dict[Scalar, Scalar] = {}
        self.size = Rewriter(rule=self._rename)
        """Renames the symbols in an expression of sizes."""

    def buffer(self, prefix: str, x: Tensor, layout: Layout, *, accumulates: bool = False) -> Buffer:
        if x not in self._buffers:
            name = f"{prefix}{sum(name.startswith(prefix) for name in self.tensors)}"
            span = self.size(dot((extent - 1 for extent in x.shape), layout.strides) + 1)
            self.tensors[name] = x
            self._buffers[x] = Buffer(name, x.dtype, GLOBAL, span, layout.misalignment, accumulates)
        return self._buffers[x]

    def sizes(self, evaluate: Evaluator) -> Evaluator:
        """The values of the formulas' sizes, given those of the graph's."""
        return Evaluator((name, evaluate(size)) for name, size in self.scalars.items() if name.dtype is DataType.Index)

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
        # An expression may simplify to one of its arguments, which has its new name already.
        if x.op != "symbol" or x.dtype is not DataType.Index or x in self.scalars:
            return None
        renamed = node("symbol", (), x.dtype, x.attr._replace(name=f"n{sum(s.dtype is x.dtype for s in self.scalars)}"))
        self.scalars[renamed] = x
        return renamed
