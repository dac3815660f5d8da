"""Reductions and scans."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

from fusion.frontend.dynamo.ops.one_hot import sum_of_one_hot
from fusion.frontend.dynamo.ops.table import (
    Result,
    Unsupported,
    Value,
    as_scalar,
    aten,
    axis,
    imports,
    positions_along,
    reshaped,
    rounded,
    widened,
)
from fusion.ir import DataType, Kind, Scalar, Tensor, primitives
from fusion.ir.composites import moments
from fusion.ir.functions import eq, isnan, ne, reduced_count, sqrt, unreduce, where
from fusion.ir.ops import highest
from fusion.ir.scalar import ONE

Dims: TypeAlias = Sequence[int] | int | None


def _dims(x: Tensor, dims: Dims) -> list[int]:
    """The dims to reduce, in rising order. As in torch, None and an empty list both mean all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(axis(dim, x.rank) for dim in listed) if x.rank else []


def _reduce(name: str, x: Tensor, dims: list[int]) -> Tensor:
    if not dims:
        return x
    shortcut = sum_of_one_hot(x, dims) if name == "sum" else None
    return primitives.reduce(name, x, dims) if shortcut is None else shortcut


def _finish(out: Result, x: Tensor) -> Tensor:
    """Gives a reduction's value the shape and the type of the result."""
    return rounded(reshaped(x, out.shape), out.dtype)


def _in_type(x: Tensor, dtype: DataType) -> Tensor:
    """Converts `x` to the reduction's `dtype`, and widens it for the arithmetic."""
    return widened(rounded(x, dtype) if not dtype.is_narrow else primitives.cast(x, dtype))


