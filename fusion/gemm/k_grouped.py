"""GEMMs grouped by K: each group sums over a span of K, and has a result of its own, as weight gradients do.

The host's list of sizes is only checked. Kernels take the sizes from the device, and check them there.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from fusion import ir
from fusion.gemm.calls import Runner, compiled, frozen
from fusion.gemm.checks import (
    Pair,
    bad_ends,
    checked_pair,
    either_name,
    expect_contiguous,
    expect_dtype,
    expect_indices,
    matched_sizes,
)
from fusion.gemm.custom_ops import writes
from fusion.gemm.encodings import FP8, Encoding, Stored, matmul_of, recipes
from fusion.gemm.graphs import Constants, Equation, contract, declare
from fusion.gemm.problems import (
    Addend,
    Problem,
    adding,
    call_gemm,
    checked_constants,
    checked_encodings,
    empty_gemm,
    expect_readable,
    expect_result,
)
from fusion.gemm.settings import LIMITS
from fusion.ir.functions import eq, fmod, round_up, trunc_div
from fusion.ir.matmuls import Groups, Realignment, Scales, clamp_spans, in_bounds, starts_of, with_checked_ends
from fusion.ir.primitives import copy, narrow, pad, require, reshape, scan
from fusion.ir.reshaping import take_or_zero
from fusion.ir.scalar import ZERO, Scalar, constant
from fusion.ir.tensor import GroupedBy, Grouping

NT, TN = Equation("mk", "nk", "gmn"), Equation("km", "kn", "gmn")

K_TILE = 128
"""The length of an FP8 k-tile. A group must start at a multiple of it, or a k-tile would hold parts of two."""


class KLayout(NamedTuple):
    """How `grouped_layout` describes the groups along K."""

    alignment: int
    holds_ends: bool
    """True if it holds each group's end, before its padding. Otherwise it holds each group's size."""

    def bounds(self, layout: ir.Tensor, k: Scalar) -> tuple[ir.Tensor, ir.Tensor]:
        """The groups' starts and ends, without padding. Reading the ends checks `layout` against the operands' K."""
        if self.holds_ends:
            ends = with_checked_ends(layout, k, bad_ends("grouped_layout", "K"), self.alignment)
            return starts_of(round_up(layout, self.alignment)), ends
        message = f"grouped_layout must hold sizes that are multiples of {self.alignment}, and add up to at most K"
        is_size = (layout >= 0) & eq(fmod(layout, self.alignment), 0)
        ends = scan("sum", require(layout, is_size, message), 0)
        # Stored, the ends are checked in the scan's kernel, and cost the matmul's kernel no registers.
        ends = copy(require(ends, in_bounds(ends, k), message), boundary=True)
        return starts_of(ends), ends

    def groups(self, layout: ir.Tensor, k: Scalar) -> Groups:
        return Groups(Grouping(GroupedBy.K, self.alignment, ragged=self.holds_ends), self.bounds(layout, k))


@writes
def k_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    """`d[g] = c[g] + a_g @ b_g.T`, where the flat `a` and `b` hold the row-major matrices one after another.

    `ks` and `ks_tensor` are DeepGEMM's older names for `ks_cpu` and `grouped_layout`.
    """
    sizes, layout = frozen(either_name("ks_cpu", ks_cpu, ks)), either_name("grouped_layout", grouped_layout, ks_tensor)
    options = frozen(recipe), compiled_dims, KLayout(LIMITS.mk_alignment, use_psum_layout), sizes
    call_gemm(_prepare_nt, options, (a, b, layout), d, c)


@writes
def k_grouped_fp8_gemm_tn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    """`d[g] = c[g] + a_g.T @ b_g`, where each group has a span of the rows. Blocks of scales restart in each group.

    `grouped_layout` holds the sizes of the groups, or their ends with `use_psum_layout`.
    """
    sizes, layout = frozen(either_name("ks_cpu", ks_cpu, ks)), either_name("grouped_layout", grouped_layout, ks_tensor)
    options = frozen(recipe), compiled_dims, KLayout(LIMITS.mk_alignment, use_psum_layout), sizes
    call_gemm(_prepare_fp8_tn, options, (a, b, layout), d, c)


@writes
def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    """`k_grouped_fp8_gemm_tn_contiguous` for BF16 operands."""
    sizes, layout = frozen(either_name("ks_cpu", ks_cpu, ks)), either_name("grouped_layout", grouped_layout, ks_tensor)
    options = compiled_dims, KLayout(LIMITS.mk_alignment, use_psum_layout), sizes
    call_gemm(_prepare_bf16_tn, options, (a, b, layout), d, c)


def _prepare_bf16_tn(
    compiled_dims: str,
    k_layout: KLayout,
    ks: Hashable,
    addend: Addend,
    a: Tensor,
    b: Tensor,
    layout: Tensor,
    d: Tensor,
    c: Tensor | None = None,
) -> Runner:
    encodings = checked_encodings(TN, None, a, b)
    sizes, constants = _checked_sizes(compiled_dims, layout, d, c, a=(a, TN.a), b=(b, TN.b))
    _checked_ks(ks, k_layout, sizes)
    if 0 in sizes.values():
        return empty_gemm(addend, d)
    expect_readable(TN, a, b)
    return compiled(_direct_graph, Problem(TN, *encodings, Encoding(TN.d, d.dtype), constants), k_layout, addend)


def _prepare_fp8_tn(
    recipe: Hashable,
    compiled_dims: str,
    k_layout: KLayout,
    ks: Hashable,
    addend: Addend,
    a: Pair,
    b: Pair,
    layout: Tensor,
    d: Tensor,
    c: Tensor | None = None,
) -> Runner:
    if recipe not in ((1, 1, 32), (1, 1, 128)):
        raise RuntimeError(f"recipe is {recipe!r}, but it must be (1, 1, 32) or (1, 1, 128)")
    encodings = checked_encodings(TN, recipes(recipe), a, b)
    _expect_fp8(a, b)
    sizes, constants = _checked_sizes(compiled_dims, layout, d, c, a=(a[0], TN.a), b=(b[0], TN.b))
    lengths = _checked_ks(ks, k_layout, sizes)
    is_aligned = True
    for name, scales, letter, encoding in zip(("sfa", "sfb"), (a[1], b[1]), "mn", encodings, strict=True):
        gran_k = encoding.block[0]
        _expect_group_scales(name, scales, sizes[letter], gran_k, k_layout, lengths)
        # After an end, a block that is all padding has no scale.
        fills_blocks = (
            k_layout.alignment == recipe[2] == gran_k if k_layout.holds_ends else k_layout.alignment % gran_k == 0
        )
        is_aligned &= fills_blocks and len(scales) == -(-sizes["k"] // gran_k)
    if 0 in sizes.values():
        return empty_gemm(addend, d)
    problem = Problem(TN, *encodings, Encoding(TN.d, d.dtype), constants)
    return compiled(_direct_graph if is_aligned else _realigned_graph, problem, k_layout, addend)


def _prepare_nt(
    recipe: Hashable,
    compiled_dims: str,
    k_layout: KLayout,
    ks: Hashable,
    addend: Addend,
    a: Pair,
    b: Pair,
    layout: Tensor,
    d: Tensor,
    c: Tensor | None = None,
) -> Runner:
    if recipe != (1, 1, K_TILE) or k_layout.holds_ends:
        raise RuntimeError(f"the nt form needs recipe (1, 1, {K_TILE}), and use_psum_layout must be False")
    a, b = checked_pair("a", a), checked_pair("b", b)
    _expect_fp8(a, b)
    sizes, constants = _checked_sizes(compiled_dims, layout, d, c, sfa=(a[1], "ms"), sfb=(b[1], "ns"))
    sizes["k"] = sizes["s"] * K_TILE
    _checked_ks(ks, k_layout._replace(alignment=math.lcm(k_layout.alignment, K_TILE)), sizes)
    for name, (data, scales), mn in (("a", a, sizes["m"]), ("b", b, sizes["n"])):
        expect_dtype(f"sf{name}", scales, torch.float32)
        expect_contiguous(name, data)
        if data.shape != (mn * sizes["k"],):
            raise RuntimeError(f"{name} has shape {list(data.shape)}, but it must be flat, [{mn} * {sizes['k']}]")
    if 0 in sizes.values():
        return empty_gemm(addend, d)
    return compiled(_nt_graph, a[0].dtype, b[0].dtype, constants, addend)


def _expect_fp8(a: Pair, b: Pair) -> None:
    expect_dtype("a", a[0], *FP8)
    expect_dtype("b", b[0], *FP8)


def _checked_sizes(
    compiled_dims: str, layout: Tensor, d: Tensor, c: Tensor | None, **operands: tuple[Tensor, str]
) -> tuple[dict[str, int], Constants]:
    """The size of each letter, and those to compile in. K is a sum of sizes that vary, so it is never compiled in."""
    results = {"d": (d, TN.d)} if c is None else {"d": (d, TN.d), "c": (c, TN.d)}
    sizes = matched_sizes(**operands, **results, grouped_layout=(layout, "g"))
    expect_dtype("d", d, torch.float32)
    expect_result(d, c)
    expect_indices("grouped_layout", layout)
    return sizes, tuple(each for each in checked_constants(TN, sizes, compiled_dims) if each[0] != "k")


def _checked_ks(ks: object, k_layout: KLayout, sizes: dict[str, int]) -> tuple[int, ...] | None:
    """Checks the host's list of group sizes, and returns it. A layout of ends may come without one."""
    if k_layout.holds_ends and (ks is None or (isinstance(ks, tuple) and not ks)):
        return None
    if not isinstance(ks, tuple) or len(ks) != sizes["g"]:
        raise RuntimeError(f"ks_cpu is {ks!r}, but it must be a list of the sizes of the {sizes['g']} groups")
    if bad := [k for k in ks if not isinstance(k, Integral) or k < 0 or k % k_layout.alignment]:
        raise RuntimeError(f"ks_cpu holds {bad[0]!r}, but each size must be 0 or a multiple of {k_layout.alignment}")
    if sum(ks) != sizes["k"]:
        raise RuntimeError(f"ks_cpu adds up to {sum(ks)}, but it must add up to the K of the operands, {sizes['k']}")
    return ks


