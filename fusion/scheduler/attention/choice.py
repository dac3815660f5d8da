"""Whether a generated kernel or a library runs one attention, forward and backward."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir.dtypes import DataType
from fusion.ir.layout import VECTOR_BYTES
from fusion.scheduler.access import ceil_div
from fusion.scheduler.attention.config import MMA_M
from fusion.scheduler.device import Device
from fusion.scheduler.segment import Rejection

MAX_HEAD_DIM = 256
SHORT_KEYS = {32: 1536, 64: 1536, 128: 1024}
"""The most keys of a short tile. ATen's kernel is slower at any length for head dims that it pads, and for 256."""
MANY_WAVES = 4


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
    is_lean_in_aten: bool = False
    """True if ATen's fused kernel skips the same tiles, and reads neither a mask nor mostly copies of the key heads."""


def unfit_types(dtype: DataType, *head_dims: int) -> Rejection | None:
    """Why no attention kernel exists for these operands."""
    if dtype not in (DataType.BFloat16, DataType.Half):
        return Rejection(f"attention kernels take BFloat16 and Half, and not {dtype.name}")
    if any(not 0 < dim <= MAX_HEAD_DIM or dim * dtype.itemsize % VECTOR_BYTES for dim in head_dims):
        return Rejection(f"attention kernels take head dims that are multiples of 8, up to {MAX_HEAD_DIM}")
    return None


def library_is_faster(call: AttentionCall, device: Device) -> Rejection | None:
    """ATen's kernel starts and ends a tile sooner, which decides the time if there are many waves of short tiles.

    The generated kernels make up for that in the backward pass, with few queries, and when tiles leave SMs idle.
    """
    if not call.is_plain or call.is_training or call.queries <= MMA_M:
        return None
    tiles = call.batch * call.heads * ceil_div(call.queries, 2 * MMA_M)
    if call.keys <= SHORT_KEYS.get(call.head_dim, 0) and tiles >= MANY_WAVES * device.sm_count:
        return Rejection("ATen's kernel should be faster for inference on many short sequences with no mask to read")
    return None
