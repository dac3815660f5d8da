"""Turns the bits of a quantised weight's codes into numbers, without the slow conversion instructions."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import SMALL_INTEGERS, DataType
from fusion.ir.scalar import Scalar, constant, node
from fusion.scheduler.gemm.bit_fields import BitField

MANTISSA_BITS = {DataType.Float: 23, DataType.BFloat16: 7, DataType.Half: 10}
EXPONENT_BIAS = 127
WORD = DataType.Int32


def field_as_float(word: Scalar, field: BitField) -> Scalar:
    """A field's value in two fast instructions. The conversion of a byte would have a quarter of their rate.

    The field stays where it is, under the exponent that makes its last bit worth 1, and that power of two is then
    subtracted. Flipping the sign bit of a signed field makes it count up from its least value.
    """
    power = MANTISSA_BITS[DataType.Float] - field.shift
    mask = (2**field.width - 1) << field.shift
    exponent = (EXPONENT_BIAS + power) << MANTISSA_BITS[DataType.Float]
    flipped = exponent | field.is_signed << (field.shift + field.width - 1)
    bits = word, constant(mask, word.dtype), constant(flipped, word.dtype)
    biased = node("intrinsic", bits, DataType.Float, "masked_float")
    return apply("sub", biased, constant(2**power - field.least, biased.dtype))


def shifted(word: Scalar, bits: int) -> Scalar:
    return apply("bitwise_right_shift", word, constant(bits, word.dtype)) if bits else word


class Pairs:
    """Arithmetic on words that hold two values of a 16-bit type. Each op rounds, and takes one instruction for both."""

    def __init__(self, dtype: DataType) -> None:
        self.dtype = dtype

    def rounded(self, low: Scalar, high: Scalar) -> Scalar:
        """The word of two floats."""
        return node("intrinsic", (low, high), WORD, f"narrow_pair<{self.dtype.c_name}>")

    def of_field(self, word: Scalar, field: BitField) -> Scalar | None:
        """Like `field_as_float`, for a field in each half of the word. None if the type has too few bits for that."""
        power = 2 ** MANTISSA_BITS[self.dtype]
        if field.width > MANTISSA_BITS[self.dtype] or not self._holds(power - field.least):
            return None
        mask, flipped = 2**field.width - 1, self._bits(power) | field.is_signed << (field.width - 1)
        biased = node("intrinsic", (shifted(word, field.shift), _twice(mask), _twice(flipped)), WORD, "and_xor")
        return self._apply("sub", biased, self._constant(power - field.least))

    def evaluate(self, x: Scalar, leaf: Callable[[Scalar], Scalar | None]) -> Scalar | None:
        """The pair of the float `x` after rounding, or None unless the operands of each of its ops are 16-bit values.

        `leaf` gives the pair of a value that is known to be one.
        """
        if (known := leaf(x)) is not None:
            return known
        if x.op not in ("add", "sub", "mul"):
            return self._exactly(x, leaf)
        a, b = (self._exactly(each, leaf) for each in x.args)
        return a and b and self._apply(x.op, a, b)

    def is_exact(self, x: Scalar) -> bool:
        """True if rounding cannot change the float `x`."""
        if x.is_constant:
            return self._holds(x.value)
        source = x.args[0].dtype if x.op == "cast" else None
        return source is self.dtype or (source in SMALL_INTEGERS and source.itemsize == 1)

    def _exactly(self, x: Scalar, leaf: Callable[[Scalar], Scalar | None]) -> Scalar | None:
        if (known := leaf(x)) is not None:
            return known
        is_rounded = x.op == "cast" and x.args[0].op == "cast" and x.args[0].dtype is self.dtype
        return self.evaluate(x.args[0].args[0], leaf) if is_rounded else None

    def _apply(self, op: str, a: Scalar, b: Scalar) -> Scalar:
        operands = {
            "add": (b, self._constant(1), a),
            "sub": (b, self._constant(-1), a),
            "mul": (a, b, self._constant(-0.0)),
        }
        return node("intrinsic", operands[op], WORD, f"multiply_add_pairs<{self.dtype.c_name}>")

    def _constant(self, value: float) -> Scalar:
        return _twice(self._bits(value))

    def _holds(self, value: float) -> bool:
        return bool(constant(value, self.dtype).value == value)

    def _bits(self, value: float) -> int:
        return int(torch.tensor(value, dtype=self.dtype.torch_dtype, device="cpu").view(torch.int16)) & 0xFFFF


def _twice(bits: int) -> Scalar:
    """The word with these 16 bits in both halves."""
    return constant((bits << 16 | bits) - (bits >> 15 << 32), WORD)
