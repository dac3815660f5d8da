"""Turns the bits of a quantised weight's codes into numbers, without the slow conversion instructions."""

from __future__ import annotations

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, constant, node
from fusion.scheduler.gemm.bit_fields import BitField

MANTISSA_BITS, EXPONENT_BIAS = 23, 127


def field_as_float(word: Scalar, field: BitField) -> Scalar:
    """A field's value in two fast instructions. The conversion of a byte would have a quarter of their rate.

    The field stays where it is, under the exponent that makes its last bit worth 1, and that power of two is then
    subtracted. Flipping the sign bit of a signed field makes it count up from its least value.
    """
    power = MANTISSA_BITS - field.shift
    mask = (2**field.width - 1) << field.shift
    exponent = (EXPONENT_BIAS + power) << MANTISSA_BITS
    flipped = exponent | field.is_signed << (field.shift + field.width - 1)
    bits = word, constant(mask, word.dtype), constant(flipped, word.dtype)
    biased = node("intrinsic", bits, DataType.Float, "masked_float")
    return apply("sub", biased, constant(2**power - field.least, biased.dtype))


def reinterpreted(x: Scalar, dtype: DataType) -> Scalar:
    return node("intrinsic", (x,), dtype, f"bit_cast<{dtype.c_name}>")


def shifted(word: Scalar, bits: int) -> Scalar:
    return apply("bitwise_right_shift", word, constant(bits, word.dtype)) if bits else word
