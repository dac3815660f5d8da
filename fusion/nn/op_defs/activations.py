"""GELU, and the gated activations."""

from __future__ import annotations

import math
from typing import NamedTuple

from fusion.ir import Tensor
from fusion.ir.formats.bitwise import alternate, interleave, op
from fusion.ir.primitives import cast, reduce, reshape
from fusion.ir.scalar import as_index
from fusion.ir.scaled_mm import BLOCK
from fusion.nn.op_defs.common import by_row, times, wide
from fusion.nn.schemes import Encoder, Scheme
from fusion.nn.tape import GRADIENT, Backward, OpContext, Value

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


class Gelu(NamedTuple):
    """The approximation by `tanh`."""

    name: str
    saves_fp8: bool

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype = ctx.dtype(x.dense.dtype)

        def gate(a: Tensor) -> Tensor:
            return op("sigmoid", times(op("add", times(a, a, 2 * _SLOPE * _CUBIC), 2 * _SLOPE), a))

        given = wide(x.dense, dtype)
        saved = _save_input(ctx, x.dense, given, self.saves_fp8)

        def backward(gradient: Value) -> Value:
            s, rate = gate(saved), op("add", times(saved, saved, 6 * _SLOPE * _CUBIC), 2 * _SLOPE)
            slope = op("add", s, times(s, op("sub", 1, s), saved, rate))
            return Value(cast(times(wide(gradient.dense), slope), dtype))

        return Value(cast(times(given, gate(given)), dtype)), backward


class Glu(NamedTuple):
    """`p · u · sigmoid(alpha · u) · v`, for a gate `u` and a value `v` that come in alternate runs. `p` is `probs`."""

    name: str
    interleave_size: int | None
    saves_fp8: bool = False
    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype, width = ctx.dtype(x.dense.dtype), x.dense.shape[1].value
        interleave_size = self.interleave_size or max(width // 2, 1)
        if width % (2 * interleave_size):
            rule = (
                f"a multiple of twice its glu_interleave_size, {2 * interleave_size}"
                if self.interleave_size
                else "even"
            )
            raise ValueError(f"{self.name} got {width} features, but their number must be {rule}")
        given = wide(x.dense, dtype)
        saved = _save_input(ctx, x.dense, given, self.saves_fp8)

        def weighted(y: Tensor) -> Tensor:
            return times(y, by_row(wide(ctx["probs"].dense, dtype), y)) if "probs" in ctx else y

        if "probs" in ctx:
            ctx.save(ctx["probs"].dense)

        def backward(gradient: Value) -> Value:
            a, b = alternate(saved, interleave_size)
            (u, s, v), g = self._terms(a, b), wide(gradient.dense)
            if "probs" in ctx:
                ctx.set_gradient(
                    "probs", cast(_row_sums(times(g, u, s, v), _block_columns(ctx, interleave_size)), dtype)
                )
            slope = op("add", times(u, op("sub", 1, s), self.alpha), 1)
            da, db = times(weighted(g), s, v, slope), times(weighted(g), s, u)
            if self.limit is not None:
                da = op("where", op("le", a, self.limit), da, 0)
                db = op("where", op("le", op("abs", b), self.limit), db, 0)
            return Value(
                interleave([cast(da, dtype), cast(db, dtype)], interleave_size), interleave_size=interleave_size
            )

        return Value(cast(weighted(times(*self._terms(*alternate(given, interleave_size)))), dtype)), backward

    def _terms(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.limit is not None:
            a, b = op("minimum", a, self.limit), op("minimum", op("maximum", b, -self.limit), self.limit)
        return a, op("sigmoid", times(a, self.alpha)), op("add", b, self.offset) if self.offset else b


def _save_input(ctx: OpContext, x: Tensor, given: Tensor, in_fp8: bool) -> Tensor:
    """What the backward pass takes for `given`, which is `x` as Float."""
    if not in_fp8:
        ctx.save(x)
        return given
    ctx.save(encoded := Encoder(Scheme("current"), given).rowwise())
    return encoded.decoded(x.shape)


def _block_columns(ctx: OpContext, interleave_size: int) -> int:
    """How many columns of the result's gradient go into one block of the input's."""
    scheme = ctx.scheme(GRADIENT)
    block_k = scheme.block_k if scheme and scheme.is_blockwise else BLOCK
    return block_k // 2 if block_k % (2 * interleave_size) == 0 else block_k


def _row_sums(x: Tensor, block: int) -> Tensor:
    """Sums each row, first over each `block` columns, which the epilogue of the GEMM that computes `x` can do."""
    rows, columns = x.shape
    if columns.value % block == 0:
        x = reduce("sum", reshape(x, (rows, columns // block, as_index(block))), [2])
    return reduce("sum", x, [1])
