"""Decides which matmuls stream their weight: those with so few rows that reading the weight is all their time."""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.graph import topological
from fusion.ir.index import dot, product, unflatten
from fusion.ir.layout import Layouts
from fusion.ir.movement import Index
from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar
from fusion.ir.tensor import Matmul, Tensor
from fusion.scheduler.formulas import Interface
from fusion.scheduler.gemm.dequantization import HALVES
from fusion.scheduler.gemm.operands import dequantized_element, is_dequantized, matrix_element
from fusion.scheduler.gemv.weights import streamed_weight
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection

MOST_ROWS = 16
"""The most rows, for each member of its batch, of a matmul that streams."""
FEW_COLUMNS = 128
LONG_K = 4096
"""A weight with fewer than `FEW_COLUMNS` columns and a longer K than this needs split-K to occupy the device."""


def as_gemv(x: Matmul, layouts: Layouts) -> Matmul | None:
    """The same matmul as one that streams, or None if it is work for a GEMM."""
    a, b = x.matrices
    is_plain = len(x.tensors) == 2 and len(x.terms) == 1 and a.dtype is b.dtype and a.dtype in HALVES
    if not is_plain or ZERO in (*a.shape, *b.shape) or not has_few_rows(a) or _needs_split_k(b):
        return None
    layouts.add(list(topological([b], layouts)))
    for dequantizes in (True, False) if is_dequantized(b) else (False,):
        if _can_stream(b, layouts, dequantizes=dequantizes):
            return replace(x, streams=True, dequantizes=dequantizes)
    return None


def has_few_rows(a: Tensor) -> bool:
    """Whether a matmul with this A has few enough rows to stream."""
    return a.shape[-2].is_constant and a.shape[-2].value <= MOST_ROWS


def _needs_split_k(b: Tensor) -> bool:
    k, columns = b.shape[-2], product(b.shape[:-2]) * b.shape[-1]
    return k.is_constant and k.value > LONG_K and columns.is_constant and columns.value < FEW_COLUMNS


def _can_stream(b: Tensor, layouts: Layouts, *, dequantizes: bool) -> bool:
    batch, k, columns = Axis("batch", product(b.shape[:-2])), Axis("k", b.shape[-2]), Axis("column", b.shape[-1])
    index, interface = (*unflatten(batch.index, b.shape[:-2]), k.index, columns.index), Interface()

    def stored(base: Tensor, at: Index, guard: Scalar = TRUE) -> Scalar:
        return load(interface.buffer("in", base, layouts[base]), dot(at, layouts[base].strides), guard)

    value = (
        dequantized_element(b, index, stored, interface.argument) if dequantizes else matrix_element(b, index, stored)
    )
    is_read_again = batch.extent is not ONE and batch.index not in value.variables
    return not is_read_again and not isinstance(streamed_weight(value, columns, k, batch), Rejection)
