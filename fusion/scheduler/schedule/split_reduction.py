"""Shares a reduction among blocks that cannot exchange results, by way of a workspace and a later kernel.

Partial results are joined in a fixed order, so the outcome is the same on every run.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, find_outermost
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load, read
from fusion.scheduler.schedule.computes import Accumulate, Store, expressions
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.schedule.row_passes import RowPasses


def through_workspace(
    totals: Sequence[Accumulate], kept: Axis, part: Scalar, parts: Scalar, *, parts_inner: bool = False
) -> tuple[tuple[Store, ...], Formulas]:
    """Stores for the partial results of `totals` at index `part`, and formulas, without stores, that join them."""
    summed = Axis("part", parts)

    def offset(position: Scalar) -> Scalar:
        return kept.index * parts + position if parts_inner else position * kept.extent + kept.index

    stores, joins = [], []
    for total in totals:
        spaces = [Buffer(f"partial_{each.name}", each.dtype, GLOBAL, kept.extent * parts) for each in total.buffers]
        stores += [Store(space, offset(part), read(each)) for space, each in zip(spaces, total.buffers, strict=True)]
        joins.append(replace(total, values=tuple(load(space, offset(summed.index)) for space in spaces)))
    return tuple(stores), Formulas(kept, summed, (), tuple(joins), combines_partials=True)


def spill_row_values(values: Iterable[Scalar], rows: Axis, stem: str) -> tuple[tuple[Store, ...], Rewriter]:
    """Stores that put these values in workspaces, and a rewrite that loads them from there."""
    stores = tuple(
        Store(Buffer(f"{stem}_row{number}", x.dtype, GLOBAL, rows.extent), rows.index, x)
        for number, x in enumerate(values)
    )
    return stores, Rewriter({store.value: load(store.buffer, store.offset) for store in stores})


def split_first_pass(formulas: Formulas, blocks: Axis, *, rows_inner: bool) -> tuple[Formulas, tuple[Formulas, ...]]:
    """The formulas of a kernel whose `blocks` share the first pass over each row, and those of the kernels after it."""
    passes = RowPasses(formulas)
    first = passes.totals(0)
    partials, join = through_workspace(first, formulas.rows, blocks.index, blocks.extent, parts_inner=not rows_inner)
    finished = tuple(store for store in passes.row_stores if passes.of(store) <= 1)
    later = replace(
        formulas,
        row_reductions=tuple(total for total in formulas.row_reductions if total not in first),
        stores=tuple(store for store in formulas.stores if store not in (*finished, *passes.early_stores)),
    )

    def is_known(x: Scalar) -> bool:
        return passes.first[x] == 1 and not passes.per_element(x) and x.dtype is not DataType.Index

    spills, reload = spill_row_values(
        find_outermost(expressions(later.computes), is_known), formulas.rows, first[0].buffers[0].name
    )
    rest = [replace(join, stores=finished + spills, batch_invariant=formulas.batch_invariant)]
    if later.computes:
        rest.append(later.map(reload))
    return Formulas(formulas.rows, formulas.columns, partials + passes.early_stores, first), tuple(rest)
