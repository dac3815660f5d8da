"""Finds one iteration domain for a segment, and the index at which each point of it touches each value.

The domain has two axes. `columns` runs over what a reference reduction or scan runs along, and `rows` over the rest;
without either, `rows` runs over an output and `columns` is trivial. Dims are flattened in memory order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fusion.ir.arithmetic import Rewriter
from fusion.ir.index import product, same_count, unflatten
from fusion.ir.layout import Layouts
from fusion.ir.movement import Index, reshape_index, source_index, stretches
from fusion.ir.scalar import ONE, ZERO, Scalar, variable
from fusion.ir.tensor import Broadcast, Copy, Permute, Pointwise, Reduce, Reshape, Scan, Scatter, Tensor
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Segment

BlockShape: TypeAlias = tuple[int, int]
"""How many rows and columns a block has."""


@dataclass(frozen=True)
class Domain:
    rows: Axis
    columns: Axis
    row_dims: tuple[Scalar, ...]
    """The extents that `rows` flattens, outermost first."""
    index: dict[Tensor, Index]
    """For each value that maps one to one onto the domain, onto one of its axes, or onto blocks of it, where."""
    blocks: dict[Tensor, BlockShape] = field(default_factory=dict)
    """The values that have one element for each block of the domain."""

    def axes_of(self, x: Tensor) -> frozenset[Scalar]:
        """The indices that a value's place in the domain depends on."""
        return frozenset().union(*(position.variables for position in self.index[x]))


def find_domain(segment: Segment, layouts: Layouts) -> Domain:
    scan = next((each for each in segment.computed if isinstance(each, Scan)), None)
    if scan is not None:
        return _around(segment, layouts, scan, (scan.dim,), layouts.order(scan))
    reductions = [each for each in segment.computed if isinstance(each, Reduce)]
    if not reductions:
        first = next(iter(segment.writes))
        if isinstance(first, Scatter):  # It loops over its index.
            looped = {first.tensors[1]: layouts[first.tensors[1]]}
            return _around(Segment(looped, looped), layouts, first.tensors[1], (), layouts.update_order(first))
        # Of a result and its transposed copy, the copy leads: it is the loads that a transpose can turn.
        written = next((x for x in segment.writes if x.numel is first.numel and _reorders(x, layouts)), first)
        return _around(segment, layouts, written, (), layouts.order(segment.in_place.get(written, written)))
    chosen = next((each for each in reductions if _reduces_innermost(each, layouts)), reductions[0])
    return _around(segment, layouts, chosen.source, chosen.dims, layouts.order(chosen.source))


def find_plane(segment: Segment, layouts: Layouts) -> Domain | None:
    """The matrix that the segment's reductions cut into blocks, if they all reduce constant extents."""
    reductions = [each for each in segment.computed if isinstance(each, Reduce)]
    if not reductions or not all(x.source.shape[dim].is_constant for x in reductions for dim in x.dims):
        return None
    first, order = reductions[0], layouts.order(reductions[0].source)
    columns = order[-2:] if _reduces_innermost(first, layouts) else order[-1:]
    if len(order) <= 2 or all(first.source.shape[dim] is ONE for dim in columns):
        return None
    return _around(segment, layouts, first.source, columns, order, tiled=True)


def _around(
    segment: Segment,
    layouts: Layouts,
    reference: Tensor,
    columns: Sequence[int],
    order: Sequence[int],
    *,
    tiled: bool = False,
) -> Domain:
    row_dims, column_dims = ([dim for dim in order if (dim in columns) is wanted] for wanted in (False, True))
    row_extents = tuple(reference.shape[dim] for dim in row_dims if reference.shape[dim] is not ONE)
    row = Axis("row", product(row_extents))
    column = Axis("column", product(reference.shape[dim] for dim in column_dims))
    domain = Domain(row, column, row_extents, {})
    index = _spread(row, reference, row_dims, _spread(column, reference, column_dims, (ZERO,) * reference.rank))
    _Propagation(segment, layouts, domain, tiled).run(reference, index)
    return domain


def _reorders(x: Tensor, layouts: Layouts) -> bool:
    return isinstance(x, Copy) and layouts.order(x) != layouts.order(x.source)


def _reduces_innermost(x: Reduce, layouts: Layouts) -> bool:
    return any(dim in x.dims for dim in [dim for dim in layouts.order(x.source) if x.source.shape[dim] is not ONE][-1:])


def _spread(axis: Axis, x: Tensor, dims: Sequence[int], index: Index) -> Index:
    """`index`, with `axis` unflattened over these dims of `x`."""
    parts = dict(zip(dims, unflatten(axis.index, [x.shape[dim] for dim in dims]), strict=True))
    return tuple(parts.get(dim, position) for dim, position in enumerate(index))


