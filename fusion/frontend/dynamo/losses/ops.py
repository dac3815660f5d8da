"""The custom ops that carry the fused loss through tracing. Each has a row of IR, which ATen can evaluate too.

All are pure while they are traced. After partitioning, `lowering.py` lets some overwrite their operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion.backends.aten import evaluate_graph
from fusion.frontend.dynamo.internals import tree_leaves, tree_map_only
from fusion.frontend.dynamo.losses.blocks import Blocks
from fusion.frontend.dynamo.ops.table import imports
from fusion.ir import DataType, Graph, Output, Tensor, matmuls, primitives
from fusion.ir.evaluate import Evaluator
from fusion.ir.primitives import cast
from fusion.ir.scalar import ZERO, as_index, constant

_LAYER = "Tensor x, Tensor weight, Tensor? bias, Tensor targets, int classes, int width, float scale, float? cap"


def _define(name: str, schema: str, row: Callable[..., list[Tensor]], fake: Callable[..., Any]) -> Any:
    def evaluate(*arguments: Any) -> Any:
        given = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        inputs = [primitives.placeholder(tuple(map(as_index, x.shape)), DataType.from_torch(x.dtype)) for x in given]
        remaining = iter(inputs)
        made = row(*tree_map_only(torch.Tensor, lambda _: next(remaining), arguments))
        values = evaluate_graph(Graph(tuple(inputs), tuple(map(Output, made))), given, Evaluator(), given[0].device)
        return [result.copy_(value) for result, value in zip(fake(*arguments), values, strict=True)]

    torch.library.custom_op(f"fusion::{name}", evaluate, mutates_args=(), schema=schema).register_fake(fake)
    op = getattr(torch.ops.fusion, name)
    imports(op)(lambda _, *arguments: row(*arguments))
    return op.default


def _fake_blocks(x: Any, weight: Any, width: int, *, matrices: int) -> list[torch.Tensor]:
    rows, columns = x.size(0), weight.size(0)
    totals = (x.new_empty_strided((rows, columns // width), (1, rows), dtype=torch.float32) for _ in range(2))
    return [*(x.new_empty(rows, columns) for _ in range(matrices)), *totals]


STATISTICS = _define(
    "logit_statistics",
    f"({_LAYER}) -> Tensor[]",
    lambda *layer: Blocks(*layer).statistics(),
    lambda x, weight, _bias, _targets, _classes, width, *_: _fake_blocks(x, weight, width, matrices=1),
)
EXPONENTIALS = _define(
    "logit_exponentials",
    f"(Tensor references, {_LAYER}) -> Tensor[]",
    lambda references, *layer: Blocks(*layer).exponentials(references),
    lambda _references, x, weight, _bias, _targets, _classes, width, *_: _fake_blocks(x, weight, width, matrices=2),
)
REBASED = _define(
    "rebased_exponentials",
    f"(Tensor exponentials, Tensor sums, Tensor references, Tensor start, Tensor end, {_LAYER}) -> Tensor[]",
    lambda old, sums, references, start, end, *layer: Blocks(*layer).rebased(old, sums, references, (start, end)),
    lambda exponentials, sums, *_: [torch.empty_like(exponentials), torch.empty_like(sums)],
)


def _with_targets(x: Tensor, targets: Tensor, values: Tensor) -> list[Tensor]:
    return [primitives.scatter(x, targets, values, 1)]


WITH_TARGETS = _define(
    "with_targets",
    "(Tensor x, Tensor targets, Tensor values) -> Tensor[]",
    _with_targets,
    lambda x, *_: [torch.empty_like(x)],
)
"""Replaces one element in each row. `targets` and `values` are columns."""


def _with_logit_gradient(matrix: Tensor, factors: Tensor | None, d_logits: Tensor | None) -> list[Tensor]:
    total = cast(matrix, matrix.dtype.compute_type)
    total = total if factors is None else total * factors
    if d_logits is not None:
        padding = ZERO, matrix.shape[1] - d_logits.shape[1]
        total = total + primitives.pad(cast(d_logits, total.dtype), (ZERO, ZERO), padding, constant(0, total.dtype))
    ones = [] if factors is None else [primitives.full(factors.shape, constant(1, factors.dtype))]
    return [cast(total, matrix.dtype), *ones]


WITH_LOGIT_GRADIENT = _define(
    "with_logit_gradient",
    "(Tensor matrix, Tensor? factors, Tensor? d_logits) -> Tensor[]",
    _with_logit_gradient,
    lambda matrix, factors, _: [torch.empty_like(x) for x in (matrix, factors) if x is not None],
)
"""Adds `d_logits` to the gradient `factors * matrix`, and gives the sum in the same form."""


def _accumulated(total: Tensor | None, a: Tensor, b: Tensor) -> list[Tensor]:
    product = matmuls.matmul(a, b)
    return [product if total is None else cast(cast(total, product.dtype) + product, total.dtype)]


ACCUMULATED = _define(
    "accumulated",
    "(Tensor? total, Tensor a, Tensor b) -> Tensor[]",
    _accumulated,
    lambda total, a, b: [a.new_empty(a.size(0), b.size(1), dtype=torch.float32 if total is None else total.dtype)],
)
"""`total + a @ b`, rounded once. With no total, it is the product in FP32."""


ZERO_AFTER = _define(
    "zero_after",
    "(Tensor[] tensors) -> Tensor[]",
    lambda _: [primitives.full((), constant(0, DataType.Float))],
    lambda tensors: [tensors[0].new_empty((), dtype=torch.float32)],
)
"""A zero. While the forward pass returns it, the partitioner cannot leave the `tensors` for the backward pass."""


@torch.library.custom_op("fusion::set_apart", mutates_args=())
def set_apart(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The same values under new names. All the chunks of a loop then look alike, and share their kernels.

    Nothing that is computed from them is merged with an earlier result, or moved ahead of the call.
    """
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


set_apart.register_fake(lambda tensors: [x.new_empty(x.shape) for x in tensors])
SET_APART: Any = torch.ops.fusion.set_apart.default
