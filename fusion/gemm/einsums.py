"""The contractions that `einsum` and `fp8_einsum` know."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from fusion import ir
from fusion.gemm.calls import Runner, compiled
from fusion.gemm.checks import Pair, checked_pair, expect_contiguous, expect_dtype, expect_rows, expect_tensor
from fusion.gemm.cublas import in_cublas
from fusion.gemm.custom_ops import writes
from fusion.gemm.encodings import FP8, Recipes, matmul_of, recipes
from fusion.gemm.graphs import Equation
from fusion.gemm.problems import (
    Addend,
    Problem,
    RequiredDims,
    adding,
    call_gemm,
    checked_problem,
    checked_sizes,
    expect_readable,
    prepare_dense,
)
from fusion.gemm.settings import get_num_sms, has_kernels, insists_on_kernels
from fusion.ir.functions import reduce_sum, trunc_div
from fusion.ir.matmuls import Groups
from fusion.ir.primitives import iota
from fusion.ir.scalar import as_index
from fusion.ir.tensor import GroupedBy, Grouping
from fusion.scheduler.access import ceil_div

OVER_BATCH, OVER_TOKENS = Equation("bmk", "bnk", "mn"), Equation("bhd", "bhr", "hdr")
PER_HEAD = Equation("bhr", "hdr", "bhd"), Equation("bhd", "hdr", "bhr")

K_TILE = 64
"""The length of a BF16 k-tile. In a sum over a batch, each k-tile must lie within one matrix."""
MIN_K_TILES, MIN_SPLITS = 8, 16
"""A sum over a batch is split along K if that gives `MIN_SPLITS` or more parts of `MIN_K_TILES` or more k-tiles."""
TILES = ((128, 256), (128, 128), (64, 128))
"""The tiles that the parts may be counted for. A larger one reads less from L2, but leaves more partial sums."""
PARTIALS_SHARE = 1 / 16
"""The share of the operands' bytes that the partial sums may take, unless the smallest tile leaves more."""


@writes
def einsum(expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, use_cublaslt: bool = False) -> None:
    """Writes a contraction of BF16 operands into `d`.

    `"bmk,bnk->mn"` takes contiguous tensors. It adds to an FP32 `d`, given as `c` too, and overwrites a BF16 one.
    `"bhr,hdr->bhd"` and `"bhd,hdr->bhr"` overwrite a BF16 `d`, and take any strides but the last.
    """
    call_gemm(_prepare, (expr, use_cublaslt), (a, b), d, c)


@writes
def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 128, 128),
    *,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """Writes `c` plus a matmul for each head into `d`. The scales of an FP8 operand have its dims, in its order.

    `expr` is `"bhr,hdr->bhd"`, `"bhd,hdr->bhr"` or `"bhd,bhr->hdr"`.
    """
    if use_128x4_sfd_layout:
        raise RuntimeError("fp8_einsum does not quantise d, so use_128x4_sfd_layout must be False")
    call_gemm(_prepare_fp8, (expr, recipes(recipe)), (a, b), d, c)


def _prepare_fp8(
    expr: str, given: Recipes, addend: Addend, a: Pair, b: Pair, d: Tensor, c: Tensor | None = None
) -> Runner:
    equation = _checked_equation("fp8_einsum", expr, *PER_HEAD, OVER_TOKENS)
    for name, x in (("a", a), ("b", b)):
        expect_dtype(name, checked_pair(name, x)[0], *FP8)
    expect_tensor("d", d)
    return prepare_dense(equation, given, _compiled_dims(equation), addend, a, b, d, c)


