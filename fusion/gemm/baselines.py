"""Calls of cuBLASLt that compute what an FP8 or FP4 GEMM does, so that the two can be timed and compared."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fusion.gemm.calls import Runner
from fusion.gemm.checks import Argument, Pair, checked_pair, expect_dtype, matched_sizes
from fusion.gemm.cublas import SCALED_BLOCK, has_block_scaled_kernel, scaled_in_cublas
from fusion.gemm.custom_ops import writes
from fusion.gemm.dense import NT, cublaslt_gemm_nt
from fusion.gemm.encodings import FP4, GRAN_K, GRAN_MN, SCALES_IN_WORD
from fusion.gemm.nvfp4 import cublaslt_nvfp4_gemm_nt
from fusion.gemm.problems import Addend, call_gemm, checked_sizes
from fusion.gemm.utils import ceil_div, convert_to_fp8, to_cublaslt_vec16_sf_layout, unpack_ue8m0_from_int


def make_cublas_gemm(a: Argument, b: Argument, d: Tensor, c: Tensor | None = None) -> Callable[[], None]:
    """A cuBLASLt call that computes `d = c + a @ b.T`, with its operands converted beforehand.

    Two FP4 pairs take the NVFP4 GEMM. Other pairs take the block-scaled FP8 GEMM where cuBLASLt has one, and otherwise
    are scaled into BF16. Two tensors without scales take `cublaslt_gemm_nt`.
    """
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return functools.partial(cublaslt_gemm_nt, a, b, d, c)
    a, b = checked_pair("a", a), checked_pair("b", b)
    if a[0].dtype in FP4 and b[0].dtype in FP4:
        left, right = ((x, to_cublaslt_vec16_sf_layout(s) if s.dtype is torch.float32 else s) for x, s in (a, b))
        return functools.partial(cublaslt_nvfp4_gemm_nt, left, right, d, c)
    (left, gran_a), (right, gran_b) = _with_row_scales("a", a, "m"), _with_row_scales("b", b, "n")
    if gran_a == gran_b == SCALED_BLOCK and has_block_scaled_kernel(left[0], right[0]):
        left, right = ((x.contiguous(), scales.mT.contiguous().mT) for x, scales in (left, right))
        return functools.partial(cublaslt_block_scaled_gemm_nt, left, right, d, c)
    return functools.partial(cublaslt_gemm_nt, _in_bf16(left, gran_a), _in_bf16(right, gran_b), d, c)


@writes
def cublaslt_block_scaled_gemm_nt(a: Pair, b: Pair, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a @ b.T`, for the pairs that `make_cublas_gemm` has laid out for cuBLASLt's 1 by 128 blocks."""
    call_gemm(_prepare, (), (a, b), d, c)


def _prepare(addend: Addend, a: Pair, b: Pair, d: Tensor, c: Tensor | None = None) -> Runner:
    checked_sizes(NT, a[0], b[0], d, c)
    return scaled_in_cublas(addend)


def _with_row_scales(name: str, x: Pair, letter: str) -> tuple[Pair, int]:
    """The operand as E4M3 with FP32 scales for each row, and the length along K that a scale covers."""
    matched_sizes(**{name: (x[0], f"{letter}k"), f"sf{name}": (x[1], "rs")})
    expect_dtype(name, x[0], torch.float8_e4m3fn, *FP4)
    expect_dtype(f"sf{name}", x[1], torch.float32, torch.int32)
    data, scales = convert_to_fp8(x)
    gran_mn, gran_k = _block_of(name, data, scales)
    if scales.dtype is torch.int32:
        scales = unpack_ue8m0_from_int(scales)
    return (data, scales.repeat_interleave(gran_mn, 0)[: data.size(0), : ceil_div(data.size(1), gran_k)]), gran_k


def _block_of(name: str, data: Tensor, scales: Tensor) -> tuple[int, int]:
    """The block that a scale covers. The call has no recipe, so this follows from the shapes."""
    (rows, k), is_packed = data.shape, scales.dtype is torch.int32
    in_element = SCALES_IN_WORD if is_packed else 1
    height = next((side for side in ((1,) if is_packed else GRAN_MN) if ceil_div(rows, side) == scales.size(0)), None)
    lengths = [side for side in GRAN_K if ceil_div(k, side * in_element) == scales.size(1)]
    if height is None or not lengths:
        raise RuntimeError(
            f"sf{name} has shape {list(scales.shape)} for {rows} by {k} values, "
            f"but a block must have its rows in {GRAN_MN} and its length in {GRAN_K}"
        )
    if len(lengths) > 1 and k > lengths[0]:
        raise RuntimeError(f"the packed sf{name} fits blocks of any length in {GRAN_K}, so pass these scales as FP32")
    return height, lengths[0]


def _in_bf16(x: Pair, gran_k: int) -> Tensor:
    data, scales = x
    return (data.float() * scales.repeat_interleave(gran_k, 1)[:, : data.size(1)]).bfloat16()
