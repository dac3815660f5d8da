"""Linear layers, dense or grouped, and biases."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fusion.ir import DataType, Scalar, Tensor
from fusion.ir.functions import reduce_sum
from fusion.ir.primitives import cast
from fusion.ir.reshaping import transposed
from fusion.ir.tensor import ExternMatmul, Pointwise
from fusion.nn.matmuls import Operand, matmul_by_k, matmul_by_m
from fusion.nn.op_defs.common import FLOAT, by_row, expect_features, fp32
from fusion.nn.schemes import Encoded
from fusion.nn.splits import Splits, add_up_to
from fusion.nn.tape import GRADIENT, INPUT, MAIN_GRADS, WEIGHT, Backward, OpContext, Value


class Linear(NamedTuple):
    """`x @ weight.T`. With `groups`, it takes `splits`, and may add a `bias` for each group, scaled by `probs`."""

    name: str
    in_features: int
    out_features: int
    groups: int = 0
    delays_wgrad: bool = False
    """True if the weight's gradient waits for `backward_dw`."""

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        expect_features(self.name, x.dense, self.in_features)
        dtype = ctx.dtype(ctx["weight"].dense.dtype)
        splits = self._splits(ctx, x.dense.shape[0]) if self.groups else None
        x_operand, weight = _Operand(ctx, INPUT, x, dtype, splits), _Operand(ctx, WEIGHT, ctx["weight"], dtype, None)
        x_operand.save()
        weight.save()
        y = _matmul(x_operand.rowwise, weight.rowwise, splits)
        if splits and "bias" in ctx:
            if (size := ctx["bias"].dense.shape[1].value) != self.out_features:
                raise ValueError(f"{self.name} has weights for {self.out_features} features, but biases for {size}")
            bias = splits.expand_to_rows(fp32(ctx["bias"].dense, dtype))
            probs = by_row(fp32(ctx["probs"].dense, dtype), y) if "probs" in ctx else None
            y = y + (bias if probs is None else bias * probs)

        def backward(gradient: Value) -> Value:
            dy = _Operand(ctx, GRADIENT, gradient, dtype, splits)
            operands = dy.columnwise, x_operand.columnwise
            stays_fp32 = splits or any(f"weight.{target}" in ctx for target in MAIN_GRADS)
            dw = matmul_by_k(*operands, splits) if stays_fp32 else _matmul(*operands, None)
            kept = [each for x in operands for each in _arrays(x)] if self.delays_wgrad else None
            ctx.set_gradient("weight", dw, kept)
            if splits and "bias" in ctx:
                terms = fp32(gradient.unquantized)
                ctx.set_gradient("bias", splits.sums(terms if probs is None else terms * probs))
                if probs is not None:
                    ctx.set_gradient("probs", reduce_sum(terms * bias, 1))
            return Value(cast(_matmul(dy.rowwise, weight.columnwise, splits), dtype))

        return Value(cast(y, dtype)), backward

    def _splits(self, ctx: OpContext, rows: Scalar) -> Splits:
        """The groups of the input's rows. It also has the forward pass check the split sizes."""
        sizes = ctx["splits"].dense
        rule = f"the split sizes of {self.name} must not be negative, and must add up to its input's rows"
        ctx.tape.checks.setdefault((sizes, rows), (add_up_to(sizes, rows), rule))
        return Splits.of_sizes(sizes, rows)


class _Operand:
    """The input, weight or gradient of a linear layer, in the two forms that its three GEMMs read.

    `rowwise` is the matrix, and `columnwise` its transpose. Under a recipe, each is quantised along its own rows.
    """

    def __init__(self, ctx: OpContext, role: str, x: Value, dtype: DataType, splits: Splits | None) -> None:
        self._ctx, self._role, self._dense = ctx, role, x.to(dtype)
        self._source, self._is_recomputed = cast(x.unquantized, dtype), x.is_recomputed
        self.rowwise: Operand = self._dense
        self.columnwise: Operand = transposed(self._dense)
        if (encoder := ctx.encoder(role, Value(self._source, interleave_size=x.interleave_size), splits)) is not None:
            self.rowwise, self.columnwise = encoder.rowwise(), encoder.columnwise()
            if x.rowwise is not None and x.rowwise.scheme.can_multiply(self.rowwise.scheme):
                self.rowwise = x.rowwise
            if x.columnwise is not None and x.columnwise.scheme == self.columnwise.scheme and splits is None:
                self.columnwise = x.columnwise

    def save(self) -> None:
        """Saves the columnwise form for the backward pass, unless that can cheaply compute it from what is saved."""
        if not isinstance(self.columnwise, Encoded):
            if self._role != WEIGHT and not self._is_recomputed:
                self._ctx.save(self._dense)
        elif not (self.columnwise.scheme.is_blockwise and self._ctx.can_recompute(self._source)):
            self._ctx.save(self.columnwise)


def _matmul(a: Operand, b: Operand, splits: Splits | None) -> Tensor:
    """`a @ b.T`. A plain one is an `ExternMatmul`, which any device's library can run in the operands' type."""
    if splits is None and isinstance(a, Tensor) and isinstance(b, Tensor):
        return ExternMatmul((a, b), (a.shape[0], b.shape[0]), a.dtype, "linear")
    return matmul_by_m(a, b, splits)


def _arrays(x: Operand) -> list[Tensor]:
    """The stored tensors behind a columnwise operand."""
    return x.in_memory if isinstance(x, Encoded) else [x.source]


class Bias(NamedTuple):
    """Adds a bias to each row."""

    name: str

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        dtype, y = ctx.dtype(x.dense.dtype), x.dense
        bias = cast(ctx["bias"].dense, dtype)
        expect_features(self.name, y, bias.shape[0].value)
        # The bias is added to a matmul's FP32 accumulator, before that is rounded.
        if isinstance(y, ExternMatmul) and len(y.tensors) == 2 and y.dtype is dtype:
            y = replace(y, operands=(*y.operands, bias))
        else:
            is_rounded = isinstance(y, Pointwise) and y.op == "cast" and y.source.dtype is FLOAT and x.rowwise is None
            y = cast((y.source if is_rounded else fp32(y)) + fp32(bias), dtype)

        def backward(gradient: Value) -> Value:
            ctx.set_gradient("bias", reduce_sum(fp32(gradient.unquantized), 0))
            return gradient

        return Value(y), backward
