"""A sum with another tensor, and a product with a number."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir.formats.bitwise import op
from fusion.ir.primitives import cast
from fusion.nn.op_defs.common import times, wide
from fusion.nn.tape import Backward, OpContext, Value


class Add(NamedTuple):
    name: str

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype = ctx.dtype(x.dense.dtype)
        if (given := ctx["addend"].dense.shape[1]) is not x.dense.shape[1]:
            raise ValueError(f"{self.name} got an input of {x.dense.shape[1]} features, and an addend of {given}")

        def backward(gradient: Value) -> Value:
            ctx.set_gradient("addend", gradient.dense)
            return gradient

        return Value(cast(op("add", wide(x.dense, dtype), wide(ctx["addend"].dense, dtype)), dtype)), backward


class Scale(NamedTuple):
    name: str
    factor: float

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        def scaled(y: Value) -> Value:
            return Value(cast(times(wide(y.dense), self.factor), x.dense.dtype))

        return scaled(x), scaled
