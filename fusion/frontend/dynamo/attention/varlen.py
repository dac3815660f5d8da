"""Replaces attention on packed sequences of varying length by fusion's attention op.

All the sequences become one, in which each query sees one span of keys. The spans give the summary directly.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import is_nested_int

from fusion.frontend.dynamo.attention.attending import Settings, attend
from fusion.frontend.dynamo.attention.dispatch import refusal
from fusion.frontend.dynamo.attention.examples import Mismatch, named, require_plain, same, static, value_of
from fusion.frontend.dynamo.attention.replacing import replace
from fusion.frontend.dynamo.attention.score_functions import register
from fusion.frontend.dynamo.internals import jagged_like
from fusion.frontend.dynamo.options import Options
from fusion.ir.attention import EMPTY, FULL, PARTIAL, SUMMARY_TILE

UNLIMITED = -1
"""The side of a window that has no limit."""
_HEADS_INSIDE = 0, 2, 1, 3


def is_varlen(node: fx.Node) -> bool:
    return str(node.target).removesuffix(".default") == "torch_attn._varlen_attn"


def rewrite_varlen(node: fx.Node, options: Options) -> None:
    """Rewrites the op behind `torch.nn.attention.varlen.varlen_attn`, or raises `Mismatch`."""
    names = "query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k"
    defaults = {"is_causal": False, "scale": None, "window_size": None, "enable_gqa": False}
    given = named(node, *names, **defaults, seqused_k=None, block_table=None)
    if given["seqused_k"] is not None or given["block_table"] is not None or given["cu_seq_k"] is None:
        raise Mismatch("it reads a cache through `seqused_k` or `block_table`")
    tensors = [given[name] for name in names[:5]]
    require_plain(tensors)
    q, k, v, *offsets = map(value_of, tensors)
    if not all(x.dim() == 3 for x in (q, k, v)) or not all(x.dim() == 1 and x.dtype is torch.int32 for x in offsets):
        raise RuntimeError("varlen_attn takes tensors of [tokens, heads, head dim], and vectors of int32 offsets")
    _check(q, k, v, *offsets)
    settings = _settings(options, q, k, v, q.dtype, given["scale"], 0.0)
    left, right = map(static, given["window_size"] or (UNLIMITED, UNLIMITED))
    window = left, 0 if static(given["is_causal"]) else right

    def varlen_attention(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output, logsumexp = _attend_packed(settings, window, *tensors)
        unused_state = torch.zeros(2, dtype=torch.uint64, device=output.device)
        return output, logsumexp.detach().masked_fill(logsumexp == -math.inf, math.inf), unused_state

    replace(node, varlen_attention, tensors)


def rewrite_jagged(node: fx.Node, given: dict[str, Any], options: Options) -> None:
    """Rewrites `scaled_dot_product_attention` on jagged tensors of [batch, heads, length, head dim]."""
    tensors = [given[name] for name in ("query", "key", "value")]
    q, k, _ = examples = [*map(value_of, tensors)]
    is_packed = all(x.layout is torch.jagged and x.dim() == 4 and x.lengths() is None for x in examples)
    if not is_packed or given["attn_mask"] is not None or not all(is_nested_int(x.size(2)) for x in examples):
        raise Mismatch("its nested tensors are not packed sequences of [batch, heads, length, head dim]")
    if (is_causal := static(given["is_causal"])) and not same(q.size(2), k.size(2)):
        raise Mismatch("ATen's kernels differ on how a causal mask aligns queries and keys of other lengths")
    packed_q, packed_k, packed_v = (x.values().transpose(0, 1) for x in examples)
    packed = packed_q, packed_k, packed_v
    _check(*packed, q.offsets(), k.offsets())
    settings = _settings(options, *packed, value_of(node).dtype, given["scale"], static(given["dropout_p"]))

    def jagged_attention(query: Any, key: Any, value: Any) -> Any:
        packed = (x.transpose(1, 2).values() for x in (query, key, value))
        window = UNLIMITED, 0 if is_causal else UNLIMITED
        output, _ = _attend_packed(settings, window, *packed, query.offsets(), key.offsets())
        return jagged_like(output, query).transpose(1, 2)

    replace(node, jagged_attention, tensors)


def _check(q: Any, k: Any, v: Any, query_offsets: Any, key_offsets: Any) -> None:
    """Tracing checks nothing of these ops."""
    fits = k.shape[:2] == v.shape[:2] and q.size(2) == k.size(2) and q.size(1) % k.size(1) == 0
    if not fits or not q.dtype == k.dtype == v.dtype or query_offsets.shape != key_offsets.shape:
        described = ", ".join(f"{x.dtype}{list(x.shape)}" for x in (q, k, v, query_offsets, key_offsets))
        raise RuntimeError(f"the query, key, value and offsets of packed attention do not match: {described}")


def _settings(options: Options, q: Any, k: Any, v: Any, dtype: torch.dtype, scale: Any, dropout: float) -> Settings:
    shapes = ((x.size(1), x.size(0), x.size(2)) for x in (q, k, v))
    is_training = any(x.requires_grad for x in (q, k, v))
    if reason := refusal(
        options, q.device, dtype, *shapes, is_training=is_training, is_plain=False, is_lean_in_aten=True
    ):
        raise Mismatch(reason)
    if not 0 < (scale := 1 / math.sqrt(static(q.size(2))) if scale is None else static(scale)) < math.inf:
        raise Mismatch("its scale is not positive")
    return Settings(register(_within_span, _within_span, [torch.int32] * 3), dtype, _HEADS_INSIDE, scale, dropout)


def _within_span(score: torch.Tensor, key: torch.Tensor, start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    return torch.where((key >= start) & (key < end), score, -math.inf)


def _attend_packed(settings: Settings, window: tuple[int, int], *tensors: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes the query, the key and the value, as [tokens, heads, head dim], and the offsets of queries and of keys."""
    query, key, value, query_offsets, key_offsets = tensors
    start, end = _spans(query.size(0), query_offsets.int(), key_offsets.int(), window)
    keys = _positions(key.size(0), key)
    # Tokens after the last sequence may hold NaN, which a weight of zero would not remove.
    is_query, is_key = (
        _positions(x.size(0), x)[:, None, None] < last
        for x, last in ((query, query_offsets[-1]), (key, key_offsets[-1]))
    )
    is_training = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    query, key = (query.where(is_query, 0), key.where(is_key, 0)) if is_training else (query, key)
    operands = (x.transpose(0, 1)[None] for x in (query, key, value.where(is_key, 0)))
    summary = _summary(start, end, key.size(0))
    output, row_max, log_sum = attend(settings, *operands, (keys, start[:, None], end[:, None]), summary)  # type: ignore[call-arg]
    return output[0].transpose(0, 1), (row_max + log_sum)[0]


