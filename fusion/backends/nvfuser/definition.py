"""One nvFuser definition, and the work that ATen does before it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fusion.backends.aten import evaluate_graph
from fusion.backends.nvfuser.translate import dense_input, is_selection, record, runs_in_aten, scalar_argument
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph, Output, topological
from fusion.ir.movement import VIEWS
from fusion.ir.scalar import Scalar
from fusion.ir.subgraph import cut_out
from fusion.ir.tensor import Full, Input, Operand, Tensor, producer


class Definition:
    """Computes `outputs`. What nvFuser cannot do, ATen does first, from arguments and earlier definitions' results."""

    def __init__(self, module: ModuleType, graph: Graph, outputs: Sequence[Tensor]) -> None:
        self._computed = [x for x in outputs if not _is_outside(x)]
        self._definition, self._inputs = record(module, self._computed)
        needed = (x for x in (*outputs, *self._inputs) if isinstance(x, Tensor))
        self._outside = {x: _aten_graph(graph.results_of(producer(x))) for x in needed if _is_outside(x)}
        bases = dict.fromkeys(x for part in self._outside.values() for x in part.reads if not isinstance(x, Input))
        self._earlier = Definition(module, graph, list(bases)) if bases else None

    def __call__(self, given: Mapping[Operand, Any], evaluate: Evaluator, device: torch.device) -> dict[Operand, Any]:
        """Gives a dict that includes the value of each output. `given` has the values of the graph's inputs."""
        values = self._earlier(given, evaluate, device) if self._earlier else dict(given)
        for x, part in self._outside.items():
            if x not in values:
                arguments = [values[base].to(base.dtype.torch_dtype) for base in part.reads]
                values.update(zip(part.results, evaluate_graph(part.graph, arguments, evaluate, device), strict=True))
        if self._computed:
            inputs = [_argument(x, values, evaluate, device) for x in self._inputs]
            for x, result in zip(self._computed, self._definition.execute(inputs, device=device), strict=True):
                _expect_shape(x, result, evaluate)
                values[x] = result
        return values


def _is_outside(x: Tensor) -> bool:
    """Whether `x` is a selection or a value that aten computes, or a view of either."""
    return is_selection(x) or runs_in_aten(x) or (isinstance(x, VIEWS) and _is_outside(x.source))


class _AtenGraph(NamedTuple):
    graph: Graph
    reads: Sequence[Tensor]
    """The values that its inputs stand for."""
    results: Sequence[Tensor]


def _aten_graph(results: Sequence[Tensor]) -> _AtenGraph:
    """The graph that computes the results of one node, with the views and fills that lead to it.

    They must come from one call: attention's output is only right for the dropout seed that is returned with it.
    """
    stored = {x for x in topological(producer(results[0]).tensors) if not isinstance(x, (*VIEWS, Full))}
    subgraph = cut_out(results, stored, declare=dense_input)
    return _AtenGraph(subgraph.graph(Output(subgraph[x]) for x in results), subgraph.reads, results)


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
