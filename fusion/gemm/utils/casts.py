"""Quantisation. Each cast returns narrow values `q` and scales `s` with `x ≈ q · s`, all contiguous."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusion.gemm.checks import expect_dtype, matched_sizes
from fusion.gemm.graphs import Constants, declare
from fusion.gemm.utils.arguments import FLOATS, expect_positive, letters_of
from fusion.gemm.utils.computing import Job, computing, returning
from fusion.gemm.utils.sizes import ceil_div
from fusion.ir import DataType, Graph, Tensor
from fusion.ir.formats import bitwise
from fusion.ir.formats.quantization import E2M1, NVFP4_BLOCK, nvfp4_factor, quantize_floored, quantize_nvfp4
from fusion.ir.primitives import bitcast, cast, reshape
from fusion.ir.reshaping import pad_to_multiples

_EXPONENT_OF_ONE = 127


def per_token_cast_to_fp8(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3, with a scale for each `gran_k` elements of a row. To be packed, a row's scales must come in fours."""
    q, s = _cast_by_token((8, use_ue8m0, gran_k, use_packed_ue8m0), (x,))
    return q, _as_words(s) if use_packed_ue8m0 else s


def per_token_cast_to_fp4(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """E2M1 pairs in int8, with ties toward zero. Packed scales are padded with 1.0."""
    q, s = _cast_by_token((4, use_ue8m0, gran_k, use_packed_ue8m0), (x,))
    return q, _as_words(s) if use_packed_ue8m0 else s


def per_block_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3, with a scale for each square of `gran_k` elements a side."""
    q, s = _cast_by_block((use_ue8m0, gran_k), (x,))
    return q[: x.size(0)], s


def per_channel_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3, with a scale for each `gran_k` elements of a column. They must fill the column."""
    q, s = _cast_by_channel((use_ue8m0, gran_k), (x,))
    return q, s


def per_custom_dims_cast_to_fp8(
    x: torch.Tensor, dims: Sequence[int], use_ue8m0: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3, with a scale for each index of `dims`, which covers all the other dims. No dim of the scales has size 1."""
    if not isinstance(dims, tuple | list):
        raise RuntimeError(f"dims is {dims!r}, but it must be a tuple of dims")
    q, s = _cast_by_dims((use_ue8m0, tuple(dims)), (x,))
    return q, s.squeeze()


def cast_to_nvfp4(x: torch.Tensor, gran_mn: int = 1) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """E2M1 pairs `q`, an E4M3 scale `s` for each `gran_mn` by 16 elements, and a 0-d factor `t`: `x ≈ q · s / t`."""
    q, s, factor = _cast_to_nvfp4((gran_mn,), (x,))
    return q[: x.size(0)], s, factor


def ceil_to_ue8m0(x: torch.Tensor) -> torch.Tensor:
    """Rounds each magnitude up to a power of two from 2^-126 to 2^127, in FP32."""
    return _ceil_to_ue8m0((), (x,))[0]


@computing
def _cast_by_token(bits: int, use_ue8m0: bool, gran_k: int, packs: bool, x: torch.Tensor) -> Job:
    n = _columns(x, in_pairs=bits == 4)
    expect_positive("gran_k", gran_k)
    if bits == 4 and gran_k % 2:
        raise RuntimeError(f"gran_k is {gran_k}, but it must be even, as a byte holds two FP4 values")
    if packs and not use_ue8m0:
        raise RuntimeError("use_packed_ue8m0 keeps only the exponent of a scale, so use_ue8m0 must be set too")
    if packs and bits == 8 and (count := ceil_div(n, gran_k)) % 4:
        raise RuntimeError(f"a row of x has {count} scales, but to be packed it must have a multiple of 4")
    return Job(_token_graph, (x.dtype, n, bits, bool(use_ue8m0), gran_k, bool(packs)))


def _token_graph(dtype: torch.dtype, n: int, bits: int, power_of_two: bool, gran_k: int, packs: bool) -> Graph:
    x = _matrix(dtype, n)
    target = E2M1(ties_to_even=False) if bits == 4 else DataType.Float8_e4m3fn
    q, s = quantize_floored(x, (1, gran_k), target, power_of_two=power_of_two)
    if packs:  # Stored as bytes, the scales need no kernel that gathers four.
        s = pad_to_multiples(cast(bitwise.exponent_byte(s), DataType.Byte), (1, 4), _EXPONENT_OF_ONE)
    return returning([x], bitcast(q, DataType.Char) if bits == 4 else q, s)


def _as_words(exponents: torch.Tensor) -> torch.Tensor:
    return exponents.flatten().view(torch.int32).view(exponents.size(0), exponents.size(1) // 4)


@computing
def _cast_by_block(use_ue8m0: bool, gran_k: int, x: torch.Tensor) -> Job:
    n = _columns(x)
    expect_positive("gran_k", gran_k)
    return Job(_block_graph, (x.dtype, n, bool(use_ue8m0), gran_k))


def _block_graph(dtype: torch.dtype, n: int, power_of_two: bool, gran_k: int) -> Graph:
    x = _matrix(dtype, n)
    q, s = quantize_floored(
        _with_whole_blocks(x, gran_k), (gran_k, gran_k), DataType.Float8_e4m3fn, power_of_two=power_of_two
    )
    return returning([x], q, s)


@computing
def _cast_by_channel(use_ue8m0: bool, gran_k: int, x: torch.Tensor) -> Job:
    n = _columns(x)
    expect_positive("gran_k", gran_k)
    if x.size(0) % gran_k:
        raise RuntimeError(f"x has {x.size(0)} rows, but it must have a multiple of gran_k, {gran_k}")
    return Job(_channel_graph, (x.dtype, n, bool(use_ue8m0), gran_k))


def _channel_graph(dtype: torch.dtype, n: int, power_of_two: bool, gran_k: int) -> Graph:
    x = _matrix(dtype, n)
    whole = reshape(x, (x.shape[0] // gran_k * gran_k, x.shape[1]))
    return returning([x], *quantize_floored(whole, (gran_k, 1), DataType.Float8_e4m3fn, power_of_two=power_of_two))


@computing
def _cast_by_dims(use_ue8m0: bool, dims: tuple[int, ...], x: torch.Tensor) -> Job:
    letters = letters_of(x)
    sizes = matched_sizes(x=(x, letters))
    expect_dtype("x", x, *FLOATS)
    if not {*dims} < {*range(x.dim())}:
        raise RuntimeError(f"dims is {dims}, but it must name dims from 0 to {x.dim() - 1}, and leave one to reduce")
    reduced = tuple((letter, int(sizes[letter])) for dim, letter in enumerate(letters) if dim not in dims)
    if not all(size for _, size in reduced):
        raise RuntimeError(f"x has shape {list(x.shape)}, but only a dim in dims may have size 0")
    return Job(_dims_graph, (x.dtype, letters, reduced, bool(use_ue8m0)))


def _dims_graph(dtype: torch.dtype, letters: str, reduced: Constants, power_of_two: bool) -> Graph:
    x, block = declare(letters, dtype, reduced), [dict(reduced).get(letter, 1) for letter in letters]
    return returning([x], *quantize_floored(x, block, DataType.Float8_e4m3fn, power_of_two=power_of_two))


@computing
def _cast_to_nvfp4(gran_mn: int, x: torch.Tensor) -> Job:
    n = _columns(x, in_pairs=True)
    expect_positive("gran_mn", gran_mn)
    return Job(_nvfp4_graph, (x.dtype, n, gran_mn))


def _nvfp4_graph(dtype: torch.dtype, n: int, gran_mn: int) -> Graph:
    x = _matrix(dtype, n)
    factor = nvfp4_factor(x)
    q, s = quantize_nvfp4(_with_whole_blocks(x, gran_mn), (gran_mn, NVFP4_BLOCK), factor)
    return returning([x], bitcast(q, DataType.Char), s, factor)


@computing
def _ceil_to_ue8m0(x: torch.Tensor) -> Job:
    matched_sizes(x=(x, letters_of(x)))
    expect_dtype("x", x, *FLOATS)
    return Job(_ceiling_graph, (x.dtype, letters_of(x)))


def _ceiling_graph(dtype: torch.dtype, dims: str) -> Graph:
    x = declare(dims, dtype, ())
    return returning([x], bitwise.ceil_to_power_of_two(x))


def _columns(x: torch.Tensor, *, in_pairs: bool = False) -> int:
    n = int(matched_sizes(x=(x, "mn"))["n"])
    expect_dtype("x", x, *FLOATS)
    if in_pairs and n % 2:
        raise RuntimeError(f"x has {n} columns, but it must have an even number, as a byte holds two FP4 values")
    return n


def _matrix(dtype: torch.dtype, n: int) -> Tensor:
    return declare("mn", dtype, (("n", n),))


def _with_whole_blocks(x: Tensor, gran_mn: int) -> Tensor:
    """Pads `x` with rows of zeros to whole blocks. The caller slices them off `q`, which saves a second kernel."""
    return pad_to_multiples(x, (gran_mn, 1))
