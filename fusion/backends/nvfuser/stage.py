"""One nvFuser definition, and the slices that are taken outside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from fusion.backends.aten import evaluate_graph
from fusion.backends.nvfuser.translate import dense_input, is_selection, record, scalar_argument
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph, Output
from fusion.ir.movement import VIEWS, view_base
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import Input, Operand, Slice, Tensor


class Stage:
    """Computes `outputs`. A selection is a view that aten takes, of an argument or of an earlier stage's result."""

    def __init__(self, module: ModuleType, outputs: Sequence[Tensor]) -> None:
        self._computed = [x for x in outputs if not _views_a_selection(x)]
        self._definition, self._inputs = record(module, self._computed)
        views = [*filter(_views_a_selection, outputs), *(x for x in self._inputs if isinstance(x, Slice))]
        self._views = {x: _view_graph(x) for x in views}
        bases = [x for x in dict.fromkeys(map(view_base, views)) if not isinstance(x, Input)]
        self._earlier = Stage(module, bases) if bases else None

    def __call__(self, given: Mapping[Operand, Any], evaluate: Evaluator, device: torch.device) -> dict[Operand, Any]:
        """The value of each output, among others. `given` has those of the graph's inputs."""
        values = self._earlier(given, evaluate, device) if self._earlier else dict(given)
        for x, graph in self._views.items():
            base = values[view_base(x)].to(x.dtype.torch_dtype)
            (values[x],) = evaluate_graph(graph, [base], evaluate, device)
        if self._computed:
            inputs = [_argument(x, values, evaluate, device) for x in self._inputs]
            for x, result in zip(self._computed, self._definition.execute(inputs, device=device), strict=True):
                _expect_shape(x, result, evaluate)
                values[x] = result
        return values


def _views_a_selection(x: Tensor) -> bool:
    return isinstance(x, VIEWS) and (is_selection(x) or _views_a_selection(x.source))


def _view_graph(view: Tensor) -> Graph:
    """The graph that makes `view` of its base."""
    base = dense_input(view_base(view))

    def rebased(x: Tensor) -> Tensor:
        return replace(x, operands=(rebased(x.source), *x.scalars)) if isinstance(x, VIEWS) else base

    return Graph((base,), (Output(rebased(view)),))


def _argument(x: Operand, values: Mapping[Operand, Any], evaluate: Evaluator, device: torch.device) -> Any:
    if isinstance(x, Scalar):
        return scalar_argument(evaluate(x), x.dtype)
    tensor = values[x].detach().to(device)
    return tensor if isinstance(x, Input) else tensor.contiguous()


def _expect_shape(x: Tensor, result: torch.Tensor, evaluate: Evaluator) -> None:
    """nvFuser can lose the size of an expanded dim without a word."""
    got, expected = tuple(result.shape), tuple(evaluate.all(x.shape))
    if got != expected:
        raise RuntimeError(f"nvFuser gave {x} the shape {got}, but it must be {expected}")
