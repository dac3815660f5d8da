"""Builds matmuls with block scales or groups, and rewrites them into forms that a GEMM kernel or ATen can run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusion.ir import index, primitives
from fusion.ir.dtypes import DataType
from fusion.ir.functions import clamp, eq, maximum, minimum, round_up, trunc_div, where
from fusion.ir.primitives import broadcast, cast, copy, gather, iota, permute, require, reshape
from fusion.ir.reshaping import repeat_interleave, take_or_zero
from fusion.ir.scalar import ONE, Scalar, constant
from fusion.ir.tensor import ExternMatmul, Gather, GroupedBy, Grouping, Matmul, Membership, OperandLike, Tensor


@dataclass(frozen=True)
class Scales:
    """A matmul's block scales: Float `[..., M, K / block]` and `[..., K / block, N]`, with the quotients rounded up.

    They have the batch or group dims of the operands. A kernel reads them from the stored values that they are views
    of, so cast scales first and `repeat_interleave` them afterwards, or the repeated tensor is stored.
    """

    left: Tensor
    right: Tensor
    block: int


@dataclass(frozen=True)
class Groups:
    """The groups of a grouped matmul."""

    grouping: Grouping
    bounds: tuple[Tensor, ...]
    """Integer tensors: `(ids,)` or `(starts, ends)`. The kernel evaluates any elementwise ops that lead to them."""


def matmul(
    a: Tensor, b: Tensor, scales: Scales | None = None, groups: Groups | None = None, *, fast: bool = False
) -> Matmul:
    """Builds a `Matmul`. That class and `GroupedBy` give the shapes."""
    grouping, bounds = (groups.grouping, groups.bounds) if groups else (None, ())
    leading = bounds[0].shape if grouping and grouping.by is GroupedBy.K else ()
    operands = a, b, *((scales.left, scales.right) if scales else ()), *bounds
    shape = *leading, *a.shape[:-1], b.shape[-1]
    return Matmul(operands, shape, accumulator_type(a.dtype), None, scales.block if scales else None, grouping, fast)


def accumulator_type(operand: DataType) -> DataType:
    """The type in which tensor cores add up the products of operands of this type."""
    return DataType.Int32 if operand is DataType.Char else DataType.Float


def sum_of_products(terms: Sequence[tuple[Tensor, Tensor]]) -> Matmul:
    """`a0 @ b0 + a1 @ b1 + ...` as one matmul with a longer K."""
    left, right = zip(*terms, strict=True)
    return matmul(primitives.cat(left, left[0].rank - 1), primitives.cat(right, right[0].rank - 2))


def gathered_rows(x: Tensor, positions: Tensor) -> Tensor:
    """The rows of a matrix at these positions, and zeros for -1. A GEMM kernel gathers them as it loads its operand."""
    at = broadcast(positions, (positions.shape[0], x.shape[1]), [0])
    return Gather((x, at), at.shape, x.dtype, 0, in_range=True, or_zero=True)


def membership(starts: Tensor, ends: Tensor, shape: tuple[Scalar, ...]) -> Tensor:
    return Membership((starts, ends), shape, DataType.Int)


def in_groups(member: Tensor, value: Tensor, elsewhere: OperandLike) -> Tensor:
    """`value` in the rows that are in a group, and `elsewhere` in the rest. `member` is a `Membership`.

    If `elsewhere` is the tensor that the result overwrites, a GEMM kernel skips the rows that are in no group.
    """
    is_member = member >= 0
    return where(broadcast(is_member, value.shape, range(member.rank)), value, elsewhere)


def starts_of(ends: Tensor) -> Tensor:
    """The starts of groups that follow each other from 0, given their ends."""
    return primitives.pad(ends, [ONE], [-ONE], constant(0, ends.dtype))


def with_checked_ends(ends: Tensor, extent: Scalar, message: str, alignment: int = 1) -> Tensor:
    """Adds a check to the ends of consecutive groups, each of which starts at a multiple of `alignment`.

    It is an error for a group to end before it starts, or beyond `extent`. An empty group may repeat the end before it.
    """
    before = starts_of(ends)
    is_ordered = before <= ends
    if alignment > 1:
        has_started = round_up(before, alignment) <= ends
        is_ordered = eq(before, ends) | has_started
    return require(ends, is_ordered & in_bounds(ends, extent), message)


def in_bounds(x: Tensor, extent: Scalar) -> Tensor:
    """Whether each integer satisfies `0 <= x <= extent`."""
    return (x >= 0) & (cast(x, DataType.Int) <= extent)


def clamp_spans(starts: Tensor, ends: Tensor, extent: Scalar) -> tuple[Tensor, Tensor]:
    """The spans in Int, clamped as a `Matmul` clamps them: `0 <= start <= end <= extent`."""
    starts = clamp(cast(starts, DataType.Int), 0, extent)
    return starts, clamp(cast(ends, DataType.Int), starts, extent)


class Realignment:
    """Moves spans along a dim apart, so that each starts and ends at a multiple of `unit`. Zeros fill the gaps."""

    def __init__(self, starts: Tensor, ends: Tensor, extent: Scalar, unit: int) -> None:
        starts, ends = clamp_spans(starts, ends, extent)
        lengths = ends - starts
        self.extent = (index.ceil_divide(extent, unit) + starts.shape[0]) * unit
        self.ends = primitives.scan("sum", round_up(lengths, unit), 0)
        self.starts = starts_of(self.ends)
        member = membership(self.starts, self.ends, (self.extent,))
        group = maximum(member, 0)
        inside = iota(self.extent) - gather(self.starts, group, 0)
        is_real = inside < gather(lengths, group, 0)
        found = where(is_real, inside + gather(starts, group, 0), -1)
        self.positions = copy(in_groups(member, found, -1), boundary=True)
        """For each new position, the old position that it comes from, or -1 in a gap."""


def with_aligned_groups(x: Matmul, unit: int, order: Callable[[Tensor], Sequence[int]]) -> Matmul:
    """The same K-grouped matmul, on copies of the operands in which each group is padded to a multiple of `unit`.

    `order` gives the memory order of a matrix. Its copy has the same order, so that the reads and the writes are both
    coalesced.
    """
    assert x.grouping is not None
    a, b = x.matrices
    moved = Realignment(x.bounds[0], x.bounds[1], a.shape[1], unit)
    operands = [
        permute(take_or_zero(permute(matrix, dims), dims.index(k), moved.positions), dims)
        for matrix, k, dims in ((a, 1, order(a)), (b, 0, order(b)))
    ]
    if x.block is not None:
        starts, ends = (trunc_div(round_up(each, x.block), x.block) for each in x.bounds)
        blocks = Realignment(starts, ends, x.scales[0].shape[1], unit // x.block).positions
        operands += take_or_zero(x.scales[0], 1, blocks), take_or_zero(x.scales[1], 0, blocks)
    grouping = replace(x.grouping, alignment=unit, ragged=False)
    return replace(x, operands=(*operands, moved.starts, moved.ends), grouping=grouping)


def unpacked(x: Matmul) -> Matmul:
    """The same matmul without `Grouping.packed`: the groups' matrices are gathered side by side along K."""
    if x.grouping is None or not x.grouping.packed:
        return x
    (a, b), k = x.matrices, x.source.shape[1]
    starts, ends = clamp_spans(x.bounds[0], x.bounds[1], k)
    group = maximum(membership(starts, ends, (k,)), 0)
    start, width = (copy(gather(each, group, 0), boundary=True) for each in (starts, ends - starts))

    def side_by_side(packed: Tensor) -> Tensor:
        rows, shape = packed.shape[0], packed.shape
        top = start * (rows - 1) + iota(k)
        down = broadcast(iota(rows), shape, [0]) * width
        at = reshape(top + down, (packed.numel,))
        inside = minimum(at, packed.numel - 1)
        return reshape(gather(reshape(packed, (packed.numel,)), inside, 0), shape)

    matrices = side_by_side(a), permute(side_by_side(permute(b, (1, 0))), (1, 0))
    return replace(x, operands=(*matrices, *x.operands[2:]), grouping=replace(x.grouping, packed=False))


