"""Ops that make a tensor from scalars."""

from __future__ import annotations

from fusion.frontend.builder.arguments import Sizes, ValLike, as_scalar, as_size, as_sizes, as_val
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import as_dtype
from fusion.frontend.builder.ops.broadcasting import require_size
from fusion.frontend.builder.ops.promotion import as_element, convert
from fusion.frontend.builder.recording import recorded, require
from fusion.ir import DataType, Kind, Scalar, arithmetic, primitives
from fusion.ir.arithmetic import apply
from fusion.ir.scalar import constant


@recorded
def full(shape: Sizes, fill_value: ValLike, dtype: DataType) -> TensorView:
    extents, dtype = as_sizes(shape, "shape"), as_dtype(dtype)
    for dim, extent in enumerate(extents):
        require_size(extent, f"dim {dim}")
    return TensorView(primitives.full(extents, as_element(as_scalar(fill_value, "fill_value"), dtype)), dtype)


@recorded
def iota(
    length: Val | int, start: ValLike | None = None, step: ValLike | None = None, dtype: DataType = DataType.Int
) -> TensorView:
    """`start + i * step` for each `i` in `range(length)`. The defaults are 0 and 1."""
    count, dtype = as_size(as_val(length, "length"), "length"), as_dtype(dtype)
    if dtype is DataType.Bool:
        raise RuntimeError("dtype must be an integer or a float, but is Bool")
    require_size(count, "the result")
    values = convert(TensorView(primitives.iota(count)), dtype.compute_type)._value
    if step is not None:
        factor = _coefficient(step, "step", dtype)
        require(apply("ne", factor, constant(0, factor.dtype)), "step cannot be 0")
        values = values * factor
    if start is not None:
        values = values + _coefficient(start, "start", dtype)
    return convert(TensorView(values), dtype)


def _coefficient(value: ValLike, name: str, dtype: DataType) -> Scalar:
    scalar = as_scalar(value, name)
    if scalar.dtype.kind is not dtype.kind:
        raise RuntimeError(f"{name} must be of the same kind as {dtype.name}, but is {scalar.dtype.name}")
    scalar = arithmetic.cast(scalar, scalar.dtype.compute_type)
    if dtype.kind is Kind.FLOAT:
        require(apply("isfinite", scalar), f"{name} must be finite, but is {{0}}", scalar)
    return scalar
