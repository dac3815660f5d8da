"""Gathers and scatters, in all of torch's spellings. An index that is out of range traps in the kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import are_deterministic_algorithms_enabled as is_deterministic

from fusion.frontend.dynamo.ops.checks import held_by, is_position, require_as_cpu_eager
from fusion.frontend.dynamo.ops.counting import hits, repeats_across
from fusion.frontend.dynamo.ops.movement import strided_slice
from fusion.frontend.dynamo.ops.one_hot import one_hot
from fusion.frontend.dynamo.ops.table import (
    Result,
    Size,
    Unsupported,
    Value,
    as_operand,
    aten,
    axis,
    filled,
    imports,
    is_one,
    reshaped,
    rounded,
    scaled_by,
    widened,
)
from fusion.frontend.dynamo.ops.topk import MAX_K
from fusion.ir import DataType, Kind, Tensor, index, primitives
from fusion.ir.functions import broadcast_to, maximum, trunc_div, where
from fusion.ir.ops import REDUCTIONS
from fusion.ir.ranges import is_always_position, value_range
from fusion.ir.scalar import ONE, ZERO, constant
from fusion.ir.tensor import Full, Gather, Shape, elementwise, with_extent

_REDUCTIONS = {
    **dict.fromkeys(("sum", "add", "mean"), "sum"),
    "prod": "prod",
    "multiply": "prod",
    "amax": "max",
    "amin": "min",
}
"""The row of `REDUCTIONS` for each of torch's names of a scatter's reduction."""
_MASK_TYPES = (DataType.Bool, DataType.Byte)
"""The types of index that select by truth, and not by position."""


def _with_dims(x: Tensor) -> Tensor:
    """A 0-d tensor as a vector, and any other as it is."""
    return x if x.rank else reshaped(x, [1])


def slice_positions(positions: Tensor, x: Tensor, dim: int) -> Tensor:
    """Flattens and broadcasts `positions`, so that a gather or a scatter along `dim` moves whole slices of `x`."""
    flat = reshaped(positions, [positions.numel])
    return primitives.broadcast(flat, with_extent(x.shape, dim, positions.numel), [dim])


def _gather(x: Tensor, positions: Tensor, dim: int) -> Gather:
    if x.shape[dim] is ZERO:
        raise Unsupported("it indexes an empty dim")
    # A lookup of single elements costs less than its check would. Whole slices hide that cost.
    in_range = x.rank == 1 and is_always_position(positions, x.shape[dim])
    return Gather((x, positions), positions.shape, x.dtype, dim, in_range=in_range)


def gather_slices(x: Tensor, positions: Tensor, dim: int) -> Gather:
    return _gather(x, slice_positions(positions, x, dim), dim)


def scatter_elements(x: Tensor, positions: Tensor, updates: Tensor, dim: int, op: str | None) -> Tensor:
    """Replaces elements by their updates, or combines them by the reduction `op`."""
    if x.shape[dim] is ZERO:
        raise Unsupported("it indexes an empty dim")
    counts = (
        op == "sum" and isinstance(x, Full) and isinstance(updates, Full) and updates.scalars[0] is constant(1, x.dtype)
    )
    if counts and repeats_across(positions, x.shape, dim):
        return rounded(widened(x) + primitives.cast(hits(positions, x.shape, dim), x.dtype.compute_type), x.dtype)
    order_matters = op in ("sum", "prod") and x.dtype.kind is Kind.FLOAT if op else not isinstance(updates, Full)
    if order_matters and positions.shape[dim] is not ONE and is_deterministic():
        raise Unsupported("deterministic algorithms are on, and updates of one element would come in any order")
    if op is None:
        return primitives.scatter(x, positions, updates, dim)
    wide = x.dtype.compute_type if x.dtype.compute_type.itemsize >= 4 else DataType.Int32
    total = primitives.scatter(primitives.cast(x, wide), positions, primitives.cast(updates, wide), dim, op)
    return primitives.cast(total, x.dtype)


def _reduce_into(x: Tensor, positions: Tensor, updates: Tensor, dim: int, reduce: str, include_self: bool) -> Tensor:
    """`scatter_reduce`. Without `include_self`, an element that gets an update starts from the identity."""
    op, dtype = _REDUCTIONS[reduce], x.dtype
    if reduce == "mean":  # It is rounded only after the division.
        x, updates = (primitives.cast(each, dtype.compute_type) for each in (x, updates))
    count, identity = hits(positions, x.shape, dim), constant(REDUCTIONS[op].identity(x.dtype), x.dtype)
    if include_self or (isinstance(x, Full) and x.scalars[0] is identity):
        start = x
    elif reduce == "mean" or repeats_across(positions, x.shape, dim):
        start = where(count > 0, identity, x)
    else:
        start = scatter_elements(x, positions, primitives.full(positions.shape, identity), dim, None)
    total = scatter_elements(start, positions, updates, dim, op)
    if reduce == "mean":
        terms = count + 1 if include_self else maximum(count, 1)
        total = total / primitives.cast(terms, x.dtype) if x.dtype.kind is Kind.FLOAT else _floored(total, terms)
    return primitives.cast(total, dtype)


def _floored(total: Tensor, count: Tensor) -> Tensor:
    total, count = primitives.cast(total, DataType.Int), primitives.cast(count, DataType.Int)
    return trunc_div(total - elementwise("remainder", total, count), count)


@imports(aten.index_select)
def index_select(out: Result, x: Tensor, dim: int, positions: Tensor) -> Tensor:
    x, dim = _with_dims(x), axis(dim, x.rank)
    if ZERO in x.shape:  # No element is gathered, so no gather would look at the indices.
        positions = require_as_cpu_eager(positions, is_position(positions, x.shape[dim]), "an index is out of range")
    return reshaped(gather_slices(x, positions, dim), out.shape)


@imports(aten.index_copy, aten.index_reduce)
def _scatter_slices(
    out: Result,
    x: Tensor,
    dim: int,
    positions: Tensor,
    slices: Tensor,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    """Scatters whole slices. Unlike `index_put`, these ops refuse a negative index."""
    x, dim = _with_dims(x), axis(dim, x.rank)
    positions = slice_positions(positions, x, dim)
    operands = x, positions, reshaped(slices, positions.shape), dim
    return reshaped(
        _reduce_into(*operands, reduce, include_self) if reduce else scatter_elements(*operands, None), out.shape
    )


@imports(aten.index_add)
def index_add(out: Result, x: Tensor, dim: int, positions: Tensor, slices: Tensor, alpha: Value = 1) -> Tensor:
    scaled = slices if is_one(alpha) else rounded(scaled_by(widened(slices), alpha), x.dtype)
    return _scatter_slices(out, x, dim, positions, scaled, "sum")


@imports(aten.embedding)
def embedding(out: Result, weight: Tensor, positions: Tensor, *_: object) -> Tensor:
    return index_select(out, weight, 0, positions)


@imports(aten.gather)
def gather(out: Result, x: Tensor, dim: int, positions: Tensor, sparse_grad: bool = False) -> Tensor:
    if ZERO in out.shape:
        return filled(out.shape, 0, out.dtype)
    return reshaped(_gather(_with_dims(x), _with_dims(positions), axis(dim, x.rank)), out.shape)


@imports(aten.scatter, aten.scatter_reduce)
def scatter(
    out: Result,
    x: Tensor,
    dim: int,
    positions: Tensor,
    updates: Value,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if ZERO in positions.shape:
        return x
    x, positions, dim = _with_dims(x), _with_dims(positions), axis(dim, x.rank)
    if isinstance(updates, Tensor) and updates.shape != positions.shape:
        updates = primitives.narrow(_with_dims(updates), [ZERO] * x.rank, positions.shape)
    elif not isinstance(updates, Tensor) and reduce is None and positions.shape == with_extent(x.shape, dim, 1):
        return reshaped(where(one_hot(positions, x.shape, dim), as_operand(updates, x.dtype), x), out.shape)
    updates = filled(positions.shape, updates, x.dtype)
    if reduce is None and isinstance(x, Full) and _updates_few_in_each_row(positions, x.shape, dim):
        for place in range(positions.shape[dim].value):
            position, update = (strided_slice(each, dim, place, 1) for each in (positions, updates))
            x = where(one_hot(position, x.shape, dim), update, x)
        return reshaped(x, out.shape)
    if reduce is None:
        return reshaped(scatter_elements(x, positions, updates, dim, None), out.shape)
    return reshaped(_reduce_into(x, positions, updates, dim, reduce, include_self), out.shape)


def _updates_few_in_each_row(positions: Tensor, shape: Shape, dim: int) -> bool:
    """Whether each element had better compare itself with its row's positions, as in the gradient of a small `topk`.

    That is elementwise, so it fuses with its readers.
    """
    count = positions.shape[dim]
    is_few = count.is_constant and count.value <= MAX_K and shape[dim] is not ZERO
    return is_few and positions.shape == with_extent(shape, dim, count)


imports(aten.scatter_add)(functools.partial(scatter, reduce="sum"))


@dataclass(frozen=True)
class _Selection:
    """NumPy's advanced indexing, as the indexing of one dim."""

    order: list[int]
    """The dims of the tensor, with the indexed ones side by side."""
    dim: int
    merged: Tensor
    """The tensor in that order, with the indexed dims merged into `dim`."""
    positions: Tensor

    @staticmethod
    def of(x: Tensor, indices: Sequence[Tensor | None], *, checks: bool = True) -> _Selection:
        given = {dim: each for dim, each in enumerate(indices) if each is not None}
        if any(each.dtype in _MASK_TYPES for each in given.values()):
            raise Unsupported("how many elements a mask selects depends on its values")
        rest = [dim for dim in range(x.rank) if dim not in given]
        dim = min(given) if max(given) - min(given) < len(given) else 0
        order = [*rest[:dim], *given, *rest[dim:]]
        shape = [x.shape[each] for each in rest]
        shape.insert(dim, index.product(x.shape[each] for each in given))
        merged = reshaped(x if order == sorted(order) else primitives.permute(x, order), shape)
        return _Selection(order, dim, merged, flat_positions(x.shape, given, checks=checks))


