"""`EmbeddingBag`: a gather of rows, and a segmented reduction of each bag. The gathered rows are never stored."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

from fusion.frontend.dynamo.ops.indexing import gather_slices, scatter_elements, slice_positions
from fusion.frontend.dynamo.ops.movement import padded
from fusion.frontend.dynamo.ops.sort_keys import sort_key
from fusion.frontend.dynamo.ops.table import (
    Result,
    Size,
    Unsupported,
    aten,
    filled,
    imports,
    positions_along,
    reshaped,
    rounded,
    widened,
)
from fusion.ir import DataType, Scalar, Tensor, primitives
from fusion.ir.functions import eq, isnan, maximum, minimum, ne, reduce_sum, unreduce, where
from fusion.ir.matmuls import membership
from fusion.ir.ops import lowest
from fusion.ir.scalar import ZERO
from fusion.ir.tensor import Shape


class Mode(enum.IntEnum):
    SUM, MEAN, MAX = range(3)


class _Bags:
    """The `count` bags that `offsets` cut `indices` into."""

    def __init__(self, indices: Tensor, offsets: Tensor, count: Scalar, padding: Size, out: Result) -> None:
        self.indices = reshaped(indices, [indices.numel])
        self.padding, self.is_padded = padding, padding != -1
        offsets, total = primitives.cast(offsets, DataType.Int), indices.numel
        self.starts = padded(offsets, 0, 0, count, 0)
        # With `include_last_offset`, eager's GPU kernel still lets the last bag run to the end.
        ends = padded(offsets if out.follows_cpu_eager else self.starts, 0, -1, count, total)
        is_valid = (self.starts <= ends) & (ends <= total) & ((primitives.iota(count) > 0) | eq(self.starts, 0))
        self.ends = primitives.require(
            ends, is_valid, "embedding_bag: offsets must rise from 0 to at most the number of indices"
        )

    def reduce(self, op: str, values: Tensor, ignored: float | Scalar) -> Tensor:
        """Reduces `values`, whose first dim runs over the indices. `ignored` takes the place of the padding's."""
        return primitives.segmented_reduce(op, self.masked(values, ignored), self.starts, self.ends)

    def masked(self, values: Tensor, ignored: float | Scalar) -> Tensor:
        return (
            where(ne(_across(self.indices, values.shape), self.padding), values, ignored) if self.is_padded else values
        )

    def sizes(self) -> Tensor:
        if not self.is_padded:
            return self.ends - self.starts
        return self.reduce("sum", filled(self.indices.shape, 1, DataType.Int), 0)

    def first_entries(self) -> Tensor:
        """The position of each bag's first index that is not the padding. For an empty bag it is any position."""
        last = self.indices.numel - 1
        firsts = self.reduce("min", primitives.iota(last + 1), last) if self.is_padded else self.starts
        return minimum(firsts, last)

    def of_each_index(self, saved: Tensor | None = None) -> Tensor:
        """The bag that each index is in, or -1. That is `saved`, unless the forward pass has left that empty."""
        if saved is not None and saved.shape == self.indices.shape:
            return saved
        return primitives.copy(membership(self.starts, self.ends, self.indices.shape), boundary=True)


def _across(x: Tensor, shape: Shape) -> Tensor:
    """Repeats a vector across the features."""
    return unreduce(x, shape, range(1, len(shape)))


@imports(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    outs: Sequence[Result],
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = Mode.SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: Size = -1,
) -> list[Tensor]:
    """The other three results are for the backward pass. Their shapes vary with the device and the mode."""
    out, of_indices, sizes, chosen = outs
    if ZERO in (*out.shape, *indices.shape):
        return [filled(each.shape, 0, each.dtype) for each in outs]
    bags = _Bags(indices, offsets, out.shape[0], padding_idx, out)
    rows, counts = widened(gather_slices(weight, bags.indices, 0)), bags.sizes()
    winners = filled(chosen.shape, 0, chosen.dtype)
    if mode == Mode.MAX:
        pooled, winners = _largest(bags, weight, rows, _across(counts > 0, out.shape))
    else:
        if per_sample_weights is not None:
            rows *= _across(widened(reshaped(per_sample_weights, bags.indices.shape)), rows.shape)
        pooled = bags.reduce("sum", rows, 0)
        if mode == Mode.MEAN:
            pooled /= _across(primitives.cast(maximum(counts, 1), pooled.dtype), out.shape)
    members = membership(bags.starts, bags.ends, bags.indices.shape)
    saved = (padded(x, 0, 0, each.shape[0], 0) for x, each in ((members, of_indices), (counts, sizes)))
    return [rounded(pooled, out.dtype), *(primitives.cast(x, chosen.dtype) for x in (*saved, winners))]


