"""Dense GEMMs, `d = c + a · b`, summed in FP32 and written into `d`.

A name ends in the shapes of its operands: `a` is `[M, K]` for n and `[K, M]` for t, then `b` is `[K, N]` for n and
`[N, K]` for t. Whatever the shape, either dim may be the one of stride 1. Scales are transposed with their data.
`d` may be a pair, for an E4M3 result with an FP32 scale for each 128 columns.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusion.gemm.calls import Runner
from fusion.gemm.checks import Argument, Pair
from fusion.gemm.cublas import in_cublas
from fusion.gemm.custom_ops import writes
from fusion.gemm.encodings import recipes
from fusion.gemm.graphs import Equation
from fusion.gemm.problems import Addend, call_gemm, checked_sizes, expect_operands, prepare_dense

NT, NN, TN, TT = (
    Equation("mk", "nk", "mn"),
    Equation("mk", "kn", "mn"),
    Equation("km", "kn", "mn"),
    Equation("km", "nk", "mn"),
)


@writes
def fp8_fp4_gemm_nt(
    a: Pair,
    b: Pair,
    d: Argument,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = c + a @ b.T`, for FP8 or FP4 operands with a scale for each block."""
    call_gemm(prepare_dense, (NT, recipes(recipe, recipe_a, recipe_b), compiled_dims), (a, b), d, c)


@writes
def fp8_fp4_gemm_nn(
    a: Pair,
    b: Pair,
    d: Argument,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = c + a @ b`, for FP8 or FP4 operands with a scale for each block."""
    call_gemm(prepare_dense, (NN, recipes(recipe, recipe_a, recipe_b), compiled_dims), (a, b), d, c)


@writes
def fp8_fp4_gemm_tn(
    a: Pair,
    b: Pair,
    d: Argument,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = c + a.T @ b`, for FP8 or FP4 operands with a scale for each block."""
    call_gemm(prepare_dense, (TN, recipes(recipe, recipe_a, recipe_b), compiled_dims), (a, b), d, c)


@writes
def fp8_fp4_gemm_tt(
    a: Pair,
    b: Pair,
    d: Argument,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = c + a.T @ b.T`, for FP8 or FP4 operands with a scale for each block."""
    call_gemm(prepare_dense, (TT, recipes(recipe, recipe_a, recipe_b), compiled_dims), (a, b), d, c)


@writes
def bf16_gemm_nt(a: Tensor, b: Tensor, d: Argument, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """`d = c + a @ b.T`. The sizes that `compiled_dims` names are compiled in."""
    call_gemm(prepare_dense, (NT, None, compiled_dims), (a, b), d, c)


@writes
def bf16_gemm_nn(a: Tensor, b: Tensor, d: Argument, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """`d = c + a @ b`. The sizes that `compiled_dims` names are compiled in."""
    call_gemm(prepare_dense, (NN, None, compiled_dims), (a, b), d, c)


@writes
def bf16_gemm_tn(a: Tensor, b: Tensor, d: Argument, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    """`d = c + a.T @ b`. The sizes that `compiled_dims` names are compiled in."""
    call_gemm(prepare_dense, (TN, None, compiled_dims), (a, b), d, c)


@writes
def bf16_gemm_tt(a: Tensor, b: Tensor, d: Argument, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    """`d = c + a.T @ b.T`. The sizes that `compiled_dims` names are compiled in."""
    call_gemm(prepare_dense, (TT, None, compiled_dims), (a, b), d, c)


@writes
def cublaslt_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a @ b.T` through torch, in BF16 or E4M3."""
    call_gemm(_cublaslt, (NT,), (a, b), d, c)


@writes
def cublaslt_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a @ b` through torch, in BF16 or E4M3."""
    call_gemm(_cublaslt, (NN,), (a, b), d, c)


@writes
def cublaslt_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a.T @ b` through torch, in BF16 or E4M3."""
    call_gemm(_cublaslt, (TN,), (a, b), d, c)


@writes
def cublaslt_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a.T @ b.T` through torch, in BF16 or E4M3."""
    call_gemm(_cublaslt, (TT,), (a, b), d, c)


def _cublaslt(equation: Equation, addend: Addend, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> Runner:
    checked_sizes(equation, a, b, d, c)
    expect_operands(a, b, torch.bfloat16, torch.float8_e4m3fn)

    def arrange(a: Tensor, b: Tensor, d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return a if equation.a == "mk" else a.mT, b if equation.b == "kn" else b.mT, d

    return in_cublas(arrange, addend, a, b, d)
