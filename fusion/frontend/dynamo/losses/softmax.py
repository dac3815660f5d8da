"""The softmax over one linear layer's logits, and its gradient, for some rows. This code runs while AOTAutograd traces.

If a row's log-probability of its target has the gradient `a`, and its log-sum-exp has `l`, the gradient of its scores
is `(l - a) * p + a * onehot`. Two forms hold what that needs:

- `Dense` keeps the logits, and computes the gradient from them element by element.
- `Scaled` keeps exponentials in BF16, which are `p` up to a factor for each row. With the target's element replaced,
  they are the gradient up to such a factor too, and the next matmuls read them as they are.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fusion.frontend.dynamo.losses import ops

NO_TARGET = -1
"""The target of a row whose results nothing uses."""
HEADROOM = 30.0
"""A row's reference starts this far above its target's score, and stays unless a score is as far above that.

The row's sum then lies between `exp(-30)` and `exp(30)` times the number of classes. So BF16 has the range for all the
terms that matter, and for a gradient that is divided by that sum.
"""
_OUT_OF_REACH = 1e30
"""A score so high that all the real ones vanish beside it."""
_LEAST_SHARE = 2.0**-20


@dataclass(frozen=True)
class Squash:
    """How scores come from logits `z`: as `scale * z`, or with a soft cap as `cap * tanh(scale * z)`."""

    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> Squash:
        return replace(self, scale=self.scale * factor) if self.cap is None else replace(self, cap=self.cap * factor)

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        scaled = widened(logits) if self.scale == 1 else widened(logits) * self.scale
        return scaled if self.cap is None else self.cap * scaled.tanh()

    @property
    def steepest(self) -> float:
        """The derivative at 0."""
        return self.scale * (1 if self.cap is None else self.cap)

    def flattening(self, logits: torch.Tensor) -> torch.Tensor | float:
        """The derivative as a share of the steepest."""
        return 1.0 if self.cap is None else 1 - (widened(logits) * self.scale).tanh().square()


class Rows(NamedTuple):
    """All that a loss needs of each row's scores, or the gradients of that."""

    log_prob: Any
    log_sum_exp: Any
    total: Any = None
    """The sum of the scores times `Layer.smoothing`, if there is that."""


class Gradient(NamedTuple):
    """The gradient of the logits, as a matrix and perhaps a column of factors for its rows."""

    matrix: torch.Tensor
    factors: torch.Tensor | None = None


@dataclass(frozen=True)
class Layer:
    """A linear layer, and how its logits are summarised."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    smoothing: torch.Tensor | None
    """The weight of each class, if a sum of the scores is needed that is no linear function of the input."""
    classes: int
    """The number of real classes. The other rows of the weight are padding, and have a bias of -inf."""
    squash: Squash
    width: int | None
    """The number of classes in each block that a GEMM's epilogue summarises, or None if ATen's matmul runs."""

    @property
    def is_scaled(self) -> bool:
        return self.width is not None and self.weight.dtype is torch.bfloat16

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)

    def target_logits(self, x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        known = targets.clamp(min=0)
        dots = (x.float() * self.weight.index_select(0, known).float()).sum(-1)
        return (dots if self.bias is None else dots + self.bias.index_select(0, known)).to(x.dtype)

    def operands(self, x: torch.Tensor, targets: torch.Tensor) -> tuple[Any, ...]:
        """The arguments of `Blocks`. It need not mask padding whose bias already gives it a score of -inf."""
        is_masked = self.bias is not None and self.squash.cap is None and self.squash.scale > 0
        classes = self.weight.size(0) if is_masked else self.classes
        return x, self.weight, self.bias, targets, classes, self.width, self.squash.scale, self.squash.cap


class Statistics(NamedTuple):
    """The sums of a softmax, with one element for each row."""

    scores: torch.Tensor
    """The scores of the targets."""
    references: torch.Tensor
    """What was subtracted from the scores before they were exponentiated."""
    others: torch.Tensor
    """The sum of the exponentials of all classes but the target."""
    total: torch.Tensor | None = None
    """See `Rows.total`."""

    @property
    def own(self) -> torch.Tensor:
        return (self.scores - self.references).exp()

    @property
    def sums(self) -> torch.Tensor:
        return self.own + self.others

    def rows(self) -> Rows:
        own, log_sum = self.own, self.sums.log()
        log_prob = torch.where(self.others < own, -(self.others / own).log1p(), self.scores - self.references - log_sum)
        return Rows(log_prob, self.references + log_sum, self.total)

    def slopes(self, d: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        """The factor of `p` in the gradient of the scores, and the gradient of the target's score."""
        a = torch.zeros_like(self.others) if d.log_prob is None else d.log_prob
        if d.log_sum_exp is None:
            return -a, a * (self.others / self.sums)
        return d.log_sum_exp - a, d.log_sum_exp * (self.own / self.sums) + a * (self.others / self.sums)


