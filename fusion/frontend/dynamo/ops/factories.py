"""Ops that create tensors: constants and ranges."""

from __future__ import annotations

import functools

from fusion.frontend.dynamo.ops.table import Result, Value, as_operand, aten, filled, imports, positions_along, prims
from fusion.ir import DataType, Kind, Scalar, Tensor, primitives
from fusion.ir.functions import eq

EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)


def _constant(value: Value, out: Result, *_: object, **__: object) -> Tensor:
    return filled(out.shape, value, out.dtype)


imports(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)(functools.partial(_constant, 0))
imports(aten.ones, aten.ones_like, aten.new_ones)(functools.partial(_constant, 1))
imports(*EMPTY)(functools.partial(_constant, 0))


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
    steps = primitives.cast(primitives.iota(out.shape[0]), exact) * as_operand(step, exact)
    return primitives.cast(steps + as_operand(start, exact), out.dtype)


@imports(aten.eye)
def eye(out: Result, *_: object, **__: object) -> Tensor:
    return primitives.cast(eq(positions_along(out.shape, 0), positions_along(out.shape, 1)), out.dtype)
