"""The scores by which sparse attention picks its keys: `s[j] · Σ_h weights[i, h] · max(0, q[i, h] · kv[j])`.

The keys are the M dim of a GEMM, and the queries with their heads are its N dim, so that the epilogue sums the heads.
Queries come in groups, and each group multiplies only a span of the keys. Hopper has no microscaling (MX) MMA, so MX
queries and keys are multiplied as BF16, which holds them exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fusion import ir
from fusion.gemm.calls import Runner
from fusion.gemm.checks import (
    checked_pair,
    expect_addressable,
    expect_contiguous,
    expect_dtype,
    expect_tensor,
    matched_sizes,
)
from fusion.gemm.encodings import FP4
from fusion.gemm.graphs import Constants, declare
from fusion.ir.formats.bitwise import unpack_e2m1, unpack_ue8m0
from fusion.ir.formats.quantization import MX_BLOCK, dequantize
from fusion.ir.functions import maximum, reduce_sum, round_up, where
from fusion.ir.matmuls import Groups, in_groups, matmul, membership
from fusion.ir.primitives import broadcast, cast, iota, permute, reshape
from fusion.ir.scalar import ONE, constant
from fusion.ir.tensor import GroupedBy, Grouping
from fusion.runtime import Report
from fusion.scheduler.gemm.formulate import BLOCK_WIDTHS

HEAD_SIZES = (32, 64, 128)
RESULT_TYPES = (torch.float32, torch.bfloat16)
ROW_ALIGNMENT = 1024
"""The result's row stride is rounded up to a multiple of this many bytes."""
MOST_WORKSPACE_BYTES = 1 << 30
"""A call that needs a larger workspace than about this runs as several launches, each for some of the queries."""
KEY_ALIGNMENT = 16
"""A group's span of keys is widened to start and end at multiples of this."""


Queries: TypeAlias = Tensor | tuple[Tensor, Tensor | None]
"""The queries, alone or beside their MX scales, which may be None."""


class Formats(NamedTuple):
    """How the tensors of a call are stored."""

    operands: torch.dtype
    """The dtype of the queries and the keys: E4M3, or bytes of FP4 pairs."""
    is_mx: bool
    """True if each query's head and each key has an int32 of UE8M0 scales. Otherwise only keys have one, in FP32."""
    weights: torch.dtype
    logits: torch.dtype

    @property
    def scales(self) -> torch.dtype:
        return torch.int32 if self.is_mx else torch.float32


def split_queries(q: Queries) -> tuple[Tensor, ...]:
    """The queries' data, and then their scales if they have any."""
    if not isinstance(q, tuple | list):
        return (q,)
    return tuple(q[:1]) if len(q) == 2 and q[1] is None else tuple(q)  # type: ignore[arg-type]


def head_size(q: Tensor) -> int:
    return q.size(-1) * (2 if q.dtype in FP4 else 1)


