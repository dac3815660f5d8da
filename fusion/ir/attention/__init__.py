"""Attention as one node, `dropout(softmax(mask(f(scale * q @ k.mT)))) @ v`, and its gradients as another.

The score function and the mask are ordinary IR of the shape [batch, heads, queries, keys]. They are operands of the
node, so every pass sees them, but they are never stored: a kernel evaluates them one tile at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusion.ir import primitives
from fusion.ir.dtypes import DataType
from fusion.ir.functions import broadcast_to, reduce_sum
from fusion.ir.index import ceil_divide
from fusion.ir.primitives import cast
from fusion.ir.scalar import TRUE, Scalar, constant
from fusion.ir.tensor import MultiResult, ResultOf, Shape, Tensor

SUMMARY_TILE = 128
"""The number of queries, and of keys, that one element of a mask's summary stands for."""
EMPTY, PARTIAL, FULL = range(3)
"""The kinds of tile in a summary. An empty tile is skipped. In a full one the mask is not evaluated, unless the tile
overhangs the end of the queries or the keys.
"""

Order: TypeAlias = tuple[int, ...] | None
"""The order of a result's dims in memory, outermost first. None is row-major."""


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Tensor):
    """The argument of a score function: `scale * q @ k.mT` in FP32, in whichever attention the function is part of.

    Only elementwise ops of its own shape may lie between it and that attention.
    """


@dataclass(frozen=True, eq=False, repr=False)
class ScoreGradient(Scores):
    """The other argument of a score function's derivative: the gradient of the score function's result."""


@dataclass(frozen=True, eq=False, repr=False)
class AttentionNode(MultiResult):
    """What `Attention` and `AttentionGradients` share. The functions below build them, and explain the operands."""

    @property
    def qkv(self) -> tuple[Tensor, ...]:
        return self.tensors[:3]

    @property
    def formulas(self) -> tuple[Tensor, ...]:
        """The `scores`, the `mask`, the `summary` and `keep` of its `Modifiers`. Its scalars are the two scales."""
        return self.tensors[3:7]

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        """The operands that tensor cores multiply."""
        return self.qkv

    @property
    def score_shape(self) -> Shape:
        return self.tensors[3].shape


@dataclass(frozen=True, eq=False, repr=False)
class Attention(AttentionNode):
    """Its results are those of `Attended`."""


@dataclass(frozen=True, eq=False, repr=False)
class AttentionGradients(AttentionNode):
    """Its results are the gradients of the query, the key and the value, and then one for each `CapturedGradient`."""

    deterministic: bool = False
    """True if the gradients of the query, the key and the value must have the same bits in every run."""

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return *self.qkv, self.tensors[7]

    @property
    def statistics(self) -> tuple[Tensor, ...]:
        """For each query: its `row_max`, its `log_sum`, and the sum over keys of each weight times its gradient."""
        return self.tensors[8:11]

    @property
    def derivative(self) -> Tensor:
        return self.tensors[11]

    @property
    def captured(self) -> list[tuple[Tensor, Tensor]]:
        """The `positions` and the `terms` of each `CapturedGradient`."""
        return list(zip(self.tensors[12::2], self.tensors[13::2], strict=True))


class Modifiers(NamedTuple):
    """All that shapes the weights, besides queries and keys. The tensors broadcast to [batch, heads, queries, keys]."""

    scale: Scalar
    scores: Tensor | None = None
    """The score function, as a Float expression of a `Scores` node. None leaves the scores as they are."""
    mask: Tensor | None = None
    """Bool, and false where a key is hidden, or else Float, and added to the modified scores."""
    summary: Tensor | None = None
    """The Int32 kind of each tile of the mask, if it is known. Its last two dims count tiles.

    A kernel needs none for a mask that is a band of diagonals. `scheduler/attention/summaries.py` makes the others.
    """
    keep: Tensor | None = None
    """Bool, and false where dropout removes a weight."""
    keep_scale: Scalar = constant(1, DataType.Float)
    """The factor on the weights that dropout keeps."""

    def operands(self, shape: Shape) -> tuple[Tensor | Scalar, ...]:
        """The operands of a node whose scores have this shape, with a constant for each part that is None."""
        tiles = *shape[:2], *(ceil_divide(extent, SUMMARY_TILE) for extent in shape[2:])

        def part(x: Tensor | None, default: Scalar, shape: Shape = shape) -> Tensor:
            return primitives.full(shape, default) if x is None else broadcast_to(x, shape)

        scores = raw_scores(shape) if self.scores is None else self.scores
        summary = part(self.summary, constant(PARTIAL, DataType.Int32), tiles)
        return scores, part(self.mask, TRUE), summary, part(self.keep, TRUE), self.scale, self.keep_scale


