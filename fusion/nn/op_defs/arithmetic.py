"""Adding another tensor, and multiplying by a constant."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir.primitives import cast
from fusion.nn.op_defs.common import fp32
from fusion.nn.tape import Backward, OpContext, Value


class Add(NamedTuple):
    """Adds the tensor `addend`, which has the input's shape."""

    name: str
    has_addend_dtype: bool = False

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype = ctx["addend"].dense.dtype if self.has_addend_dtype else ctx.dtype(x.dense.dtype)
        if (given := ctx["addend"].dense.shape[1]) is not x.dense.shape[1]:
            raise ValueError(f"{self.name} got an input of {x.dense.shape[1]} features, and an addend of {given}")

        def backward(gradient: Value) -> Value:
            ctx.set_gradient("addend", gradient.dense)
            return gradient

        return Value(cast(fp32(x.dense, dtype) + fp32(ctx["addend"].dense, dtype), dtype)), backward


class Scale(NamedTuple):
    """Multiplies by a constant, and keeps the input's dtype."""

    name: str
    factor: float

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        def scaled(y: Value) -> Value:
            return Value(cast(fp32(y.dense) * self.factor, x.dense.dtype))

        return scaled(x), scaled
