"""Conversions of quantised tensors that round nothing, or only a product with an FP32 scale."""

from __future__ import annotations

import torch

from fusion.gemm.checks import expect_dtype, expect_rows_or_columns, matched_sizes
from fusion.gemm.graphs import declare
from fusion.gemm.utils.arguments import FP4_PAIRS, expect_positive, expect_shape, letters_of, matrix_dims
from fusion.gemm.utils.computing import Job, computing, returning
from fusion.gemm.utils.sizes import ceil_div
from fusion.ir import DataType, Graph, Tensor
from fusion.ir.formats import bitwise
from fusion.ir.formats.quantization import NVFP4_BLOCK, dequantize, expand_scales
from fusion.ir.formats.scale_layouts import swizzle
from fusion.ir.functions import eq, ne, reduce_max
from fusion.ir.primitives import bitcast, cast, permute, require, reshape

_EXPONENT_FIELD = 0xFF << 23


def convert_to_fp8(x: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """FP4 values as E4M3, beside the same scales. The dim of stride 1 doubles, and still has stride 1."""
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise RuntimeError(f"x is of type {type(x).__name__}, but it must be a pair of values and scales")
    q, s = x
    if isinstance(q, torch.Tensor) and q.dtype == torch.float8_e4m3fn:
        return q, s
    (values,) = _fp4_to_fp8((), (q,))
    return values if _packs_rows(q) else values.mT, s


def cast_back_from_fp4(
    packed: torch.Tensor, sf: torch.Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> torch.Tensor:
    """The FP32 values that the results of `per_token_cast_to_fp4` stand for."""
    return _fp4_to_fp32((gran_k, use_packed_ue8m0), (packed, sf))[0]


def convert_nvfp4_to_bf16(q: torch.Tensor, sf: torch.Tensor, gran_mn: int = 1) -> torch.Tensor:
    """E2M1 values times their E4M3 scales, which BF16 holds exactly. The tensor's factor is left to divide by."""
    return _nvfp4_to_bf16((gran_mn,), (q, sf))[0]


def to_cublaslt_vec16_sf_layout(sf: torch.Tensor) -> torch.Tensor:
    """FP32 scales for each 32 elements, as swizzled E4M3 bytes for each 16. The host waits to learn if all fit."""
    return _to_vec16((), (sf,))[0]


def pack_ue8m0_to_int(x: torch.Tensor) -> torch.Tensor:
    """The exponent bytes of FP32 powers of two, four of the last dim to an int32. A kernel checks the values."""
    return _pack_exponents((), (x,))[0]


def unpack_ue8m0_from_int(packed_sf: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_ue8m0_to_int`. Each byte becomes an FP32 exponent, so 0 gives zero and 255 gives inf."""
    return _unpack_exponents((), (packed_sf,))[0]


def transpose_packed_fp4(a: torch.Tensor) -> torch.Tensor:
    """FP4 pairs `[N, M/2]`, for pairs `[M, N/2]`."""
    return _transpose_fp4((), (a,))[0]


def _packs_rows(q: torch.Tensor) -> bool:
    return q.stride(-1) == 1 or q.stride(-2) != 1


@computing
def _fp4_to_fp8(q: torch.Tensor) -> Job:
    dims = matrix_dims("q", q)
    expect_dtype("q", q, *FP4_PAIRS, torch.float8_e4m3fn)
    expect_rows_or_columns("q", q)
    return Job(_fp8_graph, (q.dtype, dims, bool(_packs_rows(q))))


def _fp8_graph(dtype: torch.dtype, dims: str, packs_rows: bool) -> Graph:
    q = declare(dims, dtype, ())
    rows = q if packs_rows else permute(q, (*range(q.rank - 2), q.rank - 1, q.rank - 2))
    return returning([q], bitwise.unpack_e2m1(rows, -1, DataType.Float8_e4m3fn))


@computing
def _fp4_to_fp32(gran_k: int, has_words: bool, packed: torch.Tensor, sf: torch.Tensor) -> Job:
    sizes = matched_sizes(packed=(packed, "mn"), sf=(sf, "ms"))
    expect_positive("gran_k", gran_k)
    expect_dtype("packed", packed, *FP4_PAIRS)
    expect_dtype("sf", sf, torch.int32 if has_words else torch.float32)
    count = ceil_div(2 * sizes["n"], gran_k * (4 if has_words else 1))
    expect_shape("sf", sf, (sizes["m"], count), f"for rows of {2 * sizes['n']} values")
    return Job(_dequantizing_graph, (packed.dtype, int(sizes["n"]), sf.dtype, int(count), (1, gran_k), DataType.Float))


@computing
def _nvfp4_to_bf16(gran_mn: int, q: torch.Tensor, sf: torch.Tensor) -> Job:
    sizes = matched_sizes(q=(q, "mn"), sf=(sf, "rs"))
    expect_positive("gran_mn", gran_mn)
    expect_dtype("q", q, *FP4_PAIRS)
    expect_dtype("sf", sf, torch.float8_e4m3fn)
    count = ceil_div(2 * sizes["n"], NVFP4_BLOCK)
    expect_shape("sf", sf, (ceil_div(sizes["m"], gran_mn), count), f"for blocks of {gran_mn} by {NVFP4_BLOCK} values")
    block = (gran_mn, NVFP4_BLOCK)
    return Job(_dequantizing_graph, (q.dtype, int(sizes["n"]), sf.dtype, int(count), block, DataType.BFloat16))


def _dequantizing_graph(
    dtype: torch.dtype, n: int, scale_type: torch.dtype, count: int, block: tuple[int, int], result: DataType
) -> Graph:
    q, sf = declare("mn", dtype, (("n", n),)), declare("ms" if block[0] == 1 else "rs", scale_type, (("s", count),))
    scales = bitwise.unpack_ue8m0(sf, 1) if scale_type == torch.int32 else sf
    return returning([q, sf], cast(dequantize(bitwise.unpack_e2m1(q, 1, DataType.Float), scales, block), result))


@computing
def _to_vec16(sf: torch.Tensor) -> Job:
    matched_sizes(sf=(sf, "mk"))
    expect_dtype("sf", sf, torch.float32)
    return Job(_vec16_graph, (), "each entry of sf must be a power of two from 2^-9 to 2^8, but some are not")


def _vec16_graph() -> Graph:
    sf = declare("mk", torch.float32, ())
    narrow = cast(sf, DataType.Float8_e4m3fn)
    doubled = expand_scales(bitcast(narrow, DataType.Byte), (1, 2), (sf.shape[0], sf.shape[1] * 2))
    rounded, power = cast(narrow, DataType.Float), bitwise.ceil_to_power_of_two(sf)
    misfits = ne(sf, rounded) | ne(sf, power)
    return returning([sf], swizzle(doubled), reduce_max(misfits, (0, 1)))


@computing
def _pack_exponents(x: torch.Tensor) -> Job:
    dims, length = _checked_rows("x", x, torch.float32)
    if length % 4:
        raise RuntimeError(f"a row of x has {length} scales, but to be packed it must have a multiple of 4")
    return Job(_packing_graph, (dims, length))


def _packing_graph(dims: str, length: int) -> Graph:
    x = declare(dims, torch.float32, ((dims[-1], length),))
    is_exponent = eq(bitcast(x, DataType.Int32), bitcast(_exponent_of(x), DataType.Int32))
    return returning([x], bitwise.pack_ue8m0(require(x, is_exponent, "x must hold positive powers of two, or 0"), -1))


@computing
def _unpack_exponents(packed_sf: torch.Tensor) -> Job:
    return Job(_unpacking_graph, _checked_rows("packed_sf", packed_sf, torch.int32))


def _unpacking_graph(dims: str, length: int) -> Graph:
    words = declare(dims, torch.int32, ((dims[-1], length),))
    return returning([words], _exponent_of(bitwise.unpack_ue8m0(words, -1)))


def _checked_rows(name: str, x: torch.Tensor, dtype: torch.dtype) -> tuple[str, int]:
    """The letters of the dims of `x`, and the length of the last."""
    dims = letters_of(x) or "a"
    sizes = matched_sizes(**{name: (x, dims)})
    expect_dtype(name, x, dtype)
    return dims, int(sizes[dims[-1]])


def _exponent_of(x: Tensor) -> Tensor:
    """`x` with its sign and its mantissa cleared."""
    return bitcast(bitcast(x, DataType.Int32) & _EXPONENT_FIELD, DataType.Float)


@computing
def _transpose_fp4(a: torch.Tensor) -> Job:
    sizes = matched_sizes(a=(a, "mn"))
    expect_dtype("a", a, *FP4_PAIRS)
    if sizes["m"] % 2:
        raise RuntimeError(f"a has {sizes['m']} rows, but it must have an even number, as a byte holds two FP4 values")
    return Job(_transposing_graph, (a.dtype,))


def _transposing_graph(dtype: torch.dtype) -> Graph:
    a = declare("mn", dtype, ())
    values = bitwise.unpack_e2m1(reshape(a, (a.shape[0] // 2 * 2, a.shape[1])), 1, DataType.Float)
    return returning([a], bitcast(bitwise.pack_e2m1(permute(values, (1, 0)), 1), a.dtype))
