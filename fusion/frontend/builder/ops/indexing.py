"""Ops that read or write at positions which are themselves data.

A position that is out of range traps in the kernel. As in PyTorch, negative ones count from the end only in `select`
and `take_along_axis`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from fusion.frontend.builder.arguments import as_handle, as_scalar, as_size, as_tensor
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import as_dim
from fusion.frontend.builder.ops import reductions
from fusion.frontend.builder.ops.broadcasting import common_extent, stretch
from fusion.frontend.builder.ops.elementwise import reciprocal
from fusion.frontend.builder.ops.factories import full
from fusion.frontend.builder.ops.promotion import convert
from fusion.frontend.builder.ops.shapes import squeeze
from fusion.frontend.builder.ops.table import rows
from fusion.frontend.builder.recording import recorded, require
from fusion.ir import DataType, Kind, Scalar, Tensor, arithmetic, primitives
from fusion.ir.arithmetic import all_of, apply
from fusion.ir.scalar import ZERO, constant
from fusion.ir.tensor import with_extent

add, mul, div, power, absolute, lt, gt, where = rows("add", "mul", "div", "pow", "abs", "lt", "gt", "where")


def _source_and_dim(arg: TensorView, dim: int) -> tuple[Tensor, int]:
    if not as_tensor(arg).ndim:
        raise RuntimeError(f"a 0-d tensor cannot be indexed, but got {arg}")
    return arg._value, as_dim(dim, arg.ndim)


def _as_positions(index: object, name: str = "index") -> TensorView:
    positions = as_tensor(index, name)
    if positions._dtype.kind is not Kind.INTEGER:
        raise RuntimeError(f"{name} must be an integer tensor, but is {positions._dtype.name}")
    return positions


def _expect_same_rank(positions: Tensor, other: Tensor, name: str) -> None:
    if positions.rank != other.rank:
        raise RuntimeError(f"index has rank {positions.rank}, but {name} has rank {other.rank}")


def _require_within(positions: Tensor, other: Tensor, name: str, dims: Iterable[int]) -> None:
    for dim in dims:
        sizes = positions.shape[dim], other.shape[dim]
        require(apply("le", *sizes), f"index has size {{0}} in dim {dim}, but {name} has only {{1}}", *sizes)


def _require_indexable(source: Tensor, positions: Tensor, dim: int) -> None:
    _expect_same_rank(positions, source, "arg")
    _require_within(positions, source, "arg", (other for other in range(source.rank) if other != dim))
    _require_something_to_index(source, positions, dim)


def _require_something_to_index(source: Tensor, positions: Tensor, dim: int) -> None:
    if not (source.shape[dim].is_constant and source.shape[dim].value):
        fits = apply("logical_or", apply("gt", source.shape[dim], ZERO), apply("eq", positions.numel, ZERO))
        require(fits, f"dim {dim} has size 0, so every index is out of range")


def _take(source: Tensor, positions: Tensor, dim: int) -> Tensor:
    """Whole slices of `source`, at 0-d or 1-d `positions`."""
    shape = with_extent(source.shape, dim, positions.numel)
    positions = primitives.broadcast(positions, shape, [dim] * positions.rank)
    _require_something_to_index(source, positions, dim)
    return primitives.gather(source, positions, dim)


def _wrapped(index: Val, extent: Scalar) -> Val:
    """The index as an Int, counted from the end if it is negative."""
    index = convert(index, DataType.Int)
    return where(lt(index, 0), add(index, Val(arithmetic.cast(extent, DataType.Int))), index)


@recorded
def gather(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """`torch.gather`."""
    (source, dim), positions = _source_and_dim(arg, dim), _as_positions(index)._value
    _require_indexable(source, positions, dim)
    return TensorView(primitives.gather(source, positions, dim), arg._dtype)


@recorded
def take_along_axis(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """`torch.take_along_dim`: the other dims match or broadcast. A Float or Double index is truncated."""
    source, dim = _source_and_dim(arg, dim)
    if as_tensor(index, "index")._dtype in (DataType.Float, DataType.Double):  # Thunder's cross entropy passes one.
        index = convert(index, DataType.Int)
    positions = as_tensor(_wrapped(_as_positions(index), source.shape[dim]))._value
    _expect_same_rank(positions, source, "arg")
    shape = tuple(
        extents[1] if each == dim else common_extent(extents, f"dim {each}")
        for each, extents in enumerate(zip(source.shape, positions.shape))
    )
    source, positions = stretch(source, with_extent(shape, dim, source.shape[dim])), stretch(positions, shape)
    _require_something_to_index(source, positions, dim)
    return TensorView(primitives.gather(source, positions, dim), arg._dtype)


@recorded
def index_select(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """`index` is 0-d, 1-d, or has the rank of `arg` and is a broadcast in every other dim."""
    (source, dim), index = _source_and_dim(arg, dim), _as_positions(index)
    if index.ndim > 1:
        _expect_same_rank(index._value, source, "arg")
        index = squeeze(index, [other for other in range(index.ndim) if other != dim], squeeze_expanded=True)
    return TensorView(_take(source, index._value, dim), arg._dtype)


@recorded
def select(arg: TensorView, index: Val, dim: int) -> TensorView:
    """The slice at one position, which is a scalar handle or a 0-d tensor. The dim is removed."""
    source, dim = _source_and_dim(arg, dim)
    extent = source.shape[dim]
    if isinstance(as_handle(index, "index"), TensorView):
        if _as_positions(index).ndim:
            raise RuntimeError(f"index must be a scalar or a 0-d tensor, but is {index}")
        positions = as_tensor(_wrapped(index, extent))
    else:
        position = as_size(index, "index")
        # Checking a run-time position here would make each of its values a new input signature.
        if position.is_constant:
            inside = all_of((apply("ge", position, -extent), apply("lt", position, extent)))
            require(inside, f"index {{0}} is out of range for dim {dim}, of size {{1}}", position, extent)
        positions = full([], _wrapped(index, extent), DataType.Int)
    return squeeze(TensorView(_take(source, positions._value, dim), arg._dtype), [dim])


@recorded
def scatter(arg: TensorView, index: TensorView, src: Val, dim: int) -> TensorView:
    """`torch.scatter`, out of place. `src` is a tensor or a scalar handle."""
    (target, dim), positions = _source_and_dim(arg, dim), _as_positions(index)._value
    _require_indexable(target, positions, dim)
    src = as_handle(src, "src")
    updates = (src if isinstance(src, TensorView) else full(index.shape(), src, arg._dtype))._value
    if updates.dtype is not target.dtype:
        raise RuntimeError(f"arg is {arg._dtype.name}, but src is {src._dtype.name}")
    _expect_same_rank(positions, updates, "src")
    if updates.shape != positions.shape:
        _require_within(positions, updates, "src", range(positions.rank))
        updates = primitives.narrow(updates, [ZERO] * positions.rank, positions.shape)
    return TensorView(primitives.scatter(target, positions, updates, dim), arg._dtype)


@recorded
def embedding_fwd(
    input: TensorView,
    weight: TensorView,
    padding_idx: Val | None = None,
    max_norm: Val | None = None,
    norm_type: Val | None = None,
    scale_grad_by_freq: Val | None = None,
    sparse: Val | None = None,
) -> TensorView:
    """`F.embedding`, except that `max_norm` scales the rows of the result and leaves `weight` as it is.

    `padding_idx`, `scale_grad_by_freq` and `sparse` affect only gradients.
    """
    positions, table = _as_positions(input, "input")._value, as_tensor(weight, "weight")._value
    if positions.rank < 1 or table.rank != 2:
        raise RuntimeError(
            f"input must have a dim and weight two, but their ranks are {positions.rank} and {table.rank}"
        )
    options = {
        "padding_idx": padding_idx,
        "max_norm": max_norm,
        "norm_type": norm_type,
        "scale_grad_by_freq": scale_grad_by_freq,
        "sparse": sparse,
    }
    given = {name: as_scalar(as_handle(each, name), name) for name, each in options.items() if each is not None}
    found = _take(table, primitives.reshape(positions, [positions.numel]), 0)
    result = TensorView(primitives.reshape(found, (*positions.shape, table.shape[1])), weight._dtype)
    if max_norm is None:
        return result
    return _limit_norm(result, max_norm, given.get("norm_type", constant(2.0, DataType.Double)))


def _limit_norm(x: TensorView, limit: Val, order: Scalar) -> TensorView:
    if x._dtype.kind is not Kind.FLOAT:
        raise RuntimeError(f"max_norm needs a floating weight, but got {x._dtype.name}")
    wide = convert(x, x._dtype.compute_type)
    norm = _norm(wide, arithmetic.cast(order, DataType.Double))
    # The small term is PyTorch's.
    scale = where(gt(norm, limit), div(limit, add(norm, 1e-7)), 1)
    return convert(as_tensor(mul(wide, scale)), x._dtype)


def _norm(x: TensorView, order: Scalar) -> Val:
    if order is constant(math.inf, DataType.Double):
        return reductions.max(absolute(x), -1, keepdim=True)
    usable = all_of((apply("gt", order, constant(0, DataType.Double)), apply("isfinite", order)))
    require(usable, "norm_type must be positive, and a constant if it is infinite, but is {0}", order)
    return power(reductions.sum(power(absolute(x), Val(order)), -1, keepdim=True), reciprocal(Val(order)))
