"""Dequantises two weights at a time, in words that hold a pair of 16-bit values.

An instruction on pairs rounds its result, so it can only compute a formula that rounds there too. Such a formula starts
from a field of a code, and then adds or multiplies by values that both codes share, such as `(code - zero) * scale`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, constant, node, walk
from fusion.lowering.tile.codes import shifted
from fusion.scheduler.gemm.bit_fields import BitField
from fusion.scheduler.gemm.dequantization import CodedWeight

WORD = DataType.Int32
BF16_SHORTFALL = 64
"""The low byte of a BF16 counts units of 2^-133, and the largest power of two that can multiply it is 2^127."""
F16_UNIT = 1024
"""From this power of two on, the last bit of an FP16 is worth 1."""


def pair_of(dtype: DataType, low: Scalar, high: Scalar) -> Scalar:
    """The word of two floats, after rounding."""
    return node("intrinsic", (low, high), WORD, f"narrow_pair<{dtype.c_name}>")


class _Fma(NamedTuple):
    """`a * b + c` on pairs. It has no `c` yet if `a * b` is exact, so that an addition can still join it."""

    a: Scalar
    b: Scalar
    c: Scalar | None


@dataclass(frozen=True)
class PairFormula:
    """A weight's formula as a field, and then ops whose other operand is the same for a group of codes."""

    dtype: DataType
    fields: tuple[BitField, BitField]
    steps: tuple[tuple[str, Scalar], ...]

    @staticmethod
    def of(weight: CodedWeight, k: Scalar) -> PairFormula | None:
        """None if the weight has no such form. `k` is the index along K."""
        fields, scales, x, steps = dict(weight.fields), dict(weight.scales), weight.value, []

        def is_shared(y: Scalar) -> bool:
            return k not in walk([y], scales) and weight.codes not in walk([y]) and _is_exact(y, weight.dtype)

        while x not in fields:
            if x.op not in ("add", "sub", "mul") or x.dtype is not DataType.Float:
                return None
            own, other = reversed(x.args) if x.op != "sub" and is_shared(x.args[0]) else x.args
            is_rounded = own.op == "cast" and own.args[0].op == "cast" and own.args[0].dtype is weight.dtype
            if not is_shared(other) or not (own in fields or is_rounded):
                return None
            steps.append((x.op, other))
            x = own if own in fields else own.args[0].args[0]
        return PairFormula(weight.dtype, fields[x], tuple(reversed(steps)))

    @property
    def shortfall(self) -> int:
        """The power of two by which its pairs are too small. The matmul's result must be multiplied by it."""
        return BF16_SHORTFALL if self.dtype is DataType.BFloat16 else 1

    def evaluate(self, word: Scalar, field: BitField, shared: Callable[[Scalar], Scalar]) -> Scalar:
        """The weights whose codes are `field` of each half of `word`. `shared` evaluates the other operands."""
        pending = self._subnormal(word, field) if self.dtype is DataType.BFloat16 else self._biased(word, field)
        for op, operand in self.steps:
            value = shared(operand)
            if op == "mul":
                pending = _Fma(self._issue(pending), pair_of(self.dtype, value, value), self._constant(-0.0))
                continue
            value = apply("mul", value, constant((1 if op == "add" else -1) / self.shortfall, value.dtype))
            if pending.c is not None:
                pending = _Fma(self._issue(pending), self._constant(1), None)
            pending = pending._replace(c=pair_of(self.dtype, value, value))
        return self._issue(pending)

    def _subnormal(self, word: Scalar, field: BitField) -> _Fma:
        """A BF16 whose high byte is zero is proportional to its low byte, so a mask alone makes a number of a field."""
        byte_shift = field.shift // 8 * 8 if field.shift % 8 + field.width <= 8 else field.shift
        shift = field.shift - byte_shift
        bits = _masked(shifted(word, byte_shift), field._replace(shift=shift), 0)
        least = self._constant(field.least / BF16_SHORTFALL) if field.least else None
        return _Fma(bits, self._constant(2.0 ** (127 - shift)), least)

    def _biased(self, word: Scalar, field: BitField) -> _Fma:
        """The field goes under the exponent that makes its last bit worth 1, and that power of two is subtracted."""
        bits = _masked(shifted(word, field.shift), field._replace(shift=0), self._bits(F16_UNIT))
        return _Fma(bits, self._constant(1), self._constant(field.least - F16_UNIT))

    def _issue(self, fma: _Fma) -> Scalar:
        operands = fma.a, fma.b, fma.c or self._constant(-0.0)
        return node("intrinsic", operands, WORD, f"multiply_add_pairs<{self.dtype.c_name}>")

    def _constant(self, value: float) -> Scalar:
        return _twice(self._bits(value))

    def _bits(self, value: float) -> int:
        return int(torch.tensor(value, dtype=self.dtype.torch_dtype, device="cpu").view(torch.int16)) & 0xFFFF


def _is_exact(x: Scalar, dtype: DataType) -> bool:
    """True if rounding to `dtype` cannot change the float `x`."""
    if x.is_constant:
        return bool(constant(x.value, dtype).value == x.value)
    return x.op == "cast" and x.args[0].dtype in (dtype, DataType.Byte, DataType.Char)


def _masked(word: Scalar, field: BitField, exponent: int) -> Scalar:
    """The field of both halves, under an exponent. A signed one has its sign flipped, to count up from its least."""
    mask, sign = (2**field.width - 1) << field.shift, field.is_signed << (field.shift + field.width - 1)
    return node("intrinsic", (word, _twice(mask), _twice(exponent | sign)), WORD, "and_xor")


def _twice(bits: int) -> Scalar:
    """The word with these 16 bits in both halves."""
    return constant((bits << 16 | bits) - (bits >> 15 << 32), WORD)
