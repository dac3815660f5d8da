"""Matrix products with scales or groups: how to build them, and what they mean in terms of plainer values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusion.ir import arithmetic, primitives
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, maximum
from fusion.ir.primitives import broadcast, cast, copy, gather, iota, narrow, permute, pointwise, require, reshape
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, constant
from fusion.ir.tensor import Call, Gather, GroupedBy, Grouping, Matmul, Membership, Tensor


@dataclass(frozen=True)
class Scales:
    """Float `[..., M, K / block]` and `[..., K / block, N]`, rounded up, with the batch or group dims of the operands.

    The values that they are views of are stored. So convert scales first, and `spread` them afterwards.
    """

    left: Tensor
    right: Tensor
    block: int


@dataclass(frozen=True)
class Groups:
    grouping: Grouping
    bounds: tuple[Tensor, ...]
    """Integers: `(ids,)` or `(starts, ends)`. They may be computed elementwise at no cost."""


def matmul(
    a: Tensor, b: Tensor, scales: Scales | None = None, groups: Groups | None = None, *, fast: bool = False
) -> Matmul:
    """See `Matmul` and `GroupedBy` for the shapes."""
    grouping, bounds = (groups.grouping, groups.bounds) if groups else (None, ())
    leading = bounds[0].shape if grouping and grouping.by is GroupedBy.K else ()
    operands = a, b, *((scales.left, scales.right) if scales else ()), *bounds
    shape = *leading, *a.shape[:-1], b.shape[-1]
    return Matmul(operands, shape, DataType.Float, None, scales.block if scales else None, grouping, fast)


def membership(starts: Tensor, ends: Tensor, shape: tuple[Scalar, ...]) -> Tensor:
    return Membership((starts, ends), shape, DataType.Int)


def in_groups(member: Tensor, value: Tensor, elsewhere: Tensor | Scalar) -> Tensor:
    """`value` in the rows that are in a group. If `elsewhere` is what it overwrites, a kernel skips the others."""
    is_member = pointwise("ge", member, constant(0, member.dtype))
    return pointwise("where", broadcast(is_member, value.shape, range(member.rank)), value, elsewhere)


def spread(x: Tensor, dim: int, count: int, extent: Scalar) -> Tensor:
    """A view in which each element along `dim` comes `count` times, up to `extent`."""
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    kept = [each + (each > dim) for each in range(x.rank)]
    repeated = broadcast(x, (*before, x.shape[dim], as_index(count), *after), kept)
    flat = reshape(repeated, (*before, x.shape[dim] * count, *after))
    return narrow(flat, [ZERO] * x.rank, (*before, extent, *after))


def starts_of(ends: Tensor) -> Tensor:
    """Where groups start that follow each other from 0."""
    return primitives.pad(ends, [ONE], [-ONE], constant(0, ends.dtype))


def rounded_up(x: Tensor, multiple: int) -> Tensor:
    """For integers that are not negative."""
    unit = constant(multiple, x.dtype)
    return pointwise("mul", pointwise("div", pointwise("add", x, constant(multiple - 1, x.dtype)), unit), unit)


def with_checked_ends(ends: Tensor, extent: Scalar, message: str, alignment: int = 1) -> Tensor:
    """The ends of groups that follow each other along a dim, each from a multiple of `alignment`.

    It is an error for a group to end before it starts, or beyond `extent`. An empty one may repeat the end before it.
    """
    before = starts_of(ends)
    is_ordered = pointwise("le", before, ends)
    if alignment > 1:
        has_started = pointwise("le", rounded_up(before, alignment), ends)
        is_ordered = pointwise("logical_or", pointwise("eq", before, ends), has_started)
    return require(ends, pointwise("logical_and", is_ordered, at_most(ends, extent)), message)


def at_most(x: Tensor, extent: Scalar) -> Tensor:
    """Whether each integer lies from 0 to `extent`."""
    return pointwise(
        "logical_and", pointwise("ge", x, constant(0, x.dtype)), pointwise("le", cast(x, DataType.Int), _as_int(extent))
    )


def clamped(starts: Tensor, ends: Tensor, extent: Scalar) -> tuple[Tensor, Tensor]:
    """The spans as a `Matmul` takes them, in Int."""
    starts, ends, most = cast(starts, DataType.Int), cast(ends, DataType.Int), _as_int(extent)
    starts = pointwise("minimum", pointwise("maximum", starts, _as_int(ZERO)), most)
    return starts, pointwise("minimum", pointwise("maximum", ends, starts), most)


class Realignment:
    """Moves spans along a dim apart, so that each starts and ends at a multiple of `unit`. Zeros fill them up."""

    def __init__(self, starts: Tensor, ends: Tensor, extent: Scalar, unit: int) -> None:
        starts, ends = clamped(starts, ends, extent)
        lengths = pointwise("sub", ends, starts)
        self.extent = (ceil_divide(extent, unit) + starts.shape[0]) * unit
        self.ends = primitives.scan("sum", rounded_up(lengths, unit), 0)
        self.starts = starts_of(self.ends)
        member = membership(self.starts, self.ends, (self.extent,))
        group = pointwise("maximum", member, _as_int(ZERO))
        inside = pointwise("sub", iota(self.extent), gather(self.starts, group, 0))
        is_real = pointwise("lt", inside, gather(lengths, group, 0))
        found = pointwise("where", is_real, pointwise("add", inside, gather(starts, group, 0)), _as_int(-ONE))
        self.positions = copy(in_groups(member, found, _as_int(-ONE)), boundary=True)
        """Where each element comes from, or -1."""


def taken(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """`x` at these positions along `dim`, and zero where one is negative. None lies beyond the end."""
    shape = (*x.shape[:dim], positions.shape[0], *x.shape[dim + 1 :])
    index = broadcast(positions, shape, [dim])
    if (missing := maximum(x.shape[dim], ONE) - x.shape[dim]) is not ZERO:  # Even an empty one is read at 0.
        after = [missing if each == dim else ZERO for each in range(x.rank)]
        x = primitives.pad(x, [ZERO] * x.rank, after, constant(0, x.dtype))
    found = gather(x, pointwise("maximum", index, _as_int(ZERO)), dim)
    assert isinstance(found, Gather)
    found = replace(found, in_range=True)
    return pointwise("where", pointwise("ge", index, _as_int(ZERO)), found, constant(0, x.dtype))


def with_aligned_depth(x: Matmul, unit: int, order: Callable[[Tensor], Sequence[int]]) -> Matmul:
    """The same product of groups along K, on operands in which each group is padded to a multiple of `unit`.

    `order` tells how a matrix lies in memory. Its copy lies the same way, so that both are walked along their rows.
    """
    assert x.grouping is not None
    a, b = x.matrices
    moved = Realignment(x.bounds[0], x.bounds[1], a.shape[1], unit)
    operands = [
        permute(taken(permute(matrix, dims), dims.index(depth), moved.positions), dims)
        for matrix, depth, dims in ((a, 1, order(a)), (b, 0, order(b)))
    ]
    if x.block is not None:
        starts, ends = (pointwise("div", rounded_up(each, x.block), constant(x.block, each.dtype)) for each in x.bounds)
        blocks = Realignment(starts, ends, x.scales[0].shape[1], unit // x.block).positions
        operands += taken(x.scales[0], 1, blocks), taken(x.scales[1], 0, blocks)
    grouping = replace(x.grouping, run=unit, ragged=False)
    return replace(x, operands=(*operands, moved.starts, moved.ends), grouping=grouping)


def unpacked(x: Matmul) -> Matmul:
    """The same product, with each group's matrices side by side along K."""
    if x.grouping is None or not x.grouping.packed:
        return x
    (a, b), depth = x.matrices, x.source.shape[1]
    starts, ends = clamped(x.bounds[0], x.bounds[1], depth)
    group = pointwise("maximum", membership(starts, ends, (depth,)), _as_int(ZERO))
    start, width = (copy(gather(each, group, 0), boundary=True) for each in (starts, pointwise("sub", ends, starts)))

    def side_by_side(packed: Tensor) -> Tensor:
        rows, shape = packed.shape[0], packed.shape
        top = pointwise("add", pointwise("mul", start, _as_int(rows - 1)), iota(depth))
        down = pointwise("mul", broadcast(iota(rows), shape, [0]), broadcast(width, shape, [1]))
        at = reshape(pointwise("add", broadcast(top, shape, [1]), down), (packed.numel,))
        inside = pointwise("minimum", at, _as_int(packed.numel - 1))
        return reshape(gather(reshape(packed, (packed.numel,)), inside, 0), shape)

    matrices = side_by_side(a), permute(side_by_side(permute(b, (1, 0))), (1, 0))
    return replace(x, operands=(*matrices, *x.operands[2:]), grouping=replace(x.grouping, packed=False))


