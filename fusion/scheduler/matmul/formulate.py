"""Writes a segment that has matrix products as formulas. Its domain is the products' result.

A gated pair, such as SwiGLU's, may be two products or two sets of columns of one. The domain then has the columns of
one set, and each set becomes a product of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusion.ir.index import dot, flatten, product, unflatten, within
from fusion.ir.layout import Layout
from fusion.ir.movement import Index, reshape_index, source_index, stretches, view_base
from fusion.ir.printer import format_type
from fusion.ir.scalar import ONE, ZERO, Scalar
from fusion.ir.tensor import (
    Broadcast,
    Cat,
    Copy,
    Matmul,
    Permute,
    Pointwise,
    Reduce,
    Reshape,
    Scan,
    Slice,
    Tensor,
)
from fusion.scheduler.formulas import Contraction, Formulas, Interface, Unfit
from fusion.scheduler.inline import Inliner, replaced
from fusion.scheduler.nest import Axis
from fusion.scheduler.schedule import Buffer, Store, buffers_in, load, read
from fusion.scheduler.segment import Segment

MAX_PRODUCTS = 2


def formulate_matmul(segment: Segment, budget: float) -> tuple[Formulas, Interface]:
    products = [x for x in segment.computed if isinstance(x, Matmul)]
    if any(isinstance(x, Reduce | Scan) for x in segment.computed):
        raise Unfit("a reduction does not fuse with a matrix product")
    if any(view_base(operand) not in segment.reads for x in products for operand in x.tensors):
        raise Unfit("the operands of a matrix product must be in memory")
    if len(products) > MAX_PRODUCTS or len({(x.shape, x.source.shape, x.source.dtype) for x in products}) > 1:
        raise Unfit("only two matrix products of the same sizes share a kernel")
    try:
        return _Writer(segment, products, None, budget).write()
    except Unfit:
        for run in _runs(segment, products):
            try:
                return _Writer(segment, products, run, budget).write()
            except Unfit:
                continue
        raise


def element_offset(x: Tensor, index: Index, layout: Layout) -> Scalar:
    """Where an element of a view lies in its base, which has this layout."""
    while x is not view_base(x):
        x, index = x.source, source_index(x, index)
    return dot(index, layout.strides)


def _runs(segment: Segment, products: Sequence[Matmul]) -> list[Scalar]:
    """The lengths of run in which the columns of a lone product may alternate between two sets."""
    columns = products[0].shape[-1]
    cut = (extent for x in segment.computed if isinstance(x, Slice) for extent in (*x.shape, ONE))
    fitting = (run for run in dict.fromkeys(cut) if columns // (2 * run) * (2 * run) is columns)
    return list(fitting) if len(products) == 1 else []


class _Writer:
    def __init__(self, segment: Segment, products: Sequence[Matmul], run: Scalar | None, budget: float) -> None:
        self.segment, self.interface = segment, Interface()
        self.inliner = Inliner(self._leaf, self.interface.argument, budget)
        self.interface.origins += (x.origin for x in products if x.origin is not None)
        *batch, rows, columns = products[0].shape
        self.batch, self.rows = Axis("batch", product(batch)), Axis("row", rows)
        self.columns = Axis("column", columns if run is None else columns // 2)
        self.depth = Axis("depth", products[0].source.shape[-1])
        column = self.columns.index
        sets = [column] if run is None else [(column // run * 2 + second) * run + column % run for second in (0, 1)]
        indices = [(*unflatten(self.batch.index, batch), self.rows.index, each) for each in sets]
        pairs = ((x, index) for x in products for index in indices)
        self.sums = {pair: Buffer(f"product{number}", pair[0].dtype) for number, pair in enumerate(pairs)}
        self.indices = self._propagate()

    def write(self) -> tuple[Formulas, Interface]:
        contraction = self._contraction()
        stores = tuple(store for x, layout in self.segment.writes.items() for store in self._stores(x, layout))
        if not any(set(contraction.sums).issubset(buffers_in([store.value])) for store in stores):
            raise Unfit("two matrix products share a kernel only if one result needs both")
        formulas = Formulas(self.rows, self.columns, stores, contraction=contraction)
        for store in stores:
            own = {each.offset for each in stores if each.buffer == store.buffer}
            overwritten = (x for x in (*formulas.loads, *contraction.operands) if x.attr == store.buffer)
            if any(x.args[0] not in own or x in contraction.operands for x in overwritten):
                raise Unfit("an input is overwritten while other threads read it")
        size = self.interface.size
        batch, rows, columns, depth = (
            Axis(axis.name, size(axis.extent)) for axis in (self.batch, self.rows, self.columns, self.depth)
        )
        contraction = replace(contraction.map(size), batch=batch, depth=depth)
        return Formulas(rows, columns, tuple(x.map(size) for x in stores), contraction=contraction), self.interface

    def _contraction(self) -> Contraction:
        k = self.depth.index
        left = [self._operand(x.source, (*index[:-1], k)) for x, index in self.sums]
        right = [self._operand(x.tensors[1], (*index[:-2], k, index[-1])) for x, index in self.sums]
        if len(set(left)) == 1:
            left = left[:1]
        elif len(set(right)) == 1:
            right = right[:1]
        else:
            raise Unfit("two matrix products share a kernel only if they share an operand")
        return Contraction(self.batch, self.depth, tuple(self.sums.values()), tuple(left), tuple(right))

    def _operand(self, x: Tensor, index: Index) -> Scalar:
        layout = self.segment.reads[view_base(x)]
        return load(self.interface.buffer("in", view_base(x), layout), element_offset(x, index, layout))

    def _stores(self, x: Tensor, layout: Layout) -> Iterator[Store]:
        indices = self.indices.get(x, ())
        if x.numel is not self.batch.extent * self.rows.extent * self.columns.extent * len(indices):
            raise Unfit(f"the result {format_type(x)} does not map onto the tiles of the matrix product")
        for index in indices:
            value = self.inliner.element(x, index)
            buffer = self.interface.buffer("out", self.segment.in_place.get(x, x), layout)
            yield Store(buffer, dot(index, layout.strides), value)

    def _leaf(self, x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        if (layout := self.segment.reads.get(x)) is not None:
            return load(self.interface.buffer("in", x, layout), dot(index, layout.strides), guard)
        if not isinstance(x, Matmul):
            return None
        for (source, own), buffer in self.sums.items():
            if source is x and flatten(own, x.shape) is flatten(index, x.shape):
                return read(buffer)
        raise Unfit("an element of the matrix product is needed in another place than its own")

    def _propagate(self) -> dict[Tensor, list[Index]]:
        """The indices at which a point of the domain touches each value that maps onto it one to one."""
        indices: dict[Tensor, list[Index]] = {}
        for x in self.segment.computed:
            own = [index for source, index in self.sums if source is x]
            if found := own or [*dict.fromkeys(_carried(x, indices))]:
                indices[x] = found
        # What only meets the products, such as a dropout mask, is computed where it is needed.
        for x in reversed(self.segment.computed):
            if isinstance(x, Pointwise | Copy | Reshape | Permute) and x in indices:
                for operand in (each for each in x.tensors if each not in indices):
                    moves = isinstance(x, Reshape | Permute)
                    indices[operand] = [source_index(x, index) if moves else index for index in indices[x]]
        return indices


def _carried(x: Tensor, indices: dict[Tensor, list[Index]]) -> Iterator[Index]:
    """Where the elements of its operands at `indices` end up in `x`."""
    start = ZERO
    for operand in x.tensors:
        for index in indices.get(operand, ()):
            match x:
                case Pointwise() | Copy():
                    yield index
                case Permute():
                    yield tuple(index[dim] for dim in x.dims)
                case Reshape() | Broadcast() if isinstance(x, Reshape) or not stretches(x):
                    yield reshape_index(index, operand.shape, x.shape)
                case Cat():
                    yield replaced(index, x.dim, index[x.dim] + start)
                case Slice():
                    inside = tuple(position - first for position, first in zip(index, x.scalars, strict=True))
                    if all(map(within, inside, x.shape)):
                        yield inside
        if isinstance(x, Cat):
            start += operand.shape[x.dim]
