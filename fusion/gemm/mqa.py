"""Multi-query attention (MQA) logits for queries that share one sequence of keys, as in a prefill."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from fusion import ir
from fusion.gemm.calls import Runner, call, compiled
from fusion.gemm.checks import (
    Pair,
    checked_pair,
    expect_addressable,
    expect_contiguous,
    expect_dtype,
    expect_indices,
    matched_sizes,
)
from fusion.gemm.custom_ops import returns
from fusion.gemm.graphs import Constants, constants_of, declare, writing
from fusion.gemm.logits import IntoLogits, Ranges, blank_logits, declare_queries, expect_queries, logits_of
from fusion.ir import primitives
from fusion.ir.functions import maximum, minimum, reduce_max
from fusion.ir.primitives import broadcast, cat, gather, iota, require, reshape
from fusion.ir.reshaping import strided_parts
from fusion.ir.scalar import ONE

QUERY_GROUPS = ((64, 128), (16, 16), (1, 0))
"""Pairs of a number of groups and the fewest queries that each must have. The first pair that fits is used.

Each group of queries skips the keys that none of them sees.
"""


def _blank(q: Tensor, kv: Pair, max_seqlen_k: int, **_: object) -> Tensor:
    return blank_logits(q, q.size(0), max_seqlen_k or kv[0].size(0))


@returns(_blank)
def fp8_mqa_logits(
    q: Tensor,
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """FP32 `[S, T]`, for `q` `[S, H, D]` and keys `[T, D]` with a scale each. A query sees a range of the keys.

    With `clean_logits`, entries outside the range are -inf. With `max_seqlen_k`, the result has that many columns, and
    each row starts at the first key of its range.
    """
    arguments = q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return cast(Tensor, call(_prepare, (clean_logits, max_seqlen_k), arguments))


def _prepare(
    clean_logits: bool, max_seqlen_k: int, q: Tensor, kv: Pair, weights: Tensor, starts: Tensor, ends: Tensor
) -> Runner:
    keys, scales = checked_pair("kv", kv)
    bounds = {"cu_seq_len_k_start": (starts, "s"), "cu_seq_len_k_end": (ends, "s")}
    sizes = matched_sizes(q=(q, "shd"), kv=(keys, "td"), sfkv=(scales, "t"), weights=(weights, "sh"), **bounds)
    expect_queries(q, weights)
    expect_dtype("kv", keys, torch.float8_e4m3fn)
    expect_dtype("sfkv", scales, torch.float32)
    expect_contiguous("kv", keys)
    expect_addressable("kv", keys)
    for name, (x, _) in bounds.items():
        expect_indices(name, x)
    if not isinstance(max_seqlen_k, int) or max_seqlen_k < 0:
        raise RuntimeError(f"max_seqlen_k is {max_seqlen_k!r}, but it must be an integer that is not negative")
    if max_seqlen_k and clean_logits:
        raise RuntimeError("with max_seqlen_k, clean_logits must be False")
    groups = next(count for count, least in QUERY_GROUPS if sizes["s"] % count == 0 and sizes["s"] >= count * least)

    def launches(logits: Tensor, q: Tensor, keys: Tensor, scales: Tensor, *rest: Tensor) -> Iterator[Sequence[Tensor]]:
        yield keys, scales, *(x.view(groups, len(x) // groups, *x.shape[1:]) for x in (q, *rest, logits))

    runner = compiled(_graph, (*constants_of(sizes, "hd"), ("g", groups)), bool(clean_logits), bool(max_seqlen_k))
    return IntoLogits(runner, (sizes["s"], max_seqlen_k or sizes["t"]), launches)


def _graph(constants: Constants, clean_logits: bool, is_compressed: bool) -> ir.Graph:
    keys, scales = declare("td", torch.float8_e4m3fn, constants), declare("t", torch.float32, constants)
    q, weights = declare_queries(constants)
    starts, ends = (declare("gq", torch.int32, constants, scattered=True) for _ in range(2))
    logits = declare("gqw" if is_compressed else "gqt", torch.float32, constants, scattered=True)
    shared = broadcast(keys, (q.shape[0], *keys.shape), (1, 2)), broadcast(scales, (q.shape[0], *scales.shape), [1])
    spans = _key_spans(starts, _checked_ends(starts, ends, keys.shape[0], logits.shape[2]) if is_compressed else ends)
    value = logits_of(q, weights, *shared, spans, Ranges(starts, ends) if clean_logits or is_compressed else logits)
    if is_compressed:
        first = broadcast(primitives.cast(starts, ir.DataType.Int), logits.shape, (0, 1))
        key = first + iota(logits.shape[2])
        value = gather(value, maximum(minimum(key, keys.shape[0] - 1), 0), 2)
    return writing((keys, scales, q, weights, starts, ends, logits), {logits: value})


def _checked_ends(starts: ir.Tensor, ends: ir.Tensor, keys: ir.Scalar, max_seqlen_k: ir.Scalar) -> ir.Tensor:
    """The ends, with a check that each range fits in a row of `max_seqlen_k` logits."""
    first, last = (primitives.cast(x, ir.DataType.Int) for x in (starts, ends))
    fits = minimum(last, keys) - first <= max_seqlen_k
    return require(ends, fits, "max_seqlen_k must be at least the length of each query's range of keys")


def _key_spans(starts: ir.Tensor, ends: ir.Tensor) -> tuple[ir.Tensor, ir.Tensor]:
    """Each group's first start and last end. Inverting bits reverses the order, so one max reduction finds both."""
    both = cat([reshape(x, (ONE, *x.shape)) for x in (~starts, ends)], 0)
    inverted, last = (reshape(x, starts.shape[:1]) for x in strided_parts(reduce_max(both, 2), 0, 2))
    return ~inverted, last
