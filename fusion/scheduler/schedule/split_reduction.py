"""Splits a reduction across thread blocks, whose partial results a later kernel combines from a workspace.

Partial results are combined in a fixed order, with no atomics, so the outcome is the same on every run.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, find_outermost
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load, read
from fusion.scheduler.schedule.carrying import carry_to_later_passes
from fusion.scheduler.schedule.computes import Accumulate, Store, expressions
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.schedule.row_passes import RowPasses


def through_workspace(
    reductions: Sequence[Accumulate], results: Axis, split: Scalar, splits: Scalar, *, splits_inner: bool = False
) -> tuple[tuple[Store, ...], Formulas]:
    """Stores that write the partial results of `reductions`, and the formulas of the kernel that combines them.

    The workspace has one element for each index of `results` in each of the `splits`, of which this thread's is
    `split`. With `splits_inner`, the partials of one result are adjacent. The caller adds the stores of the combining
    kernel.
    """
    reduced = Axis("part", splits)

    def offset(position: Scalar) -> Scalar:
        return results.index * splits + position if splits_inner else position * results.extent + results.index

    stores, combines = [], []
    for reduction in reductions:
        partials = []
        for buffer in reduction.buffers:
            workspace = Buffer(f"partial_{buffer.name}", buffer.dtype, GLOBAL, results.extent * splits)
            stores.append(Store(workspace, offset(split), read(buffer)))
            partials.append(load(workspace, offset(reduced.index)))
        combines.append(replace(reduction, values=tuple(partials)))
    return tuple(stores), Formulas(results, reduced, (), tuple(combines), combines_partials=True)


def spill_row_values(values: Iterable[Scalar], rows: Axis, stem: str) -> tuple[tuple[Store, ...], Rewriter]:
    """Stores that write per-row values to workspaces, and a rewrite with which a later kernel loads them."""
    stores = tuple(
        Store(Buffer(f"{stem}_row{number}", x.dtype, GLOBAL, rows.extent), rows.index, x)
        for number, x in enumerate(values)
    )
    return stores, Rewriter({store.value: load(store.buffer, store.offset) for store in stores})


def split_first_pass(formulas: Formulas, blocks: Axis, *, rows_inner: bool) -> tuple[Formulas, tuple[Formulas, ...]]:
    """Splits the first row pass across `blocks`. Returns the formulas of that kernel, and those of later ones.

    The second kernel combines the partial results. A third does the remaining row passes, if there are any.
    """
    passes = RowPasses(formulas)
    first = passes.reductions_in(0)
    partials, combine = through_workspace(
        first, formulas.rows, blocks.index, blocks.extent, splits_inner=not rows_inner
    )
    finished = tuple(store for store in passes.row_stores if passes.pass_of(store) <= 1)
    later = replace(
        formulas,
        row_reductions=tuple(reduction for reduction in formulas.row_reductions if reduction not in first),
        stores=tuple(store for store in formulas.stores if store not in (*finished, *passes.early_stores)),
    )

    def is_known(x: Scalar) -> bool:
        return passes.earliest[x] == 1 and not passes.per_element(x) and x.dtype is not DataType.Index

    spills, reload = spill_row_values(
        find_outermost(expressions(later.computes), is_known), formulas.rows, first[0].buffers[0].name
    )
    rest = [replace(combine, stores=finished + spills, batch_invariant=formulas.batch_invariant)]
    carried, later = carry_to_later_passes(first, later.map(reload), passes, rows_inner=rows_inner)
    if later.computes:
        rest.append(later)
    return Formulas(formulas.rows, formulas.columns, partials + passes.early_stores + carried, first), tuple(rest)
