"""Sorting and attention, which ATen always runs. Unlike a product, these take options and may have several results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.nn.functional import scaled_dot_product_attention

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import as_index
from fusion.ir.tensor import Call, Operand, Shape, Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Routine(Tensor):
    """A row of `ROUTINES`, called on its tensors and then its scalars.

    One with several results has no dims, and only `result` may read it.
    """

    op: str

    @property
    def reason(self) -> str:
        return "no kernel is generated for sorting or attention"


InLibrary: TypeAlias = Call | Routine
"""A value that ATen computes."""


def results(op: str, operands: Sequence[Operand], *types: tuple[Shape, DataType]) -> list[Tensor]:
    """The results of a routine that has several, given the shape and the type of each."""
    together = Routine(tuple(operands), (), DataType.Byte, op)
    return [Routine((together, as_index(number)), *each, "result") for number, each in enumerate(types)]


def is_bundle(x: Tensor) -> bool:
    """Whether it stands for several results."""
    return isinstance(x, Routine) and x.op in ("sdpfa_fwd", "sdpfa_bwd")


def _argsort(x: torch.Tensor, dim: int, descending: bool, stable: bool) -> torch.Tensor:
    return torch.argsort(x, dim=dim, descending=descending, stable=stable)


def _topk(x: torch.Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> torch.Tensor:
    return torch.topk(x, k, dim, largest, is_sorted).indices


def _scale(query: torch.Tensor, scale: float) -> float:
    """NaN stands for the default."""
    return query.size(-1) ** -0.5 if math.isnan(scale) else scale


def _heads(x: torch.Tensor, rank: int = 4) -> torch.Tensor:
    """ATen's kernels take one batch dim, and contiguous features."""
    x = x.flatten(0, x.dim() - rank)
    return x if x.stride(-1) == 1 else x.contiguous()


def _expect_no_dropout_on_cpu(dropout: float) -> None:
    if dropout:
        raise RuntimeError(f"attention on a CPU has no dropout, but dropout_p is {dropout}")


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, causal: bool, scale: float
) -> tuple[torch.Tensor, ...]:
    operands, scale = [*map(_heads, (query, key, value))], _scale(query, scale)
    seed, offset = (torch.zeros(shape, dtype=torch.int64, device=query.device).view(torch.uint64) for shape in (2, ()))
    if not (query.numel() and key.numel()):  # ATen's CPU kernel would divide by zero.
        sums = query.new_full(query.shape[:-1], -math.inf, dtype=torch.float32)
        return query.new_zeros(*query.shape[:-1], value.size(-1)), sums, seed, offset
    if query.is_cuda:
        found = torch.ops.aten._scaled_dot_product_flash_attention(*operands, dropout, causal, scale=scale)
        output, sums, seed, offset = (found[position] for position in (0, 1, 6, 7))
    else:
        _expect_no_dropout_on_cpu(dropout)
        output, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, causal, scale=scale)
    return output.reshape(*query.shape[:-1], -1), sums.float().reshape(query.shape[:-1]), seed, offset


def _biased_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor, scale: float
) -> torch.Tensor:
    return scaled_dot_product_attention(query, key, value, bias, scale=_scale(query, scale))


def _attention_gradients(*operands: Any) -> tuple[torch.Tensor, ...]:
    *tensors, sums, seed, offset, dropout, causal, scale = operands
    query, key, value = tensors[1:4]
    if not (query.numel() and key.numel()):
        return tuple(map(torch.zeros_like, (query, key, value)))
    given, scale = (*map(_heads, tensors), _heads(sums, 3).contiguous()), _scale(query, scale)
    if query.is_cuda:
        lengths = None, None, query.size(-2), key.size(-2)
        backward = torch.ops.aten._scaled_dot_product_flash_attention_backward
        gradients = backward(*given, *lengths, dropout, causal, seed, offset, scale=scale)
    else:
        _expect_no_dropout_on_cpu(dropout)
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = backward(*given[:-1], given[-1].to(torch.result_type(query, sums)), 0.0, causal, scale=scale)
    return tuple(gradient.reshape(x.shape) for gradient, x in zip(gradients, (query, key, value), strict=True))


ROUTINES: dict[str, Callable[..., Any]] = {
    "argsort": _argsort,
    "topk": _topk,
    "sdpfa_fwd": _attention,
    "sdpfa_fwd_with_bias": _biased_attention,
    "sdpfa_bwd": _attention_gradients,
    "result": lambda together, number: together[number],
}
