"""How an operand or a result is stored (plain, block-scaled or FP4), and the IR that reads and writes it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from fusion.gemm.calls import frozen
from fusion.gemm.checks import Pair, expect_dtype, expect_rows_or_columns
from fusion.gemm.graphs import Constants, Equation, contract, declare
from fusion.ir import DataType, Scalar, Tensor
from fusion.ir.formats.bitwise import unpack_e2m1, unpack_ue8m0
from fusion.ir.formats.quantization import quantize_floored
from fusion.ir.index import ceil_divide
from fusion.ir.matmuls import Groups, Scales
from fusion.ir.primitives import cast, narrow
from fusion.ir.reshaping import repeat_interleave
from fusion.ir.scalar import ZERO

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP4 = (torch.int8, torch.uint8)
GRAN_MN, GRAN_K = (1, 32, 128), (32, 128)
"""The sizes that a block of one scale may have along M or N, and along K."""
SCALES_IN_WORD = 4

Recipes: TypeAlias = tuple[Hashable, Hashable, Hashable]
"""`recipe`, `recipe_a` and `recipe_b`, not yet checked."""


def recipes(recipe: object, recipe_a: object = None, recipe_b: object = None) -> Recipes:
    return frozen(recipe), frozen(recipe_a), frozen(recipe_b)


def checked_blocks(given: Recipes, packs_b: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The block sizes `(gran_m, gran_k)` of `a` and `(gran_n, gran_k)` of `b`. `packs_b` changes the default."""
    recipe, recipe_a, recipe_b = given
    if recipe_a is None and recipe_b is None:
        default = (1, 1, 128) if packs_b else (1, 128, 128)
        gran_m, gran_n, gran_k = _checked_recipe("recipe", default if recipe is None else recipe, "gm", "gn")
        return (gran_m, gran_k), (gran_n, gran_k)
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise RuntimeError("either recipe must be given, or both recipe_a and recipe_b")
    return _checked_recipe("recipe_a", recipe_a, "gm"), _checked_recipe("recipe_b", recipe_b, "gn")


def _checked_recipe(name: str, recipe: object, *sides: str) -> tuple[int, ...]:
    choices = [*[GRAN_MN] * len(sides), GRAN_K]
    sizes = recipe if isinstance(recipe, tuple) and all(isinstance(size, int) for size in recipe) else ()
    if len(sizes) == len(choices) and all(size in allowed for size, allowed in zip(sizes, choices)):
        return sizes
    raise RuntimeError(
        f"{name} is {recipe!r}, but it must be ({', '.join(sides)}, gk), "
        f"with {' and '.join(sides)} in {GRAN_MN} and gk in {GRAN_K}"
    )


