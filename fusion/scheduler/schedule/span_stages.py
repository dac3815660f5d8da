"""Builds the stages of a segmented reduction, on a GPU or a CPU.

One thread loops over a span, for a *group* of adjacent results that share it. The loop's bound comes from memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, less, minimum
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index, find
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import Buffer, load, read
from fusion.scheduler.schedule.computes import Define, expressions
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType, Split
from fusion.scheduler.schedule.stages import Stage
from fusion.scheduler.segment import Rejection

_START, _LENGTH, _CHUNKS = (Buffer(name, DataType.Index) for name in ("start", "length", "chunks"))


def accept(formulas: Formulas) -> Rejection | None:
    return Rejection("it has no segmented reduction") if formulas.span is None else None


def in_groups(formulas: Formulas, size: Scalar) -> tuple[Formulas, Nest]:
    """The formulas over a nest of two loops: over groups of `size` results, and within a group."""
    group, member = Axis("group", formulas.rows.extent // size), Axis("member", size)
    known = dict.fromkeys(formulas.rows.index.variables, group.index * size + member.index)
    return formulas.map(Rewriter(known)), Nest.over(group, member)


def share_a_span(formulas: Formulas, size: Scalar) -> bool:
    """Whether the results come in groups of `size` that have the same span."""
    if formulas.rows.extent % size is not ZERO:
        return False
    grouped, nest = in_groups(formulas, size)
    return not any(nest.roots[1].index in x.variables for x in grouped.span or ())


def span_stages(formulas: Formulas, results: Nest, unroll: int) -> list[Stage]:
    """The stages for a nest over results whose last loop runs over lanes. A span is read in chunks of `unroll`."""
    assert formulas.span is not None
    (start, length), columns, lanes = formulas.span, formulas.columns, results.axes[-1]
    bounds = Define(_START, start), Define(_LENGTH, length), Define(_CHUNKS, ceil_divide(length, unroll))
    # The minimum changes no value. It tells how wide indices must be.
    known = {start: minimum(read(_START), columns.extent), length: read(_LENGTH)}
    known = {x: cached for x, cached in known.items() if find("load", [x])}
    if unroll == 1:
        known[less(columns.index, length)] = TRUE
    formulas = formulas.map(Rewriter(known))

    chunk, step = Axis("chunk", load(_CHUNKS, ZERO)), Axis("step", as_index(unroll))
    outer = len(results.loops) - 1
    nest = Nest((*results.roots, columns), (*results.loops, *Nest.over(columns).loops), results.transforms)
    nest = nest.transformed(Split(columns, chunk, step)).reorder([*range(outer), outer + 1, outer + 2, outer])
    nest = nest.bind(outer + 1, ParallelType.unroll)
    stages, numbers = [Stage(results.without([lanes]), bounds)], itertools.count()
    while unroll > 1 and (loads := list(_innermost_loads(formulas))):
        defines = tuple(Define(Buffer(f"chunk{next(numbers)}", x.dtype), x) for x in loads)
        for by_lane in (False, True):
            if chosen := tuple(x for x in defines if _varies(x.value, lanes, stages) is by_lane):
                stages.append(Stage(nest if by_lane else nest.without([lanes]), chosen, position=outer + 1))
        cached = Rewriter({define.value: read(define.buffer) for define in defines})
        formulas = replace(formulas, row_reductions=tuple(each.map(cached) for each in formulas.row_reductions))
    return [*stages, Stage(nest, formulas.row_reductions, frozenset((chunk, step))), Stage(results, formulas.stores)]


def _innermost_loads(formulas: Formulas) -> Iterator[Scalar]:
    """The loads of the reductions that wait for no other load. A thread starts them for a whole chunk at once."""
    return (x for x in find("load", expressions(formulas.row_reductions)) if not find("load", x.args))


def _varies(x: Scalar, lanes: Axis, stages: list[Stage]) -> bool:
    """Whether `x` differs from lane to lane, by itself or through what it reads from earlier stages."""
    by_lane = {
        each.buffer
        for stage in stages
        if lanes in stage.nest.axes
        for each in stage.computes
        if isinstance(each, Define)
    }
    return lanes.index in x.variables or any(each.attr in by_lane for each in find("read", [x]))
