"""Calls fusion's attention op on tensors of any rank. These functions run while AOTAutograd traces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion.frontend.dynamo.attention.ops import Attend
from fusion.frontend.dynamo.nodes import traced_value
from fusion.ir.layout import order_of_strides


@dataclass(frozen=True)
class Settings:
    """All that one attention is besides its tensors."""

    function: int
    """The number of its score function."""
    dtype: torch.dtype
    """The type of the output. Under autocast, the operands may have another."""
    order: tuple[int, ...]
    """The order of the output's dims in memory."""
    scale: float
    dropout: float = 0.0
    unseeing_is_nan: bool = False


def attend(
    settings: Settings,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    operands: Sequence[torch.Tensor] = (),
    summary: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The results of `Attended`. The dims before the heads broadcast. The key and the value may have fewer heads."""
    rank = max(x.dim() for x in (query, key, value))
    query, key, value = (_with_rank(x.to(settings.dtype), max(rank, 3)) for x in (query, key, value))
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))  # type: ignore[no-untyped-call]
    key_heads = value.size(-3) if _is_one(key.size(-3)) else key.size(-3)
    heads = key_heads if _is_one(query.size(-3)) else query.size(-3)
    query = _batched(query.expand(*batch, heads, -1, -1), batch)
    key, value = (_batched(x.expand(*batch, key_heads, -1, -1), batch) for x in (key, value))
    draws = None
    if settings.dropout:
        draws = torch.rand(*query.shape[:3], 2, dtype=torch.float32, device=query.device)
    order = _as_four_dims(settings.order)
    orders = [dim for each in (order, *map(order_of, (query, key, value))) for dim in _head_dim_last(each)]
    numbers = settings.function, settings.scale, settings.dropout, settings.unseeing_is_nan
    operands = [_batched(x, batch) if len(batch) > 1 and x.dim() > 3 else x for x in operands]
    results = Attend.apply(numbers, orders, query, key, value, summary, draws, *operands)  # type: ignore[no-untyped-call]
    if rank != 4:
        results = [x.view(*(*batch, heads)[: rank - 2], *x.shape[2:]) for x in results]
    return results[0], results[1], results[2]


def causal_mask(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """The mask of `is_causal`, which is aligned at the first query and the first key."""
    rows, columns = (torch.arange(x.size(-2), device=query.device) for x in (query, key))
    return columns <= rows.unsqueeze(1)


def rounded_by_autocast(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Autocast rounds SDPA's added mask too, which turns the lowest FP32 number into -inf."""
    return mask.to(dtype) if mask.dtype is torch.float32 and torch.is_autocast_enabled(mask.device.type) else mask


def order_of(x: torch.Tensor) -> tuple[int, ...]:
    """The order of a traced tensor's dims in memory. It is row-major if that depends on data."""
    sizes, strides = ([*map(traced_value, each)] for each in (x.shape, x.stride()))
    return tuple(range(x.dim())) if None in (*sizes, *strides) else order_of_strides(sizes, strides)


def laid_out(x: torch.Tensor, order: tuple[int, ...], is_written: bool) -> torch.Tensor:
    """An output with its dims in this order. One that the program writes to is a copy, as the gradients need it."""
    x = x.clone() if is_written else x
    undo = [order.index(dim) for dim in range(x.dim())]
    return x if x.permute(order).is_contiguous() else x.permute(order).contiguous().permute(undo)


def _is_one(size: torch.SymInt | int) -> bool:
    return statically_known_true(size == 1)


def _with_rank(x: torch.Tensor, rank: int) -> torch.Tensor:
    return x if x.dim() >= rank else x[(None,) * (rank - x.dim())]


def _batched(x: torch.Tensor, batch: Sequence[int]) -> torch.Tensor:
    """`x` with its dims before the heads as one. If it has one element in all of those, it keeps one."""
    if len(batch) == 1:
        return x
    if all(map(_is_one, x.shape[:-3])):
        return x.view(1, *x.shape[-3:])
    return x.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *x.shape[-3:])


def _as_four_dims(order: tuple[int, ...]) -> tuple[int, ...]:
    """The order of [batch, heads, length, head dim] that is nearest to an order of any number of dims."""
    inner = [dim + 4 - len(order) for dim in order if dim >= len(order) - 3]
    return order if len(order) == 4 else (*(dim for dim in range(4) if dim not in inner), *inner)


def _head_dim_last(order: tuple[int, ...]) -> tuple[int, ...]:
    return *(dim for dim in order if dim != 3), 3