class Encoding(NamedTuple):
    """How one argument is stored: its dims, its dtype, and the dtype and block shape of any scales."""

    dims: str
    """A letter for each dim. A capital marks the dim along which a byte holds two FP4 values."""
    dtype: torch.dtype
    scales: torch.dtype | None = None
    block: tuple[int, ...] = ()
    """The size in each dim that one element of the scales covers. A packed UE8M0 word covers four blocks along K."""

    def declare(self, constants: Constants) -> Stored:
        dims = self.dims.lower()
        data = declare(dims, self.dtype, constants, [2 if letter.isupper() else 1 for letter in self.dims])
        scales = (declare(dims, self.scales, constants, self.block, scattered=True),) if self.scales else ()
        return Stored(self, (data, *scales))

    def expect_scales(self, name: str, scales: torch.Tensor, sizes: Mapping[str, int]) -> None:
        sides = list(zip(self.dims.lower(), self.block, strict=True))
        if list(scales.shape) != (shape := [-(-sizes[letter] // side) for letter, side in sides]):
            terms = (letter.upper() if side == 1 else f"ceil({letter.upper()}/{side})" for letter, side in sides)
            raise RuntimeError(f"{name} has shape {list(scales.shape)}, but it must be [{', '.join(terms)}] = {shape}")


def scaled_operand(name: str, x: Pair, dims: str, mn: str, k: str, block: Sequence[int]) -> Encoding:
    """The encoding of an FP8 or FP4 operand. `block` has the sizes along the letters `mn` and `k`.

    This checks dtypes and strides, and leaves the shapes to the caller.
    """
    data, scales = x
    expect_dtype(name, data, *FP8, *FP4)
    expect_dtype(f"sf{name}", scales, torch.float32, torch.int32)
    sides = {mn: block[0], k: block[1]} if scales.is_floating_point() else {k: block[1] * SCALES_IN_WORD}
    covered = tuple(sides.get(letter, 1) for letter in dims)
    if data.dim() == len(dims):
        expect_rows_or_columns(name, data)
        if data.dtype in FP4:
            paired = mn if data.stride(dims.index(k)) != 1 == data.stride(dims.index(mn)) else k
            dims = dims.replace(paired, paired.upper())
    return Encoding(dims, data.dtype, scales.dtype, covered)


@dataclass(frozen=True)
class Stored:
    """An argument as the inputs of a graph."""

    encoding: Encoding
    inputs: tuple[Tensor, ...]
    """The data, and then any scales."""

    def values(self) -> Tensor:
        """The data, not yet scaled. FP4 is unpacked to E4M3, which holds it exactly."""
        paired = next((dim for dim, letter in enumerate(self.encoding.dims) if letter.isupper()), None)
        return self.inputs[0] if paired is None else unpack_e2m1(self.inputs[0], paired, DataType.Float8_e4m3fn)

    def scales(self, k: str) -> tuple[Tensor, dict[str, int]]:
        """The scales in FP32, and the size that each covers along each letter."""
        dims, scales = self.encoding.dims.lower(), self.inputs[1]
        block = dict(zip(dims, self.encoding.block, strict=True))
        if scales.dtype is DataType.Float:
            return scales, block
        return unpack_ue8m0(scales, dims.index(k)), block | {k: block[k] // SCALES_IN_WORD}

    def encode(self, x: Tensor) -> dict[Tensor, Tensor]:
        """The value to write into each input, so that the argument holds the FP32 tensor `x`."""
        dtype = self.inputs[0].dtype
        parts = quantize_floored(x, self.encoding.block, dtype) if self.encoding.scales else (cast(x, dtype),)
        return dict(zip(self.inputs, parts, strict=True))


def matmul_of(equation: Equation, a: Stored, b: Stored, groups: Groups | None = None) -> Tensor:
    """The FP32 matmul of two operands, with their scales applied."""
    left, right = a.values(), b.values()
    if a.encoding.scales is None:
        return contract(equation, left, right, groups=groups)
    # If only one operand holds FP4 pairs along a dim, the two have different expressions for the same size.
    extents = dict(zip(equation.b + equation.a, right.shape + left.shape, strict=True))
    left, right = (
        narrow(x, [ZERO] * x.rank, [extents[each] for each in dims]) for x, dims in zip((left, right), equation)
    )
    return contract(equation, left, right, _common_scales(equation, a, b, extents), groups)


def _common_scales(equation: Equation, a: Stored, b: Stored, extents: Mapping[str, Scalar]) -> Scales:
    """Both operands' scales, expanded to one for each row or column and for each of the shorter blocks along K."""
    k = equation.k
    both = a.scales(k), b.scales(k)
    shortest = min(block[k] for _, block in both)
    counts = {**extents, k: _count_blocks((a, b), k, shortest, extents[k])}

    def fitted(scales: Tensor, block: Mapping[str, int]) -> Tensor:
        for dim, (letter, side) in enumerate(block.items()):
            repeats = side // shortest if letter == k else side
            if repeats > 1 or scales.shape[dim] is not counts[letter]:
                scales = repeat_interleave(scales, dim, repeats, counts[letter])
        return scales

    return Scales(fitted(*both[0]), fitted(*both[1]), shortest)


def _count_blocks(operands: Sequence[Stored], k: str, side: int, extent: Scalar) -> Scalar:
    """The number of blocks along K, as an extent of the scales if one of them has it.

    Computed as a quotient, it would make the kernel depend on what divides K, and so compile more often.
    """
    for x in operands:
        dim = x.encoding.dims.lower().index(k)
        if x.encoding.scales is torch.float32 and x.encoding.block[dim] == side:
            return x.inputs[1].shape[dim]
    return ceil_divide(extent, side)
