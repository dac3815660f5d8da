"""Reports what `torch.compile` would make of a function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.attention.blockwise import flex_backward, flex_forward
from fusion.frontend.dynamo.capture import BACKWARD, FORWARD, Capture
from fusion.frontend.dynamo.compiled import CompiledGraph
from fusion.frontend.dynamo.importing.scaled_mm import evaluate_matmul, is_scaled_or_grouped, suits_torch
from fusion.frontend.dynamo.internals import isolated, preserve_version, tree_leaves, without_recompile_limit
from fusion.frontend.dynamo.nodes import FLEX, is_flex, written_inputs
from fusion.frontend.dynamo.ops import Unsupported
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.passes.zeros import likely_absent
from fusion.frontend.dynamo.reporting import report_graphs
from fusion.frontend.dynamo.running.wrapper import Boxed
from fusion.frontend.inlining import is_ordinary
from fusion.runtime import Fallback, Report


@dataclass
class _Notes:
    """What one call of `explain` has met, and how to undo its writes."""

    graphs: list[tuple[str, CompiledGraph]] = field(default_factory=list)
    unfused: list[Fallback] = field(default_factory=list)
    """The graphs that are left to ATen as a whole."""
    undo: ExitStack = field(default_factory=ExitStack)

    def protect(self, x: Any) -> None:
        """Arranges for a tensor to get its contents back, and for autograd never to know that it changed."""
        if not is_ordinary(x) or x.layout is not torch.strided or x.is_meta:
            return
        memory = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
        self.undo.callback(_restore, memory, memory.clone())
        if not x.is_inference():
            self.undo.enter_context(preserve_version(x))


def _restore(memory: torch.Tensor, original: torch.Tensor) -> None:
    if not memory.equal(original):  # It may be read-only.
        with torch.inference_mode():
            memory.copy_(original)


_NOTES: ContextVar[_Notes] = ContextVar("notes")


def explain_call(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any], options: Options
) -> Report:
    """Runs the function once in ATen, and reports on the graphs that Dynamo captures on the way."""
    surveyor, notes = _surveyor(options), _Notes()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    with notes.undo, torch.random.fork_rng(gpus), without_recompile_limit():
        notes.undo.callback(_NOTES.reset, _NOTES.set(notes))
        buffers = list(function.buffers()) if isinstance(function, torch.nn.Module) else []
        for each in tree_leaves((arguments, keywords, buffers)):
            notes.protect(each)
        torch.compile(function, backend=surveyor, dynamic=False, **isolated())(*arguments, **keywords)
    report = report_graphs([(f"{kind} graph {n}", x) for n, (kind, x) in enumerate(notes.graphs)], options.backend)
    return replace(report, fallbacks=(*report.fallbacks, *notes.unfused))


@functools.cache
def _surveyor(options: Options) -> Callable[..., Any]:
    """One back end for all calls, so that Dynamo need not trace a function twice."""
    return lambda module, inputs: _Survey(options)(module, inputs)


class _InAten(fx.Interpreter):
    """Runs a graph op by op. A scaled or grouped matmul that torch may refuse runs as its form in the IR."""

    def run_node(self, node: fx.Node) -> Any:
        if is_scaled_or_grouped(node) and not suits_torch(node):
            with suppress(Unsupported):
                return evaluate_matmul(node, self.env)
        if is_flex(node):
            arguments, _ = self.fetch_args_kwargs_from_env(node)
            return (flex_forward if node.target is FLEX else flex_backward)(*arguments)
        return super().run_node(node)


class _Survey(Capture):
    """Notes each graph that is reached, and has ATen run it, as the code after a graph break may need its results."""

    _backward: fx.GraphModule

    def partition(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        forward, self._backward = super().partition(joint, inputs, **options)
        return forward, self._backward

    def _backend(self, *, on_gpu: bool) -> str | None:
        return self.options.backend

    def without_kernels(self, module: fx.GraphModule, reason: str) -> Callable[..., Any]:
        return lambda *arguments: self.run_in_aten(module, arguments, reason)

    def run_in_aten(self, module: fx.GraphModule, arguments: Sequence[Any], reason: str) -> Any:
        notes = _NOTES.get()
        notes.unfused.append(Fallback("a whole graph", reason))
        for each in arguments:
            notes.protect(each)
        return module(*arguments)

    def runner(self, kind: str, module: fx.GraphModule, *, builds_kernels: bool = True) -> Boxed:
        graphs = [] if kind == BACKWARD else [(kind, self.read(kind, module))]
        if kind == FORWARD:
            backward = self.specialised(self._backward, likely_absent(self._backward.graph))
            graphs.append((BACKWARD, self.read(BACKWARD, backward)))
        written = written_inputs(module.graph)

        def run(arguments: list[Any]) -> Any:
            if kind != BACKWARD:
                notes = _NOTES.get()
                notes.graphs += graphs
                for position in written:
                    notes.protect(arguments[position])
            return _InAten(module).boxed_run(arguments)

        return run
