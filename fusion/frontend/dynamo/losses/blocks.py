"""The IR of the GEMMs whose epilogues summarise the logits, in blocks of adjacent classes.

Each takes `x` as [rows, features] and `weight` as [classes, features], padded to whole blocks. The blocks leave out
each row's target, so that the target's gradient, `p - 1`, is the sum of the other probabilities and does not cancel.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from fusion.ir import DataType, Tensor, matmuls, primitives
from fusion.ir.functions import eq, maximum, reduce_max, reduce_sum, unreduce, where
from fusion.ir.primitives import cast
from fusion.ir.reshaping import transposed
from fusion.ir.scalar import ONE, as_index
from fusion.ir.tensor import GroupedBy, Grouping, elementwise

_LOWEST = torch.finfo(torch.float32).min


@dataclass(frozen=True)
class Blocks:
    """The operands and the settings of one linear layer. Its scores are `scale * z` or `cap * tanh(scale * z)`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    classes: int
    width: int
    scale: float
    cap: float | None

    def statistics(self) -> list[Tensor]:
        """The logits, each block's highest score, and its sum of exponentials relative to that."""
        logits = self._logits(matmuls.matmul(self.x, transposed(self.weight)))
        scores = self._scores(logits)[0]
        maxima = reduce_max(self._split(scores), -1)
        shifts = unreduce(maximum(maxima, _LOWEST), self._split(scores).shape, -1)
        terms = _fast("exp", scores - primitives.reshape(shifts, scores.shape))
        return [logits, _by_blocks(maxima), _by_blocks(reduce_sum(self._split(terms), -1))]

    def exponentials(self, references: Tensor) -> list[Tensor]:
        """The logits, the exponentials relative to each row's reference, and each block's sum and highest score."""
        logits = self._logits(matmuls.matmul(self.x, transposed(self.weight)))
        scores, exponentials, sums = self._exponentiated(logits, primitives.copy(references, boundary=True))
        return [logits, exponentials, _by_blocks(sums), _by_blocks(reduce_max(self._split(scores), -1))]

    def rebased(
        self, exponentials: Tensor, sums: Tensor, references: Tensor, span: tuple[Tensor, Tensor]
    ) -> list[Tensor]:
        """The exponentials and the sums, with the rows in `span` computed again for new references."""
        weights = primitives.reshape(transposed(self.weight), (ONE, *self.weight.shape[::-1]))
        product = matmuls.matmul(self.x, weights, groups=matmuls.Groups(Grouping(GroupedBy.M), span))
        member = matmuls.membership(*span, self.x.shape[:1])
        _, *fresh = self._exponentiated(self._logits(product), references)
        return [matmuls.in_groups(member, new, old) for new, old in zip(fresh, (exponentials, sums), strict=True)]

    def _logits(self, product: Tensor) -> Tensor:
        return cast(product if self.bias is None else product + cast(self.bias, product.dtype), self.x.dtype)

    def _scores(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scores, which are -inf at the target and in the padding, and the derivative of the soft cap's `tanh`."""
        scores, slope = cast(logits, DataType.Float), None
        if self.cap is not None:
            # An approximate sigmoid is thousands of times as accurate as an approximate tanh.
            tanh = _fast("sigmoid", scores * (2 * self.scale)) * 2 - 1
            scores, slope = tanh * self.cap, 1 - tanh * tanh
        elif self.scale != 1:
            scores = scores * self.scale
        if logits.shape[1] is not as_index(self.classes):
            scores = where(self._columns() < self.classes, scores, -math.inf)
        return where(eq(self._columns(), unreduce(self.targets, scores.shape, -1)), -math.inf, scores), slope

    def _exponentiated(self, logits: Tensor, references: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, slope = self._scores(logits)
        terms = _fast("exp", scores - unreduce(references, scores.shape, -1))
        return scores, cast(terms if slope is None else terms * slope, logits.dtype), reduce_sum(self._split(terms), -1)

    def _columns(self) -> Tensor:
        return cast(primitives.iota(self.weight.shape[0]), self.targets.dtype)

    def _split(self, x: Tensor) -> Tensor:
        return primitives.reshape(x, (x.shape[0], x.shape[1] // self.width, as_index(self.width)))


def _fast(op: str, x: Tensor) -> Tensor:
    """The approximate instruction, whose error is far below that of rounding the logits."""
    return replace(elementwise(op, x), approximate=True, pinned=True)


def _by_blocks(totals: Tensor) -> Tensor:
    """Stores [rows, blocks] with the rows adjacent, so that the totals of one tile fill whole sectors."""
    return primitives.copy(totals, (1, 0), boundary=True)
