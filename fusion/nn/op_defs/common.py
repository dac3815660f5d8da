"""Small pieces of the steps' formulas."""

from __future__ import annotations

import functools

from fusion.ir import DataType, Tensor
from fusion.ir.formats.bitwise import op
from fusion.ir.primitives import broadcast, cast

FLOAT = DataType.Float


def wide(x: Tensor, dtype: DataType | None = None) -> Tensor:
    """As Float, after any rounding to `dtype`."""
    return cast(cast(x, dtype or x.dtype), FLOAT)


def times(*factors: Tensor | float) -> Tensor:
    """The first is a tensor."""
    product = functools.reduce(lambda a, b: op("mul", a, b), factors)
    assert isinstance(product, Tensor)
    return product


def by_row(x: Tensor, like: Tensor) -> Tensor:
    return broadcast(x, like.shape, [0])


def by_column(x: Tensor, like: Tensor) -> Tensor:
    return broadcast(x, like.shape, [1])


def expect_features(name: str, x: Tensor, count: int) -> None:
    if (given := x.shape[1].value) != count:
        raise ValueError(f"{name} takes {count} features, but its input has {given}")
