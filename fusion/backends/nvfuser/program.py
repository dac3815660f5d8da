"""Runs a specialised graph through nvFuser."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from fusion.aliases import is_alias
from fusion.backends.aten import evaluate_graph
from fusion.backends.nvfuser.definition import Definition
from fusion.backends.nvfuser.prepare import (
    is_empty,
    with_data_checks,
    with_host_offsets,
    without_empty_operands,
    without_expanded_reductions,
)
from fusion.backends.outputs import is_view_of_input, with_own_memory
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph, Output, count_draws
from fusion.ir.tensor import Copy, Tensor

_PACKAGE = "nvfuser_direct"


def load_nvfuser() -> ModuleType:
    try:
        module = importlib.import_module(_PACKAGE)
    except (ImportError, OSError) as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == _PACKAGE
        problem = "is not installed" if missing else f"failed to load ({error})"
        raise RuntimeError(
            f"the nvfuser back end needs {_PACKAGE}, which {problem}. The extra `fusion-jit[nvfuser]` installs "
            f"nvfuser-cu130-torch210, which needs torch 2.10 with CUDA 13; this is torch {torch.__version__}"
        ) from error
    if is_alias(module):
        raise RuntimeError(f"the nvfuser back end needs the real {_PACKAGE}, but fusion.alias has taken that name")
    return module


class NvFuserProgram:
    """A specialised graph, recorded once and good for every size that its symbols allow.

    `module` is `nvfuser_direct`, or any other with the same builder.
    """

    def __init__(self, graph: Graph, module: ModuleType | None = None) -> None:
        self._module = module or load_nvfuser()
        self._declared = graph
        self._draws = count_draws(graph)
        prepared = without_expanded_reductions(without_empty_operands(with_host_offsets(graph)))
        self._graph, self._checks = with_data_checks(prepared)
        values = dict.fromkeys(output.value for output in self._graph.outputs)
        # Views of inputs and empty tensors take no computing.
        free = [x for x in values if is_view_of_input(x) or is_empty(x)]
        self._free = replace(self._graph, outputs=tuple(map(Output, free)))
        computed = [x for x in values if x not in free] + [check.violations for check in self._checks]
        everything = replace(self._graph, outputs=tuple(map(Output, computed)))
        self._compute = Definition(self._module, everything, computed)

    def __call__(self, arguments: Sequence[Any], evaluate: Evaluator, device: torch.device) -> list[torch.Tensor]:
        """One tensor for each of the graph's outputs. In-place outputs are left to the caller."""
        if device.type != "cuda" and self._module.__name__ == _PACKAGE:
            raise RuntimeError(f"the nvfuser back end runs only on CUDA tensors, but the inputs are on {device}")
        if self._draws and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "the nvfuser back end cannot draw random numbers under CUDA graph capture, as every replay would "
                "repeat them; the cuda back end can"
            )
        values = self._compute(dict(zip(self._graph.inputs, arguments, strict=True)), evaluate, device)
        if self._free.outputs:
            free = (output.value for output in self._free.outputs)
            values.update(zip(free, evaluate_graph(self._free, arguments, evaluate, device), strict=True))
        for check in self._checks:
            if count := values[check.violations].sum().item():
                raise RuntimeError(f"{check.message(evaluate)} ({count} in all)")
        results = [
            _as_declared(declared.value, values[output.value])
            for declared, output in zip(self._declared.outputs, self._graph.outputs, strict=True)
        ]
        return with_own_memory(self._declared, arguments, results)


def _as_declared(x: Tensor, result: torch.Tensor) -> torch.Tensor:
    """nvFuser returns E5M2 values as Half, and leaves an expanded dim expanded whatever order was asked for."""
    if isinstance(x, Copy) and x.order is not None and not result.permute(x.order).is_contiguous():
        result = torch.empty_permuted(result.shape, x.order, dtype=result.dtype, device=result.device).copy_(result)
    return result.to(x.dtype.torch_dtype)