def as_extern_call(x: Matmul, reason: str = "") -> Tensor:
    """The matmul as an extern call on FP32 operands, to which any scales have been applied."""
    a, b = (cast(each, x.dtype) for each in unpacked(x).matrices)
    if x.block is not None:
        a = a * repeat_interleave(x.scales[0], a.rank - 1, x.block, a.shape[-1])
        b = b * repeat_interleave(x.scales[1], b.rank - 2, x.block, b.shape[-2])
    if x.grouping is None:
        return ExternMatmul((a, b), x.shape, x.dtype, "matmul", reason)
    if x.grouping.by is GroupedBy.K:
        return ExternMatmul((a, b, *x.bounds), x.shape, x.dtype, "matmul_by_k", reason)
    if x.grouping.by is GroupedBy.ROW_IDS:
        return ExternMatmul((a, b, *x.bounds), x.shape, x.dtype, "matmul_by_row", reason)
    # A search for a row's group skips most groups. Storing the ends first runs any check on them for every group.
    ids = membership(x.bounds[0], copy(x.bounds[1], boundary=True), a.shape[:-1])
    if a.rank == 3:
        return in_groups(ids, ExternMatmul((a, b), x.shape, x.dtype, "matmul", reason), 0)
    return ExternMatmul((a, b, ids), x.shape, x.dtype, "matmul_by_row", reason)
