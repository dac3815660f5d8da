"""Scaled dot-product attention and its gradients, by ATen's flash kernels."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention


def _scale(query: torch.Tensor, scale: float) -> float:
    """The factor on the scores. A `scale` of NaN stands for the default."""
    return query.size(-1) ** -0.5 if math.isnan(scale) else scale


def _heads(x: torch.Tensor, rank: int = 4) -> torch.Tensor:
    """`x` as ATen's kernels take it: with one batch dim, and a contiguous last dim."""
    x = x.flatten(0, x.dim() - rank)
    return x if x.stride(-1) == 1 else x.contiguous()


def _expect_no_dropout_on_cpu(dropout: float) -> None:
    if dropout:
        raise RuntimeError(f"attention on a CPU has no dropout, but dropout_p is {dropout}")


def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, causal: bool, scale: float
) -> tuple[torch.Tensor, ...]:
    """Returns the output, the log-sum-exp, and the Philox seed and offset of the dropout."""
    operands, scale = [*map(_heads, (query, key, value))], _scale(query, scale)
    seed, offset = (torch.zeros(shape, dtype=torch.int64, device=query.device).view(torch.uint64) for shape in (2, ()))
    if not (query.numel() and key.numel()):  # ATen's CPU kernel would divide by zero.
        logsumexp = query.new_full(query.shape[:-1], -math.inf, dtype=torch.float32)
        return query.new_zeros(*query.shape[:-1], value.size(-1)), logsumexp, seed, offset
    if query.is_cuda:
        found = torch.ops.aten._scaled_dot_product_flash_attention(*operands, dropout, causal, scale=scale)
        output, logsumexp, seed, offset = (found[position] for position in (0, 1, 6, 7))
    else:
        _expect_no_dropout_on_cpu(dropout)
        output, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *operands, 0.0, causal, scale=scale
        )
    return output.reshape(*query.shape[:-1], -1), logsumexp.float().reshape(query.shape[:-1]), seed, offset


def biased_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor, scale: float
) -> torch.Tensor:
    return scaled_dot_product_attention(query, key, value, bias, scale=_scale(query, scale))


def attention_gradients(*operands: Any) -> tuple[torch.Tensor, ...]:
    """Takes the operands of `ops.sdpfa_bwd`, and returns the gradients of the query, the key and the value."""
    *tensors, logsumexp, seed, offset, dropout, causal, scale = operands
    query, key, value = tensors[1:4]
    if not (query.numel() and key.numel()):
        return tuple(map(torch.zeros_like, (query, key, value)))
    given, scale = (*map(_heads, tensors), _heads(logsumexp, 3).contiguous()), _scale(query, scale)
    if query.is_cuda:
        lengths = None, None, query.size(-2), key.size(-2)
        backward = torch.ops.aten._scaled_dot_product_flash_attention_backward
        gradients = backward(*given, *lengths, dropout, causal, seed, offset, scale=scale)
    else:
        _expect_no_dropout_on_cpu(dropout)
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = backward(*given[:-1], given[-1].to(torch.result_type(query, logsumexp)), 0.0, causal, scale=scale)
    return tuple(gradient.reshape(x.shape) for gradient, x in zip(gradients, (query, key, value), strict=True))
