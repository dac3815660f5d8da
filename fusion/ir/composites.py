"""Ops that are formulas over the primitives: moments, variance, normalisation and activations, with their derivatives.

Each is defined here once for all the layers that build IR. The tensors are Float or Double: the caller widens narrow
inputs, and rounds the results.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusion.ir import arithmetic, index
from fusion.ir.dtypes import DataType
from fusion.ir.functions import (
    eq,
    exact_div,
    mean,
    reduce_max,
    reduce_min,
    reduce_sum,
    reduced_count,
    rsqrt,
    sigmoid,
    unreduce,
    where,
)
from fusion.ir.movement import VIEWS
from fusion.ir.primitives import cast, full, reshape
from fusion.ir.scalar import FALSE, ONE, Scalar, constant
from fusion.ir.tensor import Copy, Pointwise, Tensor

_SUM_ERROR = 2**-21
"""The relative error that the last few levels of an FP32 sum can have."""
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


class Moments(NamedTuple):
    """What a variance is made of."""

    mean: Tensor
    squares: Tensor
    """The sum of the squared deviations from the mean."""
    size: Scalar
    """The number of elements that each mean is over."""

    def variance(self, correction: Scalar) -> Tensor:
        """`correction` is Bessel's. The degrees of freedom are computed in its type, which may be a float."""
        freedom = arithmetic.apply("sub", arithmetic.cast(self.size, correction.dtype), correction)
        return self.squares / arithmetic.apply("maximum", freedom, constant(0, correction.dtype))


def moments(x: Tensor, dims: Sequence[int]) -> Moments:
    """The moments over `dims`, in two passes, which avoid the cancellation in E[x²] - E[x]².

    Elements that are all equal have exactly their own value as the mean and no deviation, as with Welford's method.
    A sum divided by a count does not ensure that, and a norm would multiply its last bit by `1 / sqrt(eps)`.
    """
    if not x.rank:
        x, dims = reshape(x, [ONE]), [0]
    count, total = reduced_count(x, dims), reduce_sum(x, dims)
    centre = exact_div(total, full(total.shape, arithmetic.cast(count, x.dtype)))
    if (narrow := _widened_from(x)) is not None:
        centre = _snap_to_narrow(centre, narrow, count)
        return Moments(centre, _squared_deviations(x, centre, dims), count)
    greatest = reduce_max(x, dims)
    is_constant = eq(greatest - reduce_min(x, dims), 0)
    centre = where(is_constant, greatest, centre)
    return Moments(centre, where(is_constant, 0, _squared_deviations(x, centre, dims)), count)


def _squared_deviations(x: Tensor, centre: Tensor, dims: Sequence[int]) -> Tensor:
    deviation = x - unreduce(centre, x.shape, dims)
    return reduce_sum(deviation * deviation, dims)


def _widened_from(x: Tensor) -> DataType | None:
    """The narrow float type that `x` was cast from, if it was."""
    while isinstance(x, (*VIEWS, Copy)):
        x = x.source
    return x.source.dtype if isinstance(x, Pointwise) and x.op == "cast" and x.source.dtype.is_narrow else None


def _snap_to_narrow(centre: Tensor, narrow: DataType, count: Scalar) -> Tensor:
    """Replaces a mean that is within the sum's error of a narrow float by that float.

    Only long rows need this: equal narrow elements add up exactly while their count fits in FP32's spare bits.
    """
    exact_count = int(2**23 * torch.finfo(narrow.torch_dtype).eps)
    if (is_long := index.less(exact_count, count)) is FALSE:
        return centre
    nearest = cast(cast(centre, narrow), centre.dtype)
    is_near = abs(centre - nearest) <= abs(centre) * _SUM_ERROR
    return where(is_long, where(is_near, nearest, centre), centre)


class Normalized(NamedTuple):
    """The core of LayerNorm or RMSNorm, before the weight and the bias, with the statistics for its backward pass."""

    value: Tensor
    mean: Tensor | None
    """None for RMSNorm, which does not centre."""
    rstd: Tensor
    dims: Sequence[int]

    def backward(self, gradient: Tensor) -> Tensor:
        """The gradient of the input, given the gradient of `value`."""

        def for_each_element(statistic: Tensor) -> Tensor:
            return unreduce(statistic, gradient.shape, self.dims)

        projection = self.value * for_each_element(mean(gradient * self.value, self.dims))
        if self.mean is not None:
            projection += for_each_element(mean(gradient, self.dims))
        return (gradient - projection) * for_each_element(self.rstd)


def layer_norm(x: Tensor, dims: Sequence[int], eps: float) -> Normalized:
    centre, squares, count = moments(x, dims)
    rstd = rsqrt(squares / count + eps)
    return Normalized((x - unreduce(centre, x.shape, dims)) * unreduce(rstd, x.shape, dims), centre, rstd, dims)


def rms_norm(x: Tensor, dims: Sequence[int], eps: float) -> Normalized:
    rstd = rsqrt(mean(x * x, dims) + eps)
    return Normalized(x * unreduce(rstd, x.shape, dims), None, rstd, dims)


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU's `tanh` approximation. `(1 + tanh(y)) / 2` is written as `sigmoid(2 * y)`, which does not cancel."""
    return x * _gelu_gate(x)


def gelu_tanh_derivative(x: Tensor) -> Tensor:
    gate = _gelu_gate(x)
    return gate + gate * (1 - gate) * x * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)


def _gelu_gate(x: Tensor) -> Tensor:
    return sigmoid((x * x * _GELU_CUBIC + _GELU_LINEAR) * x)
