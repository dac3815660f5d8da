"""Dropout."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir import DataType
from fusion.ir.primitives import cast
from fusion.ir.scalar import constant
from fusion.ir.tensor import Random
from fusion.nn.op_defs.common import FLOAT, fp32
from fusion.nn.tape import Backward, OpContext, Value


class Dropout(NamedTuple):
    """Zeroes each element with chance `rate`, and scales up the others.

    The mask is a pure function of the 0-d tensor `key`, so the backward pass computes it again, and none is saved.
    """

    name: str
    rate: float

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype, key, zero = ctx.dtype(x.dense.dtype), ctx["key"].dense, constant(0, DataType.Int)
        ctx.save(key)
        is_kept = Random((zero, zero, key), x.dense.shape, FLOAT, normal=False) >= self.rate
        factor = cast(is_kept, FLOAT) * (1 / (1 - self.rate) if self.rate < 1 else 0.0)

        def masked(y: Value) -> Value:
            return Value(cast(fp32(y.dense, dtype) * factor, dtype))

        return masked(x), masked
