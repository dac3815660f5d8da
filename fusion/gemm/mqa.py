"""Multi-query attention (MQA) logits for queries that share one sequence of keys, as in a prefill."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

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
    expect_rows,
    matched_sizes,
)
from fusion.gemm.custom_ops import returns
from fusion.gemm.graphs import Constants, constants_of, declare, writing
from fusion.gemm.logits import (
    MOST_WORKSPACE_BYTES,
    Formats,
    IntoLogits,
    Queries,
    Ranges,
    blank_logits,
    checked_formats,
    declare_queries,
    decoded,
    logits_of,
    split_queries,
)
from fusion.ir import primitives
from fusion.ir.functions import maximum, minimum, reduce_max
from fusion.ir.primitives import broadcast, cat, gather, iota, require, reshape
from fusion.ir.reshaping import strided_parts
from fusion.ir.scalar import ONE

QUERY_GROUPS = ((64, 128), (16, 16), (1, 0))
"""Pairs of a number of groups and the fewest queries that each must have. The first pair that fits is used.

Each group of queries skips the keys that none of them sees.
"""


def _blank(
    kv: Pair,
    weights: Tensor,
    clean_logits: bool | int | None,
    max_seqlen_k: int,
    logits_dtype: torch.dtype | None = None,
    **_: object,
) -> Tensor:
    columns = _options(clean_logits, max_seqlen_k)[1] or kv[0].size(0)
    return blank_logits(weights, weights.size(0), columns, logits_dtype or weights.dtype)


def _blank_fp32(clean_logits: bool, **arguments: Any) -> Tensor:
    return _blank(**arguments, clean_logits=None, logits_dtype=torch.float32)


@returns(_blank_fp32)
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
    arguments = (q,), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return cast(Tensor, call(_prepare, (clean_logits, max_seqlen_k, torch.float32), arguments))


@returns(_blank)
def fp8_fp4_mqa_logits(
    q: Queries,
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool | int | None = None,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype | None = None,
) -> Tensor:
    """`fp8_mqa_logits` for `q = (data, scales)`. With scales, the queries and the keys are MXFP8 or MXFP4.

    By default the logits have the dtype of `weights`, and are cleaned unless `max_seqlen_k` is given.
    """
    arguments = split_queries(q), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return cast(Tensor, call(_prepare, (*_options(clean_logits, max_seqlen_k), logits_dtype), arguments))


def _options(clean_logits: bool | int | None, max_seqlen_k: int) -> tuple[object, int]:
    """`clean_logits` and `max_seqlen_k`. Later DeepGEMM has only the second, in the place of the first."""
    if clean_logits is None:
        return not max_seqlen_k, max_seqlen_k
    if isinstance(clean_logits, int | torch.SymInt) and not isinstance(clean_logits, bool) and not max_seqlen_k:
        return False, clean_logits
    return clean_logits, max_seqlen_k


def _prepare(
    clean_logits: bool,
    max_seqlen_k: int,
    logits_dtype: torch.dtype | None,
    queries: tuple[Tensor, ...],
    kv: Pair,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
) -> Runner:
    keys, scales = checked_pair("kv", kv)
    formats = checked_formats(queries, weights, "shd", logits_dtype, clean_logits)
    bounds = {"cu_seq_len_k_start": (starts, "s"), "cu_seq_len_k_end": (ends, "s")}
    sizes = matched_sizes(q=(queries[0], "shd"), kv=(keys, "td"), sfkv=(scales, "t"), weights=(weights, "sh"), **bounds)
    expect_rows("weights", weights)
    expect_dtype("kv", keys, formats.operands)
    expect_dtype("sfkv", scales, formats.scales)
    expect_contiguous("kv", keys)
    if not formats.is_mx:
        expect_addressable("kv", keys)
    for name, (x, _) in bounds.items():
        expect_indices(name, x)
    if not isinstance(max_seqlen_k, int) or max_seqlen_k < 0:
        raise RuntimeError(f"max_seqlen_k is {max_seqlen_k!r}, but it must be an integer that is not negative")
    if max_seqlen_k and clean_logits:
        raise RuntimeError("with max_seqlen_k, clean_logits must be False")
    total, row_bytes = sizes["s"], sizes["t"] * torch.float32.itemsize
    rows = _rows_per_launch(total, row_bytes) if max_seqlen_k else total
    groups = next(count for count, least in QUERY_GROUPS if rows % count == 0 and rows >= count * least)

    def launches(logits: Tensor, *tensors: Tensor) -> Iterator[Sequence[Tensor]]:
        *q, keys, scales, weights, starts, ends = tensors
        own = *q, weights, starts, ends, logits
        # The last launch overlaps the one before it, so that all have one size.
        for first in (*range(0, total - rows, rows or 1), total - rows):
            part = own if rows == total else [x[first : first + rows] for x in own]
            yield keys, scales, *(x.view(groups, rows // groups, *x.shape[1:]) for x in part)

    constants = *constants_of(sizes, "hd"), ("g", groups)
    runner = compiled(_graph, constants, formats, bool(clean_logits), bool(max_seqlen_k))
    return IntoLogits(runner, (total, max_seqlen_k or sizes["t"]), formats.logits, launches)


def _rows_per_launch(rows: int, row_bytes: int) -> int:
    """How many queries to take at a time, if their logits for all keys are a workspace. A power of two fills groups."""
    if rows * row_bytes <= MOST_WORKSPACE_BYTES:
        return rows
    return 1 << max((MOST_WORKSPACE_BYTES // row_bytes).bit_length() - 1, 0)


def _graph(constants: Constants, formats: Formats, clean_logits: bool, is_compressed: bool) -> ir.Graph:
    keys, scales = declare("td", formats.operands, constants), declare("t", formats.scales, constants)
    q, weights = declare_queries(constants, formats)
    starts, ends = (declare("gq", torch.int32, constants, scattered=True) for _ in range(2))
    logits = declare("gqw" if is_compressed else "gqt", formats.logits, constants, scattered=True)
    shared = [broadcast(x, (logits.shape[0], *x.shape), range(1, x.rank + 1)) for x in (decoded(keys, scales), scales)]
    spans = _key_spans(starts, _checked_ends(starts, ends, keys.shape[0], logits.shape[2]) if is_compressed else ends)
    elsewhere = Ranges(starts, ends) if clean_logits or is_compressed else logits
    value = logits_of(decoded(*q), weights, shared[0], shared[1], spans, elsewhere, logits.dtype)
    if is_compressed:
        first = broadcast(primitives.cast(starts, ir.DataType.Int), logits.shape, (0, 1))
        key = first + iota(logits.shape[2])
        value = gather(value, maximum(minimum(key, keys.shape[0] - 1), 0), 2)
    return writing((keys, scales, *q, weights, starts, ends, logits), {logits: value})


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
