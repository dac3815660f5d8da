"""The matmuls of a segment, as formulas: their operands, scales and groups."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from fusion.ir.scalar import Scalar, find, variable
from fusion.ir.tensor import GroupedBy, Grouping
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.computes import Accumulate, Rewrite, expressions
from fusion.scheduler.schedule.nest import Axis


@dataclass(frozen=True)
class Groups:
    """The groups of a grouped GEMM, such as the experts of a layer. Group `g` is member `g` of the kernel's batch.

    Either each row names its group (`row_group`), or each group has a span of M or of K. The expressions are functions
    of the batch's index, and are clamped to their axis.
    """

    grouping: Grouping
    share_rows: bool
    """True if all groups write into one matrix, so that the result has no batch dim."""
    row_group: Scalar | None = None
    """The group that a row names. A negative one marks a row of padding, in which the matmul's result is zero."""
    span: tuple[Scalar, ...] = ()
    """The start and the end of the rows, or of the part of K, that a group multiplies."""
    stored_rows: tuple[Scalar, ...] = ()
    """The start and the end of the rows that a group along M stores. Outside its span, the matmul's result is zero."""

    @property
    def writes_padding_rows(self) -> bool:
        return self.stored_rows not in ((), self.span)

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        return (self.row_group,) if self.row_group else (*self.span, *self.stored_rows)

    def map(self, rewrite: Rewrite) -> Groups:
        span, stored_rows = (tuple(map(rewrite, each)) for each in (self.span, self.stored_rows))
        return replace(self, row_group=self.row_group and rewrite(self.row_group), span=span, stored_rows=stored_rows)


def span_along(axis: Axis) -> tuple[Scalar, Scalar]:
    """The variables by which formulas refer to the current group's span. The tile scheduler binds them."""
    return variable("start", axis.extent + 1), variable("end", axis.extent + 1)


class Term(NamedTuple):
    """One product of a sum of products: its own K, and the loads of each distinct A and B."""

    k: Axis
    a: tuple[Scalar, ...]
    b: tuple[Scalar, ...]

    def map(self, rewrite: Rewrite) -> Term:
        return Term(Axis(self.k.name, rewrite(self.k.extent)), *(tuple(map(rewrite, x)) for x in (self.a, self.b)))


@dataclass(frozen=True)
class Contraction:
    """One matmul A x B, or two that share their A or their B, such as the gate and the value of SwiGLU."""

    batch: Axis
    k: Axis
    results: tuple[Buffer, ...]
    """The FP32 result of each matmul, which the epilogue's formulas `read`."""
    a: tuple[Scalar, ...]
    """The load of each distinct A, at a point of the batch, M and K. If it `streams`, the one A may be any formula."""
    b: tuple[Scalar, ...]
    """The load of each distinct B or, for a quantised weight, the formula that dequantises it."""
    a_scales: tuple[Scalar, ...] = ()
    """The load of each A's scale, if the matmuls have scales."""
    b_scales: tuple[Scalar, ...] = ()
    promotion_k: int | None = None
    """The length of K after which the tensor cores' partial sum is scaled and added up in FP32, if it is at all."""
    groups: Groups | None = None
    other_terms: tuple[Term, ...] = ()
    """For a sum of products, the terms that are added up before A x B, shortest first."""
    streams: bool = False
    """True for a matmul of few rows, which a GEMV kernel runs."""
    statistics: tuple[Accumulate, ...] = ()
    """Reductions along K for each row, such as a norm's. A may read them, and each may read those before it."""

    @property
    def grouped_by(self) -> GroupedBy | None:
        return self.groups.grouping.by if self.groups else None

    @property
    def dequantizes(self) -> bool:
        return self.b[0].op != "load"

    @property
    def loads(self) -> list[Scalar]:
        bounds = self.groups.expressions if self.groups else ()
        others = (x for term in self.other_terms for x in (*term.a, *term.b))
        reduced = expressions(self.statistics)
        return find("load", (*self.a, *self.b, *self.a_scales, *self.b_scales, *bounds, *others, *reduced))

    def map(self, rewrite: Rewrite) -> Contraction:
        a, b, a_scales, b_scales = (tuple(map(rewrite, x)) for x in (self.a, self.b, self.a_scales, self.b_scales))
        groups = self.groups and self.groups.map(rewrite)
        terms = tuple(term.map(rewrite) for term in self.other_terms)
        statistics = tuple(each.map(rewrite) for each in self.statistics)
        return replace(
            self,
            a=a,
            b=b,
            a_scales=a_scales,
            b_scales=b_scales,
            groups=groups,
            other_terms=terms,
            statistics=statistics,
        )
