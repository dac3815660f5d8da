"""Quantisation and its inverse. Gradients pass straight through both."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir import DataType
from fusion.ir.primitives import cast
from fusion.nn.schemes import Scheme
from fusion.nn.tape import GRADIENT, INPUT, Backward, OpContext, Value


class Quantize(NamedTuple):
    """Quantises its input if `values` is set, and its gradient if `gradients` is."""

    name: str
    values: bool
    gradients: bool
    scheme: Scheme | None = None
    """A scheme for the input, in place of the recipe's. Only with one is a quantised input quantised again."""
    with_columnwise: bool = False
    """True if a fusion group that ends with this op also returns the columnwise encoding."""

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        y = _quantized(ctx, INPUT, x, self.scheme) if self.values else x
        return y, lambda gradient: _quantized(ctx, GRADIENT, gradient, None) if self.gradients else gradient


def _quantized(ctx: OpContext, role: str, x: Value, scheme: Scheme | None) -> Value:
    if (x.rowwise and scheme is None) or (encoder := ctx.encoder(role, x, None, scheme)) is None:
        return x
    rowwise = encoder.rowwise()
    return Value(cast(rowwise.decoded(x.dense.shape), x.dense.dtype), rowwise, encoder.columnwise(), x.unquantized)


class Dequantize(NamedTuple):
    """Gives the values that a quantised input stands for, in `dtype`."""

    name: str
    dtype: str

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        return Value(cast(x.unquantized, DataType[self.dtype])), lambda gradient: gradient
