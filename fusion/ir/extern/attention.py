"""Scaled dot-product attention and its gradients, by ATen's fused kernels. `sdpfa.py` lists the operands."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fusion.ir.extern.sdpfa import Options

MAX_SCORES = 1 << 26
"""A call with a bias or a mask takes its queries in chunks, so that it holds about this many scores at most."""
MIN_QUERIES = 128
"""The least number of queries in such a chunk."""


class _Block(NamedTuple):
    """A rectangle of the scores that one call of a flash kernel covers."""

    queries: slice
    keys: slice
    is_causal: bool


def attention(*operands: Any) -> tuple[Tensor, ...]:
    """Returns the output, the log-sum-exp, and the Philox seed and offset of the dropout."""
    (query, key, value), options = _split(operands)
    output, logsumexp, *state = _flash(query, key, value, options)
    return output, logsumexp.float(), *state


def biased_attention(*operands: Any) -> Tensor:
    (query, key, value, *masks), options = _split(operands)
    return _masked(query, key, value, masks, options)


def attention_part(*operands: Any) -> tuple[Tensor, ...]:
    """Returns the output, and the log-sum-exp as two terms, since a huge bias in the first would absorb the second."""
    (query, key, value, *masks), options = _split(operands)
    if not (masks and query.numel() and key.numel()):
        output, logsumexp, *_ = _flash(query, key, value, options)
        return output, logsumexp, torch.zeros_like(logsumexp)
    row_max, log_sum = (query.new_empty(query.shape[:-1], dtype=_wide_type(query)) for _ in range(2))
    transposed = key.to(row_max.dtype).mT
    for rows, addend in _addends(query, key, masks, options, query.shape[:-2]):
        scores = (query[..., rows, :].to(row_max.dtype) @ transposed).mul_(options.scale).add_(addend)
        row_max[..., rows] = largest = scores.amax(-1)
        terms = scores.sub_(largest.masked_fill(largest == -math.inf, 0)[..., None]).exp_()
        log_sum[..., rows] = terms.sum(-1).clamp(min=1).log()
    return _masked(query, key, value, masks, options), row_max, log_sum


def attention_gradients(*operands: Any) -> tuple[Tensor, ...]:
    """Returns the gradients of the query, the key and the value."""
    (d_output, query, key, value, output, logsumexp, seed, offset), options = _split(operands)

    def gradients_of(rows: slice, keys: slice, is_causal: bool) -> list[Tensor]:
        matrices = zip((d_output, query, key, value, output), (rows, rows, keys, keys, rows))
        given = [_rows(x, span) for x, span in matrices]
        given.append(_heads(logsumexp[..., rows], 3).to(_wide_type(query)).contiguous())
        if query.is_cuda:
            lengths, dropout = (None, None, given[1].size(-2), given[2].size(-2)), options.dropout
            backward = torch.ops.aten._scaled_dot_product_flash_attention_backward
            found = backward(*given, *lengths, dropout, is_causal, seed, offset, scale=options.scale)
        else:
            backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
            found = backward(*given, 0.0, is_causal, scale=options.scale)
        return [x.unflatten(0, query.shape[:-3]) for x in found]

    blocks = _blocks(query, key, options)
    if _is_whole(blocks, query) and blocks[0].keys == slice(0, key.size(-2)):
        return tuple(gradients_of(*blocks[0]))
    totals = tuple(map(torch.zeros_like, (query, key, value)))
    for block in blocks:
        for total, part, span in zip(totals, gradients_of(*block), (block.queries, block.keys, block.keys)):
            total[..., span, :] += part
    return totals


def _split(operands: Sequence[Any]) -> tuple[Sequence[Tensor], Options]:
    """The tensors, and the options with the default scale filled in."""
    count = len(Options._fields)
    tensors, options = operands[:-count], Options(*operands[-count:])
    if options.has_dropout and not tensors[0].is_cuda:
        raise RuntimeError(f"attention on a CPU has no dropout, but dropout_p is {options.dropout}")
    default = max(tensors[0].size(-1), 1) ** -0.5
    return tensors, options._replace(scale=default) if math.isnan(options.scale) else options


def _wide_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _heads(x: Tensor, rank: int = 4) -> Tensor:
    """`x` as ATen's kernels take it: with one batch dim, and a contiguous last dim."""
    x = x.flatten(0, x.dim() - rank)
    return x if x.stride(-1) == 1 else x.contiguous()


