"""Runs the back ends that take whole graphs, `aten` and `nvfuser`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusion.backends.interface import GraphRunner
from fusion.backends.outputs import is_view_of_input
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.movement import view_base
from fusion.ir.ops import represent
from fusion.ir.scalar import Scalar
from fusion.runtime.launcher import Launcher, plain_aten


def graph_launcher(run: GraphRunner, graph: Graph, sizes: Evaluator, device: torch.device) -> Launcher:
    """Makes a launcher of `run`, which writes in-place outputs back to their inputs.

    `graph` is the graph as written and not as simplified, as that says what may alias and what is written in place.
    """
    known = sizes.symbols()
    targets = {graph.inputs[output.target] for output in graph.outputs if output.target is not None}
    # A view of an input would change under the writes, or be overwritten before it is itself written.
    endangered = [
        view_base(x.value) in targets or (x.target is not None and is_view_of_input(x.value)) for x in graph.outputs
    ]
    scalars = [(slot, symbol) for slot, symbol in enumerate(graph.inputs) if isinstance(symbol, Scalar)]

    def launch(arguments: Sequence[Any]) -> list[torch.Tensor]:
        evaluate = Evaluator(known)
        for slot, symbol in scalars:
            given = arguments[slot]
            evaluate.bind(symbol, represent(given.item() if isinstance(given, torch.Tensor) else given, symbol.dtype))
        with plain_aten(device):
            detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
            values = run(detached, evaluate, device)
            values = [value.clone() if at_risk else value for value, at_risk in zip(values, endangered, strict=True)]
            for output, value in zip(graph.outputs, values, strict=True):
                if output.target is not None:
                    detached[output.target].copy_(value)
        pairs = zip(graph.outputs, values, strict=True)
        return [value if each.target is None else arguments[each.target] for each, value in pairs if each.returned]

    return launch
