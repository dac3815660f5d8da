"""Matmuls with scales or groups. They accumulate and scale in FP32, and round once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from fusion.frontend.builder.arguments import as_tensor
from fusion.frontend.builder.fp4 import FP4
from fusion.frontend.builder.handles import TensorView
from fusion.frontend.builder.literals import as_dtype, as_flag, as_int
from fusion.frontend.builder.ops.block_scales import dequantized, for_each_row, has_a_scale_a_row, unswizzled
from fusion.frontend.builder.ops.broadcasting import require_equal
from fusion.frontend.builder.recording import current, recorded, require
from fusion.ir import Check, DataType, Scalar, Tensor, primitives
from fusion.ir.arithmetic import apply
from fusion.ir.formats.quantization import MX_BLOCK, NVFP4_BLOCK
from fusion.ir.functions import where
from fusion.ir.matmuls import Scales, in_bounds, matmul, starts_of
from fusion.ir.primitives import broadcast, cast, gather, iota, narrow, reshape
from fusion.ir.reshaping import transposed
from fusion.ir.scalar import FALSE, ONE, TRUE, ZERO, as_index
from fusion.ir.scaled_mm import BLOCK, RowSpans, grouped, scaled, with_bias

ScaledResult: TypeAlias = tuple[TensorView, None, None]
"""nvFuser keeps the other two places for the result's block scales and its gamma."""

_FP8 = (DataType.Float8_e4m3fn, DataType.Float8_e5m2)
_PLAIN = (DataType.BFloat16, DataType.Half, DataType.Float)
_SWIZZLED_BLOCKS = {DataType.Float8_e4m3fn: NVFP4_BLOCK, DataType.Float8_e8m0fnu: MX_BLOCK}


