"""Multi-query attention (MQA) logits for requests whose keys lie in the pages of a cache, as in decoding."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from fusion import ir
from fusion.gemm.calls import Runner, call, compiled
from fusion.gemm.checks import TMA_BYTES, expect_dtype, expect_indices, expect_positive, expect_rows, matched_sizes
from fusion.gemm.custom_ops import returns
from fusion.gemm.graphs import Constants, constants_of, declare, writing
from fusion.gemm.logits import (
    KEY_ALIGNMENT,
    MOST_WORKSPACE_BYTES,
    Formats,
    IntoLogits,
    Queries,
    Ranges,
    blank_logits,
    checked_formats,
    declare_queries,
    decoded,
    head_size,
    logits_of,
    split_queries,
)
from fusion.gemm.settings import get_num_sms, has_kernels
from fusion.ir import DataType, Scalar, index, primitives
from fusion.ir.functions import fmod, maximum, reduce_sum, round_up, trunc_div, where
from fusion.ir.matmuls import in_bounds
from fusion.ir.primitives import broadcast, copy, full, gather, iota, narrow, pad, require, reshape, scan
from fusion.ir.scalar import ONE, ZERO, as_index, constant
from fusion.scheduler.tma import LEAST_PAGE, MAX_BOX_SIDE

SCALE_BYTES = 4
SPLIT_KV = 256
"""The metadata divides each request's keys into splits of this many tokens."""


def _blank(
    weights: Tensor, max_context_len: int, logits_dtype: torch.dtype | None = torch.float32, **_: object
) -> Tensor:
    return blank_logits(weights, weights.size(0), max_context_len, logits_dtype or weights.dtype)


@returns(_blank)
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """FP32 `[B·n, max_context_len]`, for `q` `[B, n, H, D]`. Beyond a query's length it is -inf with `clean_logits`.

    A page of `kv_cache` `[pages, p, 1, D + 4]` holds the bytes of `p` keys, and after them their FP32 scales.
    `context_lens` has a length for each query, or one for each request's last. `schedule_meta` and `indices` are hints.
    """
    rest = kv_cache, weights, context_lens, block_table, schedule_meta, *_given(indices)
    return cast(Tensor, call(_prepare, (max_context_len, clean_logits, torch.float32), ((q,), *rest)))


