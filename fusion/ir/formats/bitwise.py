"""The number formats that no `DataType` covers, as arithmetic on their bits.

E2M1 is a 4-bit float: a sign bit above a code for 0, 0.5, 1, 1.5, 2, 3, 4 or 6. A byte holds two, and the first is in
its low half. UE8M0 is the exponent byte of a power of two. An Int32 holds four, and the first is in its low byte.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from fusion.ir.dtypes import DataType
from fusion.ir.functions import clamp, maximum, minimum, where
from fusion.ir.primitives import bitcast, broadcast, cast, iota, reshape
from fusion.ir.reshaping import pad_to_multiples, strided_parts
from fusion.ir.scalar import as_index, constant
from fusion.ir.tensor import Tensor, with_extent

E2M1_MAX = 6.0

_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1
_MAGNITUDE = (1 << 31) - 1
_NEGATIVE_INFINITY = -1 << _MANTISSA_BITS


def unpack_e2m1(x: Tensor, dim: int, dtype: DataType) -> Tensor:
    """Decodes Bytes of E2M1 pairs, to E4M3 or any wider float. The extent of `dim` doubles."""
    return _e2m1_value(_fields(cast(x, DataType.Int32), dim, count=2, bits=4), dtype)


def round_to_e2m1(x: Tensor, dtype: DataType) -> Tensor:
    """Rounds to the nearest E2M1 value, with ties to even, and returns it as E4M3 or any wider float."""
    return _e2m1_value(_e2m1_code(cast(x, DataType.Float), ties_to_even=True), dtype)


def _e2m1_value(code: Tensor, dtype: DataType) -> Tensor:
    if dtype is DataType.Float8_e4m3fn:
        return bitcast(cast(_widened_e2m1(code, exponent_bits=4, mantissa_bits=3), DataType.Byte), dtype)
    return cast(bitcast(_widened_e2m1(code, exponent_bits=8, mantissa_bits=_MANTISSA_BITS), DataType.Float), dtype)


def _widened_e2m1(code: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """The bits of an E2M1 code's value in a float format with exponent and mantissa fields of these widths."""
    half = (2 ** (exponent_bits - 1) - 2) << mantissa_bits
    magnitude = code & 7
    normal = (magnitude << (mantissa_bits - 1)) + half
    unsigned = where(magnitude < 2, magnitude * half, normal)
    sign = (code & 8) << (exponent_bits + mantissa_bits - 3)
    return unsigned | sign


def pack_e2m1(x: Tensor, dim: int, *, ties_to_even: bool = True) -> Tensor:
    """Rounds to E2M1 and packs pairs into Bytes. The extent of `dim` must be even, and halves."""
    return e2m1_pairs(strided_parts(x, dim, 2), ties_to_even=ties_to_even)


def e2m1_pairs(halves: Sequence[Tensor], *, ties_to_even: bool) -> Tensor:
    """Rounds two tensors to E2M1, and packs them into Bytes: the first in the low halves, the second in the high."""
    codes = [_e2m1_code(cast(x, DataType.Float), ties_to_even) for x in halves]
    return cast(_joined(codes, bits=4), DataType.Byte)


def _e2m1_code(x: Tensor, ties_to_even: bool) -> Tensor:
    """The 4-bit code of the nearest E2M1 value. It saturates, and NaN becomes 6.

    Without `ties_to_even`, ties go toward zero and the result is never -0.
    """
    size = abs(x)
    size = where(size < E2M1_MAX, size, E2M1_MAX)
    if ties_to_even:
        is_negative = bitcast(x, DataType.Int32) <= _NEGATIVE_INFINITY
    else:
        # A tie has a last bit of 0. Taking each such value one step down leaves no ties.
        bits = bitcast(maximum(size, 0.125), DataType.Int32)
        size = bitcast((bits - 1) | 1, DataType.Float)
        is_negative = x < -0.25
    # As a function of the value, the code is the lowest of three lines. Adding 2^23 rounds it into a float's last bits.
    lines = (size * slope + (2**_MANTISSA_BITS + base) for slope, base in ((2, 0), (1, 2), (0.5, 4)))
    code = bitcast(functools.reduce(minimum, lines), DataType.Int32)
    return (code & 7) | where(is_negative, constant(8, DataType.Int32), 0)


def unpack_ue8m0(x: Tensor, dim: int) -> Tensor:
    """Decodes Int32 words of UE8M0 bytes to Float scales. The extent of `dim` grows fourfold."""
    exponents = cast(_fields(x, dim, count=4, bits=8), DataType.Byte)
    return cast(bitcast(exponents, DataType.Float8_e8m0fnu), DataType.Float)


def pack_ue8m0(x: Tensor, dim: int, fill: float = 0.0) -> Tensor:
    """Packs the exponent bytes of Float scales into Int32 words, after padding `dim` with `fill` to a multiple of 4."""
    scales = strided_parts(
        pad_to_multiples(x, [4 if each == dim % x.rank else 1 for each in range(x.rank)], fill), dim, 4
    )
    return _joined([exponent_byte(each) for each in scales], bits=8)


def exponent_byte(x: Tensor) -> Tensor:
    """The biased exponent of a Float, as Int32."""
    return (bitcast(x, DataType.Int32) >> _MANTISSA_BITS) & 0xFF


def ceil_to_power_of_two(x: Tensor) -> Tensor:
    """The least power of two that is at least `|x|`, as Float, clamped to 2^-126 and 2^127. NaN gives 2^127."""
    magnitude = bitcast(cast(x, DataType.Float), DataType.Int32) & _MAGNITUDE
    clamped = clamp(magnitude, 1 << _MANTISSA_BITS, 254 << _MANTISSA_BITS)
    return bitcast((clamped + _MANTISSA) & ~_MANTISSA, DataType.Float)


def _fields(words: Tensor, dim: int, count: int, bits: int) -> Tensor:
    """Unpacks the lowest `count` bit fields of each Int32, each `bits` wide, one after another along `dim`."""
    dim %= words.rank
    shape = with_extent(words.shape, dim, words.shape[dim], as_index(count))
    repeated = broadcast(words, shape, [each for each in range(len(shape)) if each != dim + 1])
    shifts = broadcast(cast(iota(as_index(count)), DataType.Int32) * bits, shape, [dim + 1])
    fields = (repeated >> shifts) & ((1 << bits) - 1)
    return reshape(fields, with_extent(words.shape, dim, words.shape[dim] * count))


def _joined(fields: Sequence[Tensor], bits: int) -> Tensor:
    """Packs fields that are `bits` wide into one integer, with the first in the lowest bits."""
    first, *rest = fields
    shifted = (field << (place * bits) for place, field in enumerate(rest, 1))
    return functools.reduce(operator.or_, shifted, first)
