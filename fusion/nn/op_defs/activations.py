"""GELU and the gated activations."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir import Tensor
from fusion.ir.composites import gelu_tanh, gelu_tanh_derivative
from fusion.ir.functions import clamp, minimum, reduce_sum, sigmoid, where
from fusion.ir.primitives import cast, reshape
from fusion.ir.reshaping import deinterleave, interleave
from fusion.ir.scalar import as_index
from fusion.ir.scaled_mm import BLOCK
from fusion.nn.op_defs.common import by_row, fp32
from fusion.nn.schemes import Encoder, Scheme
from fusion.nn.tape import GRADIENT, Backward, OpContext, Value


class Gelu(NamedTuple):
    """GELU in its `tanh` approximation. With `saves_fp8`, the backward pass reads the input from an FP8 copy."""

    name: str
    saves_fp8: bool

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype = ctx.dtype(x.dense.dtype)

        given = fp32(x.dense, dtype)
        saved = _save_input(ctx, x.dense, given, self.saves_fp8)

        def backward(gradient: Value) -> Value:
            return Value(cast(fp32(gradient.dense) * gelu_tanh_derivative(saved), dtype))

        return Value(cast(gelu_tanh(given), dtype)), backward


class Glu(NamedTuple):
    """A gated activation: `probs * gate * sigmoid(alpha * gate) * (linear + offset)`, where `probs` is optional.

    Blocks of `interleave_size` gate features and linear features alternate. If that is None, each takes one half.
    """

    name: str
    interleave_size: int | None
    saves_fp8: bool = False
    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype, features = ctx.dtype(x.dense.dtype), x.dense.shape[1].value
        block = self.interleave_size or max(features // 2, 1)
        if features % (2 * block):
            rule = f"a multiple of twice its glu_interleave_size, {2 * block}" if self.interleave_size else "even"
            raise ValueError(f"{self.name} got {features} features, but their number must be {rule}")
        given = fp32(x.dense, dtype)
        saved = _save_input(ctx, x.dense, given, self.saves_fp8)

        def weighted(y: Tensor) -> Tensor:
            return y * by_row(fp32(ctx["probs"].dense, dtype), y) if "probs" in ctx else y

        if "probs" in ctx:
            ctx.save(ctx["probs"].dense)

        def backward(gradient: Value) -> Value:
            raw_gate, raw_linear = deinterleave(saved, block)
            (gate, s, linear), dy = self._factors(raw_gate, raw_linear), fp32(gradient.dense)
            if "probs" in ctx:
                ctx.set_gradient("probs", cast(_row_sums(dy * gate * s * linear, _block_columns(ctx, block)), dtype))
            d_gate = weighted(dy) * s * linear * (gate * (1 - s) * self.alpha + 1)
            d_linear = weighted(dy) * s * gate
            if self.limit is not None:
                d_gate = where(raw_gate <= self.limit, d_gate, 0)
                d_linear = where(abs(raw_linear) <= self.limit, d_linear, 0)
            return Value(interleave([cast(d_gate, dtype), cast(d_linear, dtype)], block), interleave_size=block)

        gate, s, linear = self._factors(*deinterleave(given, block))
        return Value(cast(weighted(gate * s * linear), dtype)), backward

    def _factors(self, gate: Tensor, linear: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The three factors of the result: the clamped gate, its sigmoid, and the clamped and offset linear half."""
        if self.limit is not None:
            gate, linear = minimum(gate, self.limit), clamp(linear, -self.limit, self.limit)
        return gate, sigmoid(gate * self.alpha), linear + self.offset if self.offset else linear


def _save_input(ctx: OpContext, x: Tensor, given: Tensor, in_fp8: bool) -> Tensor:
    """Saves the input `x`, or an FP8 copy, and returns what the backward pass uses for `given`, its FP32 value."""
    if not in_fp8:
        ctx.save(x)
        return given
    ctx.save(encoded := Encoder(Scheme("current"), given).rowwise())
    return encoded.decoded(x.shape)


def _block_columns(ctx: OpContext, interleave_size: int) -> int:
    """The number of columns of the result's gradient that go into one quantised block of the input's gradient."""
    scheme = ctx.scheme(GRADIENT)
    block_k = scheme.block_k if scheme and scheme.is_blockwise else BLOCK
    return block_k // 2 if block_k % (2 * interleave_size) == 0 else block_k


def _row_sums(x: Tensor, block: int) -> Tensor:
    """Sums each row, first over each `block` columns, which the epilogue of the GEMM that computes `x` can do."""
    rows, columns = x.shape
    if columns.value % block == 0:
        x = reduce_sum(reshape(x, (rows, columns // block, as_index(block))), 2)
    return reduce_sum(x, 1)