def in_library(x: Matmul, reason: str = "") -> Tensor:
    """The product as a `Call` on FP32 operands."""
    a, b = (cast(each, x.dtype) for each in unpacked(x).matrices)
    if x.block is not None:
        a = pointwise("mul", a, spread(x.scales[0], a.rank - 1, x.block, a.shape[-1]))
        b = pointwise("mul", b, spread(x.scales[1], b.rank - 2, x.block, b.shape[-2]))
    if x.grouping is None:
        return Call((a, b), x.shape, x.dtype, "matmul", reason)
    if x.grouping.by is GroupedBy.K:
        return Call((a, b, *x.bounds), x.shape, x.dtype, "matmul_by_depth", reason)
    if x.grouping.by is GroupedBy.ROW_IDS:
        return Call((a, b, *x.bounds), x.shape, x.dtype, "matmul_by_row", reason)
    # A search for a row's group skips most groups. Storing the ends first runs any check on them for every group.
    ids = membership(x.bounds[0], copy(x.bounds[1], boundary=True), a.shape[:-1])
    if a.rank == 3:
        return in_groups(ids, Call((a, b), x.shape, x.dtype, "matmul", reason), constant(0, x.dtype))
    return Call((a, b, ids), x.shape, x.dtype, "matmul_by_row", reason)


def _as_int(x: Scalar) -> Scalar:
    return arithmetic.cast(x, DataType.Int)
