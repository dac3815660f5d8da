"""Quantisation schemes, and the IR that quantises a matrix by each.

A GEMM needs its operands in blocks along K, and contiguous along K. The forward and the backward pass sum over
different dims, so a matrix has two encodings: the rowwise one, and the columnwise one, which is stored transposed.

Casts saturate, so an inf would become an ordinary number, and a gradient scaler would miss the overflow. Every scheme
therefore encodes an inf or a NaN as NaN: in the scale of its block, or without blocks, in the element itself.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fusion.ir import DataType, Tensor
from fusion.ir.formats.bitwise import E2M1_MAX, unpack_e2m1
from fusion.ir.formats.quantization import (
    NVFP4_BLOCK,
    NVFP4_MAX,
    dequantize,
    factor_to,
    finite_or_zero,
    largest,
    nan_unless_finite,
    power_of_two_to,
    quantize,
    quantize_mx,
    quantize_nvfp4,
    saturate,
)
from fusion.ir.functions import eq, exact_div, floor, maximum, minimum, reduce_max, reduce_sum, where
from fusion.ir.generator import GENERATOR
from fusion.ir.movement import view_base
from fusion.ir.primitives import broadcast, cast, copy, iota, narrow, reshape
from fusion.ir.reshaping import pad_to_multiples, transposed
from fusion.ir.scalar import ONE, ZERO, as_index
from fusion.ir.tensor import Random, Shape, elementwise
from fusion.nn.splits import Splits

FLOAT = DataType.Float
_HADAMARD_SIGNS = 0b1101_0111_1110_1000
"""The Hadamard transform's signs. Any fixed pattern spreads an outlier over its block, and cancels in the matmul."""


class Scheme(NamedTuple):
    """How one tensor is quantised. `torch.save` pickles this class by its path and its fields by position."""

    kind: str
    """The kind of recipe: "delayed", "current", "block", "mxfp8" or "nvfp4"."""
    format: str = "Float8_e4m3fn"
    block_rows: int = 1
    block_k: int = 0
    """A scale covers `block_rows` rows of `block_k` elements. If this is 0, a whole matrix has one scale."""
    power_of_two: bool = False
    least_amax: float = 0.0
    stochastic: bool = False
    hadamard: bool = False
    """True if the columnwise encoding holds Hadamard transforms of the columns. It can only multiply another such."""

    @property
    def is_blockwise(self) -> bool:
        """True if a block's encoding depends on nothing but that block."""
        return self.kind in ("block", "mxfp8")

    def can_multiply(self, other: Scheme) -> bool:
        """True if one GEMM can read an operand in this scheme and one in the other."""
        return self.block_k == other.block_k


class Encoding(NamedTuple):
    """How a quantised tensor holds its values."""

    scheme: Scheme
    has_columnwise: bool = False
    """True if the tensor holds the columnwise encoding as well as the rowwise one."""
    is_stack: bool = False
    """True if the tensor is a matrix for each group. Otherwise all its leading dims are the rows of one matrix."""


@dataclass(frozen=True)
class Encoded:
    """A quantised matrix or stack of matrices in the IR: `values`, times block `scales`, times a `factor` a group."""

    scheme: Scheme
    values: Tensor
    scales: Tensor | None = None
    factor: Tensor | None = None
    splits: Splits | None = None
    """The groups of a single matrix: of its rows if the encoding is rowwise, and else of its columns."""

    @property
    def arrays(self) -> list[Tensor]:
        return [x for x in (self.values, self.scales, self.factor) if x is not None]

    @property
    def in_memory(self) -> list[Tensor]:
        """The stored tensors that the arrays are views of."""
        return [view_base(x) for x in self.arrays]

    @property
    def block(self) -> tuple[int, ...]:
        return *[1] * (self.values.rank - 2), self.scheme.block_rows, self.scheme.block_k

    def operand(self) -> tuple[Tensor, Tensor | None]:
        """What the tensor cores read, and any FP32 block scales left to apply. NVFP4 becomes BF16, which is exact."""
        if self.scales is None or self.scheme.kind != "nvfp4":
            return self.values, self.scales
        return cast(dequantize(unpack_e2m1(self.values, -1, FLOAT), self.scales, self.block), DataType.BFloat16), None

    def decoded(self, shape: Shape) -> Tensor:
        """The values that it stands for, in FP32 and without the padding that FP4 has."""
        values, scales = self.operand()
        x = cast(values, FLOAT) if scales is None else dequantize(values, scales, self.block)
        x = x if self.factor is None else x * for_elements(self.factor, x.shape, self.splits)
        return narrow(x, [ZERO] * x.rank, shape)


