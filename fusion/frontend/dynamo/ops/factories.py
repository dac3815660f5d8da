"""Tensors that are made from nothing: constants, ranges and random numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from fusion.frontend.dynamo.ops.table import (
    Result,
    Unsupported,
    Value,
    aten,
    filled,
    imports,
    op,
    positions_along,
    prims,
    rounded,
    widened,
)
from fusion.ir import DataType, Kind, Scalar, Tensor, primitives
from fusion.ir.generator import GENERATOR
from fusion.ir.tensor import Random, Shape


def _constant(value: Value, out: Result, *_: object, **__: object) -> Tensor:
    return filled(out.shape, value, out.dtype)


imports(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)(functools.partial(_constant, 0))
imports(aten.ones, aten.ones_like, aten.new_ones)(functools.partial(_constant, 1))
imports(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)(
    functools.partial(_constant, 0)
)


@imports(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)
def full(out: Result, *arguments: Value, **_: object) -> Tensor:
    return filled(out.shape, arguments[-1], out.dtype)


@imports(aten.arange)
def arange(out: Result, *bounds: Value, **_: object) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return iota(out, start=start, step=step)


@imports(prims.iota)
def iota(out: Result, *_: object, start: Value, step: Value, **__: object) -> Tensor:
    kinds = (x.dtype.kind is Kind.FLOAT if isinstance(x, Scalar) else isinstance(x, float) for x in (start, step))
    exact = DataType.Double if any(kinds) and out.dtype.kind is Kind.FLOAT else DataType.Int
    steps = op("mul", primitives.cast(primitives.iota(out.shape[0]), exact), step)
    return primitives.cast(op("add", steps, start), out.dtype)


@imports(aten.eye)
def eye(out: Result, *_: object, **__: object) -> Tensor:
    return primitives.cast(op("eq", positions_along(out.shape, 0), positions_along(out.shape, 1)), out.dtype)


def _draw(shape: Shape, dtype: DataType, generator: object, *, normal: bool = False) -> Tensor:
    """Its number among the draws is settled once it is known which others it runs with."""
    if generator is not None:
        raise Unsupported("it has a generator of its own")
    return Random(GENERATOR, shape, DataType.Double if dtype is DataType.Double else DataType.Float, normal, 0)


@imports(aten.rand, aten.rand_like)
def uniform(out: Result, *_: object, generator: object = None, **__: object) -> Tensor:
    drawn = _draw(out.shape, out.dtype, generator)
    if out.dtype.is_narrow:  # Rounding must not reach 1.
        drawn = op("minimum", drawn, 1 - torch.finfo(out.dtype.torch_dtype).eps / 2)
    return primitives.cast(drawn, out.dtype)


@imports(aten.uniform)
def uniform_between(out: Result, _: Tensor, low: float = 0.0, high: float = 1.0, generator: object = None) -> Tensor:
    """As in eager, a value that rounds to the upper bound becomes the lower."""
    drawn = primitives.cast(op("add", op("mul", _draw(out.shape, out.dtype, generator), high - low), low), out.dtype)
    return op("where", op("eq", widened(drawn), widened(filled(out.shape, high, out.dtype))), low, drawn)


@imports(aten.randn, aten.randn_like)
def normal(out: Result, *_: object, generator: object = None, **__: object) -> Tensor:
    return primitives.cast(_draw(out.shape, out.dtype, generator, normal=True), out.dtype)


@imports(aten.bernoulli)
def bernoulli(out: Result, x: Tensor, chance: Value | None = None, generator: object = None) -> Tensor:
    drawn = _draw(out.shape, out.dtype, generator)
    return primitives.cast(op("lt", drawn, filled(out.shape, x if chance is None else chance, drawn.dtype)), out.dtype)


@imports(aten.native_dropout)
def dropout(outs: Sequence[Result], x: Tensor, rate: float, train: bool | None) -> list[Tensor]:
    if train is False:
        return [x, filled(x.shape, True, DataType.Bool)]
    kept = op("lt", _draw(x.shape, DataType.Float, None), 1 - rate)
    masked = op("mul", widened(x), primitives.cast(kept, x.dtype.compute_type))
    return [rounded(op("mul", masked, 0 if rate == 1 else 1 / (1 - rate)), x.dtype), kept]
