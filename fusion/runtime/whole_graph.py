"""Runs the back ends that take whole graphs, `aten` and `nvfuser`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.movement import view_base
from fusion.ir.ops import represent
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import Input
from fusion.runtime.launcher import Launcher, plain_aten
from fusion.runtime.outputs import required_order

GraphRunner: TypeAlias = Callable[[Sequence[Any], Evaluator, torch.device], list[torch.Tensor]]
"""Gives one tensor for each of a graph's outputs, and writes no input."""


def graph_launcher(run: GraphRunner, graph: Graph, sizes: Evaluator, device: torch.device) -> Launcher:
    """`graph` is the one as written, which says what may share memory and what is written in place."""
    known = sizes.symbols()
    targets = {graph.inputs[output.target] for output in graph.outputs if output.target is not None}
    scalars = [(slot, symbol) for slot, symbol in enumerate(graph.inputs) if isinstance(symbol, Scalar)]

    def launch(arguments: Sequence[Any]) -> list[torch.Tensor]:
        evaluate = Evaluator(known)
        for slot, symbol in scalars:
            given = arguments[slot]
            evaluate.bind(symbol, represent(given.item() if isinstance(given, torch.Tensor) else given, symbol.dtype))
        with plain_aten(device):
            detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
            values = run(detached, evaluate, device)
            taken = {x.untyped_storage().data_ptr() for x in detached if isinstance(x, torch.Tensor)}
            for number, (output, value) in enumerate(zip(graph.outputs, values, strict=True)):
                base = view_base(output.value)
                is_view = isinstance(base, Input) and base not in targets and output.target is None
                if not is_view and value.untyped_storage().data_ptr() in taken:
                    value = value.clone()  # noqa: PLW2901
                values[number] = _in_order(value, required_order(output.value))
                taken.add(values[number].untyped_storage().data_ptr())
            for output, value in zip(graph.outputs, values, strict=True):
                if output.target is not None:
                    detached[output.target].copy_(value)
        pairs = zip(graph.outputs, values, strict=True)
        return [value if each.target is None else arguments[each.target] for each, value in pairs if each.returned]

    return launch


def _in_order(x: torch.Tensor, order: tuple[int, ...] | None) -> torch.Tensor:
    if order is None:
        return x
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])