class Encoder:
    """Builds the rowwise and the columnwise encoding of `x`.

    `multiplier` is each group's scale, if that does not come from `x`, as under delayed scaling. `interleave_size` is
    that of the `Value` being quantised.
    """

    def __init__(
        self,
        scheme: Scheme,
        x: Tensor,
        splits: Splits | None = None,
        multiplier: Tensor | None = None,
        interleave_size: int = 0,
    ) -> None:
        self._scheme, self._x, self._splits, self._interleave_size = scheme, x, splits, interleave_size
        self._multiplier = multiplier

    def rowwise(self) -> Encoded:
        return self._encode(self._x, self._splits, columnwise=False)

    def columnwise(self) -> Encoded:
        """The encoding of `x.T`. Groups are padded first, so that no block holds rows of two groups."""
        x, splits = self._x, self._splits
        return self._encode(*((splits.pad_groups(x), splits.aligned) if splits else (x, None)), columnwise=True)

    def _encode(self, x: Tensor, splits: Splits | None, *, columnwise: bool) -> Encoded:
        scheme, target = self._scheme, DataType[self._scheme.format]
        block = *[1] * (x.rank - 2), *(scheme.block_rows, scheme.block_k)[:: -1 if columnwise else 1]
        interleave_size, multiplier = 0 if columnwise else self._interleave_size, None
        if scheme.kind == "nvfp4":
            return self._encode_nvfp4(x, splits, columnwise=columnwise)
        if scheme.kind == "mxfp8":
            values, exponents = quantize_mx(x, block, target, interleave_size, saturates_inf=False)
            scales = cast(exponents, FLOAT)  # The GEMM would need another kernel to widen them.
        elif scheme.kind == "block":
            values, multipliers = quantize(x, block, target, self._block_multiplier, operator.mul, interleave_size)
            scales = exact_div(1, multipliers)
        else:
            multiplier = (
                self._multiplier_for(_finite_amax(self._x, self._splits))
                if self._multiplier is None
                else self._multiplier
            )
            values = saturate(_scaled(cast(x, FLOAT), multiplier, splits), target)
            return Encoded(scheme, _stored(values, columnwise), None, _stored(exact_div(1, multiplier)), splits)
        # TMA can load a k-tile's scales if they are MN-major. Columnwise scales already are.
        if columnwise:
            scales = transposed(copy(scales, range(scales.rank)))
        elif x.rank == 2 and scheme.block_rows == 1:
            scales = transposed(_stored(scales, columnwise=True))
        else:
            scales = copy(scales, range(scales.rank))
        return Encoded(scheme, _stored(values, columnwise), scales, None, splits)

    def _block_multiplier(self, amax: Tensor) -> Tensor:
        return nan_unless_finite(self._multiplier_for(amax), amax)

    def _multiplier_for(self, amax: Tensor) -> Tensor:
        """The multiplier that takes `amax` to the format's largest value."""
        scheme = self._scheme
        floored = maximum(amax, scheme.least_amax) if scheme.least_amax else amax
        return (power_of_two_to if scheme.power_of_two else factor_to)(largest(DataType[scheme.format]), floored)

    def _encode_nvfp4(self, x: Tensor, splits: Splits | None, *, columnwise: bool) -> Encoded:
        scheme, leading = self._scheme, [1] * (x.rank - 2)
        x = pad_to_multiples(cast(x, FLOAT), [*leading, *(1, NVFP4_BLOCK)[:: -1 if columnwise else 1]])
        x = _hadamard(x) if columnwise and scheme.hadamard else x
        multiplier = factor_to(NVFP4_MAX, _finite_amax(x, splits)) if self._multiplier is None else self._multiplier
        x = _scaled(x, multiplier, splits)
        rounded: Callable[[Tensor], Tensor] = _round_stochastically if scheme.stochastic else lambda x: x
        block = *leading, scheme.block_rows, scheme.block_k
        values, scales = quantize_nvfp4(transposed(x) if columnwise else x, block, None, rounded)
        return Encoded(scheme, _stored(values), _stored(scales), _stored(exact_div(1, multiplier)), splits)