def _prepare(
    expr: str, use_cublaslt: bool, addend: Addend, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None
) -> Runner:
    equation = _checked_equation("einsum", expr, OVER_BATCH, *PER_HEAD)
    sizes = checked_sizes(equation, a, b, d, c)
    expect_dtype("a", a, torch.bfloat16)
    expect_dtype("b", b, torch.bfloat16)
    if equation is OVER_BATCH:
        _check_over_batch(use_cublaslt, addend, a, b, d)
    else:
        _check_per_head(addend, a, b, d)

    def by_head(a: Tensor, b: Tensor, d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return a.transpose(0, 1), b.mT if equation.k == "r" else b, d.transpose(0, 1)

    if use_cublaslt:
        return in_cublas(by_head, addend, a, b, d)
    may_split = equation is OVER_BATCH and has_kernels(a.device) and a.size(2) % K_TILE == 0
    if may_split and (splits := _count_splits(sizes)) >= MIN_SPLITS:
        expect_readable(equation, a, b)
        return compiled(
            _split_k_graph, checked_problem(equation, None, _compiled_dims(equation), a, b, d)[0], splits, addend
        )
    return prepare_dense(equation, None, _compiled_dims(equation), addend, a, b, d, c)


def _checked_equation(function: str, expr: Hashable, *equations: Equation) -> Equation:
    named = {"{},{}->{}".format(*equation): equation for equation in equations}
    if not isinstance(expr, str) or expr not in named:
        raise RuntimeError(f"{function} has no expression {expr!r}; the choices are {', '.join(map(repr, named))}")
    return named[expr]


def _compiled_dims(equation: Equation) -> str:
    return RequiredDims("".join(equation).replace("b", ""))


def _check_over_batch(use_cublaslt: bool, addend: Addend, a: Tensor, b: Tensor, d: Tensor) -> None:
    if use_cublaslt:
        raise RuntimeError("cuBLASLt cannot sum over a batch, so use_cublaslt must be False")
    if d.dtype is torch.float32 and addend is not Addend.D:
        raise RuntimeError("a sum over a batch is added to an FP32 d, so c must be d")
    if d.dtype is torch.bfloat16 and addend is not Addend.NOTHING:
        raise RuntimeError("a sum over a batch overwrites a BF16 d, so c must be None")
    for name, x in (("a", a), ("b", b), ("d", d)):
        expect_contiguous(name, x)
    if a.size(2) % K_TILE and insists_on_kernels(a.device):
        raise RuntimeError(f"K is {a.size(2)}, but a sum over a batch needs a multiple of {K_TILE}")


def _check_per_head(addend: Addend, a: Tensor, b: Tensor, d: Tensor) -> None:
    if addend is not Addend.NOTHING:
        raise RuntimeError("a matmul for each head overwrites d, so c must be None")
    expect_dtype("d", d, torch.bfloat16)
    expect_rows("a", a)
    expect_rows("b", b)


def _count_splits(sizes: Mapping[str, int]) -> int:
    """How many parts to split K into: enough to give each SM one tile.

    A shorter sum takes a power of two, so that many batch sizes share a kernel.
    """
    (m, n), length, sms = sorted((sizes["m"], sizes["n"])), sizes["b"] * sizes["k"], get_num_sms()
    room = PARTIALS_SHARE * length * (m + n) * torch.bfloat16.itemsize / torch.float32.itemsize
    tile_m, tile_n = next((tile for tile in TILES if sms * math.prod(tile) <= room), TILES[-1])
    tiles, most = ceil_div(m, tile_m) * ceil_div(n, tile_n), length // (K_TILE * MIN_K_TILES)
    return min(sms // tiles, 1 << most.bit_length() >> 1) if tiles else 0


def _split_k_graph(problem: Problem, splits: int, addend: Addend) -> ir.Graph:
    """Split-K for few tiles and a long sum. The parts are groups along K, and a second kernel adds them in order."""
    a, b, d = problem.declare()
    batch, _, k = a.inputs[0].shape
    k_tiles, split = batch * k // K_TILE, iota(as_index(splits))
    spans = tuple(trunc_div(each * k_tiles, splits) * K_TILE for each in (split, split + 1))
    partial = matmul_of(OVER_BATCH._replace(d="gmn"), a, b, Groups(Grouping(GroupedBy.K, K_TILE), spans))
    return adding(reduce_sum(partial, 0), (*a.inputs, *b.inputs), d, addend)
