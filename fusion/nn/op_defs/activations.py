"""Activations, plain and gated."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir import DataType, Tensor
from fusion.ir.functions import clamp, minimum, reduce_sum, sigmoid, where
from fusion.ir.primitives import cast, reshape
from fusion.ir.reshaping import deinterleave, interleave
from fusion.ir.scalar import as_index
from fusion.ir.scaled_mm import BLOCK
from fusion.nn.op_defs.common import by_row, fp32
from fusion.nn.op_defs.functions import FUNCTIONS
from fusion.nn.schemes import Encoder, Scheme
from fusion.nn.tape import GRADIENT, Backward, OpContext, Value


class Activation(NamedTuple):
    """`probs * function(x)`, for one of the `FUNCTIONS`. The factors `probs`, one for each row, are optional."""

    name: str
    function: str
    saves_fp8: bool = False
    """True if the backward pass reads the input from an FP8 copy."""
    is_recomputed: bool = False
    """True if a linear layer that follows should not save the result."""

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype, function = ctx.dtype(x.dense.dtype), FUNCTIONS[self.function]
        given = fp32(x.dense, dtype)
        saved = _save_inputs(ctx, x.dense, given, self.saves_fp8)

        def backward(gradient: Value) -> Value:
            dy = fp32(gradient.dense)
            if "probs" in ctx:
                ctx.set_gradient("probs", cast(_row_sums(dy * function.value(saved), _gradient_block(ctx)), dtype))
            return Value(cast(_weighted(ctx, dy, dtype) * function.derivative(saved), dtype))

        y = cast(_weighted(ctx, function.value(given), dtype), dtype)
        return Value(y, is_recomputed=self.is_recomputed), backward


class Glu(NamedTuple):
    """`function(gate) * linear`, for one of the `FUNCTIONS`. The gate is the first half of the features."""

    name: str
    function: str
    saves_fp8: bool = False

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype, function = ctx.dtype(x.dense.dtype), FUNCTIONS[self.function]
        block, given = _gate_block(self.name, x.dense, None), fp32(x.dense, dtype)
        saved = _save_inputs(ctx, x.dense, given, self.saves_fp8)

        def backward(gradient: Value) -> Value:
            (gate, linear), dy = deinterleave(saved, block), fp32(gradient.dense)
            return _interleaved(dy * linear * function.derivative(gate), dy * function.value(gate), block, dtype)

        gate, linear = deinterleave(given, block)
        return Value(cast(function.value(gate) * linear, dtype)), backward


class SwiGlu(NamedTuple):
    """`probs * gate * sigmoid(alpha * gate) * (linear + offset)`, where `probs` and a clamp to `limit` are optional.

    Blocks of `interleave_size` gate features and linear features alternate. If that is None, each takes one half.
    """

    name: str
    interleave_size: int | None
    saves_fp8: bool = False
    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0
    is_recomputed: bool = False

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype, block = ctx.dtype(x.dense.dtype), _gate_block(self.name, x.dense, self.interleave_size)
        given = fp32(x.dense, dtype)
        saved = _save_inputs(ctx, x.dense, given, self.saves_fp8)

        def backward(gradient: Value) -> Value:
            raw_gate, raw_linear = deinterleave(saved, block)
            (gate, s, linear), dy = self._factors(raw_gate, raw_linear), fp32(gradient.dense)
            if "probs" in ctx:
                ctx.set_gradient("probs", cast(_row_sums(dy * gate * s * linear, _block_columns(ctx, block)), dtype))
            d_gate = _weighted(ctx, dy, dtype) * s * linear * (gate * (1 - s) * self.alpha + 1)
            d_linear = _weighted(ctx, dy, dtype) * s * gate
            if self.limit is not None:
                d_gate = where(raw_gate <= self.limit, d_gate, 0)
                d_linear = where(abs(raw_linear) <= self.limit, d_linear, 0)
            return _interleaved(d_gate, d_linear, block, dtype)

        gate, s, linear = self._factors(*deinterleave(given, block))
        return Value(cast(_weighted(ctx, gate * s * linear, dtype), dtype), is_recomputed=self.is_recomputed), backward

    def _factors(self, gate: Tensor, linear: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The three factors of the result: the clamped gate, its sigmoid, and the clamped and offset linear half."""
        if self.limit is not None:
            gate, linear = minimum(gate, self.limit), clamp(linear, -self.limit, self.limit)
        return gate, sigmoid(gate * self.alpha), linear + self.offset if self.offset else linear


def _gate_block(name: str, x: Tensor, interleave_size: int | None) -> int:
    """The number of gate features, and then of linear features, that lie side by side."""
    features = x.shape[1].value
    block: int = interleave_size or max(features // 2, 1)
    if features % (2 * block):
        rule = f"a multiple of twice its glu_interleave_size, {2 * block}" if interleave_size else "even"
        raise ValueError(f"{name} got {features} features, but their number must be {rule}")
    return block


def _interleaved(d_gate: Tensor, d_linear: Tensor, block: int, dtype: DataType) -> Value:
    return Value(interleave([cast(d_gate, dtype), cast(d_linear, dtype)], block), interleave_size=block)


def _weighted(ctx: OpContext, x: Tensor, dtype: DataType) -> Tensor:
    return x * by_row(fp32(ctx["probs"].dense, dtype), x) if "probs" in ctx else x


def _save_inputs(ctx: OpContext, x: Tensor, given: Tensor, in_fp8: bool) -> Tensor:
    """Saves `x` or an FP8 copy, and any `probs`. Returns what the backward pass uses for `given`, the FP32 `x`."""
    encoded = Encoder(Scheme("current"), given).rowwise() if in_fp8 else None
    ctx.save(encoded or x)
    if "probs" in ctx:
        ctx.save(ctx["probs"].dense)
    return encoded.decoded(x.shape) if encoded else given


def _gradient_block(ctx: OpContext) -> int:
    """The number of columns in one quantised block of a gradient."""
    scheme = ctx.scheme(GRADIENT)
    return scheme.block_k if scheme and scheme.is_blockwise else BLOCK


def _block_columns(ctx: OpContext, interleave_size: int) -> int:
    """The number of columns of a gated result's gradient that go into one quantised block of the input's gradient."""
    block_k = _gradient_block(ctx)
    return block_k // 2 if block_k % (2 * interleave_size) == 0 else block_k


def _row_sums(x: Tensor, block: int) -> Tensor:
    """Sums each row, first over each `block` columns, which the epilogue of the GEMM that computes `x` can do."""
    rows, columns = x.shape
    if columns.value % block == 0:
        x = reduce_sum(reshape(x, (rows, columns // block, as_index(block))), 2)
    return reduce_sum(x, 1)
