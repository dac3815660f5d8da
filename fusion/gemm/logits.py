"""The scores by which sparse attention picks its keys: `s[j] · Σ_h weights[i, h] · max(0, q[i, h] · kv[j])`.

The keys are the M dim of a GEMM, and the queries with their heads are its N dim, so that the epilogue sums the heads.
Queries come in groups, and each group multiplies only a span of the keys.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusion import ir
from fusion.gemm.calls import Runner
from fusion.gemm.checks import expect_addressable, expect_contiguous, expect_dtype, expect_rows
from fusion.gemm.graphs import Constants, as_float, declare
from fusion.ir.functions import maximum, reduce_sum, round_up, where
from fusion.ir.matmuls import Groups, in_groups, matmul, membership
from fusion.ir.primitives import broadcast, cast, iota, permute, reshape
from fusion.ir.tensor import GroupedBy, Grouping
from fusion.runtime import Report
from fusion.scheduler.gemm.formulate import BLOCK_WIDTHS

HEAD_SIZES = (32, 64, 128)
ROW_STRIDE_MULTIPLE = 256
"""The result's row stride is rounded up to a multiple of this many elements."""
KEY_ALIGNMENT = 16
"""A group's span of keys is widened to start and end at multiples of this."""


def blank_logits(q: Tensor, rows: int, columns: int) -> Tensor:
    stride = (columns + ROW_STRIDE_MULTIPLE - 1) // ROW_STRIDE_MULTIPLE * ROW_STRIDE_MULTIPLE
    return q.new_empty_strided((rows, columns), (stride, 1), dtype=torch.float32)


@dataclass(frozen=True)
class IntoLogits:
    """A runner that allocates the logits, has another runner fill them, and returns them.

    `launches` takes the logits and the call's tensors, and yields the arguments of each run.
    """

    runner: Runner
    shape: tuple[int, int]
    launches: Callable[..., Iterator[Sequence[Tensor]]]

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        logits = blank_logits(tensors[0], *self.shape)
        for arguments in self.launches(logits, *tensors):
            self.runner.run(arguments)
        return logits

    def explain(self, tensors: Sequence[Tensor]) -> Report:
        return self.runner.explain(next(self.launches(blank_logits(tensors[0], *self.shape), *tensors)))


class Ranges(NamedTuple):
    """The keys that each query sees. With no `starts`, every range starts at key 0."""

    starts: ir.Tensor | None
    ends: ir.Tensor


def expect_queries(q: Tensor, weights: Tensor) -> None:
    heads, size = q.shape[-2:]
    if heads not in BLOCK_WIDTHS or size not in HEAD_SIZES:
        raise RuntimeError(f"q has H = {heads} and D = {size}, but H must be in {BLOCK_WIDTHS} and D in {HEAD_SIZES}")
    expect_dtype("q", q, torch.float8_e4m3fn)
    expect_contiguous("q", q)
    expect_addressable("q", q)
    expect_dtype("weights", weights, torch.float32)
    expect_rows("weights", weights)


def declare_queries(constants: Constants) -> tuple[ir.Tensor, ir.Tensor]:
    """`q` and its weights, in G groups of Q queries."""
    return declare("gqhd", torch.float8_e4m3fn, constants), declare("gqh", torch.float32, constants)


def logits_of(
    q: ir.Tensor,
    weights: ir.Tensor,
    keys: ir.Tensor,
    scales: ir.Tensor,
    spans: tuple[ir.Tensor, ir.Tensor],
    elsewhere: ir.Tensor | Ranges,
    alignment: int = KEY_ALIGNMENT,
) -> ir.Tensor:
    """The logits `[G, Q, T]`, for keys `[G, T, D]` with scales `[G, T]`.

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
    total = reduce_sum(twice * broadcast(weights, by_head.shape, (0, 2, 3)), 3)
    value = total * 0.5 * broadcast(scales, total.shape, (0, 1))
    member = membership(*widened, (groups, length))
    if isinstance(elsewhere, Ranges):
        return permute(in_groups(member, _masked(value, elsewhere), as_float(-math.inf)), (0, 2, 1))
    return permute(in_groups(member, value, permute(elsewhere, (0, 2, 1))), (0, 2, 1))


def _masked(by_key: ir.Tensor, ranges: Ranges) -> ir.Tensor:
    key = broadcast(cast(iota(by_key.shape[1]), ranges.ends.dtype), by_key.shape, [1])
    is_seen = key < broadcast(ranges.ends, by_key.shape, (0, 2))
    if ranges.starts is not None:
        is_seen &= key >= broadcast(ranges.starts, by_key.shape, (0, 2))
    return where(is_seen, by_key, -math.inf)
