"""Products in which each group sums over a span of K, and has a result of its own, as weight gradients do.

The host's list of sizes is only checked. Kernels take the sizes from the device, and check them there.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion import ir
from fusion.gemm.calls import Work, compiled, frozen
from fusion.gemm.checks import (
    Pair,
    bad_ends,
    checked_pair,
    expect_contiguous,
    expect_dtype,
    expect_indices,
    matched_sizes,
)
from fusion.gemm.custom_ops import writes
from fusion.gemm.encodings import FP8, Encoding, Stored, multiply, recipes
from fusion.gemm.graphs import Constants, Form, contract, declare
from fusion.gemm.problems import (
    Addend,
    Product,
    adding,
    call_product,
    checked_constants,
    checked_encodings,
    expect_readable,
    expect_result,
    of_no_terms,
)
from fusion.gemm.settings import LIMITS
from fusion.ir.formats.bitwise import op
from fusion.ir.matmuls import (
    Groups,
    Realignment,
    Scales,
    at_most,
    clamped,
    rounded_up,
    starts_of,
    taken,
    with_checked_ends,
)
from fusion.ir.primitives import copy, narrow, pad, require, reshape, scan
from fusion.ir.scalar import ZERO, Scalar, constant
from fusion.ir.tensor import GroupedBy, Grouping

NT, TN = Form("mk", "nk", "gmn"), Form("km", "kn", "gmn")

STEP = 128
"""The FP8 terms that a kernel loads at a time."""


class Spans(NamedTuple):
    """How `grouped_layout` describes the groups."""

    alignment: int
    holds_ends: bool
    """Whether it holds each group's end, before its padding. Otherwise it holds each one's size."""

    def bounds(self, layout: ir.Tensor, depth: Scalar) -> tuple[ir.Tensor, ir.Tensor]:
        """The starts and the ends, without padding. The ends carry the checks of `layout`, for a K of `depth`."""
        if self.holds_ends:
            ends = with_checked_ends(layout, depth, bad_ends("grouped_layout", "K"), self.alignment)
            return starts_of(rounded_up(layout, self.alignment)), ends
        message = f"grouped_layout must hold sizes that are multiples of {self.alignment}, and add up to at most K"
        is_size = op("logical_and", op("ge", layout, 0), op("eq", op("fmod", layout, self.alignment), 0))
        ends = scan("sum", require(layout, is_size, message), 0)
        # Stored, the ends are checked in the scan's kernel, and cost the matmul's kernel no registers.
        ends = copy(require(ends, at_most(ends, depth), message), boundary=True)
        return starts_of(ends), ends

    def groups(self, layout: ir.Tensor, depth: Scalar) -> Groups:
        return Groups(Grouping(GroupedBy.K, self.alignment, ragged=self.holds_ends), self.bounds(layout, depth))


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

    `ks` and `ks_tensor` are earlier names of `ks_cpu` and `grouped_layout`.
    """
    sizes, layout = frozen(_either(ks_cpu, ks)), _either(grouped_layout, ks_tensor)
    options = frozen(recipe), compiled_dims, Spans(LIMITS.mk_alignment, use_psum_layout), sizes
    call_product(_flat, options, (a, b, layout), d, c)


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
    sizes, layout = frozen(_either(ks_cpu, ks)), _either(grouped_layout, ks_tensor)
    options = frozen(recipe), compiled_dims, Spans(LIMITS.mk_alignment, use_psum_layout), sizes
    call_product(_stacked_fp8, options, (a, b, layout), d, c)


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
    sizes, layout = frozen(_either(ks_cpu, ks)), _either(grouped_layout, ks_tensor)
    options = compiled_dims, Spans(LIMITS.mk_alignment, use_psum_layout), sizes
    call_product(_stacked_bf16, options, (a, b, layout), d, c)


def _either(current: Any, earlier: Any) -> Any:
    if current is not None and earlier is not None:
        raise RuntimeError("ks and ks_tensor are other names of ks_cpu and grouped_layout, so give only one of each")
    return earlier if current is None else current


def _stacked_bf16(
    compiled_dims: str,
    spans: Spans,
    ks: Hashable,
    addend: Addend,
    a: Tensor,
    b: Tensor,
    layout: Tensor,
    d: Tensor,
    c: Tensor | None = None,
) -> Work:
    encodings = checked_encodings(TN, None, a, b)
    sizes, constants = _checked_sizes(compiled_dims, layout, d, c, a=(a, TN.a), b=(b, TN.b))
    _checked_ks(ks, spans, sizes)
    if 0 in sizes.values():
        return of_no_terms(addend, d)
    expect_readable(TN, a, b)
    return compiled(_direct_graph, Product(TN, *encodings, Encoding(TN.d, d.dtype), constants), spans, addend)


