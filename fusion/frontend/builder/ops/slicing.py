"""Ops that cut tensors, extend them and join them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusion.frontend.builder.arguments import Sizes, ValLike, as_scalar, as_sizes, as_tensor
from fusion.frontend.builder.handles import TensorView
from fusion.frontend.builder.literals import as_dim, as_flag, as_int, as_list, expect_length
from fusion.frontend.builder.ops.broadcasting import require_equal, require_size
from fusion.frontend.builder.ops.factories import iota
from fusion.frontend.builder.ops.promotion import as_element
from fusion.frontend.builder.ops.shapes import broadcast
from fusion.frontend.builder.ops.table import rows
from fusion.frontend.builder.recording import recorded, require
from fusion.ir import Scalar, Tensor, index, primitives
from fusion.ir.arithmetic import all_of, apply, slice_bound
from fusion.ir.scalar import ONE, ZERO
from fusion.ir.tensor import Pad, with_extent

sub, ge, where = rows("sub", "ge", "where")


@recorded
def slice(
    arg: TensorView,
    start_indices: Sizes,
    end_indices: Sizes,
    strides: Sizes | None = None,
    manual_normalization: bool = False,
) -> TensorView:
    """A box of `arg`. Bounds wrap and clamp as in Python, or under `manual_normalization` must already lie inside."""
    x, starts, ends = as_tensor(arg), as_sizes(start_indices, "start_indices"), as_sizes(end_indices, "end_indices")
    steps = [ONE] * x.ndim if strides is None else as_sizes(strides, "strides")
    for name, entries in (("start_indices", starts), ("end_indices", ends), ("strides", steps)):
        expect_length(entries, x.ndim, name)
    manual = as_flag(manual_normalization, "manual_normalization")
    for dim, extent in enumerate(x._value.shape):
        require(apply("eq", steps[dim], ONE), f"strides must be 1, but that of dim {dim} is {{0}}", steps[dim])
        starts[dim], ends[dim] = _bounds(starts[dim], ends[dim], extent, dim, manual)
    extents = [end - start for start, end in zip(starts, ends)]
    expanded = (dim for dim in x._expanded if extents[dim] is not ONE)
    return TensorView(primitives.narrow(x._value, starts, extents), x._dtype, expanded)


def _bounds(start: Scalar, end: Scalar, extent: Scalar, dim: int, manual: bool) -> tuple[Scalar, Scalar]:
    """A start and an end with `0 <= start <= end <= extent`."""
    constants = [bound.value for bound in (start, end) if bound.is_constant]
    if sorted([0, *constants]) != [0, *constants]:
        raise RuntimeError(f"constant bounds need 0 <= start <= end, but dim {dim} has start {start} and end {end}")
    if manual:
        inside = all_of((apply("le", ZERO, start), apply("le", start, end), apply("le", end, extent)))
        require(inside, f"start {{0}} and end {{1}} do not lie in dim {dim}, of size {{2}}", start, end, extent)
        return start, end
    start, end = slice_bound(start, extent), slice_bound(end, extent)
    return start, end if len(constants) == 2 else index.maximum(start, end)


@recorded
def pad(arg: TensorView, pad_widths: Sizes, value: ValLike | None = None) -> TensorView:
    """`pad_widths` are (left, right) pairs from the last dim backward. A negative width crops."""
    x, widths = as_tensor(arg), as_sizes(pad_widths, "pad_widths")
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise RuntimeError(f"pad_widths must be pairs for at most {x.ndim} dims, but has length {len(widths)}")
    fill = ZERO if value is None else as_scalar(value, "value")
    if value is not None and fill.dtype.kind is not x._dtype.kind:
        raise RuntimeError(f"a tensor of {x._dtype.name} cannot be padded with a value of {fill.dtype.name}")
    widths += [ZERO] * (2 * x.ndim - len(widths))
    before, after = widths[0::2][::-1], widths[1::2][::-1]
    padded = primitives.pad(x._value, before, after, as_element(fill, x._dtype))
    for dim, extent in enumerate(padded.shape):
        require_size(extent, f"dim {dim}")
    return TensorView(padded, x._dtype, (dim for dim in x._expanded if before[dim] is after[dim] is ZERO))


@recorded
def cat(tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False) -> TensorView:
    """Under `manual_padding`, each tensor is a result of `pad` that already lies where it will in the result."""
    handles = [as_tensor(each, f"tensor {position}") for position, each in enumerate(as_list(tensors, "tensors"))]
    if not handles:
        raise RuntimeError("the list of tensors is empty")
    first, parts = handles[0], [each._value for each in handles]
    dim = as_dim(dim, first.ndim)
    for position, part in enumerate(parts):
        if part.dtype is not parts[0].dtype or part.rank != first.ndim:
            raise RuntimeError(
                f"dtypes and ranks must agree, but tensor 0 is {first} and tensor {position} is {handles[position]}"
            )
        for other in range(first.ndim):
            if other != dim:
                require_equal(parts[0].shape[other], part.shape[other], f"dim {other} of tensors 0 and {position}")
    if as_flag(manual_padding, "manual_padding"):
        parts = _unpadded(parts, dim)
    return TensorView(primitives.cat(parts, dim), first._dtype)


def _unpadded(parts: Sequence[Tensor], dim: int) -> list[Tensor]:
    """Takes the padding in `dim` off each part, and checks that it placed the parts end to end."""
    for position, part in enumerate(parts):
        if not isinstance(part, Pad):
            raise RuntimeError(f"manual_padding needs results of pad, but tensor {position} is not one")
    total, offset = index.add(*(part.source.shape[dim] for part in parts)), ZERO
    unpadded = []
    for position, part in enumerate(parts):
        fill, *before = part.scalars
        placed = all_of((apply("eq", before[dim], offset), apply("eq", part.shape[dim], total)))
        message = f"tensor {position} must be padded to start at {{0}} of {{1}}, but starts at {{2}} of {{3}}"
        require(placed, message, offset, total, before[dim], part.shape[dim])
        offset += part.source.shape[dim]
        before[dim] = ZERO
        shape = with_extent(part.shape, dim, part.source.shape[dim])
        unpadded.append(replace(part, operands=(part.source, fill, *before), shape=shape))
    return unpadded


@recorded
def triu(arg: TensorView, diagonal: int = 0) -> TensorView:
    """Zeroes what lies below a diagonal of the last two dims."""
    x = as_tensor(arg)
    if x.ndim < 2:
        raise RuntimeError(f"the tensor must have rank 2 or more, but has rank {x.ndim}")
    row, column = broadcast(iota(x.size(-2)), [False, True]), iota(x.size(-1))
    return as_tensor(where(ge(sub(column, row), as_int(diagonal, "diagonal")), x, False))
