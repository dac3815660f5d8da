"""The three contractions that `einsum` knows."""

from __future__ import annotations

import torch
from torch import Tensor

from fusion.gemm.calls import Work
from fusion.gemm.checks import expect_contiguous, expect_dtype, expect_rows
from fusion.gemm.cublas import in_cublas
from fusion.gemm.graphs import Form
from fusion.gemm.products import Addend, call_product, checked_sizes, prepare_dense
from fusion.gemm.settings import uses_tma

OVER_BATCH = Form("bmk", "bnk", "mn")
FORMS = {"{},{}->{}".format(*form): form for form in (OVER_BATCH, Form("bhr", "hdr", "bhd"), Form("bhd", "hdr", "bhr"))}

K_STEP = 64
"""The terms that a kernel loads at a time. They must all lie in one matrix of the batch."""


def einsum(expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, use_cublaslt: bool = False) -> None:
    """Writes a contraction of BF16 operands into `d`.

    `"bmk,bnk->mn"` takes contiguous tensors. It adds to an FP32 `d`, given as `c` too, and overwrites a BF16 one.
    `"bhr,hdr->bhd"` and `"bhd,hdr->bhr"` overwrite a BF16 `d`, and take any strides but the last.
    """
    call_product(_prepare, (expr, use_cublaslt), (a, b), d, c)


def _prepare(
    expr: str, use_cublaslt: bool, addend: Addend, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None
) -> Work:
    if not isinstance(expr, str) or expr not in FORMS:
        raise RuntimeError(f"einsum has no expression {expr!r}; the choices are {', '.join(map(repr, FORMS))}")
    form = FORMS[expr]
    checked_sizes(form, a, b, d, c)
    expect_dtype("a", a, torch.bfloat16)
    expect_dtype("b", b, torch.bfloat16)
    if form is OVER_BATCH:
        _check_over_batch(use_cublaslt, addend, a, b, d)
    else:
        _check_per_head(addend, a, b, d)

    def by_head(a: Tensor, b: Tensor, d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return a.transpose(0, 1), b.mT if form.summed == "r" else b, d.transpose(0, 1)

    if use_cublaslt:
        return in_cublas(by_head, addend, a, b, d)
    return prepare_dense(form, None, _compiled_dims(form), addend, a, b, d, c)


def _compiled_dims(form: Form) -> str:
    return "".join(form).replace("b", "")


def _check_over_batch(use_cublaslt: bool, addend: Addend, a: Tensor, b: Tensor, d: Tensor) -> None:
    if use_cublaslt:
        raise RuntimeError("cuBLASLt cannot sum over a batch, so use_cublaslt must be False")
    if d.dtype is torch.float32 and addend is not Addend.D:
        raise RuntimeError("a sum over a batch is added to an FP32 d, so c must be d")
    if d.dtype is torch.bfloat16 and addend is not Addend.NOTHING:
        raise RuntimeError("a sum over a batch overwrites a BF16 d, so c must be None")
    for name, x in (("a", a), ("b", b), ("d", d)):
        expect_contiguous(name, x)
    if a.size(2) % K_STEP and uses_tma(a.device):
        raise RuntimeError(f"K is {a.size(2)}, but a sum over a batch needs a multiple of {K_STEP}")


def _check_per_head(addend: Addend, a: Tensor, b: Tensor, d: Tensor) -> None:
    if addend is not Addend.NOTHING:
        raise RuntimeError("a product for each head overwrites d, so c must be None")
    expect_dtype("d", d, torch.bfloat16)
    expect_rows("a", a)
    expect_rows("b", b)
