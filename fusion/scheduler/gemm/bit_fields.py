"""Recognises the expressions that are only some bits of an integer, however a program has written their unpacking."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir.dtypes import DataType, Kind
from fusion.ir.ops import highest, lowest
from fusion.ir.scalar import Scalar, walk

_HOLD_SMALL_INTEGERS = (DataType.BFloat16, DataType.Half, DataType.Float)
_LARGEST_EXACT = 256
"""BF16 holds every integer up to this one."""


class BitField(NamedTuple):
    """The number in `width` bits of an integer, from bit `shift` upwards, plus `offset`."""

    shift: int
    width: int
    is_signed: bool
    offset: int = 0

    @property
    def least(self) -> int:
        return self.offset - (self.is_signed << (self.width - 1))

    def fits(self, dtype: DataType) -> bool:
        """True if the type holds every value of the field."""
        greatest = self.least + 2**self.width - 1
        if dtype.kind is Kind.INTEGER:
            return lowest(dtype).real <= self.least and greatest <= highest(dtype).real
        return dtype in _HOLD_SMALL_INTEGERS and max(-self.least, greatest) <= _LARGEST_EXACT


def bit_field(x: Scalar, source: Scalar) -> BitField | None:
    """The field of the integer `source` that `x` is equal to, if there is one."""
    fields = {source: BitField(0, _bits(source), _is_signed(source))}
    for each in walk([x], [source]):
        if each is not source and (field := _field_of(each, fields)) is not None and field.fits(each.dtype):
            fields[each] = field
    return fields.get(x)


def _field_of(x: Scalar, fields: dict[Scalar, BitField]) -> BitField | None:
    if x.op == "cast":
        return fields.get(x.args[0])
    if len(x.args) != 2 or not x.args[1].is_constant or x.args[1].value % 1:
        return None
    operand, number = x.args[0], int(x.args[1].value)
    if x.op == "bitwise_right_shift" and operand.op == "bitwise_left_shift" and operand.args[1].is_constant:
        # Shifting left and back drops the high bits, and in a signed type it extends the sign of the rest.
        whole, left = fields.get(operand.args[0]), operand.args[1].value
        if whole is None or whole.offset or whole.width < _bits(x) or not 0 <= left <= number < _bits(x):
            return None
        return BitField(whole.shift + number - left, _bits(x) - number, _is_signed(x))
    if (field := fields.get(operand)) is None:
        return None
    match x.op:
        case "add" | "sub":
            return field._replace(offset=field.offset + (number if x.op == "add" else -number))
        case "bitwise_right_shift" if not field.offset and 0 <= number < field.width:
            return field._replace(shift=field.shift + number, width=field.width - number)
        case "bitwise_and" if not field.offset and 0 < number < 2**field.width and number & (number + 1) == 0:
            return BitField(field.shift, number.bit_length(), is_signed=False)
    return None


def _bits(x: Scalar) -> int:
    return 8 * x.dtype.itemsize


def _is_signed(x: Scalar) -> bool:
    return lowest(x.dtype).real < 0
