"""Linear layers, dense or grouped, and biases."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fusion.ir import DataType, Scalar, Tensor
from fusion.ir.formats.bitwise import op
from fusion.ir.primitives import cast, reduce
from fusion.ir.scaled_mm import transposed
from fusion.ir.tensor import Call, Pointwise
from fusion.nn.matmuls import Operand, by_depth, by_rows
from fusion.nn.op_defs.common import FLOAT, by_column, by_row, expect_features, times, wide
from fusion.nn.schemes import Encoded
from fusion.nn.splits import Spans, add_up_to
from fusion.nn.tape import GRADIENT, INPUT, TARGETS, WEIGHT, Backward, Context, Value


class Product(NamedTuple):
    """With `groups`, it has `splits`, and may have a `bias` for each group, and `probs` that scale that."""

    name: str
    inputs: int
    outputs: int
    groups: int = 0
    delays: bool = False
    """Whether the weight's gradient waits until it is asked for."""

    def forward(self, x: Value, own: Context) -> tuple[Value, Backward]:
        expect_features(self.name, x.dense, self.inputs)
        dtype = own.dtype(own["weight"].dense.dtype)
        spans = self._spans(own, x.dense.shape[0]) if self.groups else None
        given, weight = _Matrix(own, INPUT, x, dtype, spans), _Matrix(own, WEIGHT, own["weight"], dtype, None)
        given.save()
        weight.save()
        y = _multiply(given.rows, weight.rows, spans)
        if spans and "bias" in own:
            bias = spans.of_each_row(wide(own["bias"].dense, dtype))
            probs = by_row(wide(own["probs"].dense, dtype), y) if "probs" in own else None
            y = op("add", y, times(bias, probs) if probs else bias)

        def backward(gradient: Value) -> Value:
            dy = _Matrix(own, GRADIENT, gradient, dtype, spans)
            operands = dy.columns, given.columns
            stays_wide = spans or any(f"weight.{target}" in own for target in TARGETS)
            dw = by_depth(*operands, spans) if stays_wide else _multiply(*operands, None)
            own.give("weight", dw, [each for x in operands for each in _arrays(x)] if self.delays else None)
            if spans and "bias" in own:
                terms = wide(gradient.original or gradient.dense)
                own.give("bias", spans.sums(times(terms, probs) if probs else terms))
                if probs:
                    own.give("probs", reduce("sum", times(terms, bias), [1]))
            return Value(cast(_multiply(dy.rows, weight.columns, spans), dtype))

        return Value(cast(y, dtype)), backward

    def _spans(self, own: Context, rows: Scalar) -> Spans:
        sizes = own["splits"].dense
        rule = f"the split sizes of {self.name} must not be negative, and must add up to its input's rows"
        own.tape.checks.setdefault(sizes, (add_up_to(sizes, rows), rule))
        return Spans.of_sizes(sizes, rows)


class _Matrix:
    """An operand in the two forms that the three products of a layer read."""

    def __init__(self, own: Context, role: str, x: Value, dtype: DataType, spans: Spans | None) -> None:
        self._own, self._role, self._dense = own, role, x.to(dtype)
        self._source = cast(x.original or x.dense, dtype)
        self.rows: Operand = self._dense
        self.columns: Operand = transposed(self._dense)
        if (encoder := own.encoder(role, Value(self._source, run=x.run), spans)) is not None:
            self.rows, self.columns = encoder.rows(), encoder.columns()
            if x.rows is not None and x.rows.scheme.multiplies(self.rows.scheme):
                self.rows = x.rows
            if x.columns is not None and x.columns.scheme == self.columns.scheme and spans is None:
                self.columns = x.columns

    def save(self) -> None:
        """Where it can, the backward pass encodes the columns itself, and they take no memory until then."""
        if not isinstance(self.columns, Encoded):
            if self._role != WEIGHT:
                self._own.save(self._dense)
        elif not (self.columns.scheme.is_local and self._own.can_recompute(self._source)):
            self._own.save(self.columns)


def _multiply(a: Operand, b: Operand, spans: Spans | None) -> Tensor:
    """A plain product is a `Call`, which any device's library can run in the operands' type."""
    if spans is None and isinstance(a, Tensor) and isinstance(b, Tensor):
        return Call((a, b), (a.shape[0], b.shape[0]), a.dtype, "linear")
    return by_rows(a, b, spans)


def _arrays(x: Operand) -> list[Tensor]:
    return x.in_memory if isinstance(x, Encoded) else [x.source]


class Bias(NamedTuple):
    name: str

    def forward(self, x: Value, own: Context) -> tuple[Value, Backward]:
        dtype, y = own.dtype(x.dense.dtype), x.dense
        bias = cast(own["bias"].dense, dtype)
        expect_features(self.name, y, bias.shape[0].value)
        # A product takes its bias before it is rounded.
        if isinstance(y, Call) and len(y.tensors) == 2 and y.dtype is dtype:
            y = replace(y, operands=(*y.operands, bias))
        else:
            is_rounded = isinstance(y, Pointwise) and y.op == "cast" and y.source.dtype is FLOAT and x.rows is None
            y = cast(op("add", y.source if is_rounded else wide(y), by_column(wide(bias), y)), dtype)

        def backward(gradient: Value) -> Value:
            own.give("bias", reduce("sum", wide(gradient.original or gradient.dense), [0]))
            return gradient

        return Value(y), backward
