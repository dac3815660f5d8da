"""GEMMs grouped by M: each group of rows has a `b` of its own, as the experts of a layer do.

The sizes of the groups stay on the device. In a contiguous layout the groups share one `a` and one `d`, and each starts
at a multiple of the alignment. In the masked layout each has a matrix of its own, and fills its first rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fusion import ir
from fusion.gemm.calls import InTorch, Runner, call, compiled
from fusion.gemm.checks import Argument, Pair, bad_ends, expect_dtype, expect_indices, expect_positive, expect_rows
from fusion.gemm.custom_ops import writes
from fusion.gemm.encodings import Recipes, matmul_of, recipes
from fusion.gemm.graphs import Equation, accumulate, declare, writing
from fusion.gemm.problems import Problem, checked_problem, data_of, expect_readable
from fusion.gemm.settings import LIMITS, insists_on_kernels
from fusion.ir.functions import maximum, round_up, where
from fusion.ir.matmuls import Groups, in_bounds, in_groups, membership, starts_of, with_checked_ends
from fusion.ir.primitives import broadcast, cast, full, gather, iota, require
from fusion.ir.scalar import constant
from fusion.ir.tensor import GroupedBy, Grouping
from fusion.scheduler.gemm.config import MMA_M

NT, NN, MASKED = Equation("mk", "gnk", "mn"), Equation("mk", "gkn", "mn"), Equation("gmk", "gnk", "gmn")

MASKED_ALIGNMENT = 16
"""A masked group is written up to a multiple of this many rows, which is what a warp stores at once."""


@writes
def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Argument,
    grouped_layout: Tensor,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """`d[i] = a[i] @ b[g].T` for each row of group `g`, for FP8 or FP4 operands with a scale for each block.

    `grouped_layout` holds each row's group, or -1 for padding. With `use_psum_layout` it holds each group's end.
    """
    layout = LIMITS.mk_alignment, use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout
    call(
        _prepare_contiguous,
        (NT, recipes(recipe, recipe_a, recipe_b), compiled_dims, *layout),
        (a, b, grouped_layout, d),
    )


@writes
def m_grouped_fp8_fp4_gemm_nn_contiguous(
    a: Pair,
    b: Pair,
    d: Argument,
    grouped_layout: Tensor,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:
    """`d[i] = a[i] @ b[g]`, and otherwise as the nt form."""
    layout = LIMITS.mk_alignment, use_psum_layout, ensure_zero_padding, None
    call(
        _prepare_contiguous,
        (NN, recipes(recipe, recipe_a, recipe_b), compiled_dims, *layout),
        (a, b, grouped_layout, d),
    )


@writes
def m_grouped_fp8_fp4_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Argument,
    masked_m: Tensor,
    expected_m: int,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: Tensor | None = None,
) -> None:
    """`d[g] = a[g] @ b[g].T` in the first `masked_m[g]` rows. `expected_m` is a guess at that, to steer tiling.

    The last three arguments are SGLang's, for sending finished tiles while the GEMM runs. That is refused.
    """
    if enable_overlap or signal is not None:
        raise RuntimeError("our kernels do not signal finished tiles, so enable_overlap must be False and signal None")
    call(_prepare_masked, (recipes(recipe, recipe_a, recipe_b), compiled_dims, expected_m), (a, b, masked_m, d))


@writes
def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Argument,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """`m_grouped_fp8_fp4_gemm_nt_contiguous` for BF16 operands."""
    layout = LIMITS.mk_alignment, use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout
    call(_prepare_contiguous, (NT, None, compiled_dims, *layout), (a, b, grouped_layout, d))


@writes
def m_grouped_bf16_gemm_nn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Argument,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:
    """`m_grouped_fp8_fp4_gemm_nn_contiguous` for BF16 operands."""
    layout = LIMITS.mk_alignment, use_psum_layout, ensure_zero_padding, None
    call(_prepare_contiguous, (NN, None, compiled_dims, *layout), (a, b, grouped_layout, d))


@writes
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Argument, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """`m_grouped_fp8_fp4_gemm_nt_masked` for BF16 operands."""
    call(_prepare_masked, (None, compiled_dims, expected_m), (a, b, masked_m, d))


def _prepare_contiguous(
    equation: Equation,
    recipe_options: Recipes | None,
    compiled_dims: str,
    alignment: int,
    holds_ends: bool,
    zeroes_padding: bool | int | None,
    expected: int | None,
    a: Argument,
    b: Argument,
    layout: Tensor,
    d: Argument,
) -> Runner:
    if not isinstance(zeroes_padding, bool) and expected is None:  # Older DeepGEMM has the hint in this place.
        zeroes_padding, expected = True, zeroes_padding
    problem = _checked(
        equation, recipe_options, compiled_dims, a, b, d, "grouped_layout", layout, "g" if holds_ends else "m"
    )
    if not holds_ends and expected is not None:
        raise RuntimeError("expected_m_for_psum_layout must be None unless use_psum_layout is True")
    if not holds_ends and alignment % MMA_M and insists_on_kernels(layout.device):
        raise RuntimeError(
            f"the alignment is {alignment}, but the index layout needs a multiple of {MMA_M}; use_psum_layout takes any"
        )
    hint = None if expected is None else _bucket("expected_m_for_psum_layout", expected)
    if not data_of(d).numel():
        return InTorch(lambda *_: None)
    if not holds_ends:
        return compiled(_row_ids_graph, problem, alignment)
    return compiled(
        _psum_graph, problem, Grouping(GroupedBy.M, alignment, hint), bool(zeroes_padding) and alignment > 1
    )


def _prepare_masked(
    recipe_options: Recipes | None,
    compiled_dims: str,
    expected: int,
    a: Argument,
    b: Argument,
    counts: Tensor,
    d: Argument,
) -> Runner:
    problem = _checked(MASKED, recipe_options, compiled_dims, a, b, d, "masked_m", counts, "g")
    grouping = Grouping(GroupedBy.M, MASKED_ALIGNMENT, _bucket("expected_m", expected))
    return compiled(_masked_graph, problem, grouping) if data_of(d).numel() else InTorch(lambda *_: None)


def _checked(
    equation: Equation,
    recipe_options: Recipes | None,
    compiled_dims: str,
    a: Argument,
    b: Argument,
    d: Argument,
    name: str,
    layout: Tensor,
    dims: str,
) -> Problem:
    problem, sizes = checked_problem(equation, recipe_options, compiled_dims, a, b, d, None, **{name: (layout, dims)})
    if problem.d.scales is None:
        expect_dtype("d", data_of(d), torch.bfloat16)
    expect_indices(name, layout)
    expect_rows("a", data_of(a))
    for letter in "gnk":
        expect_positive(letter.upper(), sizes[letter])
    expect_readable(equation, a, b)
    return problem


def _bucket(name: str, rows: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12 and so on, so that similar hints share their kernels."""
    expect_positive(name, rows)
    granule = 1 << max(rows.bit_length() - 2, 0)
    return -(-rows // granule) * granule


def _row_ids_graph(problem: Problem, alignment: int) -> ir.Graph:
    """The graph for a contiguous layout that holds each row's group."""
    (a, b, d), ids = problem.declare(), declare("m", torch.int32, problem.constants)
    value = accumulate(matmul_of(problem.equation, a, b, Groups(Grouping(GroupedBy.ROW_IDS, alignment), (ids,))))
    return writing((*a.inputs, *b.inputs, ids, *d.inputs), d.encode(value))


def _psum_graph(problem: Problem, grouping: Grouping, zeroes_padding: bool) -> ir.Graph:
    """The graph for a contiguous layout that holds each group's end."""
    (a, b, d), ends = problem.declare(), declare("g", torch.int32, problem.constants)
    checked = with_checked_ends(ends, a.inputs[0].shape[0], bad_ends("grouped_layout", "M"), grouping.alignment)
    spans = starts_of(round_up(ends, grouping.alignment)), round_up(checked, grouping.alignment)
    value = accumulate(matmul_of(problem.equation, a, b, Groups(grouping, spans)))
    member = membership(*spans, value.shape[:-1])
    if zeroes_padding:
        is_real = iota(value.shape[0]) < cast(gather(ends, maximum(member, 0), 0), member.dtype)
        value = where(broadcast(is_real, value.shape, [0]), value, 0)
    return writing((*a.inputs, *b.inputs, ends, *d.inputs), _only_in_groups(member, d.encode(value)))


def _masked_graph(problem: Problem, grouping: Grouping) -> ir.Graph:
    (a, b, d), counts = problem.declare(), declare("g", torch.int32, problem.constants)
    checked = require(counts, in_bounds(counts, a.inputs[0].shape[1]), "each count in masked_m must lie from 0 to M")
    spans = full(counts.shape, constant(0, counts.dtype)), round_up(checked, grouping.alignment)
    value = accumulate(matmul_of(problem.equation, a, b, Groups(grouping, spans)))
    member = membership(*spans, value.shape[:-1])
    return writing((*a.inputs, *b.inputs, counts, *d.inputs), _only_in_groups(member, d.encode(value)))


def _only_in_groups(member: ir.Tensor, values: Mapping[ir.Tensor, ir.Tensor]) -> dict[ir.Tensor, ir.Tensor]:
    """The new values of the outputs, in which rows outside every group keep their old contents."""
    return {target: in_groups(member, value, target) for target, value in values.items()}