def _expect_group_scales(
    name: str, scales: Tensor, mn: int, gran_k: int, k_layout: KLayout, ks: Sequence[int] | None
) -> None:
    """Checks the shape of scales whose blocks restart in each group.

    For a layout of ends, the host knows at best the padded sizes, which only bound the number of blocks.
    """
    described = f"{name} has shape {list(scales.shape)}, but it must be [the sum of ceil(K_g/{gran_k}), {mn}]"
    if scales.dim() != 2 or scales.size(1) != mn:
        raise RuntimeError(described)
    if ks is not None:
        slack = k_layout.alignment - 1 if k_layout.holds_ends else 0
        least, most = (sum(-(-max(k - padding, 0) // gran_k) for k in ks) for padding in (slack, 0))
        if not least <= len(scales) <= most:
            raise RuntimeError(f"{described}, and that sum is {most if least == most else f'{least} to {most}'}")


def _direct_graph(problem: Problem, k_layout: KLayout, addend: Addend) -> ir.Graph:
    """The graph for groups whose blocks of scales line up with those of the whole K."""
    (a, b, d), layout = problem.declare(), declare("g", torch.int32, problem.constants)
    groups = k_layout.groups(layout, a.inputs[0].shape[0])
    return adding(matmul_of(TN, a, b, groups), (*a.inputs, *b.inputs, layout), d, addend)


def _realigned_graph(problem: Problem, k_layout: KLayout, addend: Addend) -> ir.Graph:
    """The graph for any other groups. It copies the operands and scales, padding each group to whole k-tiles."""
    (a, b, d), layout = problem.declare(), declare("g", torch.int32, problem.constants)
    rows = a.inputs[0].shape[0]
    starts, ends = clamp_spans(*k_layout.bounds(layout, rows), rows)
    moved, lengths = Realignment(starts, ends, rows, K_TILE), ends - starts
    gran_k = a.scales("k")[1]["k"]

    def moved_scales(x: Stored) -> ir.Tensor:
        scales, stored = x.scales("k")[0], x.encoding.block[0]
        firsts = starts_of(scan("sum", trunc_div(round_up(lengths, stored), gran_k), 0))
        lasts = firsts + trunc_div(round_up(lengths, gran_k), gran_k)
        lasts = require(lasts, in_bounds(lasts, scales.shape[0]), "sfa and sfb need a row for each block of each group")
        blocks = Realignment(firsts, lasts, scales.shape[0], K_TILE // gran_k)
        missing = moved.extent // gran_k - blocks.extent
        return take_or_zero(scales, 0, pad(blocks.positions, [ZERO], [missing], constant(-1, ir.DataType.Int)))

    left, right = (take_or_zero(x.inputs[0], 0, moved.positions) for x in (a, b))
    groups = Groups(Grouping(GroupedBy.K, K_TILE), (moved.starts, moved.ends))
    value = contract(TN, left, right, Scales(moved_scales(a), moved_scales(b), gran_k), groups)
    return adding(value, (*a.inputs, *b.inputs, layout), d, addend)


def _nt_graph(a_type: torch.dtype, b_type: torch.dtype, constants: Constants, addend: Addend) -> ir.Graph:
    """The graph for flat operands, which hold one row-major matrix for each group."""
    a, sfa = declare("a", a_type, constants), declare("ms", torch.float32, constants, scattered=True)
    b, sfb = declare("b", b_type, constants), declare("ns", torch.float32, constants, scattered=True)
    layout, d = declare("g", torch.int32, constants), Encoding(NT.d, torch.float32).declare(constants)
    k = sfa.shape[1] * K_TILE
    groups = Groups(Grouping(GroupedBy.K, K_TILE, packed=True), KLayout(K_TILE, holds_ends=False).bounds(layout, k))
    left, right = (_as_matrix(data, scales.shape[0], k) for data, scales in ((a, sfa), (b, sfb)))
    return adding(contract(NT, left, right, Scales(sfa, sfb, K_TILE), groups), (a, sfa, b, sfb, layout), d, addend)


def _as_matrix(flat: ir.Tensor, rows: Scalar, columns: Scalar) -> ir.Tensor:
    return reshape(narrow(flat, [ZERO], [rows * columns]), (rows, columns))
