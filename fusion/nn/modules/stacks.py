"""The parameters of a grouped layer, which are one stack of matrices or its views."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fusion.nn.internals import allow_in_foreach


class GroupedParameter(Parameter):
    """A plain parameter for all groups. It splits as a quantised one does, under Transformer Engine's names."""

    @property
    def quantized_tensors(self) -> list[Tensor]:
        """The part of each group, outside autograd. A write into one changes the parameter."""
        return list(self.detach())

    def split_into_quantized_tensors(self) -> list[Tensor]:
        return self.quantized_tensors


allow_in_foreach(GroupedParameter)


def views(stack: Tensor) -> list[Tensor]:
    """The matrices of a stack, each with its own version counter, so that a write to one does not invalidate all.

    On the CPU their storage only borrows the stack's memory. `share_memory_` frees the memory that a storage owns,
    which would leave the results of `with_own_storage` dangling.
    """
    if type(stack) is Tensor and stack.is_cpu:
        borrower: Any = stack.untyped_storage()[:]
        borrower.lender = stack.untyped_storage()
        stack = stack.new_empty(0).set_(borrower, 0, stack.shape, stack.stride())
    return [each.data for each in stack]


def can_lend(x: Tensor) -> bool:
    """True if `share_memory_` would leave the memory of `x` where it is."""
    return not x.is_cpu or x.is_shared() or _lender(x) is not None  # type: ignore[no-untyped-call]


def with_own_storage(x: Tensor, groups: int) -> Tensor:
    """An alias of one of the `views` of a stack, whose storage covers only that matrix.

    A matrix that lies in another buffer, which its owner may free or resize, is returned as it is.
    """
    storage, start = _lender(x) or x.untyped_storage(), int(x.storage_offset()) * x.itemsize
    if x.is_meta or storage.nbytes() != groups * x.nbytes or not can_lend(x):
        return x
    alias, own = x.detach(), storage[start : start + x.nbytes]
    with torch.inference_mode(x.is_inference()):
        alias.data = x.new_empty(0).set_(own, 0, x.shape, x.stride())  # It keeps the version counter.
    return alias


def _lender(x: Tensor) -> torch.UntypedStorage | None:
    storage = x.untyped_storage()
    if hasattr(storage, "lender") and storage.lender.data_ptr() != storage.data_ptr():
        del storage.lender  # The borrower has moved to shared memory.
    return getattr(storage, "lender", None)
