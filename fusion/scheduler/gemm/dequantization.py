"""A quantised weight as a GEMM's operand: TMA loads its codes, and threads compute its values in registers."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from fusion.ir.arithmetic import Rewriter, cast, substitute
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.scalar import TRUE, Scalar, find_outermost, symbol, variable
from fusion.scheduler.atoms import ACCUMULATOR, HOPPER
from fusion.scheduler.gemm.bit_fields import BitField, bit_field
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection
from fusion.scheduler.tma import TmaView, granularity, view_of

HALVES = (DataType.BFloat16, DataType.Half)
FLOAT8S = (DataType.Float8_e4m3fn, DataType.Float8_e5m2)
TILE_K = 128
"""The length of a k-tile. A row of its codes has 128 or 64 bytes."""
CHUNK_K = TILE_K // 2
"""The part of a k-tile that threads dequantise at a time, while the tensor cores multiply the other part."""
LEAST_GROUP = HOPPER.mma_rs.k(DataType.BFloat16)
"""The fewest weights along K that share a scale."""
MOST_SCALES = 32
"""The most scales and zero points that a thread holds for its rows of one MMA tile and one k-tile."""
CODES_PER_ELEMENT = {DataType.Byte: (1, 2), DataType.Char: (1, 2), DataType.Int32: (8,), **dict.fromkeys(FLOAT8S, (1,))}
"""For each type of a tensor of codes, the numbers of codes that an element may hold. A code has 8 or 4 bits."""


@dataclass(frozen=True)
class CodedWeight:
    """A 16-bit operand that is an elementwise function of codes, and of values that groups of them share."""

    value: Scalar
    """The operand at a point of the batch, its rows and K, before it is rounded to `dtype`."""
    dtype: DataType
    codes: Scalar
    """The load of the element that holds the point's code."""
    codes_per_element: int
    scales: tuple[tuple[Scalar, int], ...]
    """Each other load, such as a scale or a zero point, with the length of K in a k-tile for which it is constant."""
    fields: tuple[tuple[Scalar, tuple[BitField, BitField]], ...]
    """The floats in `value` that are only bits of a code. Each has its field for an even and for an odd position along
    K, in the 8 or 16 bits that those two share."""

    @property
    def code_bits(self) -> int:
        return 8 * self.codes.dtype.itemsize // self.codes_per_element


@dataclass(frozen=True)
class QuantizedWeight(CodedWeight):
    """A weight whose codes TMA loads."""

    view: TmaView
    """The view of the codes. Its inner axis counts elements, and so is shorter than K if they are packed."""

    @property
    def scale_count(self) -> int:
        """The number of scales that a thread needs for one MMA tile and one k-tile."""
        return ACCUMULATOR.rows_per_lane * sum(TILE_K // group for _, group in self.scales)

    @property
    def registers(self) -> int:
        """A thread's registers for one MMA tile: a k-tile of 16-bit values, and the scales of two k-tiles."""
        return ACCUMULATOR.registers(TILE_K) // 2 + 2 * self.scale_count


def coded_weight(value: Scalar, k: Axis) -> CodedWeight | Rejection:
    """Sorts the loads of an operand's formula into its codes and its scales."""
    loads = find_outermost([value], lambda x: x.op == "load")
    groups = {x: granularity([x], k, TILE_K) if k.index in x.variables else TILE_K for x in loads}
    varying = [x for x, group in groups.items() if group < LEAST_GROUP]
    if len(varying) != 1 or varying[0].args[1] is not TRUE:
        return Rejection(f"it is not one tensor of codes, with scales that groups of {LEAST_GROUP} along K share")
    (codes,) = varying
    packing = groups.pop(codes)
    if packing not in CODES_PER_ELEMENT.get(codes.dtype, ()):
        return Rejection("its codes are neither bytes, nor nibbles that are packed along K into bytes or 32-bit words")
    wide = _unrounded(value)
    fields = tuple(_float_fields(wide, codes, k, packing))
    return CodedWeight(wide, value.dtype, codes, packing, tuple(groups.items()), fields)


def quantized_weight(value: Scalar, rows: Axis, k: Axis, batch: Axis) -> QuantizedWeight | Rejection:
    """The weight with this formula, if the GEMM's mainloop can dequantise it."""
    if isinstance(coded := coded_weight(value, k), Rejection):
        return coded
    codes, packing = coded.codes, coded.codes_per_element
    elements = Axis("packed_k", (k.extent + packing - 1) // packing)
    offset = substitute(codes.args[0], {k.index: elements.index * packing + variable("code", packing)})
    view = view_of(codes.attr, offset, (elements, rows), batch)
    if isinstance(view, Rejection):
        return Rejection(f"TMA cannot address its codes: {view.reason}")
    if view.inner is not elements:
        return Rejection("its codes are not contiguous along K")
    if view.tensor_map(TILE_K // packing, HOPPER.mma_rs.m) is None:
        return Rejection("TMA cannot address its codes: a tile would straddle two of their dims")
    weight = QuantizedWeight(**vars(coded), view=view)
    return weight if weight.scale_count <= MOST_SCALES else Rejection("its scales would not fit in registers")


def _unrounded(value: Scalar) -> Scalar:
    """The value as a float, without its last rounding, and without any through which FP8 would pass unchanged."""

    def skip_exact_cast(x: Scalar) -> Scalar | None:
        is_widened = x.op == "cast" and x.dtype is DataType.Float and x.args[0].op == "cast"
        is_exact = is_widened and x.args[0].dtype in HALVES and x.args[0].args[0].dtype in FLOAT8S
        return cast(x.args[0].args[0], x.dtype) if is_exact else None

    is_rounded = value.op == "cast" and value.args[0].dtype is DataType.Float
    return Rewriter(rule=skip_exact_cast)(value.args[0] if is_rounded else cast(value, DataType.Float))


def _float_fields(
    value: Scalar, codes: Scalar, k: Axis, packing: int
) -> Iterator[tuple[Scalar, tuple[BitField, BitField]]]:
    """See `CodedWeight.fields`. All the pairs of codes in an element must be unpacked alike."""
    if codes.dtype.kind is not Kind.INTEGER:
        return
    period, pair_bits = max(packing, 2), 16 * codes.dtype.itemsize // packing
    start, element = variable("period", k.extent) * period, symbol("element", codes.dtype)
    positions = [Rewriter({codes: element, k.index: start + position}) for position in range(period)]

    @functools.cache
    def in_pair(x: Scalar) -> tuple[BitField, BitField] | None:
        fields = []
        for position, at_position in enumerate(positions):
            if (field := bit_field(at_position(x), element)) is None:
                return None
            shift = field.shift + position // packing * 8 - position // 2 * pair_bits
            fields.append(field._replace(shift=shift))
        is_inside = all(0 <= each.shift <= pair_bits - each.width for each in fields)
        return (fields[0], fields[1]) if is_inside and fields == fields[:2] * (period // 2) else None

    for x in find_outermost([value], lambda x: x.dtype is DataType.Float and in_pair(x) is not None):
        if pair := in_pair(x):
            yield x, pair
