"""Decides which matmuls stream their weight: those with so few rows that reading the weight is all their time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusion.ir import matmuls, primitives
from fusion.ir.graph import topological
from fusion.ir.index import ceil_divide, dot, product, unflatten
from fusion.ir.layout import Layouts
from fusion.ir.movement import Index
from fusion.ir.scalar import ONE, ZERO, Scalar
from fusion.ir.tensor import Gather, Matmul, Tensor
from fusion.scheduler.access import next_power_of_two
from fusion.scheduler.device import WARP, Device
from fusion.scheduler.formulas import Interface
from fusion.scheduler.gemm.dequantization import HALVES, CodedWeight
from fusion.scheduler.gemm.operands import behind_weight, is_dequantized, weight_element, weight_in_memory
from fusion.scheduler.gemv import WARPS
from fusion.scheduler.gemv.problem import MMA, MOST_ROWS, fits_alone, unfit_activations
from fusion.scheduler.gemv.weights import streamed_weight
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection

FEW_COLUMNS = 128
LONG_K = 4096
"""A weight with fewer than `FEW_COLUMNS` columns and a longer K than this needs split-K to occupy the device."""
LEAST_TILE_BYTES = 8 << 10
"""A smaller tile of a weight takes less time to read than its barrier and its epilogue take."""
MOST_SMALL_TILES = 4
"""The number of such tiles that one SM may take."""


def as_gemv(x: Matmul, layouts: Layouts, device: Device) -> Tensor | None:
    """The result of `x` from a matmul that streams, or None if it is work for a GEMM.

    If it has few columns in place of few rows, as `weight @ vector` has, its transpose streams.
    """
    a, b = x.matrices
    is_plain = len(x.tensors) == 2 and len(x.terms) == 1 and a.dtype is b.dtype and a.dtype in HALVES
    if not is_plain or ZERO in (*a.shape, *b.shape):
        return None
    if is_few(a.shape[-2]):
        return _streaming(a, b, layouts, device)
    transposed = _streaming(swapped(b, -2, -1), swapped(a, -2, -1), layouts, device) if is_few(b.shape[-1]) else None
    return None if transposed is None else swapped(transposed, -2, -1)


def is_few(rows: Scalar) -> bool:
    """Whether a matmul with this number of rows may stream."""
    return rows.is_constant and rows.value <= MOST_ROWS


def _streaming(a: Tensor, b: Tensor, layouts: Layouts, device: Device) -> Tensor | None:
    """If B has several experts side by side, as `einsum` puts them, each becomes a member of the batch."""
    if _needs_split_k(b) or unfit_activations(*a.shape[-2:]) is not None:
        return None
    *batch, rows, k = a.shape
    for experts in _experts_side_by_side(b):
        repeated = primitives.broadcast(a, (*batch, experts, rows, k), (*range(len(batch)), a.rank - 1, a.rank))
        apart = swapped(primitives.reshape(b, (*batch, k, experts, b.shape[-1] // experts)), -3, -2)
        if (found := _marked(repeated, apart, layouts, device)) is not None:
            return primitives.reshape(swapped(found, -3, -2), (*batch, rows, b.shape[-1]))
    return _marked(a, b, layouts, device)


def _experts_side_by_side(b: Tensor) -> Iterator[Scalar]:
    """The number of matrices that a gather behind B picks for each member of the batch, if that is several."""
    batch, columns = product(b.shape[:-2]), b.shape[-1]
    for picked in dict.fromkeys(x.shape[x.dim] for x in behind_weight(b) if isinstance(x, Gather)):
        experts = picked // batch
        if experts.is_constant and experts.value > 1 and experts is not columns:
            yield from [experts] if columns // experts * experts is columns else []


def swapped(x: Tensor, first: int, second: int) -> Tensor:
    """`x` with two of its dims exchanged."""
    dims = list(range(x.rank))
    dims[first], dims[second] = dims[second], dims[first]
    return primitives.permute(x, dims)


def _needs_split_k(b: Tensor) -> bool:
    k, columns = b.shape[-2], product(b.shape[:-2]) * b.shape[-1]
    return k.is_constant and k.value > LONG_K and columns.is_constant and columns.value < FEW_COLUMNS


def _has_many_small_tiles(a: Tensor, b: Tensor, device: Device) -> bool:
    """Whether each SM may take many tiles whose warps mostly idle, as with a short K or a batch of small matrices."""
    (rows, k), columns = (int(each.value) for each in a.shape[-2:]), b.shape[-1]
    width = WARPS * min(WARP // next_power_of_two(rows), MMA.m)
    tiles = product(b.shape[:-2]) * ceil_divide(columns, width)
    tile_bytes = (min(width, columns.value) if columns.is_constant else width) * k * b.dtype.itemsize
    return tile_bytes < LEAST_TILE_BYTES and not (
        tiles.is_constant and tiles.value <= MOST_SMALL_TILES * device.sm_count
    )


def _marked(a: Tensor, b: Tensor, layouts: Layouts, device: Device) -> Matmul | None:
    if _has_many_small_tiles(a, b, device):
        return None
    rows, k = (int(each.value) for each in a.shape[-2:])
    layouts.add(list(topological([b], layouts)))
    for dequantizes in (True, False) if is_dequantized(b, may_gather=True) else (False,):
        weight = _as_streamed(b, layouts, dequantizes=dequantizes)
        if weight is not None and fits_alone(rows, k, weight, device):
            return replace(matmuls.matmul(a, b), streams=True, dequantizes=dequantizes)
    return None


def _as_streamed(b: Tensor, layouts: Layouts, *, dequantizes: bool) -> CodedWeight | None:
    """A weight that a whole batch shares does not stream, as each member would read it again."""
    batch, k, columns = Axis("batch", product(b.shape[:-2])), Axis("k", b.shape[-2]), Axis("column", b.shape[-1])
    index, interface = (*unflatten(batch.index, b.shape[:-2]), k.index, columns.index), Interface()

    def stored(base: Tensor, at: Index, guard: Scalar) -> Scalar:
        return load(interface.buffer("in", base, layouts[base]), dot(at, layouts[base].strides), guard)

    value = weight_element(b, index, weight_in_memory(b, dequantizes=dequantizes), stored, interface.argument)
    is_shared = batch.extent is not ONE and batch.index not in value.variables
    return None if is_shared or isinstance(weight := streamed_weight(value, k), Rejection) else weight