def _largest(bags: _Bags, weight: Tensor, rows: Tensor, has_entries: Tensor) -> tuple[Tensor, Tensor]:
    """The maximum of each bag and feature, and the row of `weight` that has it first.

    As in eager, a NaN counts only if it comes first in its bag, and an empty bag gives zeros.
    """
    if rows.dtype is DataType.Double:
        raise Unsupported("kernels pack a maximum with its position, and FP64 leaves no room for that")
    numbers = where(isnan(rows), -math.inf, rows)
    ranks = primitives.cast(sort_key(numbers + 0.0), DataType.Int) << 32 | ~positions_along(rows.shape, 0) & 0xFFFFFFFF
    best = ~bags.reduce("max", ranks, lowest(DataType.Int).real) & 0xFFFFFFFF
    first = primitives.gather(bags.indices, bags.first_entries(), 0)
    starts_with_nan = isnan(widened(gather_slices(weight, first, 0)))
    winners = primitives.gather(bags.indices, reshaped(where(has_entries, best, 0), [best.numel]), 0)
    winners = where(starts_with_nan, _across(first, best.shape), reshaped(winners, best.shape))
    largest = where(starts_with_nan, math.nan, bags.reduce("max", numbers, -math.inf))
    return where(has_entries, largest, 0), where(has_entries, winners, -1)


def _gradient_of_rows(bags: _Bags, gradient: Tensor, saved_bags: Tensor) -> Tensor:
    """For each index, the gradient of its bag."""
    members = bags.of_each_index(saved_bags)
    rows = gather_slices(gradient, maximum(members, 0), 0)
    return where(_across(members >= 0, rows.shape), rows, 0)


@imports(aten._embedding_bag_backward)
def embedding_bag_backward(
    out: Result,
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    saved_bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    _: Size,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: Size = -1,
) -> Tensor:
    if scale_grad_by_freq:
        raise Unsupported("scale_grad_by_freq runs in ATen, which counts differently on a CPU and on a GPU")
    if ZERO in (*gradient.shape, *indices.shape):
        return filled(out.shape, 0, out.dtype)
    bags, gradient = _Bags(indices, offsets, gradient.shape[0], padding_idx, out), widened(gradient)
    if mode != Mode.SUM:
        counts = _across(padded(sizes, 0, 0, gradient.shape[0], 0), gradient.shape)
        if mode == Mode.MAX:
            zeros, updates = filled(out.shape, 0, gradient.dtype), where(counts > 0, gradient, 0)
            return rounded(scatter_elements(zeros, maximum(winners, 0), updates, 0, "sum"), out.dtype)
        gradient /= primitives.cast(maximum(counts, 1), gradient.dtype)
    rows = _gradient_of_rows(bags, gradient, saved_bags)
    if per_sample_weights is not None:
        rows *= _across(widened(reshaped(per_sample_weights, bags.indices.shape)), rows.shape)
    return _add_rows(out, bags.indices, bags.masked(rows, 0))


def _add_rows(out: Result, indices: Tensor, rows: Tensor) -> Tensor:
    """A table of zeros, with each of `rows` added at its index.

    A narrow table is summed in FP32. If most of it gets no update, the sums are kept in a buffer the size of `rows`,
    each at the position of one of its terms.
    """
    length, count = out.shape[0], indices.numel
    if not (out.dtype.is_narrow and length.is_constant and count.is_constant and length.value > 2 * count.value):
        zeros = filled(out.shape, 0, rows.dtype)
        return rounded(scatter_elements(zeros, slice_positions(indices, zeros, 0), rows, 0, "sum"), out.dtype)
    slots = primitives.scatter(filled([length], -1, DataType.Int), indices, primitives.iota(count), 0)
    zeros, places = filled(rows.shape, 0, rows.dtype), primitives.gather(slots, indices, 0)
    sums = scatter_elements(zeros, slice_positions(places, zeros, 0), rows, 0, "sum")
    return rounded(where(_across(slots >= 0, out.shape), gather_slices(sums, maximum(slots, 0), 0), 0), out.dtype)


@imports(aten._embedding_bag_per_sample_weights_backward)
def per_sample_weights_backward(
    out: Result,
    gradient: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    saved_bags: Tensor,
    mode: int,
    padding_idx: Size = -1,
) -> Tensor:
    if ZERO in (*gradient.shape, *indices.shape):
        return filled(out.shape, 0, out.dtype)
    bags = _Bags(indices, offsets, gradient.shape[0], padding_idx, out)
    products = _gradient_of_rows(bags, widened(gradient), saved_bags) * widened(gather_slices(weight, bags.indices, 0))
    return rounded(reshaped(bags.masked(reduce_sum(products, 1), 0), out.shape), out.dtype)
