"""A GEMM whose columns are heads, written with a gap in the middle of each head."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch import Tensor

from fusion import ir
from fusion.gemm.calls import OnViews, Runner, call, compiled, frozen
from fusion.gemm.checks import Pair, checked_pair, expect_dtype, matched_sizes
from fusion.gemm.custom_ops import writes
from fusion.gemm.dense import NT
from fusion.gemm.encodings import FP8, Recipes, matmul_of, recipes
from fusion.gemm.graphs import accumulate, declare, writing
from fusion.gemm.problems import Problem, checked_problem, expect_readable, expect_result
from fusion.ir.primitives import cast, cat, narrow, reshape
from fusion.ir.scalar import ZERO, as_index


@writes
def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`a @ b.T`, for heads of `left + right` columns. In `d`, it skips `middle` columns between the two parts."""
    call(_prepare, (frozen(head_splits), recipes(recipe), compiled_dims), (a, b, d))


def _prepare(splits: Hashable, given: Recipes, compiled_dims: str, a: Pair, b: Pair, d: Tensor) -> Runner:
    left, middle, right = _checked_splits(splits)
    for name, x in (("a", a), ("b", b)):
        expect_dtype(name, checked_pair(name, x)[0], *FP8)
    sizes = matched_sizes(b=(b[0], "nk"), d=(d, "mw"))
    heads, excess = divmod(sizes["n"], left + right)
    if excess:
        raise RuntimeError(f"N is {sizes['n']}, but it must be a multiple of a head's {left + right} columns")
    if sizes["w"] != (columns := sizes["n"] + heads * middle):
        raise RuntimeError(
            f"d has shape {list(d.shape)}, but with the middles of {heads} heads it must be [M, {columns}]"
        )
    expect_result(d, None)
    problem, _ = checked_problem(NT, given, compiled_dims, a, b, d[:, : sizes["n"]])
    expect_readable(NT, a, b)
    period = left + middle + right
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    if left == right:
        shape, strides = (sizes["m"], heads, 2, left), (d.stride(0), period, left + middle, 1)
    else:
        shape, strides = (sizes["m"], heads, period), (d.stride(0), period, 1)
    problem = problem._replace(constants=(*problem.constants, ("n", sizes["n"])))
    runner = compiled(_graph, problem, shape[1:], left, right)
    return OnViews(runner, lambda *tensors: (*tensors[:-1], tensors[-1].as_strided(shape, strides)))


def _checked_splits(splits: Hashable) -> tuple[int, ...]:
    sizes = splits if isinstance(splits, tuple) and all(isinstance(x, int) and x >= 0 for x in splits) else ()
    if len(sizes) != 3 or not sizes[0] + sizes[2]:
        raise RuntimeError(
            f"head_splits is {splits!r}, but it must be sizes (left, middle, right), with left + right > 0"
        )
    return sizes


def _graph(problem: Problem, row: tuple[int, ...], left: int, right: int) -> ir.Graph:
    """If `left` equals `right`, `d` is a strided view that leaves out the gaps. Otherwise they are written back."""
    letters = "hxy"[: len(row)]
    a, b, _ = problem.declare()
    d = declare(f"m{letters}", problem.d.dtype, (*problem.constants, *zip(letters, row, strict=True)))
    value = cast(accumulate(matmul_of(NT, a, b)), d.dtype)
    if left == right:
        return writing((*a.inputs, *b.inputs, d), {d: reshape(value, d.shape)})
    heads = reshape(value, (*d.shape[:2], as_index(left + right)))
    parts = _columns(heads, 0, left), _columns(d, left, row[1] - right), _columns(heads, left, left + right)
    return writing((*a.inputs, *b.inputs, d), {d: cat(parts, 2)})


def _columns(x: ir.Tensor, start: int, end: int) -> ir.Tensor:
    return narrow(x, (ZERO, ZERO, as_index(start)), (*x.shape[:2], as_index(end - start)))
