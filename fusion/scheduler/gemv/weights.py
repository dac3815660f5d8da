"""Which weights a GEMV kernel can stream."""

from __future__ import annotations

from fusion.ir.arithmetic import substitute
from fusion.ir.index import is_multiple, stride_of
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, TRUE, Scalar, variable
from fusion.scheduler.gemm.dequantization import HALVES, CodedWeight, coded_weight
from fusion.scheduler.gemm.vectors import WORD_BYTES
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection

LINE_BYTES = 128
"""A warp copies one cache line from each of an MMA's columns of a weight at a time. Those lines are a k-tile."""
MOST_SCALES = LINE_BYTES // WORD_BYTES


def tile_k(weight: CodedWeight) -> int:
    return 8 * LINE_BYTES // weight.code_bits


def scales_in_k_tile(weight: CodedWeight) -> dict[Scalar, int]:
    """The number of values that each scale has in one column of a k-tile. One for the whole weight is left out."""
    return {x: max(tile_k(weight) // group, 1) for x, group in weight.scales if x.variables}


def streamed_weight(value: Scalar, k: Axis) -> CodedWeight | Rejection:
    """The weight with this formula, if threads can copy it in aligned vectors along K.

    A weight that is not quantised counts as its own codes.
    """
    if value.dtype not in HALVES:
        return Rejection("it is not BF16 or FP16")
    is_plain = value.op == "load" and value.args[1] is TRUE
    weight = CodedWeight(value, value.dtype, value, 1, (), ()) if is_plain else coded_weight(value, k)
    if isinstance(weight, Rejection):
        return weight
    if any(x.dtype.itemsize > WORD_BYTES or x.args[1] is not TRUE for x, _ in weight.scales):
        return Rejection("its scales are padded, or wider than 32 bits")
    if sum(scales_in_k_tile(weight).values()) > MOST_SCALES:
        return Rejection("its scales would take more room than its codes")
    codes, packing = weight.codes, weight.codes_per_element
    width = VECTOR_BYTES // codes.dtype.itemsize
    if not k.extent.is_constant or k.extent.value % (width * packing):
        return Rejection(f"its rows are not a constant number of {VECTOR_BYTES}-byte vectors")
    element, code = variable("element", width), variable("code", packing)
    position = (variable("vector", k.extent // (width * packing)) * width + element) * packing + code
    offset = substitute(codes.args[0], {k.index: position})
    if stride_of(offset, element) is not ONE:
        return Rejection("it is not contiguous along K")
    if not is_multiple(offset - element + codes.attr.misalignment, width):
        return Rejection(f"its rows do not start at multiples of {VECTOR_BYTES} bytes")
    return weight
