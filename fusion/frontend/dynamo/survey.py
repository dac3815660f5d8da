"""Reports what `torch.compile` would make of a function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.capture import BACKWARD, FORWARD, Capture
from fusion.frontend.dynamo.compiled import CompiledGraph
from fusion.frontend.dynamo.internals import without_recompile_limit
from fusion.frontend.dynamo.nodes import op_name, written_inputs
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.wrapper import Boxed
from fusion.runtime import Builds, Fallback, Report


@dataclass
class _Notes:
    graphs: list[tuple[str, CompiledGraph]] = field(default_factory=list)
    originals: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    """Each tensor that was written in place, and what it held."""


_NOTES: ContextVar[_Notes] = ContextVar("notes")


def explain_call(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any], backend: str | None
) -> Report:
    compiled = torch.compile(function, backend=_surveyor(Options.parse(None, {"backend": backend})), dynamic=False)
    token = _NOTES.set(notes := _Notes())
    try:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
        with torch.random.fork_rng(gpus), without_recompile_limit():
            compiled(*arguments, **keywords)
    finally:
        _NOTES.reset(token)
        for tensor, original in reversed(notes.originals):
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(original)
    return _report(notes.graphs, backend)


@functools.cache
def _surveyor(options: Options) -> Callable[..., Any]:
    """One back end for all calls, so that Dynamo need not trace a function twice."""
    return lambda module, inputs: _Survey(options)(module, inputs)


class _Survey(Capture):
    """Notes each graph that is reached, and has ATen run it, as the code after a graph break may need its results."""

    _backward: fx.GraphModule

    def partition(
        self, joint: fx.GraphModule, *arguments: Any, **options: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        forward, self._backward = super().partition(joint, *arguments, **options)
        return forward, self._backward

    def compile(self, kind: str, module: fx.GraphModule, _: Sequence[Any]) -> Boxed:
        graphs = [] if kind == BACKWARD else [(kind, self.read(kind, module))]
        if kind == FORWARD:
            graphs.append((BACKWARD, self.read(BACKWARD, self._backward)))
        written = written_inputs(module.graph)

        def run(arguments: list[Any]) -> Any:
            if kind != BACKWARD:
                _NOTES.get().graphs += graphs
                _NOTES.get().originals += [(arguments[position], arguments[position].clone()) for position in written]
            return fx.Interpreter(module).boxed_run(arguments)  # type: ignore[no-untyped-call]

        run._boxed_call = True  # type: ignore[attr-defined]
        return run


def _report(graphs: Sequence[tuple[str, CompiledGraph]], backend: str | None) -> Report:
    with Builds() as builds:
        for _, compiled in graphs:
            compiled.prepare(builds)
    parts = [
        part for number, (kind, compiled) in enumerate(graphs) for part in _parts(f"{kind} graph {number}", compiled)
    ]
    fused = next((part for part in parts if part.backend), Report(backend or "aten", "no device", ""))
    return Report(
        fused.backend,
        fused.device,
        "\n".join(part.graph for part in parts if part.graph),
        kernels=tuple(each for part in parts for each in part.kernels),
        fallbacks=tuple(each for part in parts for each in part.fallbacks),
        plan=tuple(line for part in parts for line in part.plan),
        cuts=tuple(line for part in parts for line in part.cuts),
    )


def _parts(title: str, compiled: CompiledGraph) -> Iterator[Report]:
    """A report for each step. Only the first of equal regions has its graph and plan written out."""
    imported = compiled.imported
    regions = {region.slot: (region, executor) for region, executor in compiled.regions}
    numbers: dict[object, int] = {}
    yield Report("", "", "", plan=(f"{title}:",))
    for slot, node in enumerate([*imported.calls, None]):
        if slot in regions:
            region, executor = regions[slot]
            report = executor.explain_example(compiled.examples(region), imported.device)
            is_new, name = executor not in numbers, f"region {numbers.setdefault(executor, len(numbers))}"
            plan = (f"  {name}:", *(f"    {line}" for line in report.plan)) if is_new else (f"  {name} again",)
            graph = f"{title}, {name}: {report.graph}" * is_new
            cuts = tuple(f"{title}, {name}: {line}" for line in report.cuts if is_new)
            yield Report(report.backend, report.device, graph, report.kernels, report.fallbacks, plan=plan, cuts=cuts)
        if node is not None and (reason := imported.calls[node]) is not None:
            yield Report("", "", "", fallbacks=(Fallback(op_name(node), reason),), plan=(f"  {op_name(node)}",))
