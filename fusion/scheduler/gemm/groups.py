"""Writes the groups of a matmul as formulas. A tile lies in one group, so the groups are the kernel's batch."""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.arithmetic import Rewriter, all_of, apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import less, maximum, minimum
from fusion.ir.movement import Index
from fusion.ir.scalar import FALSE, TRUE, ZERO, Scalar, constant, find
from fusion.ir.tensor import GroupedBy, Matmul, Membership, Tensor
from fusion.scheduler.contraction import Groups, span_along
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.inline import Inliner
from fusion.scheduler.schedule.buffers import Buffer, load, read
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Axis

INT = DataType.Int
MEMBER = read(Buffer("member", INT))
"""Stands for the `Membership` of a point's own row, until it is known which rows the kernel stores."""
_IS_MEMBER = apply("ge", MEMBER, constant(0, INT))


def count_groups(x: Matmul) -> Scalar:
    assert x.grouping is not None
    return x.matrices[1].shape[0] if x.grouping.by is GroupedBy.ROW_IDS else x.bounds[0].shape[0]


def is_own_membership(x: Tensor, index: Index, matmul: Matmul, own: Index) -> bool:
    """True if `x[index]` is the group of the very row that the element `matmul[own]` lies in."""
    by_rows = matmul.grouping is not None and matmul.grouping.by is GroupedBy.M
    return by_rows and isinstance(x, Membership) and x.tensors == matmul.bounds and index == own[:-1]


def with_groups(formulas: Formulas, x: Matmul, inliner: Inliner) -> Formulas:
    """Adds the groups of `x` to its formulas.

    With groups along M, rows in no group must still be stored, unless every store keeps their old contents. Each group
    then also stores the rows between its span and the next.
    """
    contraction, rows = formulas.contraction, formulas.rows
    assert contraction is not None and x.grouping is not None
    batch, groups = contraction.batch, Groups(x.grouping, share_rows=x.rank == 2)

    def span(group: Scalar, axis: Axis) -> tuple[Scalar, Scalar]:
        start, end = (cast(inliner.element(each, (group,)), DataType.Index) for each in x.bounds)
        start = minimum(maximum(start, ZERO), axis.extent)
        return start, minimum(maximum(end, start), axis.extent)

    group = cast(batch.index, INT)
    if x.grouping.by is GroupedBy.ROW_IDS:
        groups = replace(groups, row_group=inliner.element(x.bounds[0], (rows.index,)))
    elif x.grouping.by is GroupedBy.K:
        groups = replace(groups, span=span(batch.index, contraction.k))
    elif (skipping := formulas if x.grouping.exhaustive else _skipping_other_rows(formulas)) is not None:
        groups = replace(groups, span=(own := span(batch.index, rows)), stored_rows=own)
        formulas = skipping.map(Rewriter({MEMBER: group}))
    else:
        low, high = ZERO, rows.extent
        if groups.share_rows:
            following = span(minimum(batch.index + 1, batch.extent - 1), rows)[0]
            low = apply("where", less(0, batch.index), span(batch.index, rows)[0], low)
            high = apply("where", less(batch.index + 1, batch.extent), following, high)
        groups = replace(groups, span=span(batch.index, rows), stored_rows=(low, high))
        in_span = is_in_span(rows, rows.index)
        member = apply("where", in_span, group, constant(-1, INT))
        formulas = formulas.map(Rewriter({MEMBER: member, _IS_MEMBER: in_span}))
    return replace(formulas, contraction=replace(contraction, groups=groups))


def is_in_span(rows: Axis, row: Scalar) -> Scalar:
    start, end = span_along(rows)
    return all_of((less(start - 1, row), less(row, end)))


def padding_tile_stores(formulas: Formulas) -> tuple[Store, ...]:
    """The stores of a tile outside its group's span, if they are all segmented and then need no accumulator."""
    groups = formulas.contraction and formulas.contraction.groups
    if not groups or not groups.writes_padding_rows or formulas.stores:
        return ()
    outside = Rewriter({is_in_span(formulas.rows, formulas.rows.index): FALSE})
    stores = tuple(store.map(outside) for each in formulas.blockwise for store in each.stores)
    return () if find("read", [store.value for store in stores]) else stores


def _skipping_other_rows(formulas: Formulas) -> Formulas | None:
    """The formulas for the rows that are in a group, if every store leaves the other rows as they are."""
    stores = [each for each in formulas.computes if isinstance(each, Store)]
    unchanged = (load(store.buffer, store.offset) for store in stores)
    if any(x.value.op != "where" or x.value.args[::2] != (_IS_MEMBER, old) for x, old in zip(stores, unchanged)):
        return None
    return formulas.map(Rewriter({_IS_MEMBER: TRUE}))