class _Propagation:
    """Carries the reference's index across the edges of a segment, in both directions.

    An edge that neither adds nor drops elements carries it exactly. One that adds elements needs a guess at how the new
    dims map to the free axis, and is taken last. Any guess is one to one; a poor one only means that a reduction is
    read away from its own point, which the caller notices.
    """

    def __init__(self, segment: Segment, layouts: Layouts, domain: Domain, tiled: bool) -> None:
        self.segment, self.layouts, self.domain = segment, layouts, domain
        self.tiled = tiled
        """Whether a reduction over a whole axis is one over blocks, of which that axis has just one."""
        self.users: dict[Tensor, list[Tensor]] = {each: [] for each in segment.nodes}
        for each in segment.computed:
            for operand in each.tensors:
                self.users[operand].append(each)

    def run(self, reference: Tensor, index: Index) -> None:
        known = self.domain.index
        exact: deque[tuple[Tensor, Index]] = deque([(reference, index)])
        guesses: deque[tuple[Tensor, Index]] = deque()
        unreached = self._unreached()
        while found := (exact.popleft() if exact else guesses.popleft() if guesses else next(unreached, None)):
            x, index = found
            if x not in known and (self._claim_blocks(x, index) or self._is_one_to_one(x, index)):
                known[x] = index
                exact.extend(self._exact_neighbours(x, index))
                guesses.extend(self._guessed_neighbours(x, index))

    def _is_one_to_one(self, x: Tensor, index: Index) -> bool:
        used = frozenset().union(*(position.variables for position in index))
        axes = (axis for axis in (self.domain.rows, self.domain.columns) if axis.index in used)
        return same_count(x.numel, product(axis.extent for axis in axes))

    def _claim_blocks(self, x: Tensor, index: Index) -> bool:
        """Whether `x` has one element for each block of a shape that a reduction has made."""
        rows, columns = self.domain.rows, self.domain.columns
        shapes = list(self.domain.blocks.values())
        if isinstance(x, Reduce) and x not in self.segment.reads and x.source in self.domain.index:
            reduced = [self.domain.index[x.source][dim] for dim in x.dims]
            moduli = {
                each.args[0]: each.args[1].value for each in reduced if each.op == "%" and each.args[1].is_constant
            }
            if self.tiled:
                moduli |= {each: each.args[0].value for each in reduced if each.op == "variable"}
            shapes = [(moduli.get(rows.index, 1), moduli.get(columns.index, 1))]
        for height, width in dict.fromkeys(shapes):
            one_each = same_count(x.numel * (height * width), rows.extent * columns.extent)
            if one_each and self._is_even_within(index, height, width):
                self.domain.blocks[x] = height, width
                return True
        return False

    def _is_even_within(self, index: Index, height: int, width: int) -> bool:
        sides = [(axis, side) for axis, side in ((self.domain.rows, height), (self.domain.columns, width)) if side > 1]
        inside = {axis: variable(f"{axis.name}.inside", side) for axis, side in sides}
        split = Rewriter(
            {axis.index: variable(axis.name, axis.extent // side) * side + inside[axis] for axis, side in sides}
        )
        return bool(sides) and not any(split(position).variables.intersection(inside.values()) for position in index)

    def _exact_neighbours(self, x: Tensor, index: Index) -> Iterator[tuple[Tensor, Index]]:
        if x not in self.segment.reads:
            if isinstance(x, Pointwise | Copy | Scan):
                yield from ((operand, index) for operand in x.tensors)
            elif isinstance(x, Broadcast | Permute | Reshape):
                yield x.source, source_index(x, index)
        for user in self.users[x]:
            match user:
                case Pointwise() | Copy() | Scan():
                    yield user, index
                case Permute():
                    yield user, tuple(index[dim] for dim in user.dims)
                case Reshape() | Broadcast() if isinstance(user, Reshape) or not stretches(user):
                    yield user, reshape_index(index, x.shape, user.shape)
                case Reduce():
                    yield user, tuple(position for dim, position in enumerate(index) if dim not in user.dims)

    def _guessed_neighbours(self, x: Tensor, index: Index) -> Iterator[tuple[Tensor, Index]]:
        if isinstance(x, Reduce) and x not in self.segment.reads:
            kept = [dim for dim in range(x.source.rank) if dim not in x.dims]
            yield from self._grown(x, x.source, dict(zip(kept, index, strict=True)))
        for user in self.users[x]:
            if isinstance(user, Broadcast):
                places = zip(user.dims, index, x.shape, strict=True)
                yield from self._grown(
                    x, user, {dim: position for dim, position, extent in places if extent is not ONE}
                )

    def _grown(self, small: Tensor, large: Tensor, given: dict[int, Scalar]) -> Iterator[tuple[Tensor, Index]]:
        """`large`, with the axis that `small` does not use spread over the dims that are not `given`."""
        new = [dim for dim in self.layouts.order(large) if dim not in given]
        added = product(large.shape[dim] for dim in new)
        for axis in (self.domain.columns, self.domain.rows):
            if axis.index not in self.domain.axes_of(small) and same_count(axis.extent, added):
                yield large, _spread(axis, large, new, tuple(given.get(dim, ZERO) for dim in range(large.rank)))

    def _unreached(self) -> Iterator[tuple[Tensor, Index]]:
        """Places the outputs and reductions that no edge leads to, in their own memory order."""
        rows, columns = self.domain.rows, self.domain.columns
        for x in self.segment.computed:
            if isinstance(x, Reduce) and same_count(x.numel, rows.extent):
                yield x, _spread(rows, x, self.layouts.order(x), (ZERO,) * x.rank)
        for x in self.segment.writes:
            for position, extent in (
                (rows.index, rows.extent),
                (rows.index * columns.extent + columns.index, rows.extent * columns.extent),
            ):
                if same_count(x.numel, extent):
                    order = self.layouts.order(x)
                    parts = unflatten(position, [x.shape[dim] for dim in order])
                    yield x, tuple(parts[order.index(dim)] for dim in range(x.rank))
