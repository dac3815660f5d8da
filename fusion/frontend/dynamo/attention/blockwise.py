"""FlexAttention in plain torch ops, tile by tile with an online softmax, for inputs that no attention kernel takes.

`flex_forward` and `flex_backward` stand in for torch's higher-order ops `flex_attention` and `flex_attention_backward`
in AOTAutograd's graphs. They compute in FP32, or FP64 for FP64 inputs, and their memory is linear in the lengths.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusion.frontend.dynamo.attention.blockwise_mods import is_identity, joint_of, over_tile
from fusion.frontend.dynamo.attention.blockwise_tiles import Tile, Tiling

LN2 = math.log(2)


class _Attention:
    """The steps that the forward and the backward pass share."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: fx.GraphModule,
        scale: float,
        captured: Sequence[Any],
    ) -> None:
        if key.size(0) not in (1, query.size(0)) or key.shape[:3] != value.shape[:3] or query.size(1) % key.size(1):
            shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
            raise ValueError(f"flex_attention cannot broadcast a query, key and value of shapes {shapes}")
        self.query, self.key, self.value = query, key, value
        self.score_mod, self.scale, self.captured = score_mod, scale, captured
        self.dtype = torch.promote_types(query.dtype, torch.float32)

    def packed(self, x: Tensor) -> Tensor:
        """Folds the query heads of each key head into the rows, so that K and V are not repeated."""
        return torch.unflatten(x, 1, (self.key.size(1), -1)).flatten(2, 3)

    def matmul(self, by_query: Tensor, by_key: Tensor) -> Tensor:
        """Multiplies [batch, query heads, queries, n] by [batch or 1, key heads, n, m]."""
        return (self.packed(by_query) @ by_key).view(*by_query.shape[:3], by_key.size(3))

    def load(self, x: Tensor, tile: Tile) -> Tensor:
        """A tile of K or V. Rows that no query sees become zeros, as they may hold NaN."""
        part = x[:, :, tile.keys].to(self.dtype)
        if tile.visible is not None:
            seen = tile.visible if tile.visible.size(1) == 1 else self.packed(tile.visible)
            part = torch.where(seen.any(2)[..., None], part, 0)
        return part.contiguous()

    def modified(self, scores: Tensor, tile: Tile) -> Tensor:
        """The scores after `score_mod`, with -inf where they are hidden."""
        if not is_identity(self.score_mod):
            scores = over_tile(lambda *each: self.score_mod(*each, *self.captured), [scores], tile.positions)
            scores = scores.to(self.dtype)
        return scores if tile.visible is None else torch.where(tile.visible, scores, -math.inf)

    def attend(self, tiling: Tiling, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the natural log-sum-exp and the greatest score of a run of queries. The last two keep a dim."""
        q = self.query[:, :, rows].to(self.dtype).contiguous()
        out = q.new_zeros((*q.shape[:3], self.value.size(3)))
        total = q.new_zeros((*q.shape[:3], 1))
        maximum = torch.full_like(total, -math.inf)
        for tile in tiling.tiles(rows):
            scores = self.modified(self.matmul(q, self.load(self.key, tile).mT).mul_(self.scale), tile)
            previous, maximum = maximum, torch.maximum(maximum, scores.amax(3, keepdim=True))
            shift = maximum.masked_fill(maximum == -math.inf, 0)
            weights, rescale = (scores - shift).exp_(), (previous - shift).exp_()
            total.mul_(rescale).add_(weights.sum(3, keepdim=True))
            out.mul_(rescale).add_(self.matmul(weights, self.load(self.value, tile)))
        return out.div_(total.masked_fill(total == 0, 1)), maximum + total.log(), maximum


@torch.no_grad()
def flex_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and each row's log-sum-exp and greatest score, both in FP32 and in base 2.

    A row that sees no key gives zeros, -inf and -inf.
    """
    attention = _Attention(query, key, value, score_mod, scale, score_mod_other_buffers)
    tiling = Tiling(query, key, block_mask, mask_mod_other_buffers)
    out = _zeros_ordered_like(query, (*query.shape[:3], value.size(3)))
    logsumexp, max_scores = (query.new_full(query.shape[:3], -math.inf, dtype=torch.float32) for _ in range(2))
    for rows in tiling.query_runs():
        out[:, :, rows], lse, maximum = attention.attend(tiling, rows)
        logsumexp[:, :, rows], max_scores[:, :, rows] = lse[..., 0] / LN2, maximum[..., 0] / LN2
    return out, logsumexp, max_scores


@torch.no_grad()
def flex_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    grad_out: Tensor | None,
    grad_logsumexp: Tensor | None,
    fw_graph: fx.GraphModule,
    joint_graph: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor | None, ...]]:
    """Returns the gradients of the query, key and value, and a gradient or None for each capture of `score_mod`."""
    captured, joint = score_mod_other_buffers, joint_of(joint_graph)
    attention = _Attention(query, key, value, fw_graph, scale, captured)
    tiling, dtype = Tiling(query, key, block_mask, mask_mod_other_buffers), attention.dtype
    grad_query = _zeros_ordered_like(query, query.shape)
    # torch sums the gradient of a broadcast batch, which makes it contiguous.
    grad_key, grad_value = (
        _zeros_ordered_like(x, x.shape, dtype) if len(x) == len(query) else x.new_zeros(x.shape, dtype=dtype)
        for x in (key, value)
    )
    grad_captured = [
        x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, dtype))
        if isinstance(x, Tensor) and (joint.differentiates(number) or x.requires_grad)
        else None
        for number, x in enumerate(captured)
    ]

    def add_by_key(total: Tensor, tile: Tile, weights: Tensor, by_query: Tensor) -> None:
        share = attention.packed(weights).mT @ attention.packed(by_query)
        total[:, :, tile.keys] += share.sum_to_size(len(total), *share.shape[1:])

    for rows in tiling.query_runs():
        lse = logsumexp[:, :, rows, None].to(dtype) * LN2
        if dtype == torch.float64:  # The saved log-sum-exp has only FP32's digits.
            _, exact, _ = attention.attend(tiling, rows)
            lse = torch.where((exact / LN2).float() == logsumexp[:, :, rows, None], exact, lse)
        # A row that sees no key has no gradient, and gives none, whatever it holds.
        is_blind = lse == -math.inf
        lse = lse.masked_fill(is_blind, math.inf)
        q, o = (x[:, :, rows].to(dtype).masked_fill(is_blind, 0) for x in (query, out))
        do = torch.zeros_like(o) if grad_out is None else grad_out[:, :, rows].to(dtype).masked_fill(is_blind, 0)
        delta = (o * do).sum(3, keepdim=True)
        if grad_logsumexp is not None:
            delta -= grad_logsumexp[:, :, rows, None].to(dtype).masked_fill(is_blind, 0) / LN2

        dq = torch.zeros_like(q)
        for tile in tiling.tiles(rows):
            k, v = attention.load(key, tile), attention.load(value, tile)
            scores = attention.matmul(q, k.mT).mul_(scale)
            # The rounding of a huge log-sum-exp must not make a weight overflow.
            weights = (attention.modified(scores, tile) - lse).clamp_(max=0).exp_()
            ds = attention.matmul(do, v.mT).sub_(delta).mul_(weights)
            if not is_identity(fw_graph):
                ds = joint(scores, ds, tile.positions, tile.visible, captured, grad_captured)
            if tile.visible is not None:
                ds = torch.where(tile.visible, ds, 0)
            dq += attention.matmul(ds, k)
            add_by_key(grad_key, tile, ds, q)
            add_by_key(grad_value, tile, weights, do)
        grad_query[:, :, rows] = dq.mul_(scale)

    rounded = tuple(None if grad is None else grad.to(x.dtype) for grad, x in zip(grad_captured, captured))
    return grad_query, grad_key.mul_(scale).to(key.dtype), grad_value.to(value.dtype), rounded


def _zeros_ordered_like(x: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Dense zeros whose last dim has stride 1, and whose other dims lie in the order of `x`'s, as torch's ops give."""

    def dense_strides(fastest_first: Sequence[int]) -> list[int]:
        return [math.prod(shape[each] for each in fastest_first[: fastest_first.index(dim)]) for dim in range(4)]

    order = sorted(range(4), key=lambda dim: (x.stride(dim), -dim))
    if (strides := dense_strides(order))[3] != 1:
        strides = dense_strides([3, *(dim for dim in order if dim != 3)])
    return x.new_empty_strided(shape, strides, dtype=dtype).zero_()
