"""The matmuls of a segment, as formulas: their operands, scales and groups."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir.scalar import Scalar, find, variable
from fusion.ir.tensor import GroupedBy, Grouping
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.computes import Rewrite, Scalars
from fusion.scheduler.schedule.nest import Axis


@dataclass(frozen=True)
class Groups:
    """How the members of a contraction's batch cut its rows or its depth. The scalars are indices within range."""

    grouping: Grouping
    share_rows: bool
    """Whether the result has no batch dim."""
    owner: Scalar | None = None
    """The group of a row, if rows name theirs."""
    span: Scalars = ()
    """The start and the end of what a group multiplies. Stores know them as the variables `span_along` gives."""
    cover: Scalars = ()
    """Those of the rows that it stores. Outside its span, the sums are zero."""

    @property
    def expressions(self) -> Scalars:
        return (self.owner,) if self.owner else (*self.span, *self.cover)

    def map(self, rewrite: Rewrite) -> Groups:
        span, cover = (tuple(map(rewrite, each)) for each in (self.span, self.cover))
        return replace(self, owner=self.owner and rewrite(self.owner), span=span, cover=cover)


def span_along(axis: Axis) -> tuple[Scalar, Scalar]:
    return variable("start", axis.extent + 1), variable("end", axis.extent + 1)


@dataclass(frozen=True)
class Contraction:
    """Matrix products, whose `sums` the stores read. If there are two, they share their left or their right operand."""

    batch: Axis
    depth: Axis
    sums: tuple[Buffer, ...]
    left: Scalars
    """Loads, at a point of the batch, the rows and the depth."""
    right: Scalars
    left_scales: Scalars = ()
    """One load for each operand, or none."""
    right_scales: Scalars = ()
    block: int | None = None
    """The terms whose sum is scaled, if need be, and then added up in FP32. None leaves all to the tensor cores."""
    groups: Groups | None = None

    @property
    def grouped_by(self) -> GroupedBy | None:
        return self.groups.grouping.by if self.groups else None

    @property
    def loads(self) -> list[Scalar]:
        bounds = self.groups.expressions if self.groups else ()
        return find("load", (*self.left, *self.right, *self.left_scales, *self.right_scales, *bounds))

    def map(self, rewrite: Rewrite) -> Contraction:
        loads = (self.left, self.right, self.left_scales, self.right_scales)
        left, right, left_scales, right_scales = (tuple(map(rewrite, each)) for each in loads)
        groups = self.groups and self.groups.map(rewrite)
        return replace(self, left=left, right=right, left_scales=left_scales, right_scales=right_scales, groups=groups)
