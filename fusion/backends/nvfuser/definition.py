"""One nvFuser definition, and the work that ATen does before it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from fusion.backends.aten import evaluate_graph
from fusion.backends.nvfuser.translate import dense_input, is_selection, record, runs_in_aten, scalar_argument
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph, Output, topological
from fusion.ir.movement import VIEWS
from fusion.ir.routines import is_bundle
from fusion.ir.scalar import Scalar
from fusion.ir.subgraph import cut_out
from fusion.ir.tensor import Full, Input, Operand, Tensor


class Definition:
    """Computes `outputs`. What nvFuser cannot do, ATen does first, from arguments and earlier definitions' results."""

    def __init__(self, module: ModuleType, outputs: Sequence[Tensor]) -> None:
        self._computed = [x for x in outputs if not _is_outside(x)]
        self._definition, self._inputs = record(module, self._computed)
        needed = (x for x in (*outputs, *self._inputs) if isinstance(x, Tensor))
        self._outside = {x: _aten_graph(x) for x in needed if _is_outside(x)}
        bases = dict.fromkeys(x for _, bases in self._outside.values() for x in bases if not isinstance(x, Input))
        self._earlier = Definition(module, list(bases)) if bases else None

    def __call__(self, given: Mapping[Operand, Any], evaluate: Evaluator, device: torch.device) -> dict[Operand, Any]:
        """Gives a dict that includes the value of each output. `given` has the values of the graph's inputs."""
        values = self._earlier(given, evaluate, device) if self._earlier else dict(given)
        for x, (graph, bases) in self._outside.items():
            if x not in values:
                arguments = [values[base].to(base.dtype.torch_dtype) for base in bases]
                (values[x],) = evaluate_graph(graph, arguments, evaluate, device)
        if self._computed:
            inputs = [_argument(x, values, evaluate, device) for x in self._inputs]
            for x, result in zip(self._computed, self._definition.execute(inputs, device=device), strict=True):
                _expect_shape(x, result, evaluate)
                values[x] = result
        return values


def _is_outside(x: Tensor) -> bool:
    """Whether `x` is a selection or a value that aten computes, or a view of either."""
    return is_selection(x) or runs_in_aten(x) or (isinstance(x, VIEWS) and _is_outside(x.source))


def _aten_graph(root: Tensor) -> tuple[Graph, list[Tensor]]:
    """The graph that makes `root`, with the views and fills that lead to it, and what each of its inputs stands for."""
    stored = {x for x in topological(root.tensors) if not (isinstance(x, (*VIEWS, Full)) or is_bundle(x))}
    subgraph = cut_out([root], stored, declare=dense_input)
    return subgraph.graph([Output(subgraph[root])]), list(subgraph.reads)


def _argument(x: Operand, values: Mapping[Operand, Any], evaluate: Evaluator, device: torch.device) -> Any:
    if isinstance(x, Scalar):
        return scalar_argument(evaluate(x), x.dtype)
    tensor = values[x].detach().to(device)
    return tensor if isinstance(x, Input) else tensor.contiguous()


def _expect_shape(x: Tensor, result: torch.Tensor, evaluate: Evaluator) -> None:
    """Raises if a result has the wrong shape, as nvFuser can silently lose the size of an expanded dim."""
    got, expected = tuple(result.shape), tuple(evaluate.all(x.shape))
    if got != expected:
        raise RuntimeError(f"nvFuser gave {x} the shape {got}, but it must be {expected}")
