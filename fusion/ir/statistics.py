"""The mean and the squared deviations that variances and norms are made of.

Elements that are all equal have exactly that mean and no deviation, as with Welford's method. A sum over a count does
not give that by itself, and a norm would then multiply its last bit by `1 / sqrt(eps)`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusion.ir import arithmetic, index
from fusion.ir.dtypes import DataType
from fusion.ir.formats.bitwise import exact_quotient, op
from fusion.ir.movement import VIEWS
from fusion.ir.primitives import broadcast, cast, full, reduce
from fusion.ir.scalar import FALSE, Scalar, as_index
from fusion.ir.tensor import Copy, Pointwise, Tensor

_SUM_ERROR = 2**-21
"""The relative error that the last few levels of an FP32 sum can have."""


def moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean of Float or Double elements, and the sum of their squared deviations from it.

    Two passes avoid the cancellation in E[x²] - E[x]².
    """
    count = index.product(x.shape[dim] for dim in dims)
    total = reduce("sum", x, dims)
    mean = exact_quotient(total, full(total.shape, arithmetic.cast(count, x.dtype)))
    if (narrow := _widened_from(x)) is not None:
        mean = _snapped(mean, narrow, count)
        return mean, _squares(x, mean, dims)
    greatest = reduce("max", x, dims)
    is_constant = op("eq", op("sub", greatest, reduce("min", x, dims)), 0)
    mean = op("where", is_constant, greatest, mean)
    return mean, op("where", is_constant, 0, _squares(x, mean, dims))


def _squares(x: Tensor, mean: Tensor, dims: Sequence[int]) -> Tensor:
    deviation = op("sub", x, broadcast(mean, x.shape, [dim for dim in range(x.rank) if dim not in dims]))
    return reduce("sum", op("mul", deviation, deviation), dims)


def _widened_from(x: Tensor) -> DataType | None:
    """The narrow float type that holds every element, if they were cast from one."""
    while isinstance(x, (*VIEWS, Copy)):
        x = x.source
    return x.source.dtype if isinstance(x, Pointwise) and x.op == "cast" and x.source.dtype.is_narrow else None


def _snapped(mean: Tensor, narrow: DataType, count: Scalar) -> Tensor:
    """Equal narrow elements add up exactly until their count needs the bits that FP32 has to spare.

    Past that, a mean that is within the sum's error of a narrow number is taken to be that number.
    """
    exact_count = int(2**23 * torch.finfo(narrow.torch_dtype).eps)
    if (is_long := index.less(as_index(exact_count), count)) is FALSE:
        return mean
    nearest = cast(cast(mean, narrow), mean.dtype)
    is_near = op("le", op("abs", op("sub", mean, nearest)), op("mul", op("abs", mean), _SUM_ERROR))
    return op("where", is_long, op("where", is_near, nearest, mean), mean)
