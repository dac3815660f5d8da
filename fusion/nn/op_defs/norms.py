"""LayerNorm and RMSNorm."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir import Tensor
from fusion.ir.formats.bitwise import op
from fusion.ir.primitives import cast, reduce, reshape
from fusion.ir.statistics import moments
from fusion.nn.op_defs.common import by_column, by_row, expect_features, times, wide
from fusion.nn.tape import Backward, OpContext, Value


class Norm(NamedTuple):
    """With a `bias`, it also centres."""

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
            return by_column(wide(reshape(ctx[name].dense, [weight.numel]), dtype), x.dense)

        ctx.save(x.dense)
        z = wide(x.dense, dtype)
        if centres:
            mean, squares = moments(z, [1])
            ctx.save(mean)
            z = op("sub", z, by_row(mean, z))
        else:
            squares = reduce("sum", times(z, z), [1])
        ctx.save(inverse := op("rsqrt", op("add", op("div", squares, z.shape[1].value), self.eps)))
        normal = times(z, by_row(inverse, z))
        gamma = op("add", parameter("weight"), 1) if self.adds_one else parameter("weight")
        y = op("add", times(normal, gamma), parameter("bias")) if centres else times(normal, gamma)

        def backward(gradient: Value) -> Value:
            g = wide(gradient.dense)
            ctx.set_gradient("weight", reduce("sum", times(g, normal), [0]))
            t = times(g, gamma)
            along = times(normal, by_row(_mean(times(t, normal)), t))
            if centres:
                ctx.set_gradient("bias", reduce("sum", g, [0]))
                along = op("add", along, by_row(_mean(t), t))
            return Value(cast(times(op("sub", t, along), by_row(inverse, t)), dtype))

        return Value(cast(y, dtype)), backward


def _mean(x: Tensor) -> Tensor:
    return op("div", reduce("sum", x, [1]), x.shape[1].value)
