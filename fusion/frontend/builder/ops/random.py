"""Random tensors. Without a seed and an offset, each run takes them from torch's default generator."""

from __future__ import annotations

import torch

from fusion.frontend.builder.arguments import Sizes, ValLike, as_handle, as_scalar, as_sizes, as_tensor
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import as_dtype
from fusion.frontend.builder.ops.broadcasting import require_size
from fusion.frontend.builder.recording import current, recorded
from fusion.ir import DataType, Kind, Scalar, Tensor, primitives
from fusion.ir.arithmetic import apply, cast
from fusion.ir.functions import minimum
from fusion.ir.generator import GENERATOR
from fusion.ir.ops import highest
from fusion.ir.scalar import TRUE, constant
from fusion.ir.tensor import Pointwise, Random

DOUBLE = DataType.Double


@recorded
def uniform(
    minval: ValLike,
    maxval: ValLike,
    shape: Sizes,
    *,
    rng_seed: Val | None = None,
    rng_offset: Val | None = None,
    dtype: DataType = DataType.Float,
) -> TensorView:
    """In `[minval, maxval)`, even once rounded to `dtype`."""
    low, high = cast(as_scalar(minval, "minval"), DOUBLE), cast(as_scalar(maxval, "maxval"), DOUBLE)
    wide = _as_floating(dtype).compute_type
    if apply("gt", low, high) is TRUE:
        raise RuntimeError(f"minval cannot exceed maxval, but they are {low.value} and {high.value}")
    least = _round_up(low, dtype)
    span = cast(apply("sub", high, least), wide)
    if span.is_constant and not span.value < highest(wide):
        raise RuntimeError(f"the range from {low.value} to {high.value} is not finite in {wide.name}")
    standard = _draw(shape, rng_seed, rng_offset, wide, normal=False)
    values = _scaled(standard, span, cast(least, wide))
    if values is not standard or dtype.is_narrow:
        greatest = _step(_round_up(high, dtype), dtype, "sub")
        limit = apply("where", apply("lt", greatest, least), least, greatest)
        values = minimum(values, limit)
    return TensorView(primitives.cast(values, dtype))


@recorded
def normal(
    mean: ValLike,
    std: ValLike,
    shape: Sizes,
    *,
    rng_seed: Val | None = None,
    rng_offset: Val | None = None,
    dtype: DataType = DataType.Float,
) -> TensorView:
    wide = _as_floating(dtype).compute_type
    shift, scale = cast(as_scalar(mean, "mean"), wide), cast(as_scalar(std, "std"), wide)
    standard = _draw(shape, rng_seed, rng_offset, wide, normal=True)
    return TensorView(primitives.cast(_scaled(standard, scale, shift), dtype))


@recorded
def rand_like(arg: TensorView, /) -> TensorView:
    return uniform(0.0, 1.0, as_tensor(arg).shape(), dtype=arg.dtype())


@recorded
def randn_like(arg: TensorView, /) -> TensorView:
    return normal(0.0, 1.0, as_tensor(arg).shape(), dtype=arg.dtype())


def _as_floating(dtype: DataType) -> DataType:
    if as_dtype(dtype).kind is not Kind.FLOAT:
        raise RuntimeError(f"random numbers need a floating dtype, but got {dtype.name}")
    if dtype is DataType.Float8_e8m0fnu:
        raise RuntimeError(f"random numbers need a dtype with a sign and a zero, but got {dtype.name}")
    return dtype


def _draw(shape: Sizes, seed: Val | None, offset: Val | None, dtype: DataType, *, normal: bool) -> Tensor:
    extents = tuple(as_sizes(shape, "shape"))
    for dim, extent in enumerate(extents):
        require_size(extent, f"dim {dim}")
    if seed is None and offset is None:
        return Random(GENERATOR, extents, dtype, normal, next(current().draws))
    if seed is None or offset is None:
        raise RuntimeError(
            f"rng_seed and rng_offset go together, but {'rng_offset' if seed else 'rng_seed'} is missing"
        )
    return Random((_as_integer(seed, "rng_seed"), _as_integer(offset, "rng_offset")), extents, dtype, normal)


def _as_integer(value: Val, name: str) -> Scalar:
    scalar = as_scalar(as_handle(value, name), name)
    if scalar.dtype.kind is not Kind.INTEGER:
        raise RuntimeError(f"{name} must be an integer, but is {scalar.dtype.name}")
    return cast(scalar, DataType.Int)


def _scaled(x: Tensor, scale: Scalar, shift: Scalar) -> Tensor:
    """`x * scale + shift`.

    The multiplication is not contracted into an FMA, so that every back end gives the same bits.
    """
    if scale is not constant(1, x.dtype):
        x = Pointwise((x, scale), x.shape, x.dtype, "mul", pinned=True)
    return x if shift is constant(0, x.dtype) else x + shift


def _round_up(x: Scalar, dtype: DataType) -> Scalar:
    """The least number of `dtype` that is not below `x`. Both are held as Double."""
    nearest = cast(cast(x, dtype), DOUBLE)
    return x if dtype is DOUBLE else apply("where", apply("lt", nearest, x), _step(nearest, dtype, "add"), nearest)


def _step(x: Scalar, dtype: DataType, direction: str) -> Scalar:
    """The next number of `dtype` above or below `x`, for a `direction` of `add` or `sub`.

    It is between 1/2 and 1 times `eps * |x|` away, so a step of 5/8 of that rounds to it.
    """
    info = torch.finfo(dtype.torch_dtype)
    step = apply("mul", apply("abs", x), constant(info.eps * 0.625, DOUBLE))
    subnormal = constant(info.tiny * info.eps, DOUBLE)
    step = apply("where", apply("lt", step, subnormal), subnormal, step)
    return cast(cast(apply(direction, x, step), dtype), DOUBLE)