@recorded
def scaled_mm(
    mat1: TensorView,
    mat2: TensorView,
    scale1: TensorView,
    scale2: TensorView,
    alpha: TensorView | None = None,
    bias: TensorView | None = None,
    beta: TensorView | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> ScaledResult:
    """`alpha * (mat1 @ mat2) + bias` of FP8 or FP4 matrices, whose scales are as in `torch._scaled_mm`."""
    _expect_plain_result(output_block_scale_size, output_block_scale_dtype, output_gamma)
    if beta is not None:
        raise RuntimeError("beta is not supported")
    a = _checked(mat1, "mat1", (*_FP8, FP4), [2])
    is_fp4 = mat1._dtype is FP4
    b = _checked(mat2, "mat2", [FP4] if is_fp4 else _FP8, [2])
    require_equal(a.shape[1], b.shape[0], "the contracted dim")
    scale_types = [*_SWIZZLED_BLOCKS] if is_fp4 else [DataType.Float, DataType.Float8_e8m0fnu]
    ranks = [2] if as_tensor(scale1, "scale1")._dtype in _SWIZZLED_BLOCKS else [0, 1, 2]
    left, right = _checked(scale1, "scale1", scale_types, ranks), _checked(scale2, "scale2", [scale1._dtype], ranks)
    if scale1._dtype is DataType.Float:
        result = _with_float_scales(a, b, left, right)
    else:
        result = _with_swizzled_scales(a, b, left, right, is_fp4)
    if alpha is not None:
        result = scaled(result, _single(_checked(alpha, "alpha", [DataType.Float], [0, 1]), "alpha"))
    addend = None if bias is None else _shaped(_checked(bias, "bias", _PLAIN, [1]), "bias", b.shape[1:])
    return _rounded(with_bias(result, addend), dtype), None, None


def _with_float_scales(a: Tensor, b: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """A matmul with FP32 scales, whose shapes tell whether they are per tensor, per row or per block."""
    left, right = (
        x if x.rank == 2 else reshape(_single(x, name), (ONE, ONE)) for x, name in ((left, "scale1"), (right, "scale2"))
    )
    b_rows, right_rows = transposed(b), transposed(right)
    left_by_row, right_by_row = has_a_scale_a_row(left, a), has_a_scale_a_row(right_rows, b_rows)
    sides = (left, left_by_row), (right_rows, right_by_row)
    if all(x.shape[1] is ONE and (x.shape[0] is ONE or is_by_row is not FALSE) for x, is_by_row in sides):
        left = left if left.shape[0] is ONE else _shaped(left, "scale1", (a.shape[0], ONE))
        right = right if right.shape[1] is ONE else _shaped(right, "scale2", (ONE, b.shape[1]))
        return scaled(matmul(a, b), left, right)
    # As in torch, at most one operand has square blocks.
    left = for_each_row("scale1", left, a, TRUE if right_by_row is FALSE else left_by_row)
    right_rows = for_each_row("scale2", right_rows, b_rows, right_by_row)
    return matmul(a, b, Scales(left, transposed(right_rows), BLOCK))


def _with_swizzled_scales(a: Tensor, b: Tensor, left: Tensor, right: Tensor, is_fp4: bool) -> Tensor:
    block, k = _SWIZZLED_BLOCKS[left.dtype], a.shape[1]
    left = unswizzled("scale1", left, k, block, a.shape[0])
    right = unswizzled("scale2", right, k, block, b.shape[1])
    if is_fp4:
        return matmul(dequantized(a, left, block), transposed(dequantized(transposed(b), right, block)))
    return matmul(a, b, Scales(left, transposed(right), block))


@recorded
def grouped_mm(
    mat1: TensorView,
    mat2: TensorView,
    offsets: TensorView,
    scale1: TensorView | None = None,
    scale2: TensorView | None = None,
    alpha: TensorView | None = None,
    bias: TensorView | None = None,
    beta: TensorView | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> TensorView | ScaledResult:
    """Groups end at `offsets`: along M if `mat2` is 3-d, along N if `mat1` is, and otherwise along K.

    With scales, the operands are FP8. Without, the result has their type, and comes by itself.
    """
    _expect_plain_result(output_block_scale_size, output_block_scale_dtype, output_gamma)
    if (scale1 is None) != (scale2 is None):
        raise RuntimeError("scale1 and scale2 must be given together")
    a = _checked(mat1, "mat1", _PLAIN if scale1 is None else _FP8, [2, 3])
    b = _checked(mat2, "mat2", [a.dtype] if scale1 is None else _FP8, [2, 3])
    ends = _checked(offsets, "offsets", [DataType.Int32], [1])
    if a.rank == b.rank == 3:
        raise RuntimeError("mat1 and mat2 are both 3-d, so offsets have nothing to cut: use matmul")
    require_equal(a.shape[-1], b.shape[-2], "the contracted dim")
    for count in (*a.shape[:-2], *b.shape[:-2]):
        require_equal(count, ends.shape[0], "the number of groups")
    if given := [name for name, x in (("alpha", alpha), ("bias", bias), ("beta", beta)) if x is not None]:
        # nvFuser records these, and refuses them only when it runs.
        current().checks.setdefault(FALSE, Check(FALSE, f"grouped_mm: {given[0]} is not supported", ()))
    if scale1 is None or scale2 is None:
        return _rounded(grouped(a, b, ends), a.dtype)
    rows = (*(() if b.rank == 3 else ends.shape), a.shape[-2], ONE)
    columns = (*(() if a.rank == 3 else ends.shape), ONE, b.shape[-1])
    scales = [
        _shaped(_checked(x, name, [DataType.Float], [len(shape)]), name, shape)
        for x, name, shape in ((scale1, "scale1", rows), (scale2, "scale2", columns))
    ]
    return _rounded(grouped(a, b, ends, scales), dtype), None, None


@recorded
def cutlass_nvfp4_grouped_mm(
    mat1: TensorView,
    mat2: TensorView,
    scale1: TensorView,
    scale2: TensorView,
    alpha: TensorView,
    problem_sizes: TensorView,
    expert_offsets: TensorView,
    sf_offsets: TensorView,
    dtype: DataType = DataType.BFloat16,
) -> TensorView:
    """NVFP4 `[M, K]` times `[G, K, N]`, times each group's `alpha`.

    A group has `problem_sizes[g, 0]` rows. They start at `expert_offsets[g]`, and their scales at `sf_offsets[g]`.
    """
    a, b = _checked(mat1, "mat1", [FP4], [2]), transposed(_checked(mat2, "mat2", [FP4], [3]))
    (rows, k), (count, columns, _) = a.shape, b.shape
    require_equal(k, b.shape[2], "the contracted dim")

    def for_each_group(x: TensorView, name: str, dtype: DataType, *rest: Scalar) -> Tensor:
        return _shaped(_checked(x, name, [dtype], [1 + len(rest)]), name, (count, *rest))

    factors = for_each_group(alpha, "alpha", DataType.Float)
    sizes = for_each_group(problem_sizes, "problem_sizes", DataType.Int32, as_index(3))
    starts = for_each_group(expert_offsets, "expert_offsets", DataType.Int32)
    shifts = for_each_group(sf_offsets, "sf_offsets", DataType.Int32) - starts
    ends = starts + reshape(narrow(sizes, (ZERO, ZERO), (count, ONE)), (count,))
    is_ordered = (starts_of(ends) <= starts) & (starts <= ends)
    message = "expert_offsets and problem_sizes must give groups that come in order, do not overlap, and lie in mat1"
    checked = primitives.require(ends, is_ordered & in_bounds(ends, rows), message)
    spans = RowSpans(starts, checked, rows)

    left = unswizzled("scale1", _checked(scale1, "scale1", [DataType.Float8_e4m3fn], [2]), k, NVFP4_BLOCK)
    places = iota(rows) + cast(spans.of_each_row(shifts), DataType.Int)
    places = where(spans.member >= 0, places, 0)
    left = gather(left, broadcast(places, (rows, left.shape[1]), [0]), 0)
    right = _checked(scale2, "scale2", [DataType.Float8_e4m3fn], [3])
    right = unswizzled("scale2", _shaped(right, "scale2", (count, *right.shape[1:])), k, NVFP4_BLOCK, columns)
    operands = dequantized(a, left, NVFP4_BLOCK), transposed(dequantized(b, right, NVFP4_BLOCK))
    return _rounded(spans.matmul(*operands, [reshape(factors, (count, ONE, ONE))]), dtype)


def _checked(handle: TensorView, name: str, dtypes: Sequence[DataType], ranks: Sequence[int]) -> Tensor:
    if as_tensor(handle, name)._dtype not in dtypes:
        raise RuntimeError(f"{name} must be {' or '.join(each.name for each in dtypes)}, but is {handle._dtype.name}")
    if handle.ndim not in ranks:
        raise RuntimeError(f"{name} must have rank {' or '.join(map(str, ranks))}, but has rank {handle.ndim}")
    return handle._value


def _shaped(x: Tensor, name: str, shape: tuple[Scalar, ...]) -> Tensor:
    """Checks that `x` has `shape`, and gives it those very extents."""
    for dim, (extent, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        require(
            apply("eq", extent, wanted), f"{name} has size {{0}} in dim {dim}, but it must be {{1}}", extent, wanted
        )
    return reshape(x, shape)


def _single(x: Tensor, name: str) -> Tensor:
    """Checks that `x` has one element, and returns that as a 0-d tensor."""
    return reshape(_shaped(x, name, (ONE,) * x.rank), ())


def _expect_plain_result(block_scale_size: int, block_scale_dtype: DataType, gamma: bool) -> None:
    as_dtype(block_scale_dtype)
    if as_int(block_scale_size, "output_block_scale_size"):
        raise RuntimeError("output_block_scale_size must be 0: quantise the result with nv_block_quantize")
    if as_flag(gamma, "output_gamma"):
        raise RuntimeError("output_gamma is not supported")


def _rounded(x: Tensor, dtype: DataType) -> TensorView:
    if as_dtype(dtype) not in (*_PLAIN, *_FP8):
        raise RuntimeError(f"dtype must be Float, Half, BFloat16 or FP8, but is {dtype.name}")
    return TensorView(cast(x, dtype))