@returns(_blank)
def fp8_fp4_paged_mqa_logits(
    q: Queries,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits` for `q = (data, scales)`. By default the logits have the dtype of `weights`.

    With scales, the queries and the keys are MXFP8 or MXFP4, and a page has an int32 of UE8M0 scales for each key.
    """
    rest = kv_cache, weights, context_lens, block_table, schedule_meta, *_given(indices)
    return cast(Tensor, call(_prepare, (max_context_len, clean_logits, logits_dtype), (split_queries(q), *rest)))


def _given(indices: Tensor | None) -> tuple[Tensor, ...]:
    return () if indices is None else (indices,)


def _blank_metadata(context_lens: Tensor, num_sms: int, **_: object) -> Tensor:
    return context_lens.new_empty((num_sms + 1, 2))


@returns(_blank_metadata)
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Int32 `[num_sms + 1, 2]`: the request and the split at which each SM's even share of the work starts."""
    results = call(_prepare_metadata, (block_kv, num_sms), (context_lens, *_given(indices)))
    return cast(Tensor, results and cast(list[Tensor], results)[0])


def _prepare(
    length: int,
    clean_logits: bool,
    logits_dtype: torch.dtype | None,
    q: tuple[Tensor, ...],
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    metadata: Tensor,
    indices: Tensor | None = None,
) -> Runner:
    dims = _checked_lengths(lengths, indices)
    formats = checked_formats(q, weights, "bnhd", logits_dtype, clean_logits)
    sizes = matched_sizes(
        q=(q[0], "bnhd"),
        kv_cache=(cache, "cpox"),
        weights=(weights, "rh"),
        context_lens=(lengths, dims),
        block_table=(table, "bw"),
        schedule_meta=(metadata, "st"),
    )
    requests, queries, key_bytes, page = (sizes[letter] for letter in "bndp")
    expect_rows("weights", weights)
    _expect_cache(cache, key_bytes)
    expect_dtype("block_table", table, torch.int32)
    expect_rows("block_table", table)
    expect_indices("schedule_meta", metadata)
    expect_positive("max_context_len", length)
    if sizes["r"] != requests * queries:
        raise RuntimeError(
            f"weights has {sizes['r']} rows, but it must have one for each of {requests * queries} queries"
        )
    # DeepGEMM's kernel for four queries runs on clusters of two CTAs, so its callers schedule half as many.
    shape, for_clusters = ([get_num_sms() // ctas + 1, 2] for ctas in (1, 2))
    if list(metadata.shape) not in (shape, for_clusters):
        raise RuntimeError(f"schedule_meta has shape {list(metadata.shape)}, but for get_num_sms() it must be {shape}")
    if indices is not None and queries != 1:
        raise RuntimeError(f"q has {queries} queries a request, but with indices it must have 1")
    is_addressable = _box_rows(page) >= LEAST_PAGE and (cache.stride(0) | cache.data_ptr()) % TMA_BYTES == 0
    reads_in_place = has_kernels(cache.device) and is_addressable and not formats.is_mx
    copied_bytes = length * head_size(q[0]) * (torch.bfloat16 if formats.is_mx else formats.operands).itemsize
    requests_per_launch = requests if reads_in_place else max(MOST_WORKSPACE_BYTES // copied_bytes, 1)
    parts_of_q = len(q)

    def launches(logits: Tensor, *tensors: Tensor) -> Iterator[Sequence[Tensor]]:
        q, (cache, weights, lengths, table, *_) = tensors[:parts_of_q], tensors[parts_of_q:]
        keys, scales = cache.flatten(1).split_with_sizes((page * key_bytes, page * SCALE_BYTES), 1)
        pages = keys.view(formats.operands), scales.view(formats.scales)
        own = *q, weights.view(q[0].shape[:3]), lengths, table, logits.view(requests, queries, length)
        for part in (
            [own]
            if requests <= requests_per_launch
            else zip(*(torch.split(x, requests_per_launch) for x in own), strict=True)
        ):
            yield *pages, *part

    constants = *constants_of(sizes, "hdp"), ("q", queries), ("x", page * key_bytes)
    runner = compiled(_graph, constants, formats, len(dims), bool(clean_logits))
    return IntoLogits(runner, (requests * queries, length), formats.logits, launches)


def _checked_lengths(lengths: Tensor, indices: Tensor | None) -> str:
    """Checks `context_lens` and `indices`, and returns the letters of the former's dims."""
    dims = "b" if isinstance(lengths, Tensor) and lengths.dim() == 1 else "bn"
    given = {"context_lens": (lengths, dims)} | ({} if indices is None else {"indices": (indices, "b")})
    matched_sizes(**given)
    for name, (x, _) in given.items():
        expect_indices(name, x)
    if dims == "bn":
        expect_positive("the number of queries a request", lengths.size(1))
    return dims


def _expect_cache(cache: Tensor, key_bytes: int) -> None:
    expect_dtype("kv_cache", cache, torch.uint8)
    page = cache.size(1)
    if cache.shape[2:] != (1, key_bytes + SCALE_BYTES) or not page:
        raise RuntimeError(
            f"kv_cache has shape {list(cache.shape)}, but it must be [pages, p, 1, {key_bytes + SCALE_BYTES}]"
        )
    if not cache[:1].is_contiguous() or cache.stride(0) % SCALE_BYTES or cache.data_ptr() % SCALE_BYTES:
        raise RuntimeError(
            f"kv_cache has strides {list(cache.stride())}, "
            f"but each page must be contiguous, and start at a multiple of {SCALE_BYTES} bytes"
        )


def _graph(constants: Constants, formats: Formats, lengths_rank: int, clean_logits: bool) -> ir.Graph:
    keys, scales = declare("cx", formats.operands, constants), declare("cp", formats.scales, constants)
    (q, weights), lengths = declare_queries(constants, formats), declare("gq"[:lengths_rank], torch.int32, constants)
    table = declare("gw", torch.int32, constants, scattered=True)
    logits = declare("gqt", formats.logits, constants, scattered=True)
    (requests, _, length), page, key_bytes = logits.shape, scales.shape[1], q[0].shape[3]
    longest = _longest(lengths)
    fits = in_bounds(maximum(longest, 0), index.minimum(length, table.shape[1] * page))
    checked = require(longest, fits, "context_lens must not exceed max_context_len, or the pages of block_table")
    pages = _pages_in_use(table, checked, index.ceil_divide(length, page), page)

    def of_tokens(x: ir.Tensor, *inner: Scalar) -> ir.Tensor:
        shape = *pages.shape, x.shape[1]
        found = gather(broadcast(x, (x.shape[0], *shape[1:]), (0, 2)), broadcast(pages, shape, (0, 1)), 0)
        tokens = reshape(found, (requests, pages.shape[1] * page, *inner))
        return narrow(tokens, [ZERO] * tokens.rank, (requests, length, *inner))

    spans = full(longest.shape, constant(0, longest.dtype)), longest
    elsewhere = Ranges(None, _of_each_query(lengths, logits.shape[:2])) if clean_logits else logits
    alignment = max(_box_rows(page.value), KEY_ALIGNMENT)
    own_scales = of_tokens(scales)
    own_keys = decoded(of_tokens(keys, key_bytes), own_scales)
    value = logits_of(decoded(*q), weights, own_keys, own_scales, spans, elsewhere, logits.dtype, alignment)
    return writing((keys, scales, *q, weights, lengths, table, logits), {logits: value})


def _box_rows(page: int) -> int:
    """The number of keys that one TMA box can take from a page."""
    return math.gcd(page, MAX_BOX_SIDE)


def _longest(lengths: ir.Tensor) -> ir.Tensor:
    """The length of each request. Unlike a reduction, a chain of maxima takes no kernel of its own."""
    queries = 1 if lengths.rank == 1 else lengths.shape[1].value
    each = (_of_query(lengths, as_index(query)) for query in range(queries))
    return functools.reduce(maximum, each)


def _of_query(lengths: ir.Tensor, query: Scalar) -> ir.Tensor:
    """The length that one query of each request sees, or the only length that a request has."""
    if lengths.rank == 1:
        return lengths
    return reshape(narrow(lengths, (ZERO, query), (lengths.shape[0], ONE)), lengths.shape[:1])


def _of_each_query(lengths: ir.Tensor, shape: tuple[Scalar, ...]) -> ir.Tensor:
    """The length that each query sees. Given one for a request, each query sees one token fewer than the next."""
    if lengths.rank == 2:
        return lengths
    later = shape[1].value - 1 - iota(shape[1])
    return broadcast(lengths, shape, [0]) - primitives.cast(later, lengths.dtype)


def _pages_in_use(table: ir.Tensor, lengths: ir.Tensor, count: Scalar, page: Scalar) -> ir.Tensor:
    """`count` page numbers for each request. Beyond its length, where the table may hold anything, they are 0."""
    entries = pad(table, [ZERO, ZERO], [ZERO, count - table.shape[1]], constant(0, table.dtype))
    first_token = primitives.cast(iota(count) * page, lengths.dtype)
    is_used = first_token < broadcast(lengths, entries.shape, [0])
    return copy(where(is_used, entries, 0), boundary=True)


def _prepare_metadata(page: int, num_sms: int, lengths: Tensor, indices: Tensor | None = None) -> Runner:
    dims = _checked_lengths(lengths, indices)
    expect_positive("block_kv", page)
    if not isinstance(num_sms, int) or num_sms < 1 or num_sms not in (get_num_sms(), get_num_sms() // 2):
        raise RuntimeError(f"num_sms is {num_sms!r}, but it must be get_num_sms(), {get_num_sms()}, or half of that")
    return compiled(_metadata_graph, dims, num_sms, indices is not None)


def _metadata_graph(dims: str, num_sms: int, has_indices: bool) -> ir.Graph:
    lengths = declare(dims, torch.int32, ())
    splits = trunc_div(round_up(maximum(_of_query(lengths, lengths.shape[-1] - 1), 0), SPLIT_KV), SPLIT_KV)
    sm = primitives.cast(iota(as_index(num_sms + 1)), DataType.Int32)
    total = broadcast(reduce_sum(splits, 0), sm.shape, ())
    longer_before = maximum(sm - num_sms + fmod(total, num_sms), 0)
    start = sm * trunc_div(total, num_sms) + longer_before
    grid = *sm.shape, *splits.shape
    is_done = scan("sum", splits, 0) <= broadcast(start, grid, [0])
    request = reduce_sum(where(is_done, constant(1, DataType.Int32), 0), 1)
    split = start - reduce_sum(where(is_done, splits, 0), 1)
    both = primitives.cat([reshape(x, (*sm.shape, ONE)) for x in (request, split)], 1)
    inputs = lengths, *[declare("b", torch.int32, ())] * has_indices
    return ir.Graph(inputs, (ir.Output(copy(both, (0, 1))),))
