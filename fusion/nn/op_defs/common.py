"""Helpers for the formulas of op definitions."""

from __future__ import annotations

from fusion.ir import DataType, Tensor
from fusion.ir.primitives import broadcast, cast

FLOAT = DataType.Float


def fp32(x: Tensor, dtype: DataType | None = None) -> Tensor:
    """`x` in FP32, after it has been rounded to `dtype`, if one is given."""
    return cast(cast(x, dtype or x.dtype), FLOAT)


def by_row(x: Tensor, like: Tensor) -> Tensor:
    """Broadcasts a vector with an entry for each row to the shape of `like`."""
    return broadcast(x, like.shape, [0])


def by_column(x: Tensor, like: Tensor) -> Tensor:
    """Broadcasts a vector with an entry for each column to the shape of `like`."""
    return broadcast(x, like.shape, [1])


def expect_features(name: str, x: Tensor, count: int) -> None:
    if (given := x.shape[1].value) != count:
        raise ValueError(f"{name} takes {count} features, but its input has {given}")
