"""Chooses between storing and recomputing what two kernels of a split reduction both need of each element.

The gradient that reaches a batch norm is an example. It may be the sum of two others under a mask, which the first
kernel reads to take its sums. If it stores that gradient, the last kernel reads one tensor in place of three.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import find_outermost, walk
from fusion.scheduler.access import major_accesses
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.blockwise import is_widened
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, buffers_in, load
from fusion.scheduler.schedule.computes import Accumulate, Store, expressions
from fusion.scheduler.schedule.row_passes import RowPasses

INSTRUCTIONS_PER_BYTE = 5
"""About as many instructions as a kernel can run for each byte that it moves, without falling behind memory."""


def carry_to_later_passes(
    first: Sequence[Accumulate], later: Formulas, passes: RowPasses, *, rows_inner: bool
) -> tuple[tuple[Store, ...], Formulas]:
    """The stores to add to the kernel that makes the `first` reductions, and the `later` formulas that load them."""
    stores: list[Store] = []
    for store in _candidates(first, later, passes, rows_inner=rows_inner):
        # In `later`, a load from a buffer that has been overwritten now means the new value.
        if any(each.buffer in buffers_in([store.value]) for each in stores):
            continue
        reloaded = load(store.buffer, store.offset)
        others = replace(later, stores=tuple(each for each in later.stores if each != store))
        # A store in place must not overwrite what a later pass still reads.
        needs_old_value = any(
            x.op == "load" and x.attr == store.buffer for x in walk(expressions(others.computes), {store.value})
        )
        rest = others.map(Rewriter({store.value: reloaded}))
        pays = reloaded in rest.loads and _bytes_worth(rest) + store.buffer.dtype.itemsize < _bytes_worth(later)
        if pays and not needs_old_value:
            stores.append(store)
            later = rest
    return tuple(stores), later


def _candidates(
    first: Sequence[Accumulate], later: Formulas, passes: RowPasses, *, rows_inner: bool
) -> Iterator[Store]:
    """The stores whose values the first pass computes anyway, and then a store to a workspace for each other value."""
    known = {x for x in walk(expressions(first)) if passes.per_element(x) and x.dtype is not DataType.Index}
    yield from (store for store in later.stores if store.value in known and store in passes.element_stores)
    outer, inner = (later.columns, later.rows) if rows_inner else (later.rows, later.columns)
    shared = (
        x.args[0] if is_widened(x) else x for x in find_outermost(expressions(later.computes), known.__contains__)
    )
    for number, x in enumerate(dict.fromkeys(shared)):
        workspace = Buffer(f"carried_{first[0].buffers[0].name}_{number}", x.dtype, GLOBAL, outer.extent * inner.extent)
        yield Store(workspace, outer.index * inner.extent + inner.index, x)


def _bytes_worth(formulas: Formulas) -> float:
    """The time that an element takes, as the bytes that it moves, or that could be moved while it is computed."""
    moved = sum({(x.buffer, x.writes): x.itemsize for x in major_accesses(formulas)}.values())
    passes = RowPasses(formulas)
    computed = (x for x in walk(expressions(formulas.computes)) if x.op != "load" and x.dtype is not DataType.Index)
    return max(moved, sum(map(passes.per_element, computed)) / INSTRUCTIONS_PER_BYTE)
