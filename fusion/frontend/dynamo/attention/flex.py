"""Imports the higher-order ops of `flex_attention`, forward and backward, as attention nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fusion.frontend.dynamo.attention import recording
from fusion.frontend.dynamo.attention.block_masks import BlockLists
from fusion.frontend.dynamo.attention.mods import ModImporter, PerScore, Scattered
from fusion.frontend.dynamo.ops import Unsupported
from fusion.frontend.dynamo.ops.indexing import flat_positions
from fusion.frontend.dynamo.ops.table import as_scalar, filled, numbered, positions_along, reshaped
from fusion.ir import DataType, Scalar, Tensor, primitives
from fusion.ir import attention as ir
from fusion.ir.functions import broadcast_to, eq, where
from fusion.ir.scalar import ONE

FLOAT = DataType.Float
ONE_BLOCK = 1 << 30
"""The block size of the mask that torch makes for a call that has none."""
LN_2 = math.log(2)
"""The ops give and take their statistics in base 2."""


class Flex:
    """One call of either op. `block_lists` has the lists that earlier calls of the graph were given."""

    def __init__(
        self, qkv: Sequence[Tensor], extent: Callable[[Any], Scalar], block_lists: dict[BlockLists, BlockLists]
    ) -> None:
        query, *shared = self._given = qkv
        key, value = (broadcast_to(x, (query.shape[0], *x.shape[1:])) for x in shared)
        self._qkv = query, key, value
        self._shape = shape = ir.score_shape(query, key)
        self._import, self._block_lists = ModImporter(shape, extent), block_lists
        self._positions = [PerScore(primitives.cast(positions_along(shape, dim), DataType.Int32)) for dim in range(4)]

    def modifiers(
        self, score_mod: fx.GraphModule, block_mask: Sequence[Any], scale: Any, captured: Any, masking: Any
    ) -> ir.Modifiers:
        """`captured` and `masking` are what the score mod and the mask mod capture."""
        (scores,) = self._import(score_mod, (PerScore(ir.raw_scores(self._shape)), *self._positions, *captured))
        (allowed,) = self._import(block_mask[-1], (*self._positions, *masking))
        mask, summary = self._import.spread(allowed, DataType.Bool), None
        if (blocks := self._blocks(block_mask)) is not None:
            mask, summary = blocks.mask(mask), blocks.summary
        return ir.Modifiers(as_scalar(scale, FLOAT), self._import.spread(scores, FLOAT), mask, summary)

    def forward(self, modifiers: ir.Modifiers, order: ir.Order) -> list[Tensor]:
        attended = ir.attention(*self._qkv, modifiers, order)
        return [attended.output, attended.logsumexp / LN_2, attended.row_max / LN_2]

    def backward(
        self,
        modifiers: ir.Modifiers,
        given: Sequence[Any],
        joint: fx.GraphModule,
        captured: Sequence[Any],
        orders: Sequence[ir.Order],
    ) -> list[Any]:
        """`given` are the output, the log-sum-exp, and their gradients, which may be None."""
        output, logsumexp, d_output, d_logsumexp = given
        scores, gradient = PerScore(ir.raw_scores(self._shape)), PerScore(ir.score_gradient(self._shape))
        derivative, *others = self._import(joint, (scores, *self._positions, gradient, *captured))
        parts = [self._captured(x, each) for x, each in zip(captured, others[4:], strict=True)]
        # The lowest FP32 number overflows in base 2. As in eager, a row of such scores has weights of zero.
        row_max = where(eq(logsumexp, -math.inf), math.inf, logsumexp * LN_2)
        forward = ir.Attended(output, row_max, filled(logsumexp.shape, 0, FLOAT))
        backward = ir.Backward(
            filled(output.shape, 0 if d_output is None else d_output, output.dtype),
            None if d_logsumexp is None else d_logsumexp / LN_2,
            self._import.gradient(derivative),
            [part for each in parts for part in each],
        )
        options: Any = {"deterministic": recording.is_deterministic(), "orders": orders}
        found = ir.attention_gradients(*self._qkv, modifiers, forward, backward, **options)
        flat = iter(found[3:])
        totals = [_total(x, [next(flat) for _ in each]) for x, each in zip(captured, parts, strict=True)]
        return [*(recording.summed_to(each, x.shape) for each, x in zip(found, self._given, strict=False)), totals]

    def _blocks(self, block_mask: Sequence[Any]) -> BlockLists | None:
        block, (partial, full) = tuple(block_mask[-3:-1]), (tuple(block_mask[at : at + 2]) for at in (2, 4))
        if block == (ONE_BLOCK, ONE_BLOCK):
            return None
        lists = (partial,) if full[0] is None else (partial, full)
        rows = partial[0].shape
        fits = len(rows) == 3 and all(extent in (ONE, whole) for extent, whole in zip(rows[:2], self._shape))
        if not fits or any(x.shape[:3] != rows for pair in lists for x in pair):
            raise Unsupported("the lists of its block mask do not broadcast to its batch and heads")
        found = BlockLists(lists, block, (self._shape[2], self._shape[3]))
        return self._block_lists.setdefault(found, found)

    def _captured(self, x: Any, gradient: Any) -> list[ir.CapturedGradient]:
        """The terms of the gradient of one captured tensor, which the score mod may read at several places."""
        if gradient is None:
            return []
        parts = gradient.parts if isinstance(gradient, Scattered) else [((), self._import.gradient(gradient))]
        if any(len(indices) != x.rank for indices, _ in parts):
            raise Unsupported("a mod reads more than one element of a tensor that needs a gradient")
        if recording.is_deterministic():
            raise Unsupported("deterministic algorithms are on, and a captured tensor's gradient has no fixed order")
        return [
            ir.CapturedGradient(x.numel, flat_positions(x.shape, dict(enumerate(at))) if at else numbered(()), terms)
            for at, terms in parts
        ]


def _total(x: Any, parts: Sequence[Tensor]) -> Tensor | None:
    """The gradient of a captured tensor. A captured number has none."""
    if not isinstance(x, Tensor):
        return None
    total = reshaped(sum(parts[1:], parts[0]), x.shape) if parts else filled(x.shape, 0, x.dtype)
    return primitives.cast(total, x.dtype)
