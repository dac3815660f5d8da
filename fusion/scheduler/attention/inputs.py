"""Sorts the data that the scores' formulas load by how it varies over a tile, which decides where a kernel keeps it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from fusion.ir.attention import SUMMARY_TILE
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import TRUE, Scalar, find, find_outermost
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.attention.operands import matrix_view
from fusion.scheduler.attention.softmax import masked_score, score_gradients
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import TmaView

PREFETCHED_BYTES = 4
"""The most bytes for each score that are loaded into registers while the tensor cores multiply."""


@dataclass(frozen=True)
class ScoreInputs:
    """The largest subexpressions that load data, for a tile of `rows` by `columns`."""

    rows: Axis
    columns: Axis
    by_row: tuple[Scalar, ...]
    """Those that are the same along a row. A consumer computes them once, and keeps them in registers."""
    by_column: tuple[Scalar, ...]
    """Those that are the same down a column. A producer warp computes them into each stage."""
    by_score: tuple[Scalar, ...]
    """Loads with an element for each score, such as a bias's, that a consumer starts ahead of their use."""
    by_masked_score: tuple[Scalar, ...]
    """The same, for loads that only partial tiles make."""
    staged: Scalar | None
    """The first of all those that TMA could load."""

    @property
    def column_bytes(self) -> int:
        return sum(x.dtype.itemsize for x in self.by_column)

    @property
    def score_bytes(self) -> int:
        return sum(x.dtype.itemsize for x in (*self.by_score, *self.by_masked_score))


@functools.lru_cache(maxsize=256)
def score_inputs(formulas: AttentionFormulas, *, is_transposed: bool = False) -> ScoreInputs:
    """A tile's rows are its queries or, if it is transposed, its keys."""
    rows, columns = (formulas.key, formulas.query) if is_transposed else (formulas.query, formulas.key)
    in_full, in_partial = (_evaluated(formulas, is_partial=each) for each in (False, True))
    by_row = find_outermost([*in_full, *in_partial], lambda x: bool(_loads_without(columns, x)))

    def is_by_column(x: Scalar) -> bool:
        return any(columns.index.variables & each.variables for each in _loads_without(rows, x))

    by_column = find_outermost([*in_full, *in_partial], is_by_column)

    def loads(roots: list[Scalar]) -> list[Scalar]:
        hoisted = {*by_row, *by_column}
        found = find_outermost(roots, lambda x: x in hoisted or x.op == "load")
        return [x for x in found if x not in hoisted and not find("read", [x])]

    always, room, prefetched = loads(in_full), PREFETCHED_BYTES, []
    for x in dict.fromkeys([*always, *loads(in_partial)]):
        if x.dtype.itemsize <= room:
            room -= x.dtype.itemsize
            prefetched.append(x)
    by_score, by_masked_score = (tuple(x for x in prefetched if (x in always) == each) for each in (True, False))
    staged = next((x for x in prefetched if score_view(formulas, x)), None)
    return ScoreInputs(rows, columns, tuple(by_row), tuple(by_column), by_score, by_masked_score, staged)


def score_view(formulas: AttentionFormulas, x: Scalar) -> TmaView | None:
    """The view by which TMA makes a load with an element for each score, if it can."""
    f, (offset, guard) = formulas, x.args
    is_plain = guard is TRUE and not find("load", [offset])
    view = matrix_view(x.attr, offset, f.batch, f.head, f.query, f.key) if is_plain else None
    # One box holds all the queries of a tile, so they must lie in one page.
    return None if view and view.pages and view.pages.size < SUMMARY_TILE else view


def _evaluated(formulas: AttentionFormulas, *, is_partial: bool) -> list[Scalar]:
    """All the formulas that a kernel evaluates for each score."""
    if formulas.gradients is None:
        return [masked_score(formulas, is_partial=is_partial), formulas.keep]
    weight, d_product, captured = score_gradients(formulas, is_partial=is_partial)
    return [weight, d_product, *captured, *(each.offset for each in formulas.gradients.captured)]


def _loads_without(axis: Axis, x: Scalar) -> list[Scalar]:
    """The loads in a value that depends on neither the axis nor the kernel's registers. An index has none."""
    if x.variables & axis.index.variables or x.dtype is DataType.Index or find("read", [x]):
        return []
    return find("load", [x])