@dataclass(frozen=True)
class Dense:
    """A softmax that keeps its logits."""

    layer: Layer
    targets: torch.Tensor
    logits: torch.Tensor
    statistics: Statistics

    @staticmethod
    def of(layer: Layer, x: torch.Tensor, targets: torch.Tensor) -> Dense:
        if layer.width is not None:
            logits, maxima, sums = ops.STATISTICS(*layer.operands(x, targets))
            scores = layer.squash(layer.target_logits(x, targets))
            references = torch.maximum(maxima.amax(-1), scores)
            others = (sums * (maxima - references[:, None]).exp()).sum(-1)
        else:
            every = layer.squash((logits := layer.logits(x))[:, : layer.classes])
            scores, references = every.gather(1, _column(targets))[:, 0], every.amax(-1)
            others = ((every - references[:, None]).exp().sum(-1) - (scores - references).exp()).clamp(min=0)
        total = None if layer.smoothing is None else (layer.squash(logits) * layer.smoothing).sum(-1)
        return Dense(layer, targets, logits, Statistics(scores, references, others, total))

    def gradient(self, d: Rows) -> Gradient:
        layer, statistics = self.layer, self.statistics
        of_p, of_target = statistics.slopes(d)
        columns = torch.arange(self.logits.size(1), device=self.logits.device)
        terms = (layer.squash(self.logits) - statistics.references[:, None]).exp() * (of_p / statistics.sums)[:, None]
        terms = torch.where(columns == self.targets[:, None], of_target[:, None], terms)
        if d.total is not None:
            terms = terms + d.total[:, None] * layer.smoothing
        if layer.squash != Squash():
            terms = terms * (layer.squash.steepest * layer.squash.flattening(self.logits))
        if self.logits.size(1) != layer.classes:
            terms = torch.where(columns < layer.classes, terms, 0)
        return Gradient(terms.to(self.logits.dtype))


@dataclass(frozen=True)
class Scaled:
    """A softmax that keeps exponentials, which the GEMM's epilogue stores.

    The reference must be known before the GEMM, so it comes from the target's logit. The rows in which some score is
    too far above it are computed again, by a grouped GEMM that has no work unless there are such rows.
    """

    layer: Layer
    targets: torch.Tensor
    logits: torch.Tensor
    statistics: Statistics
    exponentials: torch.Tensor
    flattening: torch.Tensor | float
    """`Squash.flattening` at the targets. The exponentials have been multiplied by that of their own logits."""

    @staticmethod
    def of(layer: Layer, x: torch.Tensor, targets: torch.Tensor) -> Scaled:
        picked, operands = layer.target_logits(x, targets), layer.operands(x, targets)
        scores = torch.where(targets == NO_TARGET, _OUT_OF_REACH, layer.squash(picked))
        references = scores + HEADROOM
        logits, exponentials, sums, maxima = ops.EXPONENTIALS(references, *operands)
        highest = maxima.amax(-1)
        overflows = highest - references > HEADROOM
        references = torch.where(overflows, highest, references)
        exponentials, sums = ops.REBASED(exponentials, sums, references, *_span(overflows), *operands)
        statistics = Statistics(scores, references, sums.sum(-1))
        return Scaled(layer, targets, logits, statistics, exponentials, layer.squash.flattening(picked))

    def gradient(self, d: Rows) -> Gradient:
        statistics = self.statistics
        of_p, of_target = statistics.slopes(d)
        if d.log_sum_exp is None:
            at_targets = -statistics.others
        else:  # The two gradients can cancel in the factor, which must still carry the target's.
            least = _LEAST_SHARE * of_target.abs()
            of_p = torch.where(of_p.abs() < least, least, of_p)
            at_targets = torch.where(of_p == 0, 0, of_target / of_p * statistics.sums)
        values = (at_targets * self.flattening).to(self.exponentials.dtype)
        (matrix,) = ops.WITH_TARGETS(self.exponentials, _column(self.targets), values[:, None])
        return Gradient(matrix, (of_p * self.layer.squash.steepest / statistics.sums)[:, None])


def softmax_for_gradients(layer: Layer, x: torch.Tensor, targets: torch.Tensor) -> Dense | Scaled:
    return (Scaled if layer.is_scaled else Dense).of(layer, x, targets)


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _column(targets: torch.Tensor) -> torch.Tensor:
    return targets.clamp(min=0).long()[:, None]


def _span(flags: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The start and the end of the shortest span that holds all the flagged rows. It is empty if there are none."""
    rows = torch.arange(flags.size(0), device=flags.device)
    start = torch.where(flags, rows, flags.size(0)).amin(0, keepdim=True)
    return start, torch.where(flags, rows + 1, 0).amax(0, keepdim=True)
