"""The `torch.compile` back end. Importing Dynamo takes seconds, so this file leaves that until it is needed."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusion.runtime import Report

NAME = "fusion"


class _Backend:
    """What Dynamo calls with each graph that it captures."""

    __name__ = NAME

    def __call__(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
    ) -> Callable[..., Any]:
        from fusion.frontend.dynamo.caching.choice import capture_for
        from fusion.frontend.dynamo.options import Options

        return capture_for(Options.parse(mode, options))(module, inputs)

    def reset(self) -> None:
        """Frees the recorded CUDA graphs. `torch.compiler.reset` calls it."""
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()


backend = _Backend()


def register() -> None:
    """Registers the back end, unless Dynamo will find its entry point, as it would refuse the name a second time."""
    is_installed = NAME in importlib.metadata.entry_points(group="torch_dynamo_backends").names
    if "torch._dynamo" in sys.modules or not is_installed:
        dynamo = importlib.import_module("torch._dynamo")
        if NAME not in dynamo.list_backends(exclude_tags=()):
            dynamo.register_backend(backend, name=NAME)


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    backend: str | None = None,
    matmul: str = "auto",
    batch_invariant: bool = False,
    autotune: bool = False,
    arch: str | None = None,
    **kwargs: Any,
) -> Report:
    """Compiles what `torch.compile` would for this call of a function or a module, and reports on it.

    The report covers the backward pass too, if there is one. None of the kernels runs. The function itself runs once,
    in ATen. Its tensor arguments, a module's buffers, any other tensor that a graph writes in place, and torch's
    generators are then put back as they were. With `autotune`, candidates do run, on scratch tensors. With `arch`,
    the back end is `cuda` unless another is named, so that CPU tensors stand for those of a GPU of that generation.
    """
    from fusion.frontend.dynamo.options import Options
    from fusion.frontend.dynamo.survey import explain_call

    backend = "cuda" if backend is None and arch is not None else backend
    options = {"matmul": matmul, "batch_invariant": batch_invariant, "autotune": autotune, "arch": arch}
    return explain_call(function, args, kwargs, Options.parse(None, {"backend": backend, **options}))
