"""Block quantisation to NVFP4 and MXFP8, and the swizzled storage of its scales."""

from __future__ import annotations

from fusion.frontend.builder import fp4
from fusion.frontend.builder.arguments import as_tensor
from fusion.frontend.builder.handles import TensorView
from fusion.frontend.builder.literals import as_dtype, as_flag, as_int
from fusion.frontend.builder.ops.broadcasting import require_equal
from fusion.frontend.builder.recording import recorded, require
from fusion.ir import DataType, Kind, Tensor
from fusion.ir.arithmetic import apply
from fusion.ir.formats.quantization import MX_BLOCK, NVFP4_BLOCK, quantize_mx, quantize_nvfp4
from fusion.ir.formats.scale_layouts import TILE, RowGroups, regroup, stored_swizzled
from fusion.ir.primitives import cast, copy, reshape
from fusion.ir.scalar import ZERO

_BLOCK_SIZES = {DataType.Float4_e2m1fn: NVFP4_BLOCK, DataType.Float8_e4m3fn: MX_BLOCK}


@recorded
def nv_block_quantize(
    input: TensorView,
    global_scale: TensorView | None = None,
    swizzle_block_scales: bool = False,
    block_size: int = 16,
    dtype: DataType = DataType.Float4_e2m1fn,
) -> tuple[TensorView, TensorView]:
    """The values, and a scale for each block along the last dim: E4M3 for NVFP4, and E8M0 for MXFP8."""
    values, scales = _quantize(input, global_scale, block_size, dtype)
    if not as_flag(swizzle_block_scales, "swizzle_block_scales"):
        return values, TensorView(copy(scales, range(scales.rank)))
    if dtype is not fp4.FP4:
        raise RuntimeError(f"only {fp4.FP4.name} has swizzled scales, but dtype is {dtype.name}")
    _expect_matrix(scales)
    return values, TensorView(stored_swizzled(scales, scales.shape))


@recorded
def nv_grouped_block_quantize(
    input: TensorView,
    input_offsets: TensorView,
    output_offsets: TensorView,
    global_scale: TensorView | None = None,
    block_size: int = 16,
    dtype: DataType = DataType.Float4_e2m1fn,
) -> tuple[TensorView, TensorView]:
    """`nv_block_quantize` of a matrix, with its scales stored as by `preprocess_grouped_matmul_input_sf`."""
    values, scales = _quantize(input, global_scale, block_size, dtype)
    return values, preprocess_grouped_matmul_input_sf(TensorView(scales), input_offsets, output_offsets)


@recorded
def preprocess_grouped_matmul_input_sf(
    input: TensorView, input_offsets: TensorView, output_offsets: TensorView
) -> TensorView:
    """Moves each group of rows from its input offset to its output offset, and stores the result swizzled."""
    scales = as_tensor(input, "input")._value
    _expect_matrix(scales)
    if input._dtype is fp4.FP4:
        raise RuntimeError(f"a scale must fill whole bytes, but the input is {input._dtype.name}")
    starts, new_starts = _offsets(input_offsets, "input_offsets"), _offsets(output_offsets, "output_offsets")
    require_equal(starts.shape[0], new_starts.shape[0], "input_offsets and output_offsets")
    rows = scales.shape[0] + starts.shape[0] * (TILE[0] - 1)
    message = "input_offsets must rise within the input's rows, and output_offsets must leave each group its own room"
    spaced = regroup(scales, RowGroups.of_starts(starts, scales.shape[0]), new_starts, rows, message)
    return TensorView(stored_swizzled(spaced, scales.shape), input._dtype)


def _quantize(
    handle: TensorView, global_scale: TensorView | None, block_size: int, dtype: DataType
) -> tuple[TensorView, Tensor]:
    x = as_tensor(handle, "input")._value
    if handle._dtype not in (DataType.Float, DataType.Half, DataType.BFloat16):
        raise RuntimeError(f"the input must be Float, Half or BFloat16, but is {handle._dtype.name}")
    if not x.rank:
        raise RuntimeError("the input must have a dim, but is 0-d")
    if (side := _BLOCK_SIZES.get(as_dtype(dtype, allows_fp4=True))) is None:
        raise RuntimeError(f"dtype must be {' or '.join(each.name for each in _BLOCK_SIZES)}, but is {dtype.name}")
    if as_int(block_size, "block_size") != side:
        raise RuntimeError(f"block_size must be {side} for {dtype.name}, but is {block_size}")
    *outer, length = x.shape
    require(apply("eq", length % side, ZERO), f"the last dim has size {{0}}, which is no multiple of {side}", length)
    whole, block, order = reshape(x, (*outer, length // side * side)), (*[1] * len(outer), side), range(x.rank)
    if dtype is fp4.FP4:
        pairs, scales = quantize_nvfp4(whole, block, _factor(global_scale))
        values = fp4.unpacked(pairs, order)._value
        return TensorView(reshape(values, x.shape), dtype, stored=copy(pairs, order)), scales
    if global_scale is not None:
        raise RuntimeError(f"only {fp4.FP4.name} has a global scale, but dtype is {dtype.name}")
    values, scales = quantize_mx(whole, block, dtype)
    return TensorView(copy(reshape(values, x.shape), order)), scales


def _factor(global_scale: TensorView | None) -> Tensor | None:
    if global_scale is None:
        return None
    if as_tensor(global_scale, "global_scale").ndim or global_scale._dtype is not DataType.Float:
        raise RuntimeError(f"global_scale must be a 0-d Float, but is {global_scale}")
    return global_scale._value


def _offsets(handle: TensorView, name: str) -> Tensor:
    if as_tensor(handle, name).ndim != 1 or handle._dtype.kind is not Kind.INTEGER:
        raise RuntimeError(f"{name} must be a vector of integers, but is {handle}")
    return cast(handle._value, DataType.Int)


def _expect_matrix(scales: Tensor) -> None:
    if scales.rank != 2:
        raise RuntimeError(f"swizzled scales are a matrix, but the input has rank {scales.rank}")
