"""LayerNorm, RMSNorm and L2 normalisation."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir import Tensor
from fusion.ir.composites import layer_norm, rms_norm
from fusion.ir.functions import reduce_sum, rsqrt
from fusion.ir.primitives import cast, reshape
from fusion.nn.op_defs.common import by_column, by_row, expect_features, fp32
from fusion.nn.tape import Backward, OpContext, Value


class Norm(NamedTuple):
    """LayerNorm if the op has a `bias`, and otherwise RMSNorm. With `adds_one`, it scales by `1 + weight`."""

    name: str
    shape: tuple[int, ...]
    eps: float
    adds_one: bool

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        weight, centres = ctx["weight"].dense, "bias" in ctx
        expect_features(self.name, x.dense, weight.numel.value)
        dtype = ctx.dtype(weight.dtype)

        def parameter(name: str) -> Tensor:
            ctx.save(ctx[name].dense)
            return by_column(fp32(reshape(ctx[name].dense, [weight.numel]), dtype), x.dense)

        ctx.save(x.dense)
        norm = (layer_norm if centres else rms_norm)(fp32(x.dense, dtype), [1], self.eps)
        if norm.mean is not None:
            ctx.save(norm.mean)
        ctx.save(norm.rstd)
        x_hat = norm.value
        gamma = parameter("weight") + 1 if self.adds_one else parameter("weight")
        y = x_hat * gamma + parameter("bias") if centres else x_hat * gamma

        def backward(gradient: Value) -> Value:
            dy = fp32(gradient.dense)
            ctx.set_gradient("weight", reduce_sum(dy * x_hat, 0))
            if centres:
                ctx.set_gradient("bias", reduce_sum(dy, 0))
            return Value(cast(norm.backward(dy * gamma), dtype))

        return Value(cast(y, dtype)), backward


class L2Norm(NamedTuple):
    """Divides each row by its length, and keeps the input's dtype."""

    name: str
    eps: float

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype, given = x.dense.dtype, fp32(x.dense)
        inverse_length = rsqrt(reduce_sum(given * given, 1) + self.eps)
        ctx.save(x.dense, inverse_length)
        y = given * by_row(inverse_length, given)

        def backward(gradient: Value) -> Value:
            dy = fp32(gradient.dense)
            return Value(cast((dy - y * by_row(reduce_sum(dy * y, 1), y)) * by_row(inverse_length, y), dtype))

        return Value(cast(y, dtype)), backward
