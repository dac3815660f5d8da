"""Separates the mask from the rest of a score function, so that a kernel can skip the tiles that it hides."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Container
from dataclasses import replace
from typing import NamedTuple

from fusion.ir import Kind, Scalar, Tensor, arithmetic, primitives
from fusion.ir.attention import Scores
from fusion.ir.functions import where
from fusion.ir.movement import VIEWS, stretches
from fusion.ir.scalar import ONE, constant
from fusion.ir.tensor import (
    Broadcast,
    Copy,
    Full,
    Gather,
    Input,
    Operand,
    Pointwise,
    Reduce,
    ResultOf,
    Scan,
    Scatter,
    SegmentedReduce,
)
from fusion.scheduler.attention.summaries import NEGLIGIBLE

ABSORBING = -(2.0**100)
"""Adding a score to a number as low as this leaves the number as it is."""
CHEAP_BIAS = 12
"""A bias with more ops than this for each query and key is stored, if several layers share it."""
_FINITE_OPS = ("abs", "add", "cast", "maximum", "minimum", "mul", "neg", "sub", "tanh")


class Parts(NamedTuple):
    """A value, as `where(visible, rest + added, -inf)`. A part that is None has no effect."""

    rest: Tensor | None = None
    visible: Tensor | None = None
    added: Tensor | None = None

    @property
    def mask(self) -> Tensor | None:
        """The last two parts, as the `mask` of `Modifiers`."""
        if self.visible is None or self.added is None:
            return self.visible if self.added is None else self.added
        return where(self.visible, self.added, -math.inf)

    @property
    def has_mask(self) -> bool:
        return self.visible is not None or self.added is not None


class MaskFinder:
    """Splits one score function. `stored_masks` are the operands that may be added masks, though they are only data."""

    def __init__(self, stored_masks: Container[Tensor]) -> None:
        self._stored_masks, self.split = stored_masks, functools.cache(self._split)
        self.known: dict[Tensor, bool] = {}
        """The conditions that have become part of the Bool mask, each with its value wherever a key is visible."""

    def _split(self, x: Tensor) -> Parts:
        if x in self._stored_masks:
            return Parts(added=x)
        if (parts := self._by_op(x)) is not None and parts.has_mask:
            return parts
        return Parts(added=x) if _is_scaled_mask(x) else Parts(x)

    def _split_aside(self, x: Tensor) -> Parts:
        """Splits a value whose conditions may be false at a visible key, as they are moved or overwritten later."""
        known, parts = dict(self.known), self.split(x)
        self.known = known
        return parts

    def _by_op(self, x: Tensor) -> Parts | None:
        if _moves(x):
            return Parts(*(_like(x, each) for each in self._split_aside(x.source)))
        if not isinstance(x, Pointwise) or x.dtype.kind is not Kind.FLOAT:
            return None
        if x.op == "cast" and x.source.dtype.kind is Kind.FLOAT:
            return self._mapped(x.source, lambda each: primitives.cast(each, x.dtype))
        if x.op == "add" and len(x.tensors) == 2:
            a, b = map(self.split, x.tensors)
            return Parts(*(_joined(op, *pair) for op, *pair in zip((operator.add, operator.and_, operator.add), a, b)))
        if x.op in ("mul", "div") and x.operands[0] is x.source and 0 < (_number(x.operands[1]) or 0) < math.inf:
            return self._mapped(x.source, lambda each: replace(x, operands=(each, x.operands[1])))
        return self._selected(x) if type(x) is Pointwise and x.op == "where" else None

    def _mapped(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Parts:
        rest, visible, added = self.split(x)
        return Parts(None if rest is None else function(rest), visible, None if added is None else function(added))

    def _selected(self, x: Pointwise) -> Parts | None:
        """Splits a `where` that has a hugely negative number on one side."""
        condition, *sides = x.operands
        if not isinstance(condition, Tensor) or _reads_scores(condition):
            return None
        for keeps, (kept, other) in zip((True, False), (sides, sides[::-1])):
            if (fill := _number(other)) is None or not fill <= NEGLIGIBLE:
                continue
            visible = condition if keeps else ~condition
            if fill == -math.inf and _number(kept) == 0:
                return Parts(visible=visible)
            if not isinstance(kept, Tensor) or _is_uniform(kept):
                return Parts(added=x)
            if fill == -math.inf:
                inner = self.split(kept)
                self.known[condition] = keeps
                return inner._replace(visible=_joined(operator.and_, inner.visible, visible))
            if (inner := self._split_aside(kept)).rest is None:
                return Parts(added=x)
            rest = inner.rest if fill <= ABSORBING and _is_finite(inner.rest) else where(visible, inner.rest, 0)
            added = constant(0, x.dtype) if inner.added is None else inner.added
            shown = added if inner.visible is None else where(inner.visible, added, -math.inf)
            return Parts(rest, added=where(visible, shown, fill))
        return None


def is_in_memory(x: Tensor) -> bool:
    """Whether `x` is only a view or a cast of an input."""
    while _moves(x) or _is_cast(x):
        x = x.source
    return isinstance(x, Input)


def varies(x: Tensor, dim: int) -> bool:
    """Whether `x` may differ along a dim, which is counted from the end. It need not have that dim."""
    if x.rank < -dim or x.shape[dim] is ONE:
        return False
    if isinstance(x, Broadcast):
        return x.rank + dim in x.dims and varies(x.source, x.dims.index(x.rank + dim) - x.source.rank)
    return True


def stored_if_costly(bias: Tensor, stored: dict[Tensor, Tensor]) -> Tensor:
    """The bias, with its costly part stored at its smallest shape. `stored` keeps the answers for later layers."""
    if bias not in stored:
        stored[bias] = bias
        if bias.dtype.kind is Kind.FLOAT and _cost(bias) > CHEAP_BIAS:
            if _spreads_costly_part(bias):
                operands = (stored_if_costly(x, stored) if isinstance(x, Tensor) else x for x in bias.operands)
                stored[bias] = replace(bias, operands=tuple(operands))
            else:
                stored[bias] = primitives.copy(bias, range(bias.rank), boundary=True)
    return stored[bias]


def _spreads_costly_part(x: Tensor) -> bool:
    """Whether `x` only repeats its costly part, or masks it."""
    costly = [each for each in x.tensors if each.dtype.kind is Kind.FLOAT and _cost(each) > CHEAP_BIAS]
    if not costly or not isinstance(x, Broadcast | Pointwise | Copy):
        return False
    is_mask = isinstance(x, Pointwise) and x.op == "where" and _cost(x.source) <= CHEAP_BIAS
    return is_mask or (isinstance(x, Broadcast) and stretches(x)) or any(map(_spreads_costly_part, costly))


def _cost(x: Tensor) -> int:
    return sum(isinstance(each, Pointwise | Gather) and not _is_cast(each) for each in _behind(x))


def _behind(x: Tensor) -> set[Tensor]:
    """The values that `x` is computed from, as far back as those that are in memory."""
    found, frontier = {x}, [x]
    while frontier:
        if not isinstance(each := frontier.pop(), Reduce | SegmentedReduce | Scan | Scatter | ResultOf):
            frontier += (operand for operand in each.tensors if operand not in found)
            found.update(each.tensors)
    return found


def _is_finite(x: Tensor) -> bool:
    """Whether `x` is known to be finite at every key if it is at one. A logarithm of a distance, for one, is not."""
    if isinstance(x, Scores) or x.dtype.kind is not Kind.FLOAT or _is_uniform(x) or not varies(x, -1):
        return True
    if isinstance(x, Broadcast):
        return x.dims[-1] == x.rank - 1 and _is_finite(x.source)
    if not isinstance(x, Pointwise):
        return False
    is_defined = x.op in _FINITE_OPS or (x.op == "div" and bool(_number(x.operands[1])))
    return is_defined and all(map(_is_finite, x.tensors))


def _is_scaled_mask(x: Tensor) -> bool:
    """Whether `x` is like `(1 - mask) * finfo.min`."""
    is_product = isinstance(x, Pointwise) and x.op == "mul"
    return is_product and any((_number(each) or 0) <= NEGLIGIBLE for each in x.operands) and not _reads_scores(x)


def _reads_scores(x: Tensor) -> bool:
    return any(isinstance(each, Scores) for each in _behind(x))


def _moves(x: Tensor) -> bool:
    return isinstance(x, VIEWS) or (isinstance(x, Copy) and not x.boundary)


def _is_cast(x: Tensor) -> bool:
    return isinstance(x, Pointwise) and x.op == "cast"


def _is_uniform(x: Tensor) -> bool:
    while _moves(x) or _is_cast(x):
        x = x.source
    return isinstance(x, Full) or x.numel is ONE


def _like(view: Tensor, x: Tensor | None) -> Tensor | None:
    """The same view of another value."""
    return None if x is None else replace(view, operands=(x, *view.scalars), dtype=x.dtype)


def _joined(op: Callable[[Tensor, Tensor], Tensor], a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else op(a, b)


def _number(x: Operand) -> float | None:
    """The constant that fills `x`, if there is one."""
    scalar = _scalar(x)
    return scalar.value if scalar is not None and scalar.is_constant else None


def _scalar(x: Operand) -> Scalar | None:
    if isinstance(x, Scalar | Full):
        return x if isinstance(x, Scalar) else x.scalars[0]
    inner = _scalar(x.source) if _moves(x) or _is_cast(x) else None
    return None if inner is None else arithmetic.cast(inner, x.dtype)