class Attended(NamedTuple):
    """The results of attention. A query that sees no key has an output of zeros, and a `row_max` of -inf."""

    output: Tensor
    row_max: Tensor
    """The largest score of each query, in FP32."""
    log_sum: Tensor
    """`log(sum(exp(score - row_max)))`. Adding it to a huge `row_max` would lose it, so the gradients take both."""

    @property
    def logsumexp(self) -> Tensor:
        return self.row_max + self.log_sum


class CapturedGradient(NamedTuple):
    """The gradient of a tensor that the score function reads, as a flat FP32 vector of `length` elements.

    Each score that is not masked adds its term at its position, in no fixed order.
    """

    length: Scalar
    positions: Tensor
    terms: Tensor
    """A Float expression of `Scores` and `ScoreGradient` nodes."""


@dataclass(frozen=True)
class Backward:
    """What the gradients need besides the forward pass's operands and results."""

    output_gradient: Tensor
    logsumexp_gradient: Tensor | None = None
    derivative: Tensor | None = None
    """The gradient of `Scores`, as an expression of it and of a `ScoreGradient`. None passes the latter through."""
    captured: Sequence[CapturedGradient] = ()


def raw_scores(shape: Iterable[Scalar]) -> Scores:
    return Scores((), tuple(shape), DataType.Float)


def score_gradient(shape: Iterable[Scalar]) -> ScoreGradient:
    return ScoreGradient((), tuple(shape), DataType.Float)


def score_shape(query: Tensor, key: Tensor) -> Shape:
    return *query.shape[:3], key.shape[2]


def attention(query: Tensor, key: Tensor, value: Tensor, modifiers: Modifiers, order: Order = None) -> Attended:
    """The operands are [batch, heads, length, head dim], of one type. The value's head dim may differ.

    The key and the value may have fewer heads: consecutive query heads then share one.
    """
    rows = query.shape[:3]
    shape = *rows, value.shape[3]
    node = Attention((query, key, value, *modifiers.operands(score_shape(query, key))), shape, DataType.Null)
    row_max, log_sum = (ResultOf((node,), rows, DataType.Float, position) for position in (1, 2))
    return Attended(ResultOf((node,), shape, query.dtype, 0, order), row_max, log_sum)


def attention_gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    modifiers: Modifiers,
    forward: Attended,
    backward: Backward,
    *,
    deterministic: bool = False,
    orders: Sequence[Order] = (None, None, None),
) -> list[Tensor]:
    """The gradients of the query, the key and the value, and then the captured ones. Unused ones cost nothing."""
    shape = score_shape(query, key)
    delta = reduce_sum(cast(backward.output_gradient, DataType.Float) * cast(forward.output, DataType.Float), -1)
    delta = delta if backward.logsumexp_gradient is None else delta - backward.logsumexp_gradient
    derivative = score_gradient(shape) if backward.derivative is None else backward.derivative
    captured = (broadcast_to(x, shape) for each in backward.captured for x in (each.positions, each.terms))
    given = backward.output_gradient, forward.row_max, forward.log_sum, delta, derivative, *captured
    operands = query, key, value, *modifiers.operands(shape), *given
    node = AttentionGradients(operands, query.shape, DataType.Null, deterministic)
    types = [(x.shape, x.dtype, order) for x, order in zip((query, key, value), orders, strict=True)]
    types += [((each.length,), DataType.Float, None) for each in backward.captured]
    return [ResultOf((node,), shape, dtype, position, order) for position, (shape, dtype, order) in enumerate(types)]


def functions_of_scores(nodes: Sequence[Tensor]) -> set[Tensor]:
    """The values that exist only inside attention, because they are computed from `Scores`. None can be stored."""
    found: set[Tensor] = set()
    for x in nodes:
        if isinstance(x, Scores) or (not isinstance(x, AttentionNode) and not found.isdisjoint(x.tensors)):
            found.add(x)
    return found


def evaluated_by_tile(nodes: Sequence[Tensor]) -> set[Tensor]:
    """The values with an element for each query and key that attention evaluates for itself. None is worth storing."""
    found: set[Tensor] = set()
    for x in reversed(nodes):
        if isinstance(x, AttentionNode):
            found.update(each for each in x.tensors if each.shape == x.score_shape and each not in x.matrices)
        elif x in found:
            found.update(each for each in x.tensors if each.shape[-2:] == x.shape[-2:] or each.numel is x.numel)
    return found
