"""Whether a generated kernel or a library runs one attention, forward and backward."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir.dtypes import DataType
from fusion.ir.layout import VECTOR_BYTES
from fusion.scheduler.segment import Rejection

MAX_HEAD_DIM = 256


class AttentionCall(NamedTuple):
    """What the choice depends on. A front end must ask before autograd, as the two passes share their statistics."""

    dtype: DataType
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    is_training: bool
    is_plain: bool
    """True if ATen has a fused kernel that reads no mask: it is unmasked or causal, with no other modifier."""


def unfit_types(dtype: DataType, *head_dims: int) -> Rejection | None:
    """Why no attention kernel exists for these operands."""
    if dtype not in (DataType.BFloat16, DataType.Half):
        return Rejection(f"attention kernels take BFloat16 and Half, and not {dtype.name}")
    if any(not 0 < dim <= MAX_HEAD_DIM or dim * dtype.itemsize % VECTOR_BYTES for dim in head_dims):
        return Rejection(f"attention kernels take head dims that are multiples of 8, up to {MAX_HEAD_DIM}")
    return None


def library_is_faster(call: AttentionCall) -> Rejection | None:
    return None