def blank_logits(q: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    multiple = ROW_ALIGNMENT // dtype.itemsize
    return q.new_empty_strided((rows, columns), ((columns + multiple - 1) // multiple * multiple, 1), dtype=dtype)


@dataclass(frozen=True)
class IntoLogits:
    """A runner that allocates the logits, has another runner fill them, and returns them.

    `launches` takes the logits and the call's tensors, and yields the arguments of each run.
    """

    runner: Runner
    shape: tuple[int, int]
    dtype: torch.dtype
    launches: Callable[..., Iterator[Sequence[Tensor]]]

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        logits = blank_logits(tensors[0], *self.shape, self.dtype)
        for arguments in self.launches(logits, *tensors):
            self.runner.run(arguments)
        return logits

    def explain(self, tensors: Sequence[Tensor]) -> Report:
        return self.runner.explain(next(self.launches(blank_logits(tensors[0], *self.shape, self.dtype), *tensors)))


class Ranges(NamedTuple):
    """The keys that each query sees. With no `starts`, every range starts at key 0."""

    starts: ir.Tensor | None
    ends: ir.Tensor


def checked_formats(
    queries: Sequence[Tensor], weights: Tensor, dims: str, logits_dtype: torch.dtype | None, clean_logits: object
) -> Formats:
    """Checks the arguments that all the functions share. `dims` has the letters of the queries' dims."""
    q, *scales = checked_pair("q", queries) if len(queries) != 1 else queries
    matched_sizes(q=(q, dims))
    expect_dtype("q", q, torch.float8_e4m3fn, *FP4)
    if q.dtype in FP4 and not scales:
        raise RuntimeError("q holds FP4 pairs, so it must come with scales, as a pair (data, scales)")
    heads, size = q.size(-2), head_size(q)
    if heads not in BLOCK_WIDTHS or size not in HEAD_SIZES:
        raise RuntimeError(f"q has H = {heads} and D = {size}, but H must be in {BLOCK_WIDTHS} and D in {HEAD_SIZES}")
    expect_contiguous("q", q)
    if scales:
        matched_sizes(q=(q, dims), sfq=(scales[0], dims[:-1]))
        expect_dtype("sfq", scales[0], torch.int32)
    else:
        expect_addressable("q", q)
    expect_tensor("weights", weights)
    expect_dtype("weights", weights, *RESULT_TYPES)
    if logits_dtype is not None and logits_dtype not in RESULT_TYPES:
        raise RuntimeError(f"logits_dtype is {logits_dtype!r}, but it must be torch.float32 or torch.bfloat16")
    if not isinstance(clean_logits, int):
        raise RuntimeError(f"clean_logits is of type {type(clean_logits).__name__}, but it must be True or False")
    return Formats(q.dtype, bool(scales), weights.dtype, logits_dtype or weights.dtype)


def declare_queries(constants: Constants, formats: Formats) -> tuple[tuple[ir.Tensor, ...], ir.Tensor]:
    """The queries' data and any scales, and their weights, in G groups of Q queries."""
    scales = (declare("gqh", torch.int32, constants, scattered=True),) if formats.is_mx else ()
    return (declare("gqhd", formats.operands, constants), *scales), declare("gqh", formats.weights, constants)


def decoded(values: ir.Tensor, scales: ir.Tensor | None = None) -> ir.Tensor:
    """Queries or keys as the MMA takes them. MX values are multiplied by their scales, which is exact in BF16."""
    if scales is None or scales.dtype is ir.DataType.Float:
        return values
    wide = unpack_e2m1(values, -1, ir.DataType.Float) if values.dtype.torch_dtype in FP4 else values
    blocks = unpack_ue8m0(reshape(scales, (*scales.shape, ONE)), -1)
    return cast(dequantize(wide, blocks, (*[1] * scales.rank, MX_BLOCK)), ir.DataType.BFloat16)


def logits_of(
    q: ir.Tensor,
    weights: ir.Tensor,
    keys: ir.Tensor,
    scales: ir.Tensor,
    spans: tuple[ir.Tensor, ir.Tensor],
    elsewhere: ir.Tensor | Ranges,
    dtype: ir.DataType,
    alignment: int = KEY_ALIGNMENT,
) -> ir.Tensor:
    """The logits `[G, Q, T]`, for `decoded` queries and keys `[G, T, D]`. Only Float scales `[G, T]` are left to apply.

    If `elsewhere` is a tensor, the logits outside a group's span are taken from it. If it gives each query a range
    within the span, those outside the range are -inf.
    """
    (groups, queries, heads, size), length = q.shape, keys.shape[1]
    start, end = (maximum(cast(each, ir.DataType.Int), 0) for each in spans)
    widened = start & -alignment, round_up(end, alignment)
    columns = permute(reshape(q, (groups, queries * heads, size)), (0, 2, 1))
    scores = matmul(keys, columns, groups=Groups(Grouping(GroupedBy.M, alignment), widened), fast=True)
    by_head = reshape(scores, (groups, length, queries, heads))
    # x + |x| is exactly 2 * relu(x), and an addition issues twice as fast as a maximum.
    twice = by_head + abs(by_head)
    total = reduce_sum(twice * broadcast(cast(weights, ir.DataType.Float), by_head.shape, (0, 2, 3)), 3) * 0.5
    value = total * broadcast(scales, total.shape, (0, 1)) if scales.dtype is ir.DataType.Float else total
    member = membership(*widened, (groups, length))
    if isinstance(elsewhere, Ranges):
        return permute(in_groups(member, cast(_masked(value, elsewhere), dtype), constant(-math.inf, dtype)), (0, 2, 1))
    return permute(in_groups(member, cast(value, dtype), permute(elsewhere, (0, 2, 1))), (0, 2, 1))


def _masked(by_key: ir.Tensor, ranges: Ranges) -> ir.Tensor:
    key = broadcast(cast(iota(by_key.shape[1]), ranges.ends.dtype), by_key.shape, [1])
    is_seen = key < broadcast(ranges.ends, by_key.shape, (0, 2))
    if ranges.starts is not None:
        is_seen &= key >= broadcast(ranges.starts, by_key.shape, (0, 2))
    return where(is_seen, by_key, -math.inf)
