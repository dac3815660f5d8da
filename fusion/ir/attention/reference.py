"""The meaning of the attention nodes, in other primitives. This form holds the whole score matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from fusion.ir import primitives
from fusion.ir.attention import EMPTY, FULL, SUMMARY_TILE, AttentionGradients, AttentionNode, ScoreGradient, Scores
from fusion.ir.dtypes import DataType
from fusion.ir.functions import eq, exp, log, reduce_max, reduce_sum, unreduce, where
from fusion.ir.graph import Graph, rebuild
from fusion.ir.reshaping import repeat_interleave
from fusion.ir.scalar import constant
from fusion.ir.tensor import ExternMatmul, ResultOf, Shape, Tensor

FLOAT = DataType.Float


def expand_attention(graph: Graph, reason: str = "") -> Graph:
    """Writes out each attention node. `reason` says why ATen runs its matmuls."""
    if not any(isinstance(x, AttentionNode) for x in graph.nodes):
        return graph
    results = functools.cache(lambda node: _Expansion(node, reason).results())

    def rule(x: Tensor) -> Tensor:
        if isinstance(x, ResultOf) and isinstance(x.source, AttentionNode):
            return primitives.copy(primitives.cast(results(x.source)(x), x.dtype), x.order)
        return x

    return graph.rewritten(rule)


class _Expansion:
    def __init__(self, node: AttentionNode, reason: str) -> None:
        self.node, self.reason, self.shape = node, reason, node.score_shape
        self.query, self.key, self.value = map(self._for_each_head, node.qkv)
        (self.scale, keep_scale), (function, mask, summary, keep) = node.scalars, node.formulas
        self.raw = self._matmul(self.query, _transposed(self.key)) * self.scale
        scores = self._applied(function)
        masked = where(mask, scores, -math.inf) if mask.dtype is DataType.Bool else scores + mask
        for dim in (2, 3):
            summary = repeat_interleave(summary, dim, SUMMARY_TILE, self.shape[dim])
        self.scores = where(eq(summary, EMPTY), -math.inf, where(eq(summary, FULL), scores, masked))
        self.dropout = where(keep, keep_scale, 0)

    def results(self) -> Callable[[ResultOf], Tensor]:
        if isinstance(self.node, AttentionGradients):
            return self._gradients(self.node)
        row_max = reduce_max(self.scores, -1)
        is_unseeing = eq(row_max, -math.inf)
        terms = exp(self.scores - self._along_keys(where(is_unseeing, 0, row_max)))
        total = where(is_unseeing, 1, reduce_sum(terms, -1))
        output = self._matmul(terms / self._along_keys(total) * self.dropout, self.value)
        return lambda x: (output, row_max, log(total))[x.position]

    def _gradients(self, node: AttentionGradients) -> Callable[[ResultOf], Tensor]:
        row_max, log_sum, delta = map(self._along_keys, node.statistics)
        d_output, is_hidden = primitives.cast(node.matrices[3], FLOAT), eq(self.scores, -math.inf)
        weights = where(is_hidden, 0, exp(self.scores - row_max - log_sum))
        d_modified = weights * (self._matmul(d_output, _transposed(self.value)) * self.dropout - delta)

        def term(formula: Tensor) -> Tensor:
            return where(is_hidden, 0, self._applied(formula, d_modified))

        def result(x: ResultOf) -> Tensor:
            if x.position == 0:
                return self._matmul(d_scores, self.key)
            if x.position < 3:
                a, b = ((d_scores, self.query), (weights * self.dropout, d_output))[x.position - 1]
                by_head = self._matmul(_transposed(a), b)
                return reduce_sum(primitives.reshape(by_head, self._grouped(x)), 2)
            positions, terms = node.captured[x.position - 3]
            positions, terms = (primitives.reshape(each, (each.numel,)) for each in (positions, term(terms)))
            return primitives.scatter(primitives.full(x.shape, constant(0, FLOAT)), positions, terms, 0, "sum")

        d_scores = term(node.derivative) * self.scale
        return result

    def _applied(self, formula: Tensor, gradient: Tensor | None = None) -> Tensor:
        """The formula, with values in the place of its `Scores` and `ScoreGradient` nodes."""

        def rule(_: Tensor, x: Tensor) -> Tensor:
            if isinstance(x, ScoreGradient):
                assert gradient is not None
                return gradient
            return self.raw if isinstance(x, Scores) else x

        return rebuild([formula], rule)[formula]

    def _grouped(self, x: Tensor) -> Shape:
        return *x.shape[:2], self.shape[1] // x.shape[1], *x.shape[2:]

    def _for_each_head(self, x: Tensor) -> Tensor:
        repeated = primitives.broadcast(primitives.cast(x, FLOAT), self._grouped(x), (0, 1, 3, 4))
        return primitives.reshape(repeated, (*self.shape[:2], *x.shape[2:]))

    def _along_keys(self, x: Tensor) -> Tensor:
        return unreduce(x, self.shape, -1)

    def _matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return ExternMatmul((a, b), (*a.shape[:-1], b.shape[-1]), FLOAT, "matmul", self.reason)


def _transposed(x: Tensor) -> Tensor:
    return primitives.permute(x, (0, 1, 3, 2))
