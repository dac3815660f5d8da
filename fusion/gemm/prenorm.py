"""The GEMM and the sum of squares that a hyper-connection's norm needs.

A TF32 GEMM would need the large `a` in FP32. Instead the small `b` becomes two BF16 parts, so `a` is read only once.
"""

from __future__ import annotations

import functools

import torch

from fusion.gemm.calls import InTorch, OnViews, Runner, call, compiled
from fusion.gemm.checks import expect_addressable, expect_dtype, expect_output, expect_rows, matched_sizes
from fusion.gemm.custom_ops import writes
from fusion.gemm.graphs import Equation, as_float, contract, declare
from fusion.ir import DataType, Graph, Output, Tensor
from fusion.ir.functions import isfinite, reduce_sum, where
from fusion.ir.primitives import cast, narrow, permute, reshape
from fusion.ir.scalar import ZERO, as_index
from fusion.runtime import Fallback

BLOCK = 64
"""K is divided among the splits in blocks of this many elements."""

BY_SPLIT = Equation("msk", "nsk", "smn")


@writes
def tf32_hc_prenorm_gemm(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, num_splits: int | None = None
) -> None:
    """Writes `a @ b.T`, with `b` rounded to TF32, into `d`, and the sums of `a`'s squared rows into `sqr_sum`.

    With `num_splits`, both have a leading dim of partial sums, over consecutive parts of K. The first are longest.
    """
    call(_prepare, (num_splits,), (a, b, d, sqr_sum))


def _prepare(
    num_splits: int | None, a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor
) -> Runner:
    sizes = _checked_sizes(num_splits, a, b, d, sqr_sum)
    if not a.numel():
        return InTorch(lambda a, b, d, sqr_sum: (d.zero_(), sqr_sum.zero_()), (Fallback("zero", "a is empty"),))
    expect_addressable("a", a)
    batches = _batches(sizes["k"], num_splits or 1)
    runner = compiled(_graph, sizes["n"], sizes["k"], batches)
    if num_splits is None:
        return OnViews(runner, lambda a, b, d, sqr_sum: (a, b, d[None], sqr_sum[None]))
    if len(batches) == 1:
        return runner
    counts = [count for count, _ in batches]
    return OnViews(
        runner, lambda a, b, d, sqr_sum: (a, b, *d.split_with_sizes(counts), *sqr_sum.split_with_sizes(counts))
    )


def _checked_sizes(
    num_splits: int | None, a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor
) -> dict[str, int]:
    if num_splits is not None and (not isinstance(num_splits, int) or num_splits < 1):
        raise RuntimeError(f"num_splits is {num_splits!r}, but it must be None or a positive integer")
    split = "" if num_splits is None else "s"
    sizes = matched_sizes(a=(a, "mk"), b=(b, "nk"), d=(d, f"{split}mn"), sqr_sum=(sqr_sum, f"{split}m"))
    if sizes.get("s") != num_splits:
        raise RuntimeError(f"d has shape {list(d.shape)}, but its first size must be num_splits, {num_splits}")
    if sizes["k"] % BLOCK:
        raise RuntimeError(f"K is {sizes['k']}, but it must be a multiple of {BLOCK}")
    for name, x, dtype in (("a", a, torch.bfloat16), ("b", b, torch.float32)):
        expect_dtype(name, x, dtype)
        expect_rows(name, x)
    for name, x in (("d", d), ("sqr_sum", sqr_sum)):
        expect_dtype(name, x, torch.float32)
        expect_output(name, x)
    return sizes


def _batches(k: int, splits: int) -> tuple[tuple[int, int], ...]:
    """Pairs of a number of splits and their length along K. The splits of one length form one batched GEMM."""
    blocks, longer = divmod(k // BLOCK, splits)
    batches = (longer, (blocks + 1) * BLOCK), (splits - longer, blocks * BLOCK)
    return tuple(batch for batch in batches if batch[0])


def _graph(n: int, k: int, batches: tuple[tuple[int, int], ...]) -> Graph:
    """The graph's inputs are `a`, `b`, a `d` for each batch of splits, and a `sqr_sum` for each."""
    constants = (("n", n), ("k", k))
    a, b = declare("mk", torch.bfloat16, constants), declare("nk", torch.float32, constants)
    high, low = bf16_parts(round_to_tf32(b))
    results, squares, start = [], [], 0
    for count, length in batches:
        cut = functools.partial(_cut, start=start, count=count, length=length)
        rows = cut(a)
        results.append(contract(BY_SPLIT, rows, cut(high)) + contract(BY_SPLIT, rows, cut(low)))
        wide = cast(permute(rows, (1, 0, 2)), DataType.Float)
        squares.append(reduce_sum(wide * wide, 2))
        start += count * length
    targets = [
        declare(dims, torch.float32, (*constants, ("s", count))) for dims in ("smn", "sm") for count, _ in batches
    ]
    outputs = (Output(value, target, returned=False) for target, value in enumerate(results + squares, start=2))
    return Graph((a, b, *targets), tuple(outputs))


def _cut(x: Tensor, start: int, count: int, length: int) -> Tensor:
    columns = narrow(x, (ZERO, as_index(start)), (x.shape[0], as_index(count * length)))
    return reshape(columns, (x.shape[0], as_index(count), as_index(length)))


def round_to_tf32(x: Tensor) -> Tensor:
    """The nearest value with 11 significant bits, by Veltkamp's splitting. Large values are scaled, or it overflows."""
    is_large, one = abs(x) > 1, as_float(1)
    scaled = x * where(is_large, 2**-16, one)
    spread = scaled * 2**13 + scaled
    rounded = spread - (spread - scaled)
    return where(isfinite(x), rounded * where(is_large, 2**16, one), x)


def bf16_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two BF16 values whose sum is the TF32 value `x`.

    The first is slightly smaller in magnitude than `x`. So it cannot overflow, and the second is never zero or of the
    other sign, which would turn the product with an infinite `a` into NaN.
    """
    high = cast(x * (1 - 2**-6), DataType.BFloat16)
    rest = where(isfinite(x), x - cast(high, DataType.Float), x)
    return high, cast(rest, DataType.BFloat16)