def _spans(queries: int, query_offsets: Any, key_offsets: Any, window: tuple[int, int]) -> tuple[Any, Any]:
    """The first key that each query sees, and the one after its last. A window is aligned at a sequence's end."""
    positions, ends = _positions(queries, query_offsets), query_offsets[1:]
    marks = ends.new_zeros(queries + 1).index_add(0, ends.clamp(0, queries), torch.ones_like(ends))
    sequence = marks[:queries].cumsum(0)
    following = (sequence + 1).clamp(max=ends.size(0))
    start, end = key_offsets[sequence], key_offsets[following]
    diagonal, (left, right) = positions + end - query_offsets[following], window
    start = start if left < 0 else torch.maximum(start, diagonal - left)
    return start, end if right < 0 else torch.minimum(end, diagonal + right + 1)


def _summary(start: torch.Tensor, end: torch.Tensor, keys: int) -> torch.Tensor:
    """The kind of each tile, from the extremes of the spans of its queries."""
    queries = start.size(0)
    rows = _tile_starts(queries, start)[:, None] + _positions(SUMMARY_TILE, start)
    starts, ends = (x[rows.clamp(max=queries - 1)] for x in (start, end))
    first = _tile_starts(keys, start)
    after = (first + SUMMARY_TILE).clamp(max=keys)
    is_seen = (starts.amin(1, keepdim=True) < after) & (first < ends.amax(1, keepdim=True))
    is_full = (starts.amax(1, keepdim=True) <= first) & (after <= ends.amin(1, keepdim=True))
    return torch.where(is_full, FULL, torch.where(is_seen, PARTIAL, EMPTY)).int()


def _tile_starts(length: int, like: torch.Tensor) -> torch.Tensor:
    return _positions((length + SUMMARY_TILE - 1) // SUMMARY_TILE, like) * SUMMARY_TILE


def _positions(length: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(length, dtype=torch.int32, device=like.device)
