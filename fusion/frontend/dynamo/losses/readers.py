"""The ops that read logits, computed from `Rows` instead. This code runs while AOTAutograd traces.

A *window* is the slices of the leading dims that an op reads, as when labels are shifted. The rest is only reshaping.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F

from fusion.frontend.dynamo.losses.softmax import NO_TARGET, Rows, widened

Window: TypeAlias = tuple[slice, ...]


def targets_of_rows(
    x: torch.Tensor, window: Window, labels: torch.Tensor, classes: int, ignore_index: int | None
) -> torch.Tensor:
    """A target for each row of `x`. One that is out of range is clamped, and the op that reads it makes the check."""
    targets = labels.clamp(0, classes - 1)
    targets = targets if ignore_index is None else targets.masked_fill(labels == ignore_index, NO_TARGET)
    if not window:
        return targets.reshape(x.shape[:-1])
    every = labels.new_full(x.shape[:-1], NO_TARGET)
    every[window] = targets.reshape(every[window].shape)
    return every


def smoothing_weights(x: torch.Tensor, classes: int, weight: torch.Tensor | None) -> torch.Tensor:
    return widened(x.new_ones(classes) if weight is None else weight)


def cross_entropy(
    rows: Rows,
    window: Window,
    dtype: torch.dtype,
    classes: int,
    labels: torch.Tensor,
    weight: torch.Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> torch.Tensor:
    log_prob, log_sum_exp, total = Rows(*(None if x is None else x[window].reshape(labels.shape) for x in rows))
    weight = None if weight is None else weight.to(log_prob.dtype)
    # Torch's own op looks up each row's weight, so that it refuses the labels that it would refuse on real logits.
    constant = log_prob.new_full((), -1).expand(labels.numel(), classes)
    weights = F.nll_loss(constant, labels.flatten(), weight, ignore_index=ignore_index, reduction="none")
    losses = -log_prob * (weights := weights.reshape(labels.shape))
    if smoothing:
        uniform = log_sum_exp * (classes if weight is None else weight.sum()) - total
        losses = (1 - smoothing) * losses + smoothing / classes * uniform
    losses = torch.where(labels != ignore_index, losses, 0)
    if reduction != "none":
        losses = losses.sum() if reduction == "sum" else losses.sum() / weights.sum()
    return losses.to(dtype).contiguous()


def gathered(
    rows: Rows, window: Window, dtype: torch.dtype, classes: int, index: torch.Tensor, is_normalised: bool
) -> torch.Tensor:
    """The log-probabilities, or else the scores, at `index`."""
    values = rows.log_prob if is_normalised else rows.log_prob + rows.log_sum_exp
    checked_ones = values.new_ones(()).expand(*index.shape[:-1], classes).gather(-1, index)
    picked: torch.Tensor = values[window].reshape(index.shape) * checked_ones
    return picked.to(dtype)


def log_sum_exp(rows: Rows, window: Window, dtype: torch.dtype, shape: Sequence[int | None]) -> torch.Tensor:
    """None in `shape` stands for the size that the window has in that dim."""
    result: torch.Tensor = rows.log_sum_exp[window]
    sizes = [result.size(dim) if size is None else size for dim, size in enumerate(shape)]
    return result.reshape(sizes).to(dtype, copy=True)
