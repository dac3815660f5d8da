"""LayerNorm and RMSNorm."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir import Tensor
from fusion.ir.functions import (
    mean,
    reduce_sum,
    rsqrt,
)
from fusion.ir.primitives import cast, reshape
from fusion.ir.statistics import moments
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
        z = fp32(x.dense, dtype)
        if centres:
            centre, squares = moments(z, [1])
            ctx.save(centre)
            z = z - by_row(centre, z)
        else:
            squares = reduce_sum(z * z, 1)
        ctx.save(rstd := rsqrt(squares / z.shape[1] + self.eps))
        x_hat = z * by_row(rstd, z)
        gamma = parameter("weight") + 1 if self.adds_one else parameter("weight")
        y = x_hat * gamma + parameter("bias") if centres else x_hat * gamma

        def backward(gradient: Value) -> Value:
            dy = fp32(gradient.dense)
            ctx.set_gradient("weight", reduce_sum(dy * x_hat, 0))
            dx_hat = dy * gamma
            projection = x_hat * by_row(mean(dx_hat * x_hat, 1), z)
            if centres:
                ctx.set_gradient("bias", reduce_sum(dy, 0))
                projection = projection + by_row(mean(dx_hat, 1), z)
            return Value(cast((dx_hat - projection) * by_row(rstd, z), dtype))

        return Value(cast(y, dtype)), backward
