"""Orders the work on a row into passes. A pass can start once the reductions that it reads have finished."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, find_outermost, walk
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.computes import Accumulate, Compute, Store, expressions
from fusion.scheduler.schedule.intrinsics import TRAPPING_OPS


class RowPasses:
    """For each subexpression of some formulas, the first pass that could compute it."""

    def __init__(self, formulas: Formulas) -> None:
        self.formulas = formulas
        self.first: dict[Scalar, int] = {}
        self.from_memory: set[Scalar] = set()
        """The subexpressions that depend on a tensor or a reduction."""
        self._along_row: set[Scalar] = set()
        ready: dict[Buffer, int] = {}
        by_block = (total for blocks in formulas.blockwise for total in blocks.reductions)
        varying = {buffer for total in (*formulas.scans, *by_block) for buffer in total.buffers}
        for compute in formulas.computes:
            for x in walk(compute.expressions, self.first):
                args = () if x.op == "variable" else x.args
                self.first[x] = ready[x.attr] if x.op == "read" else max((self.first[arg] for arg in args), default=0)
                if x.op in ("load", "read") or self.from_memory.intersection(args):
                    self.from_memory.add(x)
                if (
                    x is formulas.columns.index
                    or (x.op == "read" and x.attr in varying)
                    or self._along_row.intersection(args)
                ):
                    self._along_row.add(x)
            if isinstance(compute, Accumulate):
                ready.update(dict.fromkeys(compute.buffers, self.of(compute) + 1))
        self.reducing = 1 + max(map(self.of, formulas.row_reductions), default=-1)
        """How many passes reduce."""

    def of(self, compute: Compute) -> int:
        return max(self.first[x] for x in compute.expressions)

    def totals(self, number: int) -> tuple[Accumulate, ...]:
        return tuple(total for total in self.formulas.row_reductions if self.of(total) == number)

    def per_element(self, x: Scalar) -> bool:
        return x in self._along_row

    @functools.cached_property
    def element_stores(self) -> tuple[Store, ...]:
        return tuple(store for store in self.formulas.stores if any(map(self.per_element, store.expressions)))

    @functools.cached_property
    def row_stores(self) -> tuple[Store, ...]:
        return tuple(store for store in self.formulas.stores if store not in self.element_stores)

    @functools.cached_property
    def early_stores(self) -> tuple[Store, ...]:
        """All the element stores, if none waits for a reduction, and so one pass over a row can do everything."""
        is_single = self.reducing == 1 and self.last_pass == self.element_stores
        return self.element_stores if is_single and not any(map(self.of, self.element_stores)) else ()

    @property
    def last_pass(self) -> tuple[Compute, ...]:
        by_block = (compute for blocks in self.formulas.blockwise for compute in blocks.computes)
        return *self.formulas.column_reductions, *by_block, *self.element_stores

    @functools.cached_property
    def row_values(self) -> list[Scalar]:
        """What is the same along a row, and worth computing once, and as early as can be."""

        def is_row_value(x: Scalar) -> bool:
            return x in self.from_memory and not self.per_element(x) and x.dtype is not DataType.Index

        def is_direct_load(x: Scalar) -> bool:  # One whose address is itself loaded would hold up the row.
            return x.op == "load" and not self.from_memory.intersection(x.args)

        along = expressions([*self.formulas.row_reductions, *self.last_pass])
        early_loads = find_outermost(expressions(self.row_stores), is_direct_load)
        return [x for x in dict.fromkeys(find_outermost(along, is_row_value) + early_loads) if x.op != "read"]

    def element_loads(self, computes: Iterable[Compute], *, major: bool) -> list[Scalar]:
        """The loads that vary along a row and need no reduction. If `major`, not those that all rows share."""
        row = self.formulas.rows.index.variables if major else frozenset()

        def is_element_load(x: Scalar) -> bool:
            return x.op == "load" and self.first[x] == 0 and self.per_element(x) and row <= x.variables

        return find_outermost(expressions(computes), is_element_load)

    def repeated_work(self) -> list[Scalar]:
        """The largest values along a row that more than one pass computes, if they are costly."""
        seen: set[Scalar] = set()
        repeated: dict[Scalar, None] = {}
        for computes in (*map(self.totals, range(self.reducing)), self.last_pass):
            repeated.update(dict.fromkeys(find_outermost(expressions(computes), seen.__contains__)))
            seen.update(walk(expressions(computes)))
        return [x for x in repeated if self.per_element(x) and x.dtype is not DataType.Index and _is_costly(x)]


_CHEAP = {"const", "symbol", "variable", "sum", "product", "//", "%", "negative", "all", "load", "read", "cast", "add"}
_CHEAP |= {"sub", "mul", "neg", "abs", "minimum", "maximum", "where", "eq", "ne", "lt", "le", "gt", "ge"}
_CHEAP |= set(TRAPPING_OPS)


def _is_costly(x: Scalar) -> bool:
    varying = (each for each in walk([x]) if each.variables == x.variables)
    return any(each.op not in _CHEAP and each.attr != "multiply_add" for each in varying)