def _plain(name: str, out: Result, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Tensor:
    return _finish(out, _reduce(name, _in_type(x, out.dtype), _dims(x, dims)))


for _op, _name in ((aten.sum, "sum"), (aten.prod, "prod"), (aten.amax, "max"), (aten.amin, "min")):
    imports(_op)(functools.partial(_plain, _name))


def _truth(name: str, out: Result, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    """`any` and `all`. Unlike for other reductions, an empty list of dims means that none is reduced."""
    return _finish(out, _reduce(name, primitives.cast(x, DataType.Bool), [] if dims in ([], ()) else _dims(x, dims)))


imports(aten.any)(functools.partial(_truth, "max"))
imports(aten.all)(functools.partial(_truth, "min"))


def _mean(x: Tensor, dims: list[int]) -> Tensor:
    """Unlike `functions.mean`, this sees a one-hot mask, and takes a 0-d tensor."""
    return _reduce("sum", x, dims) / reduced_count(x, dims)


@imports(aten.mean)
def mean(out: Result, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Tensor:
    return _finish(out, _mean(_in_type(x, out.dtype), _dims(x, dims)))


def _variance_and_mean(x: Tensor, dims: Dims, correction: Value | None) -> tuple[Tensor, Tensor]:
    found = moments(x, _dims(x, dims))
    return found.variance(as_scalar(1 if correction is None else correction, DataType.Double)), found.mean


def _for_squares(out: Result, x: Tensor) -> Tensor:
    """`x` in the type that eager sums its squares in. On a CPU that is FP64, where they cannot overflow or vanish."""
    return primitives.cast(x, DataType.Double) if out.follows_cpu_eager else widened(x)


@imports(aten.var_mean)
def variance_and_mean(
    outs: Sequence[Result], x: Tensor, dims: Dims = None, *, correction: Value | None = None, **_: bool
) -> list[Tensor]:
    """The norm layers decompose to this op, so it sums in FP32 on every device, as they do."""
    return list(map(_finish, outs, _variance_and_mean(widened(x), dims, correction)))


@imports(aten.var)
def variance(out: Result, x: Tensor, dims: Dims = None, *, correction: Value | None = None, **_: bool) -> Tensor:
    return _finish(out, _variance_and_mean(_for_squares(out, x), dims, correction)[0])


@imports(aten.std_mean)
def deviation_and_mean(
    outs: Sequence[Result], x: Tensor, dims: Dims = None, *, correction: Value | None = None, **_: bool
) -> list[Tensor]:
    squared, centre = _variance_and_mean(_for_squares(outs[0], x), dims, correction)
    return list(map(_finish, outs, (sqrt(squared), centre)))


@imports(aten.std)
def deviation(out: Result, x: Tensor, dims: Dims = None, *, correction: Value | None = None, **_: bool) -> Tensor:
    return deviation_and_mean([out], x, dims, correction=correction)[0]


@imports(aten.linalg_vector_norm)
def vector_norm(
    out: Result, x: Tensor, order: Scalar | float = 2, dims: Dims = None, keepdim: bool = False, dtype: object = None
) -> Tensor:
    x, dims = _in_type(x, out.dtype), _dims(x, dims)
    if isinstance(order, Scalar):
        raise Unsupported("its order changes from call to call")
    if math.isinf(order):
        return _finish(out, _reduce("max" if order > 0 else "min", abs(x), dims))
    if order == 0:
        return _finish(out, _reduce("sum", primitives.cast(ne(x, 0), x.dtype), dims))
    if reduced_count(x, dims) is ONE:  # As in eager, no power is taken, so none can overflow.
        return _finish(out, abs(x))
    powers = (x if order == 2 else abs(x)) ** order
    return _finish(out, _reduce("sum", powers, dims) ** (1 / order))


def _reaches(x: Tensor, extreme: Tensor) -> Tensor:
    """Whether each element is the maximum or minimum `extreme`. A NaN always is."""
    is_equal = eq(x, extreme)
    return is_equal | isnan(x) if x.dtype.kind is Kind.FLOAT else is_equal


def _extreme_and_position(name: str, x: Tensor, dim: int | None) -> tuple[Tensor, Tensor]:
    """The maximum or the minimum, and the first index at which it occurs."""
    x, dim = (reshaped(x, [x.numel]), 0) if dim is None or not x.rank else (x, axis(dim, x.rank))
    x = widened(x)
    extreme = _reduce(name, x, [dim])
    is_extreme = _reaches(x, unreduce(extreme, x.shape, dim))
    return extreme, _reduce("min", where(is_extreme, positions_along(x.shape, dim), highest(DataType.Int).real), [dim])


def _position(name: str, out: Result, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _finish(out, _extreme_and_position(name, x, dim)[1])


def _extreme(
    name: str, out: Result | Sequence[Result], x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor | list[Tensor]:
    """`max` and `min`: of all elements, or along a dim and with the index."""
    if isinstance(out, Result):
        return _plain(name, out, x)
    return list(map(_finish, out, _extreme_and_position(name, x, dim)))


for _name in ("max", "min"):
    imports(getattr(aten, _name))(functools.partial(_extreme, _name))
    imports(getattr(aten, f"arg{_name}"))(functools.partial(_position, _name))


def _scan(name: str, out: Result, x: Tensor, dim: int, dtype: object = None) -> Tensor:
    x = _in_type(x, out.dtype)
    return rounded(primitives.scan(name, x, axis(dim, x.rank)) if x.rank else x, out.dtype)


imports(aten.cumsum)(functools.partial(_scan, "sum"))
imports(aten.cumprod)(functools.partial(_scan, "prod"))
imports(aten.logcumsumexp, aten._logcumsumexp)(functools.partial(_scan, "logsumexp"))


def _running_extreme(name: str, outs: Sequence[Result], x: Tensor, dim: int) -> list[Tensor]:
    """`cummax` and `cummin`. Of several equal extremes, the index is that of the last."""
    x, dim = widened(x if x.rank else reshaped(x, [1])), axis(dim, x.rank)
    extreme = primitives.scan(name, x, dim)
    position = primitives.scan("max", where(_reaches(x, extreme), positions_along(x.shape, dim), 0), dim)
    return list(map(_finish, outs, (extreme, position)))


imports(aten.cummax)(functools.partial(_running_extreme, "max"))
imports(aten.cummin)(functools.partial(_running_extreme, "min"))
