"""Reductions, and the statistics built from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusion.frontend.builder.arguments import as_tensor
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import as_dims, as_dtype, as_flag, as_int, is_int
from fusion.frontend.builder.ops.factories import full
from fusion.frontend.builder.ops.promotion import convert
from fusion.frontend.builder.ops.shapes import broadcast, expanded_among
from fusion.frontend.builder.recording import recorded
from fusion.ir import DataType, Kind, Tensor, primitives
from fusion.ir.composites import Moments, moments
from fusion.ir.scalar import as_index


def _reduced_dims(x: TensorView, dims: Sequence[int]) -> list[int]:
    """Checks the dims to reduce. A 0-d tensor accepts the dims of a vector, but has none to reduce."""
    reduced = as_dims(dims, x.ndim or 1)
    if not reduced:
        raise RuntimeError(f"there must be a dim to reduce, but none was given for {x}")
    return reduced if x.ndim else []


def _reduce(name: str, x: Val, dims: Sequence[int]) -> TensorView:
    x = as_tensor(x)
    value = primitives.reduce(name, x._value, dims) if dims else primitives.copy(x._value)
    return TensorView(value, x._dtype, expanded_among(x, [dim for dim in range(x.ndim) if dim not in dims]))


def _restore(result: Val, dims: Sequence[int], keepdim: bool = True) -> TensorView:
    """Puts the reduced dims back, with size 1."""
    result = as_tensor(result)
    if not (as_flag(keepdim, "keepdim") and dims):
        return result
    return broadcast(result, [dim in dims for dim in range(result.ndim + len(dims))])


def _operand_type(name: str, source: DataType, requested: DataType) -> DataType:
    accumulates = name in ("sum", "prod")
    if requested is DataType.Null:
        return DataType.Int if accumulates and source.kind is not Kind.FLOAT else source
    dtype = as_dtype(requested)
    if not accumulates:
        raise RuntimeError(f"the result keeps the type {source.name}, so dtype cannot be {dtype.name}")
    return dtype


def _reduction(name: str) -> Callable[..., TensorView]:
    def over_dims(
        x: TensorView, dims: Sequence[int], keepdim: bool = False, dtype: DataType = DataType.Null
    ) -> TensorView:
        reduced = _reduced_dims(x, dims)
        return _restore(_reduce(name, convert(x, _operand_type(name, x._dtype, dtype)), reduced), reduced, keepdim)

    def over_dim(x: TensorView, dim: int, keepdim: bool = False, dtype: DataType = DataType.Null) -> TensorView:
        return over_dims(x, [as_int(dim, "dim")], keepdim, dtype)

    def over_all(x: TensorView, dtype: DataType = DataType.Null) -> TensorView:
        return over_dims(x, range(x.ndim), dtype=dtype)

    def function(arg: TensorView, *args: Any, **kwargs: Any) -> TensorView:
        """Takes `(arg, dtype)` for all dims, `(arg, dim, keepdim, dtype)` or `(arg, dims, keepdim, dtype)`."""
        if "dim" in kwargs or (args and is_int(args[0])):
            return over_dim(as_tensor(arg), *args, **kwargs)
        if "dims" in kwargs or (args and not isinstance(args[0], DataType)):
            return over_dims(as_tensor(arg), *args, **kwargs)
        return over_all(as_tensor(arg), *args, **kwargs)

    for form in (function, over_dims, over_dim, over_all):
        form.__name__ = form.__qualname__ = name
    return recorded(function)


sum, prod, max, min = map(_reduction, ("sum", "prod", "max", "min"))


def _moments(x: TensorView, dims: Sequence[int]) -> Moments:
    return moments(convert(x, x._dtype.compute_type if x._dtype.kind is Kind.FLOAT else DataType.Double)._value, dims)


def _reduced_view(value: Tensor, x: TensorView, dims: Sequence[int]) -> TensorView:
    """The handle of `value`, which is `x` reduced over `dims`."""
    return TensorView(value, expanded=expanded_among(x, [dim for dim in range(x.ndim) if dim not in dims]))


def _variance_and_mean(
    x: TensorView, dims: Sequence[int], correction: int, keepdim: bool
) -> tuple[TensorView, TensorView]:
    if as_int(correction, "correction") < 0:
        raise RuntimeError(f"correction cannot be negative, but is {correction}")
    dims = _reduced_dims(x, dims)
    found = _moments(x, dims)
    variance, mean = (_reduced_view(each, x, dims) for each in (found.variance(as_index(correction)), found.mean))
    return _restore(variance, dims, keepdim), _restore(mean, dims, keepdim)


@recorded
def var(arg: TensorView, dims: Sequence[int], correction: int = 1, keepdim: bool = False) -> TensorView:
    """A narrow float gives Float, and an integer Double."""
    return _variance_and_mean(as_tensor(arg), dims, correction, keepdim)[0]


@recorded
def var_mean(
    arg: TensorView, dims: Sequence[int], correction: int = 1, keepdim: bool = False
) -> tuple[TensorView, TensorView]:
    if as_tensor(arg)._dtype.is_narrow:
        raise RuntimeError(f"{arg._dtype.name} is too narrow; cast to Float first")
    return _variance_and_mean(arg, dims, correction, keepdim)


@recorded
def welford(arg: TensorView, dims: Sequence[int]) -> tuple[TensorView, TensorView, TensorView]:
    """The mean, the sum of squared deviations from it, and the count."""
    if not as_tensor(arg).ndim:
        raise RuntimeError(f"the tensor must have a dim, but is {arg}")
    dims = _reduced_dims(arg, dims)
    found = _moments(arg, dims)
    mean, squares = (_reduced_view(each, arg, dims) for each in (found.mean, found.squares))
    return mean, squares, full(mean.shape(), Val(found.size), DataType.Index)
