"""Finds one iteration domain for a segment, and the index of each tensor at each point of that domain.

The domain has two axes, and comes from a reference tensor. If the segment reduces or scans, `columns` runs along the
reference's reduced or scanned dims, and `rows` along the rest. Otherwise `rows` runs over an output, and `columns` has
the extent 1. Each axis flattens its dims in memory order.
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
from fusion.ir.tensor import (
    Broadcast,
    Copy,
    Gather,
    Permute,
    Pointwise,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Search,
    Tensor,
    TupleScan,
)
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Segment

BlockShape: TypeAlias = tuple[int, int]
"""The rows and the columns in one block of a blockwise reduction."""


@dataclass(frozen=True)
class Domain:
    """The iteration domain of a segment."""

    rows: Axis
    columns: Axis
    row_dims: tuple[Scalar, ...]
    """The extents that `rows` flattens, outermost first."""
    index: dict[Tensor, Index]
    """The index of each tensor that maps one to one onto the domain, onto one of its axes, or onto its blocks."""
    blocks: dict[Tensor, BlockShape] = field(default_factory=dict)
    """The block shape of each tensor that has one element for each block of the domain."""

    def axes_of(self, x: Tensor) -> frozenset[Scalar]:
        """The index variables, of `rows` and of `columns`, that the index of `x` depends on."""
        return frozenset().union(*(position.variables for position in self.index[x]))


def find_domain(segment: Segment, layouts: Layouts) -> Domain:
    """Picks the reference (a scan, else a reduction's operand, else an output), and builds the domain from it."""
    scan = next((each for each in segment.computed if isinstance(each, Scan)), None)
    if scan is not None:
        return _domain_of(segment, layouts, scan, (scan.dim,), layouts.order(scan))
    reductions = [each for each in segment.computed if isinstance(each, Reduce)]
    if not reductions:
        first = next(iter(segment.writes))
        if isinstance(first, Scatter):  # It loops over its index.
            looped = {first.tensors[1]: layouts[first.tensors[1]]}
            return _domain_of(Segment(looped, looped), layouts, first.tensors[1], (), layouts.update_order(first))
        # Of a result and its transposed copy, the copy is the reference: the transpose scheduler stages only loads.
        written = next((x for x in segment.writes if x.numel is first.numel and _reorders(x, layouts)), first)
        home, _ = segment.home(written)
        order = layouts.order(home if home.shape == written.shape else written)
        return _domain_of(segment, layouts, written, (), order)
    chosen = next((each for each in reductions if _reduces_innermost(each, layouts)), reductions[0])
    return _domain_of(segment, layouts, chosen.source, chosen.dims, layouts.order(chosen.source))


def find_blockwise_domain(segment: Segment, layouts: Layouts) -> Domain | None:
    """The matrix that the segment's reductions cut into blocks, or None unless all reduce constant extents."""
    reductions = [each for each in segment.computed if isinstance(each, Reduce)]
    if not reductions or not all(x.source.shape[dim].is_constant for x in reductions for dim in x.dims):
        return None
    first, order = reductions[0], layouts.order(reductions[0].source)
    columns = order[-2:] if _reduces_innermost(first, layouts) else order[-1:]
    if len(order) <= 2 or all(first.source.shape[dim] is ONE for dim in columns):
        return None
    return _domain_of(segment, layouts, first.source, columns, order, blockwise=True)


def _domain_of(
    segment: Segment,
    layouts: Layouts,
    reference: Tensor,
    columns: Sequence[int],
    order: Sequence[int],
    *,
    blockwise: bool = False,
) -> Domain:
    """The domain whose columns are the dims `columns` of `reference`. `order` lists its dims, outermost first."""
    row_dims, column_dims = ([dim for dim in order if (dim in columns) is wanted] for wanted in (False, True))
    row_extents = tuple(reference.shape[dim] for dim in row_dims if reference.shape[dim] is not ONE)
    row = Axis("row", product(row_extents))
    column = Axis("column", product(reference.shape[dim] for dim in column_dims))
    domain = Domain(row, column, row_extents, {})
    index = _unflatten_over(
        row, reference, row_dims, _unflatten_over(column, reference, column_dims, (ZERO,) * reference.rank)
    )
    _Propagation(segment, layouts, domain, blockwise).run(reference, index)
    return domain


def _reorders(x: Tensor, layouts: Layouts) -> bool:
    return isinstance(x, Copy) and layouts.order(x) != layouts.order(x.source)


def _reduces_innermost(x: Reduce, layouts: Layouts) -> bool:
    return any(dim in x.dims for dim in [dim for dim in layouts.order(x.source) if x.source.shape[dim] is not ONE][-1:])


def _unflatten_over(axis: Axis, x: Tensor, dims: Sequence[int], index: Index) -> Index:
    """`index`, with its entries for `dims` replaced by the index of `axis`, unflattened over those dims of `x`."""
    parts = dict(zip(dims, unflatten(axis.index, [x.shape[dim] for dim in dims]), strict=True))
    return tuple(parts.get(dim, position) for dim, position in enumerate(index))


class _Propagation:
    """Propagates the reference's index along the edges of a segment, to producers and to consumers.

    An op that neither adds nor drops elements gives an exact index. One that adds elements needs a guess at how its new
    dims map to the unused axis, so guesses are followed last. Every guess is one to one. A poor guess only means that a
    reduction's result is read at another point than its own, and `formulate` then refuses the segment.
    """

    def __init__(self, segment: Segment, layouts: Layouts, domain: Domain, blockwise: bool) -> None:
        self.segment, self.layouts, self.domain = segment, layouts, domain
        self.blockwise = blockwise
        """True if a reduction over a whole axis counts as blockwise, with one block along that axis."""
        self.follows_flips = any(isinstance(each, TupleScan) for each in segment.computed)
        """True if a gather is guessed to be a flip, as is the one that ends a reversed scan over tuples."""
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
        """If `x` has one element for each block of some reduction, records the block shape and returns True."""
        rows, columns = self.domain.rows, self.domain.columns
        shapes = list(self.domain.blocks.values())
        if isinstance(x, Reduce) and x not in self.segment.reads and x.source in self.domain.index:
            reduced = [self.domain.index[x.source][dim] for dim in x.dims]
            moduli = {
                each.args[0]: each.args[1].value for each in reduced if each.op == "%" and each.args[1].is_constant
            }
            if self.blockwise:
                moduli |= {each: each.args[0].value for each in reduced if each.op == "variable"}
            shapes = [(moduli.get(rows.index, 1), moduli.get(columns.index, 1))]
        for block_rows, block_columns in dict.fromkeys(shapes):
            one_each = same_count(x.numel * (block_rows * block_columns), rows.extent * columns.extent)
            if one_each and self._is_constant_in_blocks(index, block_rows, block_columns):
                self.domain.blocks[x] = block_rows, block_columns
                return True
        return False

    def _is_constant_in_blocks(self, index: Index, block_rows: int, block_columns: int) -> bool:
        """True if `index` is the same at all points of each block of this shape."""
        sides = [
            (axis, side)
            for axis, side in ((self.domain.rows, block_rows), (self.domain.columns, block_columns))
            if side > 1
        ]
        inside = {axis: variable(f"{axis.name}.inside", side) for axis, side in sides}
        split = Rewriter(
            {axis.index: variable(axis.name, axis.extent // side) * side + inside[axis] for axis, side in sides}
        )
        return bool(sides) and not any(split(position).variables.intersection(inside.values()) for position in index)

    def _exact_neighbours(self, x: Tensor, index: Index) -> Iterator[tuple[Tensor, Index]]:
        if x not in self.segment.reads:
            if isinstance(x, Pointwise | Copy | Scan):
                yield from ((operand, index) for operand in x.tensors)
            elif isinstance(x, Search):
                yield x.tensors[1], index
            elif isinstance(x, Broadcast | Permute | Reshape):
                yield x.source, source_index(x, index)
        for user in self.users[x]:
            match user:
                case Pointwise() | Copy() | Scan():
                    yield user, index
                case Search() if x is user.tensors[1]:
                    yield user, index
                case Permute():
                    yield user, tuple(index[dim] for dim in user.dims)
                case Reshape() | Broadcast() if isinstance(user, Reshape) or not stretches(user):
                    yield user, reshape_index(index, x.shape, user.shape)
                case Reduce():
                    yield user, tuple(position for dim, position in enumerate(index) if dim not in user.dims)

    def _guessed_neighbours(self, x: Tensor, index: Index) -> Iterator[tuple[Tensor, Index]]:
        if isinstance(x, Reduce) and x not in self.segment.reads:
            remaining = [dim for dim in range(x.source.rank) if dim not in x.dims]
            yield from self._guess_index(x, x.source, dict(zip(remaining, index, strict=True)))
        for user in self.users[x]:
            if isinstance(user, Broadcast):
                places = zip(user.dims, index, x.shape, strict=True)
                yield from self._guess_index(
                    x, user, {dim: position for dim, position, extent in places if extent is not ONE}
                )
            elif self.follows_flips and isinstance(user, Gather) and user.source is x and user.shape == x.shape:
                yield user, tuple(x.shape[dim] - 1 - at if dim == user.dim else at for dim, at in enumerate(index))

    def _guess_index(self, small: Tensor, large: Tensor, given: dict[int, Scalar]) -> Iterator[tuple[Tensor, Index]]:
        """Guesses the index of `large`: the axis that `small` does not use runs over the dims not `given`."""
        new = [dim for dim in self.layouts.order(large) if dim not in given]
        added = product(large.shape[dim] for dim in new)
        for axis in (self.domain.columns, self.domain.rows):
            if axis.index not in self.domain.axes_of(small) and same_count(axis.extent, added):
                yield large, _unflatten_over(axis, large, new, tuple(given.get(dim, ZERO) for dim in range(large.rank)))

    def _unreached(self) -> Iterator[tuple[Tensor, Index]]:
        """Indices for the outputs and reductions that no edge leads to, each in its own memory order."""
        rows, columns = self.domain.rows, self.domain.columns
        for x in self.segment.computed:
            if isinstance(x, Reduce) and same_count(x.numel, rows.extent):
                yield x, _unflatten_over(rows, x, self.layouts.order(x), (ZERO,) * x.rank)
        for x in self.segment.writes:
            for position, extent in (
                (rows.index, rows.extent),
                (rows.index * columns.extent + columns.index, rows.extent * columns.extent),
            ):
                if same_count(x.numel, extent):
                    order = self.layouts.order(x)
                    parts = unflatten(position, [x.shape[dim] for dim in order])
                    yield x, tuple(parts[order.index(dim)] for dim in range(x.rank))
