"""Ops that give the same elements another shape or layout."""

from __future__ import annotations

from collections.abc import Sequence

from fusion.frontend.builder.arguments import Sizes, as_sizes, as_tensor
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.inputs import memory_order
from fusion.frontend.builder.literals import as_dims, as_flag, as_ints, as_list, as_permutation, expect_length
from fusion.frontend.builder.ops.broadcasting import may_stretch, require_size, require_stretchable
from fusion.frontend.builder.recording import recorded, require
from fusion.ir import Scalar, index, primitives
from fusion.ir.arithmetic import apply
from fusion.ir.scalar import ONE, ZERO, as_index

_INFERRED = as_index(-1)


def expanded_among(x: TensorView, dims: Sequence[int]) -> list[int]:
    """The expanded dims of a result whose dims are the `dims` of `x`."""
    return [position for position, dim in enumerate(dims) if dim in x._expanded]


def _as_shape(sizes: Sizes, name: str) -> list[Scalar]:
    """Sizes, any of which may be the constant -1."""
    extents = as_sizes(sizes, name)
    for dim, extent in enumerate(extents):
        if extent is not _INFERRED:
            require_size(extent, f"dim {dim}")
    return extents


def _broadcast(x: TensorView, sizes: Sequence[Scalar], dims: Sequence[int]) -> TensorView:
    """Places the dims of `x` at `dims`, inserts the others, and stretches all to `sizes`, where -1 keeps an extent."""
    placed = dict(zip(dims, x._value.shape))
    sources = [placed.get(dim, ONE) for dim in range(len(sizes))]
    extents = [source if size is _INFERRED else size for source, size in zip(sources, sizes)]
    expanded = [dims[dim] for dim in x._expanded]
    for dim, (source, extent) in enumerate(zip(sources, extents)):
        require_stretchable(source, extent, f"dim {dim}")
        if source is ONE:
            expanded.append(dim)
    value = primitives.broadcast(x._value, extents, dims)
    return TensorView(value, x._dtype, (dim for dim in expanded if extents[dim] is not ONE))


@recorded
def size(arg: TensorView, dim: int) -> Val:
    return as_tensor(arg).size(dim)


@recorded
def shape(arg: TensorView, /) -> list[Val]:
    return as_tensor(arg).shape()


@recorded
def broadcast(arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
    """Inserts a dim of size 1 at each True."""
    x = as_tensor(arg)
    flags = [as_flag(flag, "each entry of is_broadcast_dim") for flag in as_list(is_broadcast_dim, "is_broadcast_dim")]
    dims = [dim for dim, inserted in enumerate(flags) if not inserted]
    if len(dims) != x.ndim:
        raise RuntimeError(f"is_broadcast_dim has {len(dims)} False entries, but the tensor has rank {x.ndim}")
    return _broadcast(x, [_INFERRED] * len(flags), dims)


@recorded
def broadcast_in_dim(arg: TensorView, shape: Sizes, broadcast_dims: Sequence[int]) -> TensorView:
    """Expands to `shape`. `broadcast_dims` are the positions that the dims of `arg` take, in any order."""
    x, sizes = as_tensor(arg), _as_shape(shape, "shape")
    _expect_no_fewer_dims(x, sizes)
    expect_length(as_list(broadcast_dims, "broadcast_dims"), x.ndim, "broadcast_dims")
    return _broadcast(x, sizes, sorted(as_dims(broadcast_dims, len(sizes), "broadcast_dims")))


@recorded
def expand(arg: TensorView, shape: Sizes) -> TensorView:
    """Stretches broadcast dims, and may add leading ones. -1 keeps a size."""
    x, sizes = as_tensor(arg), _as_shape(shape, "shape")
    _expect_no_fewer_dims(x, sizes)
    return _broadcast(x, sizes, range(len(sizes) - x.ndim, len(sizes)))


def _expect_no_fewer_dims(x: TensorView, sizes: Sequence[Scalar]) -> None:
    if len(sizes) < x.ndim:
        raise RuntimeError(f"shape has length {len(sizes)}, but the tensor already has rank {x.ndim}")


@recorded
def squeeze(arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False) -> TensorView:
    """Removes broadcast dims, and expanded ones too if `squeeze_expanded`."""
    x = as_tensor(arg)
    value, dims, squeeze_expanded = x._value, as_dims(dims, x.ndim), as_flag(squeeze_expanded, "squeeze_expanded")
    for dim in dims:
        _require_squeezable(x, dim, squeeze_expanded)
    if x._expanded.intersection(dims):
        first = [ONE if dim in dims else extent for dim, extent in enumerate(value.shape)]
        value = primitives.narrow(value, [ZERO] * x.ndim, first)
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    value = primitives.reshape(value, [value.shape[dim] for dim in kept]) if dims else primitives.copy(value)
    return TensorView(value, x._dtype, expanded_among(x, kept))


def _require_squeezable(x: TensorView, dim: int, squeeze_expanded: bool) -> None:
    extent = x._value.shape[dim]
    if dim in x._expanded:
        if not squeeze_expanded:
            raise RuntimeError(f"dim {dim} is expanded to size {extent}, which needs squeeze_expanded=True")
        require(apply("gt", extent, ZERO), f"dim {dim} is expanded to size 0, so it has no element to keep")
    elif may_stretch(extent):
        require(apply("eq", extent, ONE), f"dim {dim} must have size 1, but has size {{0}}", extent)
    else:
        raise RuntimeError(f"dim {dim} must be a broadcast dim of size 1, but has size {extent}")


@recorded
def reshape(arg: TensorView, new_shape: Sizes) -> TensorView:
    """The same elements in row-major order. One size may be the constant -1."""
    x, extents = as_tensor(arg), _as_shape(new_shape, "new_shape")
    if extents.count(_INFERRED) > 1:
        raise RuntimeError(f"only one size can be -1, but new_shape is {extents}")
    count, given = x._value.numel, index.product(extent for extent in extents if extent is not _INFERRED)
    if _INFERRED in extents:
        require(apply("gt", given, ZERO), "the size -1 is ambiguous, as another size is 0")
        message = "the tensor has {0} elements, which is not a multiple of {1}, the product of the given sizes"
        require(apply("eq", count % given, ZERO), message, count, given)
        extents[extents.index(_INFERRED)] = count // given
    else:
        require(apply("eq", count, given), "the tensor has {0} elements, but new_shape has {1}", count, given)
    return TensorView(primitives.reshape(x._value, extents), x._dtype)


@recorded
def permute(arg: TensorView, dims: Sequence[int]) -> TensorView:
    x = as_tensor(arg)
    dims = as_permutation(dims, x.ndim, "dims")
    return TensorView(primitives.permute(x._value, dims), x._dtype, expanded_among(x, dims))


@recorded
def stride_order(arg: TensorView, stride_order: Sequence[int]) -> TensorView:
    """A dense copy with a given memory order. `stride_order` ranks each dim, with 0 for the innermost."""
    x, ranks = as_tensor(arg), as_ints(stride_order, "stride_order")
    if ranks and sorted(ranks) != list(range(x.ndim)):
        raise RuntimeError(f"{ranks} is not a permutation of the dims of a tensor of rank {x.ndim}")
    return TensorView(primitives.copy(x._value, memory_order(ranks) if ranks else None), x._dtype, x._expanded)
