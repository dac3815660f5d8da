"""Orders the work on a row into row passes, as in a "three-pass softmax": maximum, sum, and then the stores.

A row pass can start once the reductions that it reads have finished. The last one stores the elementwise results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, find_outermost, walk
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.computes import Accumulate, Compute, Store, expressions
from fusion.scheduler.schedule.intrinsics import TRAPPING_OPS


class RowPasses:
    """Assigns the reductions, stores and subexpressions of some formulas to row passes, which count from 0."""

    def __init__(self, formulas: Formulas) -> None:
        self.formulas = formulas
        self.earliest: dict[Scalar, int] = {}
        """The first row pass that could compute each subexpression."""
        self.from_memory: set[Scalar] = set()
        """The subexpressions that depend on a tensor or a reduction."""
        self._along_row: set[Scalar] = set()
        ready: dict[Buffer, int] = {}
        blockwise = (reduction for each in formulas.blockwise for reduction in each.reductions)
        varying = {buffer for reduction in (*formulas.scans, *blockwise) for buffer in reduction.buffers}
        for compute in formulas.computes:
            for x in walk(compute.expressions, self.earliest):
                args = () if x.op == "variable" else x.args
                self.earliest[x] = (
                    ready[x.attr] if x.op == "read" else max((self.earliest[arg] for arg in args), default=0)
                )
                if x.op in ("load", "read") or self.from_memory.intersection(args):
                    self.from_memory.add(x)
                if (
                    x is formulas.columns.index
                    or (x.op == "read" and x.attr in varying)
                    or self._along_row.intersection(args)
                ):
                    self._along_row.add(x)
            if isinstance(compute, Accumulate):
                ready.update(dict.fromkeys(compute.buffers, self.pass_of(compute) + 1))
        self.reduction_passes = 1 + max(map(self.pass_of, formulas.row_reductions), default=-1)
        """The number of row passes that reduce."""

    def pass_of(self, compute: Compute) -> int:
        """The first row pass in which all that `compute` reads is ready."""
        return max(self.earliest[x] for x in compute.expressions)

    def reductions_in(self, number: int) -> tuple[Accumulate, ...]:
        """The row reductions of one row pass."""
        return tuple(reduction for reduction in self.formulas.row_reductions if self.pass_of(reduction) == number)

    def per_element(self, x: Scalar) -> bool:
        """True if `x` varies along a row."""
        return x in self._along_row

    @functools.cached_property
    def element_stores(self) -> tuple[Store, ...]:
        """The stores that write every element of a row."""
        return tuple(store for store in self.formulas.stores if any(map(self.per_element, store.expressions)))

    @functools.cached_property
    def row_stores(self) -> tuple[Store, ...]:
        """The stores that write one element for each row, such as a mean."""
        return tuple(store for store in self.formulas.stores if store not in self.element_stores)

    @functools.cached_property
    def early_stores(self) -> tuple[Store, ...]:
        """The element stores, if none of them needs a reduction, so that a single row pass does everything."""
        is_single = self.reduction_passes == 1 and self.last_pass == self.element_stores
        return self.element_stores if is_single and not any(map(self.pass_of, self.element_stores)) else ()

    @property
    def last_pass(self) -> tuple[Compute, ...]:
        """The per-element work after the row reductions: other reductions, and the element stores."""
        blockwise = (compute for each in self.formulas.blockwise for compute in each.computes)
        return *self.formulas.column_reductions, *blockwise, *self.element_stores

    @functools.cached_property
    def row_values(self) -> list[Scalar]:
        """The values that are constant along a row, and worth computing once and as early as possible."""

        def is_row_value(x: Scalar) -> bool:
            return x in self.from_memory and not self.per_element(x) and x.dtype is not DataType.Index

        def is_direct_load(x: Scalar) -> bool:  # One whose address is itself loaded would hold up the row.
            return x.op == "load" and not self.from_memory.intersection(x.args)

        along = expressions([*self.formulas.row_reductions, *self.last_pass])
        early_loads = find_outermost(expressions(self.row_stores), is_direct_load)
        return [x for x in dict.fromkeys(find_outermost(along, is_row_value) + early_loads) if x.op != "read"]

    def element_loads(self, computes: Iterable[Compute], *, major: bool) -> list[Scalar]:
        """The loads that vary along a row and need no reduction. With `major`, only those that differ by row."""
        row = self.formulas.rows.index.variables if major else frozenset()

        def is_element_load(x: Scalar) -> bool:
            return x.op == "load" and self.earliest[x] == 0 and self.per_element(x) and row <= x.variables

        return find_outermost(expressions(computes), is_element_load)

    def shared_intermediates(self) -> list[Scalar]:
        """The largest costly per-element values that several row passes need, such as softmax's exponentials."""
        repeated = self._repeated(lambda x: True)
        return [x for x in repeated if self.per_element(x) and x.dtype is not DataType.Index and _is_costly(x)]

    def rounded_intermediates(self) -> list[Scalar]:
        """The largest narrow floats that several row passes compute, if keeping them takes no more registers."""
        values = self._repeated(lambda x: x.op != "load" and x.dtype.is_narrow and self.per_element(x))
        loads = self.element_loads([*self.formulas.row_reductions, *self.last_pass], major=True)

        def bytes_held(number: int) -> int:
            """What a thread keeps of each element once the row pass `number` is over."""
            held = {*loads, *(x for x in values if self.earliest[x] <= number)}
            later = (x for x in self.formulas.row_reductions if self.pass_of(x) > number)
            needed = find_outermost(expressions([*later, *self.last_pass]), held.__contains__)
            return sum(x.dtype.itemsize for x in needed)

        fits = max(map(bytes_held, range(self.reduction_passes))) <= sum(x.dtype.itemsize for x in loads)
        return values if fits else []

    def _repeated(self, wanted: Callable[[Scalar], bool]) -> list[Scalar]:
        """The largest wanted subexpressions that one row pass computes and a later one needs again."""
        seen: set[Scalar] = set()
        repeated: dict[Scalar, None] = {}
        for computes in (*map(self.reductions_in, range(self.reduction_passes)), self.last_pass):
            repeated.update(dict.fromkeys(find_outermost(expressions(computes), lambda x: x in seen and wanted(x))))
            seen.update(walk(expressions(computes)))
        return list(repeated)


_CHEAP = {"const", "symbol", "variable", "sum", "product", "//", "%", "negative", "all", "load", "read", "cast", "add"}
_CHEAP |= {"sub", "mul", "neg", "abs", "minimum", "maximum", "where", "eq", "ne", "lt", "le", "gt", "ge"}
_CHEAP |= set(TRAPPING_OPS)


def _is_costly(x: Scalar) -> bool:
    varying = (each for each in walk([x]) if each.variables == x.variables)
    return any(each.op not in _CHEAP and each.attr != "multiply_add" for each in varying)
