"""The custom op that attention becomes in Dynamo's graph, and its backward op.

The importer turns both into attention nodes. Where ATen runs a graph, they evaluate the same IR, so that dropout keeps
the same weights. Their first arguments are the fields of `recording.Call`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusion.backends.aten import evaluate_graph
from fusion.frontend.dynamo.attention.recording import Call, Recording
from fusion.frontend.dynamo.internals import tree_leaves, tree_map_only
from fusion.ir import DataType, Graph, Output, Tensor, primitives
from fusion.ir.attention import Attended
from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import as_index
from fusion.scheduler.attention.summaries import Summaries

_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor[] operands, Tensor? summary, Tensor? draws, "
    "int function, bool[] learned, float scale, float dropout, bool unseeing_is_nan"
)
_FIELDS = len(Call._fields)
_RESULTS = "Tensor output, Tensor row_max, Tensor log_sum"


def record_forward(summaries: Summaries, *arguments: Any) -> list[Tensor]:
    return Recording(Call(*arguments[:_FIELDS]), summaries).forward(tuple(arguments[_FIELDS]))


def record_backward(summaries: Summaries, *arguments: Any) -> list[Tensor]:
    *results, d_output, d_logsumexp, dims = arguments[_FIELDS:]
    recording = Recording(Call(*arguments[:_FIELDS]), summaries)
    return recording.backward(Attended(*results), d_output, d_logsumexp, _orders(dims))


def _orders(dims: Sequence[int]) -> list[tuple[int, ...]]:
    """The memory orders of the three gradients, which an op can take only as one list."""
    return [tuple(dims[start : start + 4]) for start in (0, 4, 8)]


def _fake_forward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    query, _, value = arguments[:3]
    rows = query.shape[:3]
    output = _empty((*rows, value.shape[3]), arguments[_FIELDS], query)
    return output, *(query.new_empty(rows, dtype=torch.float32) for _ in range(2))


def _fake_backward(*arguments: Any) -> list[torch.Tensor]:
    call: Any = Call(*arguments[:_FIELDS])
    learned = (x.new_empty(x.shape) for x, is_learned in zip(call.operands, call.learned, strict=True) if is_learned)
    return [*(_empty(x.shape, order, x) for x, order in zip(call[:3], _orders(arguments[-1]))), *learned]


def _empty(shape: Sequence[int], order: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    return torch.empty_permuted(shape, list(order), dtype=like.dtype, device=like.device)


def _define(name: str, signature: str, record: Any, fake: Any) -> Any:
    def evaluate(*arguments: Any) -> Any:
        given = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        inputs = [primitives.placeholder(tuple(map(as_index, x.shape)), DataType.from_torch(x.dtype)) for x in given]
        remaining = iter(inputs)
        made = record(Summaries(), *tree_map_only(torch.Tensor, lambda _: next(remaining), arguments))
        values = evaluate_graph(Graph(tuple(inputs), tuple(map(Output, made))), given, Evaluator(), given[0].device)
        results = fake(*arguments)
        for result, value in zip(results, values, strict=True):
            result.copy_(value)
        return results

    op = torch.library.custom_op(f"fusion::{name}", evaluate, mutates_args=(), schema=f"({_CALL}, {signature}")
    op.register_fake(fake)
    return op


_forward = _define("attention", "int[] order) -> (Tensor, Tensor, Tensor)", record_forward, _fake_forward)
_define(
    "attention_backward",
    f"{_RESULTS}, Tensor d_output, Tensor? d_logsumexp, int[] orders) -> Tensor[]",
    record_backward,
    _fake_backward,
)
ATTENTION: Any = torch.ops.fusion.attention.default
ATTENTION_BACKWARD: Any = torch.ops.fusion.attention_backward.default


class Attend(torch.autograd.Function):
    """Gives `ATTENTION` its gradients. `row_max` counts as a constant, so `log_sum` has the log-sum-exp's gradient."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], orders: list[int], *tensors: Any) -> Any:
        """`tensors` are the query, the key, the value, the summary, the draws, and then the operands."""
        function, *numbers = settings
        ctx.settings, ctx.orders = (function, [x.requires_grad for x in tensors[5:]], *numbers), orders[4:]
        results = ATTENTION(*tensors[:3], tensors[5:], *tensors[3:5], *ctx.settings, orders[:4])
        ctx.save_for_backward(*results, *tensors)
        ctx.mark_non_differentiable(results[1])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, d_output: Any, _: Any, d_logsumexp: Any) -> Any:
        output, row_max, log_sum, *tensors = ctx.saved_tensors
        call = *tensors[:3], tensors[5:], *tensors[3:5], *ctx.settings
        d_output = torch.zeros_like(output) if d_output is None else d_output
        found = ATTENTION_BACKWARD(*call, output, row_max, log_sum, d_output, d_logsumexp, ctx.orders)
        captured = iter(found[3:])
        return None, None, *found[:3], None, None, *(next(captured) if each else None for each in ctx.settings[1])