def _blocks(query: Tensor, key: Tensor, options: Options) -> list[_Block]:
    """Covers the visible scores with at most three blocks, none of them empty.

    The causal block is square, as ATen aligns any other to the top left on a CPU, but to the bottom right on a GPU.
    """
    queries, keys = query.size(-2), key.size(-2)
    diagonal = options.diagonal if options.is_causal else keys
    top, left = min(max(-diagonal, 0), queries), min(max(diagonal, 0), keys)
    side = min(queries - top, keys - left)
    rows = slice(top, top + side)
    square, before = _Block(rows, slice(left, left + side), True), _Block(rows, slice(0, left), False)
    below = _Block(slice(top + side, queries), slice(0, keys), False)
    blocks = (square, before, below) if query.numel() else ()
    return [x for x in blocks if x.queries.start < x.queries.stop and x.keys.start < x.keys.stop]


def _rows(x: Tensor, span: slice) -> Tensor:
    """Some queries or keys of `x`, as ATen's kernels take them."""
    return _heads(x if span == slice(0, x.size(-2)) else x[..., span, :])


def _is_whole(blocks: Sequence[_Block], query: Tensor) -> bool:
    """True if there is one block, and it has all the queries."""
    return [x.queries for x in blocks] == [slice(0, query.size(-2))]


def _flash(query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, ...]:
    """The output, the log-sum-exp, the seed and the offset. A query that sees no key gets zeros and -inf."""

    def attend(rows: slice, keys: slice, is_causal: bool) -> list[Tensor]:
        given = _rows(query, rows), _rows(key, keys), _rows(value, keys)
        if query.is_cuda:
            forward = torch.ops.aten._scaled_dot_product_flash_attention
            found = forward(*given, options.dropout, is_causal, scale=options.scale)
        else:
            forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
            found = forward(*given, 0.0, is_causal, scale=options.scale)
        state = found[6:8] if query.is_cuda else _no_state(query)
        return [*(x.unflatten(0, query.shape[:-3]) for x in found[:2]), *state]

    blocks = _blocks(query, key, options)
    if _is_whole(blocks, query):
        return tuple(attend(*blocks[0]))
    output = torch.zeros_like(query)
    logsumexp = query.new_full(query.shape[:-1], -math.inf, dtype=_wide_type(query))
    for block in blocks:
        (part, part_sums, *_), rows = attend(*block), block.queries
        joined = torch.logaddexp(logsumexp[..., rows], part_sums)
        earlier, later = ((each - joined).exp()[..., None] for each in (logsumexp[..., rows], part_sums))
        output[..., rows, :], logsumexp[..., rows] = output[..., rows, :] * earlier + part * later, joined
    return output, logsumexp, *_no_state(query)


def _no_state(x: Tensor) -> list[Tensor]:
    """The seed and the offset of a call that has no dropout."""
    return [torch.zeros(shape, dtype=torch.int64, device=x.device).view(torch.uint64) for shape in (2, ())]


def _masked(query: Tensor, key: Tensor, value: Tensor, masks: Sequence[Tensor], options: Options) -> Tensor:
    if not (query.numel() and key.numel()):
        return torch.zeros_like(query)
    # Several batch dims become one, for which an addend may have to be expanded and copied.
    batch = query.shape[:-2] if query.dim() > 4 else tuple(map(max, zip(*(x.shape[:-2] for x in masks))))
    key_heads, value_heads, parts = _heads(key), _heads(value), []
    for rows, addend in _addends(query, key, masks, options, batch):
        given = _rows(query, rows), key_heads, value_heads, _heads(addend.expand(*batch, -1, key.size(-2)))
        parts.append(scaled_dot_product_attention(*given, scale=options.scale))
    return (torch.cat(parts, -2) if parts[1:] else parts[0]).reshape(query.shape)


def _addends(
    query: Tensor, key: Tensor, masks: Sequence[Tensor], options: Options, batch: Sequence[int]
) -> Iterator[tuple[slice, Tensor]]:
    """Yields each chunk of the queries with what is added to its scores: the bias, and -inf where a key is hidden.

    `batch` has the leading dims of the largest tensor that the caller makes for a chunk.
    """
    queries, keys = query.size(-2), key.size(-2)
    step = max(MAX_SCORES // (math.prod(batch) * keys), MIN_QUERIES)
    for start in range(0, queries, step):
        rows = slice(start, min(start + step, queries))
        parts = [x if x.size(-2) == 1 else x[..., rows, :] for x in masks]
        if options.is_causal:
            last_keys = torch.arange(rows.start, rows.stop, device=query.device)[:, None] + options.diagonal
            parts.append(torch.arange(keys, device=query.device) <= last_keys)
        addend = parts.pop(0) if parts[0].is_floating_point() else query.new_zeros(())
        for is_visible in parts:
            addend = addend.where(is_visible, -math.inf)
        yield rows, addend
