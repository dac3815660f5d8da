"""Builds the IR of fusion's attention op and of its backward op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusion.frontend.dynamo.attention.diagonals import every_query_sees_a_key
from fusion.frontend.dynamo.attention.masks import MaskFinder, is_in_memory, varies
from fusion.frontend.dynamo.attention.mods import ModImporter, PerScore
from fusion.frontend.dynamo.attention.score_functions import FUNCTIONS
from fusion.frontend.dynamo.ops.table import filled, numbered, reshaped
from fusion.ir import DataType, Kind, Tensor, primitives
from fusion.ir import attention as ir
from fusion.ir.attention.dropout import with_dropout
from fusion.ir.functions import eq, reduce_sum, unreduce, where
from fusion.ir.graph import rebuild
from fusion.ir.scalar import ONE, as_index, constant
from fusion.ir.tensor import Shape
from fusion.scheduler.attention.summaries import Summaries

FLOAT = DataType.Float


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled()


class Call(NamedTuple):
    """The arguments that the forward and the backward op share."""

    query: Tensor
    key: Tensor
    value: Tensor
    operands: Sequence[Tensor]
    """What the score function takes after the score. Each broadcasts to the shape of the scores."""
    summary: Tensor | None
    """The kinds of the mask's tiles, if the caller has a cheaper way to them than evaluating the mask."""
    draws: Tensor | None
    function: int
    learned: Sequence[bool]
    """Whether each operand needs a gradient."""
    scale: float
    dropout: float
    unseeing_is_nan: bool
    """True if a query that sees no key gives NaN, as a softmax does, and not zeros."""


class Recording:
    """One call of either op. All the calls of a graph share their `summaries`."""

    def __init__(self, call: Call, summaries: Summaries) -> None:
        self._call, self._summaries, self._function = call, summaries, FUNCTIONS[call.function]
        self._shape = shape = ir.score_shape(call.query, call.key)
        self._import = ModImporter(shape, as_index)
        self._operands = [filled(shape, x, FLOAT if x.dtype.kind is Kind.FLOAT else x.dtype) for x in call.operands]
        self._arguments = [PerScore(x) for x in (ir.raw_scores(shape), *self._operands)]

    def forward(self, order: ir.Order) -> list[Tensor]:
        """The results of `Attended`."""
        (scores,) = self._import(self._function.forward, self._arguments)
        modifiers, _ = self._modifiers(scores)
        output, row_max, log_sum = ir.attention(*self._call[:3], modifiers, order)
        return [self._where_unseeing(modifiers, row_max, math.nan, output), row_max, log_sum]

    def backward(
        self, forward: ir.Attended, d_output: Tensor, d_logsumexp: Tensor | None, orders: Sequence[ir.Order]
    ) -> list[Tensor]:
        """The gradients of the query, the key, the value and each learned operand."""
        call, shape, deterministic = self._call, self._shape, is_deterministic()
        arguments = PerScore(ir.score_gradient(shape)), *self._arguments
        scores, *gradients = self._import(self._function.joint, arguments)
        modifiers, known = self._modifiers(scores)
        wanted = (x for x, is_learned in zip(gradients, (True, *call.learned), strict=True) if is_learned)
        derivative, *terms = _given(known, [self._import.gradient(x) for x in wanted])
        learned = [x for x, is_learned in zip(call.operands, call.learned, strict=True) if is_learned]
        # Where several scores would add to one element in any order, each gets an element of its own.
        places = [numbered(shape if deterministic else x.shape) for x in learned]
        captured = [ir.CapturedGradient(x.numel, x, each) for x, each in zip(places, terms, strict=True)]
        forward = forward._replace(output=self._where_unseeing(modifiers, forward.row_max, 0, forward.output))
        backward = ir.Backward(d_output, d_logsumexp, derivative, captured)
        found = ir.attention_gradients(
            *call[:3], modifiers, forward, backward, deterministic=deterministic, orders=orders
        )
        sums = (summed_to(reshaped(flat, at.shape), x.shape) for flat, at, x in zip(found[3:], places, learned))
        return [*found[:3], *(primitives.cast(total, x.dtype) for total, x in zip(sums, learned))]

    def _modifiers(self, scores: PerScore) -> tuple[ir.Modifiers, dict[Tensor, bool]]:
        """The modifiers, and the conditions that are the same for every key that is visible."""
        call, finder = self._call, MaskFinder(self._stored_masks())
        parts = finder.split(self._import.spread(scores, FLOAT))
        mask, summary = parts.mask, call.summary
        if mask is not None and summary is None:
            summary = self._summaries.of(mask, self._shape)
        modifiers = ir.Modifiers(constant(call.scale, FLOAT), parts.rest, mask, summary)
        if call.draws is not None:
            modifiers = with_dropout(modifiers, call.draws, self._shape[3], call.dropout)
        return modifiers, finder.known

    def _stored_masks(self) -> set[Tensor]:
        """The operands in memory that are worth a summary if they are added. One that differs by head is a bias."""
        given = zip(self._operands, self._call.operands, self._call.learned, strict=True)
        floats = ((spread, x) for spread, x, is_learned in given if x.dtype.kind is Kind.FLOAT and not is_learned)
        return {spread for spread, x in floats if is_in_memory(x) and varies(x, -1) and not varies(x, -3)}

    def _where_unseeing(self, modifiers: ir.Modifiers, row_max: Tensor, fill: float, output: Tensor) -> Tensor:
        if not self._call.unseeing_is_nan or every_query_sees_a_key(modifiers, self._shape):
            return output
        return where(unreduce(eq(row_max, -math.inf), output.shape, -1), fill, output)


def summed_to(x: Tensor, shape: Shape) -> Tensor:
    """The gradient of a tensor of this shape, from the gradient `x` of its broadcast."""
    aligned = (ONE,) * (x.rank - len(shape)) + shape
    dims = [dim for dim, (whole, part) in enumerate(zip(x.shape, aligned, strict=True)) if part is ONE is not whole]
    return reshaped(reduce_sum(x, dims) if dims else x, shape)


def _given(known: dict[Tensor, bool], formulas: list[Tensor]) -> list[Tensor]:
    """The formulas, with a constant for each known condition."""
    new = rebuild(formulas, lambda _, x: x, known, lambda x: filled(x.shape, known[x], DataType.Bool))
    return [new[x] for x in formulas]