def flat_positions(shape: Shape, given: dict[int, Tensor], *, checks: bool = True) -> Tensor:
    """Combines the indices for several dims into row-major positions over those dims. Negative indices wrap."""
    rank = max(each.rank for each in given.values())
    aligned = ((ONE,) * (rank - each.rank) + each.shape for each in given.values())
    common = [next((extent for extent in extents if extent is not ONE), ONE) for extents in zip(*aligned, strict=True)]
    flat = None
    for dim, each in given.items():
        at = primitives.cast(each, DataType.Int)
        at = where(at < 0, at + shape[dim], at) if value_range(at)[0] < 0 else at
        if checks and len(given) > 1 and ZERO not in common:  # A sum can be in range when its parts are not.
            at = reshaped(_gather(primitives.iota(shape[dim]), reshaped(at, [at.numel]), 0), at.shape)
        at = broadcast_to(at, common)
        flat = at if flat is None else flat * shape[dim] + at
    assert flat is not None
    return flat


@imports(aten._unsafe_index)
def unsafe_index(out: Result, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Decompositions, such as upsampling's, use this for indices that they know to be in range."""
    chosen = _Selection.of(x, indices, checks=False)
    gathered = gather_slices(chosen.merged, chosen.positions, chosen.dim)
    return reshaped(replace(gathered, in_range=True), out.shape)


@imports(aten.index)
def index_(out: Result, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    chosen = _Selection.of(x, indices)
    return reshaped(gather_slices(chosen.merged, chosen.positions, chosen.dim), out.shape)


@imports(aten.index_put, aten._unsafe_index_put)
def index_put(out: Result, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool = False) -> Tensor:
    (first, mask), *others = ((dim, each) for dim, each in enumerate(indices) if each is not None)
    if not others and mask.dtype is DataType.Bool and values.numel is ONE:
        mask = primitives.broadcast(mask, x.shape, range(first, first + mask.rank))
        value = filled(x.shape, reshaped(values, []), x.dtype)
        return where(mask, rounded(widened(x) + widened(value), x.dtype) if adds else value, x)
    chosen = _Selection.of(x, indices)
    positions = slice_positions(chosen.positions, chosen.merged, chosen.dim)
    selected = with_extent(positions.shape, chosen.dim, *chosen.positions.shape)
    values = reshaped(values, values.shape[max(values.rank - len(selected), 0) :])
    updates = reshaped(filled(selected, values, x.dtype), positions.shape)
    result = scatter_elements(chosen.merged, positions, updates, chosen.dim, "sum" if adds else None)
    result = reshaped(result, [x.shape[dim] for dim in chosen.order])
    undo = [chosen.order.index(dim) for dim in range(x.rank)]
    return result if undo == sorted(undo) else primitives.permute(result, undo)


@imports(aten.index_fill)
def index_fill(out: Result, x: Tensor, dim: int, positions: Tensor, value: Value) -> Tensor:
    indices = [*[None] * axis(dim, x.rank), positions]
    return reshaped(index_put(out, _with_dims(x), indices, filled((), held_by(x.dtype, value), x.dtype)), out.shape)


def _places_in_source(mask: Tensor, shape: Shape, unmasked: Size) -> tuple[Tensor, Tensor]:
    """The flattened mask, and for each selected element the number of selected ones before it, or else `unmasked`."""
    flat = reshaped(broadcast_to(mask, shape), [index.product(shape)])
    before = primitives.scan("sum", primitives.cast(flat, DataType.Int), 0) - 1
    return flat, where(flat, before, unmasked)


@imports(aten.masked_scatter)
def masked_scatter(out: Result, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask, places = _places_in_source(mask, out.shape, 0)
    taken = _gather(reshaped(source, [source.numel]), places, 0)
    return reshaped(where(mask, taken, reshaped(broadcast_to(x, out.shape), mask.shape)), out.shape)


@imports(aten.masked_scatter_backward)
def masked_scatter_backward(out: Result, gradient: Tensor, mask: Tensor, _: object) -> Tensor:
    """Packs the selected gradients. The others are scattered to one spare element at the end, which is then dropped."""
    count = index.product(out.shape)
    mask, places = _places_in_source(mask, gradient.shape, count)
    packed = primitives.scatter(filled([count + 1], 0, out.dtype), places, reshaped(gradient, mask.shape), 0)
    return reshaped(primitives.narrow(packed, [ZERO], [count]), out.shape)