def _stacked_fp8(
    recipe: Hashable,
    compiled_dims: str,
    spans: Spans,
    ks: Hashable,
    addend: Addend,
    a: Pair,
    b: Pair,
    layout: Tensor,
    d: Tensor,
    c: Tensor | None = None,
) -> Work:
    if recipe not in ((1, 1, 32), (1, 1, 128)):
        raise RuntimeError(f"recipe is {recipe!r}, but it must be (1, 1, 32) or (1, 1, 128)")
    encodings = checked_encodings(TN, recipes(recipe), a, b)
    _expect_fp8(a, b)
    sizes, constants = _checked_sizes(compiled_dims, layout, d, c, a=(a[0], TN.a), b=(b[0], TN.b))
    lengths = _checked_ks(ks, spans, sizes)
    follows_k = True
    for name, scales, letter, encoding in zip(("sfa", "sfb"), (a[1], b[1]), "mn", encodings, strict=True):
        depth = encoding.block[0]
        _expect_group_scales(name, scales, sizes[letter], depth, spans, lengths)
        # After an end, a block that is all padding has no scale.
        fills_blocks = spans.alignment == recipe[2] == depth if spans.holds_ends else spans.alignment % depth == 0
        follows_k &= fills_blocks and len(scales) == -(-sizes["k"] // depth)
    if 0 in sizes.values():
        return of_no_terms(addend, d)
    product = Product(TN, *encodings, Encoding(TN.d, d.dtype), constants)
    return compiled(_direct_graph if follows_k else _realigned_graph, product, spans, addend)


def _flat(
    recipe: Hashable,
    compiled_dims: str,
    spans: Spans,
    ks: Hashable,
    addend: Addend,
    a: Pair,
    b: Pair,
    layout: Tensor,
    d: Tensor,
    c: Tensor | None = None,
) -> Work:
    if recipe != (1, 1, STEP) or spans.holds_ends:
        raise RuntimeError(f"the nt form needs recipe (1, 1, {STEP}), and use_psum_layout must be False")
    a, b = checked_pair("a", a), checked_pair("b", b)
    _expect_fp8(a, b)
    sizes, constants = _checked_sizes(compiled_dims, layout, d, c, sfa=(a[1], "ms"), sfb=(b[1], "ns"))
    sizes["k"] = sizes["s"] * STEP
    _checked_ks(ks, spans._replace(alignment=math.lcm(spans.alignment, STEP)), sizes)
    for name, (data, scales), side in (("a", a, sizes["m"]), ("b", b, sizes["n"])):
        expect_dtype(f"sf{name}", scales, torch.float32)
        expect_contiguous(name, data)
        if data.shape != (side * sizes["k"],):
            raise RuntimeError(f"{name} has shape {list(data.shape)}, but it must be flat, [{side} * {sizes['k']}]")
    if 0 in sizes.values():
        return of_no_terms(addend, d)
    return compiled(_flat_graph, a[0].dtype, b[0].dtype, constants, addend)


def _expect_fp8(a: Pair, b: Pair) -> None:
    expect_dtype("a", a[0], *FP8)
    expect_dtype("b", b[0], *FP8)


def _checked_sizes(
    compiled_dims: str, layout: Tensor, d: Tensor, c: Tensor | None, **operands: tuple[Tensor, str]
) -> tuple[dict[str, int], Constants]:
    """K is the sum of sizes that vary, so it is never compiled in."""
    results = {"d": (d, TN.d)} if c is None else {"d": (d, TN.d), "c": (c, TN.d)}
    sizes = matched_sizes(**operands, **results, grouped_layout=(layout, "g"))
    expect_dtype("d", d, torch.float32)
    expect_result(d, c)
    expect_indices("grouped_layout", layout)
    return sizes, tuple(each for each in checked_constants(TN, sizes, compiled_dims) if each[0] != "k")


def _checked_ks(ks: object, spans: Spans, sizes: dict[str, int]) -> tuple[int, ...] | None:
    if spans.holds_ends and (ks is None or (isinstance(ks, tuple) and not ks)):
        return None
    if not isinstance(ks, tuple) or len(ks) != sizes["g"]:
        raise RuntimeError(f"ks_cpu is {ks!r}, but it must be a list of the sizes of the {sizes['g']} groups")
    if bad := [k for k in ks if not isinstance(k, Integral) or k < 0 or k % spans.alignment]:
        raise RuntimeError(f"ks_cpu holds {bad[0]!r}, but each size must be 0 or a multiple of {spans.alignment}")
    if sum(ks) != sizes["k"]:
        raise RuntimeError(f"ks_cpu adds up to {sum(ks)}, but it must add up to the K of the operands, {sizes['k']}")
    return ks


def _expect_group_scales(
    name: str, scales: Tensor, width: int, depth: int, spans: Spans, ks: Sequence[int] | None
) -> None:
    """Given ends, the host knows at best the padded sizes, and these only bound the number of blocks."""
    described = f"{name} has shape {list(scales.shape)}, but it must be [the sum of ceil(K_g/{depth}), {width}]"
    if scales.dim() != 2 or scales.size(1) != width:
        raise RuntimeError(described)
    if ks is not None:
        slack = spans.alignment - 1 if spans.holds_ends else 0
        least, most = (sum(-(-max(k - padding, 0) // depth) for k in ks) for padding in (slack, 0))
        if not least <= len(scales) <= most:
            raise RuntimeError(f"{described}, and that sum is {most if least == most else f'{least} to {most}'}")


def _direct_graph(product: Product, spans: Spans, addend: Addend) -> ir.Graph:
    (a, b, d), layout = product.declare(), declare("g", torch.int32, product.constants)
    groups = spans.groups(layout, a.inputs[0].shape[0])
    return adding(multiply(TN, a, b, groups), (*a.inputs, *b.inputs, layout), d, addend)


def _realigned_graph(product: Product, spans: Spans, addend: Addend) -> ir.Graph:
    """Moves the groups apart until each starts a block, and their scales to match."""
    (a, b, d), layout = product.declare(), declare("g", torch.int32, product.constants)
    rows = a.inputs[0].shape[0]
    starts, ends = clamped(*spans.bounds(layout, rows), rows)
    moved, lengths = Realignment(starts, ends, rows, STEP), op("sub", ends, starts)
    depth = a.scales("k")[1]["k"]

    def moved_scales(x: Stored) -> ir.Tensor:
        scales, stored = x.scales("k")[0], x.encoding.block[0]
        firsts = starts_of(scan("sum", op("div", rounded_up(lengths, stored), depth), 0))
        lasts = op("add", firsts, op("div", rounded_up(lengths, depth), depth))
        lasts = require(lasts, at_most(lasts, scales.shape[0]), "sfa and sfb need a row for each block of each group")
        blocks = Realignment(firsts, lasts, scales.shape[0], STEP // depth)
        missing = moved.extent // depth - blocks.extent
        return taken(scales, 0, pad(blocks.positions, [ZERO], [missing], constant(-1, ir.DataType.Int)))

    left, right = (taken(x.inputs[0], 0, moved.positions) for x in (a, b))
    groups = Groups(Grouping(GroupedBy.K, STEP), (moved.starts, moved.ends))
    value = contract(TN, left, right, Scales(moved_scales(a), moved_scales(b), depth), groups)
    return adding(value, (*a.inputs, *b.inputs, layout), d, addend)


def _flat_graph(a_type: torch.dtype, b_type: torch.dtype, constants: Constants, addend: Addend) -> ir.Graph:
    a, sfa = declare("a", a_type, constants), declare("ms", torch.float32, constants, scattered=True)
    b, sfb = declare("b", b_type, constants), declare("ns", torch.float32, constants, scattered=True)
    layout, d = declare("g", torch.int32, constants), Encoding(NT.d, torch.float32).declare(constants)
    depth = sfa.shape[1] * STEP
    groups = Groups(Grouping(GroupedBy.K, STEP, packed=True), Spans(STEP, holds_ends=False).bounds(layout, depth))
    left, right = (_as_matrix(data, scales.shape[0], depth) for data, scales in ((a, sfa), (b, sfb)))
    return adding(contract(NT, left, right, Scales(sfa, sfb, STEP), groups), (a, sfa, b, sfb, layout), d, addend)


def _as_matrix(flat: ir.Tensor, rows: Scalar, columns: Scalar) -> ir.Tensor:
    return reshape(narrow(flat, [ZERO], [rows * columns]), (rows, columns))
