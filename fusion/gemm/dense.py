"""Dense products, `d = c + a · b`, summed in FP32 and written into `d`.

A name ends in the shapes of its operands: `a` is `[M, K]` for n and `[K, M]` for t, then `b` is `[K, N]` for n and
`[N, K]` for t. Whatever the shape, either dim may be the one of stride 1.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fusion.gemm.calls import Work
from fusion.gemm.checks import expect_dtype, expect_rows_or_columns
from fusion.gemm.cublas import in_cublas
from fusion.gemm.graphs import Form
from fusion.gemm.products import Addend, call_product, checked_sizes, in_kernels

NT, NN, TN, TT = Form("mk", "nk", "mn"), Form("mk", "kn", "mn"), Form("km", "kn", "mn"), Form("km", "nk", "mn")


def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """`d = c + a @ b.T`. The sizes that `compiled_dims` names are compiled in."""
    call_product(_bf16, (NT, compiled_dims), a, b, d, c)


def bf16_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """`d = c + a @ b`. The sizes that `compiled_dims` names are compiled in."""
    call_product(_bf16, (NN, compiled_dims), a, b, d, c)


def bf16_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    """`d = c + a.T @ b`. The sizes that `compiled_dims` names are compiled in."""
    call_product(_bf16, (TN, compiled_dims), a, b, d, c)


def bf16_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    """`d = c + a.T @ b.T`. The sizes that `compiled_dims` names are compiled in."""
    call_product(_bf16, (TT, compiled_dims), a, b, d, c)


def cublaslt_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a @ b.T` through torch, in BF16 or E4M3."""
    call_product(_cublaslt, (NT,), a, b, d, c)


def cublaslt_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a @ b` through torch, in BF16 or E4M3."""
    call_product(_cublaslt, (NN,), a, b, d, c)


def cublaslt_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a.T @ b` through torch, in BF16 or E4M3."""
    call_product(_cublaslt, (TN,), a, b, d, c)


def cublaslt_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a.T @ b.T` through torch, in BF16 or E4M3."""
    call_product(_cublaslt, (TT,), a, b, d, c)


def _bf16(
    form: Form, compiled_dims: str, addend: Addend, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None
) -> Work:
    if not isinstance(compiled_dims, str) or not set(compiled_dims) <= set("mnk"):
        raise RuntimeError(f"compiled_dims is {compiled_dims!r}, but it must be a string of the letters m, n and k")
    sizes = checked_sizes(form, a, b, d, c)
    _check_operands(a, b, torch.bfloat16)
    return in_kernels(form, sizes, compiled_dims, addend, a, b, d)


def _cublaslt(form: Form, addend: Addend, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> Work:
    checked_sizes(form, a, b, d, c)
    _check_operands(a, b, torch.bfloat16, torch.float8_e4m3fn)

    def arrange(a: Tensor, b: Tensor, d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return a if form.a == "mk" else a.mT, b if form.b == "kn" else b.mT, d

    return in_cublas(arrange, addend, a, b, d)


def _check_operands(a: Tensor, b: Tensor, *dtypes: torch.dtype) -> None:
    expect_dtype("a", a, *dtypes)
    expect_dtype("b", b, a.dtype)
    expect_rows_or_columns("a", a)
    expect_rows_or_columns("b", b)
