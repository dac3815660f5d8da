"""Block quantisation: narrow values `q`, and a scale `s` for each block of them, with `x ≈ q · s`.

A block is given by its size in each dim. A block that reaches past an edge is padded with zeros. The largest magnitude
in a block is its *amax*.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy
import torch

from fusion.ir.dtypes import DataType
from fusion.ir.formats import bitwise
from fusion.ir.functions import clamp, exact_div, isfinite, maximum, minimum, where
from fusion.ir.primitives import bitcast, broadcast, cast, narrow, reduce, reshape
from fusion.ir.reshaping import deinterleave, interleave, pad_to_multiples, strided_parts
from fusion.ir.scalar import ZERO, Scalar, as_index
from fusion.ir.tensor import Shape, Tensor

LEAST_AMAX = 1e-4
NVFP4_BLOCK = 16
NVFP4_MAX = 448 * bitwise.E2M1_MAX
MX_BLOCK = 32


@dataclass(frozen=True)
class E2M1:
    """The FP4 format, as Bytes that hold pairs along the last dim. It can be passed in place of a `DataType`."""

    ties_to_even: bool = True


Format: TypeAlias = DataType | E2M1


class Quantized(NamedTuple):
    """The narrow values, and one scale for each block."""

    values: Tensor
    scales: Tensor


def largest(target: Format) -> float:
    """The largest finite value of a format."""
    return bitwise.E2M1_MAX if isinstance(target, E2M1) else torch.finfo(target.torch_dtype).max


def quantize(
    x: Tensor,
    block: Sequence[int],
    target: Format,
    scale_of: Callable[[Tensor], Tensor],
    divide: Callable[[Tensor, Tensor], Tensor],
    interleave_size: int = 0,
) -> Quantized:
    """Quantises `x` in blocks. `scale_of` maps each block's amax to its scale, and `divide` applies the Float scales.

    If `x` interleaves two tensors in blocks of `interleave_size` columns, passing that size lets the kernel that
    computes the two also quantise them.
    """
    is_interleaved = interleave_size > 0 and block[-1] % (2 * interleave_size) == 0 and not isinstance(target, E2M1)
    if isinstance(target, E2M1):
        # With the low and high halves as separate tensors, the bytes have the same shape, so one kernel makes them.
        parts, block = strided_parts(x, -1, 2), (*block[:-1], block[-1] // 2)
    elif is_interleaved:
        parts, block = deinterleave(x, interleave_size), (*block[:-1], block[-1] // 2)
    else:
        parts = [x]
    shape, (counted, inside) = parts[0].shape, _blocked_dims(block)
    padded = [pad_to_multiples(cast(part, DataType.Float), block) for part in parts]
    blocks = [reshape(part, _blocked_shape(part.shape, block)) for part in padded]
    sizes = functools.reduce(maximum, map(abs, blocks))
    scales = scale_of(reduce("max", sizes, inside) if inside else sizes)
    divisors = broadcast(cast(scales, DataType.Float), sizes.shape, counted)
    quotients = [divide(each, divisors) for each in blocks]
    encoded = [_encoded([each], target) for each in quotients] if is_interleaved else [_encoded(quotients, target)]
    values = [_cropped(reshape(each, padded[0].shape), shape) for each in encoded]
    return Quantized(interleave(values, interleave_size) if is_interleaved else values[0], scales)


def quantize_floored(x: Tensor, block: Sequence[int], target: Format, *, power_of_two: bool = False) -> Quantized:
    """Quantises by DeepGEMM's rule: the Float scale is `max(amax, LEAST_AMAX)` over the format's largest value."""

    def scale_of(amax: Tensor) -> Tensor:
        scale = exact_div(maximum(amax, LEAST_AMAX), largest(target))
        return bitwise.ceil_to_power_of_two(scale) if power_of_two else scale

    return quantize(x, block, target, scale_of, _times_reciprocal)


def quantize_mx(
    x: Tensor, block: Sequence[int], target: Format, interleave_size: int = 0, *, saturates_inf: bool = True
) -> Quantized:
    """Quantises to a microscaling (MX) format: a scale is the least E8M0 value with which its block cannot saturate.

    A block that holds a NaN has a NaN scale. So does a block that holds an inf, unless `saturates_inf` is set.
    """

    def scale_of(amax: Tensor) -> Tensor:
        scale = exact_div(amax, largest(target))
        exponent = bitwise.exponent_byte(bitwise.ceil_to_power_of_two(scale))
        is_number = scale <= math.inf if saturates_inf else scale < math.inf
        exponent = where(scale <= 2.0**-127, 0, where(is_number, exponent, 0xFF))
        return bitcast(cast(exponent, DataType.Byte), DataType.Float8_e8m0fnu)

    return quantize(x, block, target, scale_of, _times_reciprocal, interleave_size)


def quantize_nvfp4(
    x: Tensor, block: Sequence[int], factor: Tensor | None, rounded: Callable[[Tensor], Tensor] = lambda x: x
) -> Quantized:
    """Quantises `x` times a 0-d Float `factor` to E2M1 values and E4M3 scales.

    `rounded` is applied to the scaled elements before they are encoded, as for stochastic rounding.
    """

    def enlarged(value: Tensor) -> Tensor:
        return value if factor is None else value * factor

    def scale_of(amax: Tensor) -> Tensor:
        return cast(enlarged(exact_div(amax, bitwise.E2M1_MAX)), DataType.Float8_e4m3fn)

    def divide(elements: Tensor, scales: Tensor) -> Tensor:
        # A scale can be zero, and the zeros of its block must not become NaN.
        return rounded(exact_div(enlarged(elements), maximum(scales, torch.finfo(torch.float32).tiny)))

    return quantize(x, block, E2M1(), scale_of, divide)


def nvfp4_factor(x: Tensor) -> Tensor:
    """NVFP4's global scale: the factor that maps the amax of `x` to the largest scale times the largest value."""
    amax = reduce("max", abs(cast(x, DataType.Float)), range(x.rank))
    return factor_to(NVFP4_MAX, amax)