def amax(x: Tensor, splits: Splits | None) -> Tensor:
    """The largest magnitude in each group. Rows are reduced first, which the kernel that computes them can do."""
    by_row = reduce_max(abs(cast(x, FLOAT)), -1)
    if splits is not None:
        return maximum(splits.reduce_groups("max", by_row), 0)
    return maximum(reduce_max(by_row if x.rank == 3 else reshape(by_row, (ONE, *by_row.shape)), 1), 0)


def _finite_amax(x: Tensor, splits: Splits | None) -> Tensor:
    """The largest finite magnitude in each group, so that one inf or NaN costs the other elements no accuracy."""
    return amax(finite_or_zero(cast(x, FLOAT)), splits)


def _scaled(x: Tensor, multiplier: Tensor, splits: Splits | None) -> Tensor:
    """`x` times the multiplier of each element's group, and NaN where `x` is not finite."""
    return nan_unless_finite(x * for_elements(multiplier, x.shape, splits), x)


def for_elements(x: Tensor, shape: Shape, splits: Splits | None) -> Tensor:
    """Broadcasts one value for each group, or one for all, to the elements of a matrix or of a stack."""
    return broadcast(x if splits is None or x.shape[0] is ONE else splits.expand_to_rows(x), shape, [0])


def _stored(x: Tensor, columnwise: bool = False) -> Tensor:
    """`x` or its transpose, stored once, so that the same memory serves the forward GEMM and the backward pass."""
    return copy(transposed(x) if columnwise else x, range(x.rank), boundary=True)


def _round_stochastically(x: Tensor) -> Tensor:
    """Rounds to one of the two nearest E2M1 values, at random, such that the mean is `x`."""
    size = minimum(abs(x), E2M1_MAX)
    spacing = elementwise("exp2", cast(size >= 2, FLOAT) + cast(size >= 4, FLOAT) - 1)
    noise = Random(GENERATOR, x.shape, FLOAT, normal=False, draw=0)
    return floor(exact_div(size, spacing) + noise) * spacing * elementwise("sign", x)


def _hadamard(x: Tensor) -> Tensor:
    """Multiplies each block of 16 rows by one orthogonal matrix: a Hadamard matrix with `_HADAMARD_SIGNS`."""
    side = as_index(NVFP4_BLOCK)
    shape = x.shape[0] // side, side, side, x.shape[1]
    new, old = (broadcast(iota(side), shape, [dim]) for dim in (1, 2))
    flips: Tensor = elementwise("bitwise_right_shift", _HADAMARD_SIGNS, old)
    for bit in range(NVFP4_BLOCK.bit_length() - 1):
        flips ^= (new & old) >> bit
    terms = broadcast(reshape(x, (*shape[:2], shape[3])), shape, (0, 2, 3))
    signed = where(eq(flips & 1, 0), terms, -terms)
    return reshape(reduce_sum(signed, 2) * (1 / math.sqrt(NVFP4_BLOCK)), x.shape)
