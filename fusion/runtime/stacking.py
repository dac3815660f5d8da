"""Stacks tensors, without a copy if they already lie one after another in memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def packed_view(parts: Sequence[Tensor]) -> Tensor | None:
    """A view of all the parts, which have one shape and type, if each follows the last in one buffer."""
    first = parts[0]
    start, step = first.data_ptr(), first.nbytes
    if not all(x.data_ptr() == start + number * step and x.is_contiguous() for number, x in enumerate(parts)):
        return None
    if first.storage_offset() * first.itemsize + len(parts) * step > first.untyped_storage().nbytes():
        return None  # They are neighbours by chance.
    return first.detach().as_strided((len(parts), *first.shape), (first.numel(), *first.stride()))


def stacked(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack([x.detach() for x in parts]) if (view := packed_view(parts)) is None else view