def factor_to(most: float, amax: Tensor) -> Tensor:
    """The finite factor `most / amax`, or 1 if `amax` is 0 or not finite."""
    return minimum(exact_div(most, _usable(amax, most)), largest(DataType.Float))


def power_of_two_to(most: float, amax: Tensor) -> Tensor:
    """`factor_to`, rounded down to a power of two.

    Subtracting the bits of two floats subtracts their exponents, less one if the mantissas borrow.
    """
    bits = bitcast(maximum(_usable(amax, most), most * 2.0**-127), DataType.Int32)
    difference = int(numpy.float32(most).view(numpy.int32)) - bits + (127 << 23)
    return bitcast(difference & (0xFF << 23), DataType.Float)


def _usable(amax: Tensor, otherwise: float) -> Tensor:
    """`amax` if it is positive and finite, and `otherwise` if not.

    It is written as two selects. `&&`, or a choice between two quotients, would compile to a branch, and the kernel
    would then repeat the work for each element.
    """
    positive = where(amax > 0, amax, otherwise)
    return where(isfinite(positive), positive, otherwise)


def finite_or_zero(x: Tensor) -> Tensor:
    return where(isfinite(x), x, 0)


def nan_unless_finite(x: Tensor, witness: Tensor) -> Tensor:
    """`x` where `witness` is finite, and NaN elsewhere. This is one FMA, since inf or NaN times zero is NaN."""
    return x + witness * 0


def saturate(x: Tensor, dtype: DataType) -> Tensor:
    """Casts to FP8, with values out of range clamped to the largest finite one."""
    if dtype is not DataType.Float8_e4m3fn:  # Only that cast saturates by itself.
        x = clamp(x, -largest(dtype), largest(dtype))
    return cast(x, dtype)


def dequantize(values: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """The values times their scales, in Float. Scales beyond the last block are ignored."""
    return cast(values, DataType.Float) * expand_scales(cast(scales, DataType.Float), block, values.shape)


def expand_scales(scales: Tensor, block: Sequence[int], shape: Shape) -> Tensor:
    """Repeats each scale over its block, which gives one scale for each element of a tensor of `shape`."""
    whole = tuple(count * side for count, side in zip(scales.shape, block, strict=True))
    return _cropped(reshape(broadcast(scales, _blocked_shape(whole, block), _blocked_dims(block)[0]), whole), shape)


def _times_reciprocal(elements: Tensor, scales: Tensor) -> Tensor:
    return elements * exact_div(1, scales)


def _encoded(parts: Sequence[Tensor], target: Format) -> Tensor:
    if isinstance(target, E2M1):
        return bitwise.e2m1_pairs(parts, ties_to_even=target.ties_to_even)
    (x,) = parts
    return saturate(x, target)


def _blocked_shape(shape: Shape, block: Sequence[int]) -> list[Scalar]:
    """`shape` with each dim split into a count of blocks and a block size. A block size of 1 gets no dim."""
    pairs = zip(shape, block, strict=True)
    return [each for extent, side in pairs for each in ((extent // side, as_index(side)) if side > 1 else (extent,))]


def _blocked_dims(block: Sequence[int]) -> tuple[list[int], list[int]]:
    """The dims of a `_blocked_shape` that count blocks, and the dims that lie inside a block."""
    counted = [dim + sum(side > 1 for side in block[:dim]) for dim in range(len(block))]
    return counted, [dim + 1 for dim, side in zip(counted, block, strict=True) if side > 1]


def _cropped(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else narrow(x, [ZERO] * x.rank, shape)
