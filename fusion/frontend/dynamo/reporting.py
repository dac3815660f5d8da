"""Writes the report on compiled graphs, for `explain` and for the log."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import fx

from fusion.frontend.dynamo.attention.examples import why_not_generated
from fusion.frontend.dynamo.collectives import as_collective, awaited, is_wait
from fusion.frontend.dynamo.compiled import CompiledGraph
from fusion.frontend.dynamo.internals import traced_function
from fusion.frontend.dynamo.nodes import LOSS_REFUSAL, MATMULS, op_name
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.regions.cutting import Region, in_order
from fusion.frontend.dynamo.subgraphs import higher_order_name, subgraphs_of
from fusion.runtime import Builds, Fallback, Report

EXPLAIN_VARIABLE = "FUSION_EXPLAIN"
"""Set to 1, it has each graph's report printed. `TORCH_LOGS` cannot do that, as `fusion` names a log of Inductor's."""
_BATCHED = (aten.bmm.default, aten.baddbmm.default)
_watchers: list[list[tuple[str, CompiledGraph]]] = []


def is_logging() -> bool:
    return os.environ.get(EXPLAIN_VARIABLE, "") not in ("", "0")


def log(text: str) -> None:
    if is_logging():
        print(f"fusion: {text}\n", file=sys.stderr, flush=True)


@contextmanager
def watching() -> Iterator[list[tuple[str, CompiledGraph]]]:
    """Gives a list that receives each graph that is compiled inside the block, with its kind, in any thread."""
    graphs: list[tuple[str, CompiledGraph]] = []
    _watchers.append(graphs)
    try:
        yield graphs
    finally:
        _watchers.pop()


def announce(kind: str, compiled: CompiledGraph) -> None:
    for graphs in _watchers:
        graphs.append((kind, compiled))


def describe(kind: str, compiled: CompiledGraph) -> str:
    """What `explain` would print for one graph, under the name of the function that is being traced."""
    report = report_graphs([(f"{kind} graph", compiled)], compiled.imported.options.backend)
    return f"the {kind} graph of {traced_function()}\n{report}"


def report_graphs(graphs: Sequence[tuple[str, CompiledGraph]], backend: str | None) -> Report:
    """One report on several graphs, each of which comes with its title. Their kernels are compiled."""
    builds = Builds()
    for _, compiled in graphs:
        compiled.prepare(builds)
    builds.wait()
    parts = [
        part for title, compiled in graphs for part in (_heading(f"{title}:"), *map(_indented, _parts(title, compiled)))
    ]
    regions = (part for part in parts if part.backend)
    fused = max(regions, key=lambda part: bool(part.kernels), default=Report(backend or "aten", "no device", ""))
    return Report(
        fused.backend,
        fused.device,
        "\n".join(part.graph for part in parts if part.graph),
        kernels=tuple(each for part in parts for each in part.kernels),
        fallbacks=tuple(each for part in parts for each in part.fallbacks),
        collectives=tuple(each for part in parts for each in part.collectives),
        plan=tuple(line for part in parts for line in part.plan),
        cuts=tuple(line for part in parts for line in part.cuts),
        tuning=tuple(line for part in parts for line in part.tuning),
        _programs=tuple(each for part in parts for each in part._programs),
    )


def _parts(title: str, compiled: CompiledGraph) -> Iterator[Report]:
    """A report for each call and region. Only the first of equal regions or bodies has its graph and plan written."""
    imported = compiled.imported
    regions: dict[object, str] = {}
    started: dict[fx.Node, str] = {}
    bodies: dict[fx.GraphModule, tuple[str, list[Report]]] = {}
    for item in in_order(imported, compiled.regions):
        if isinstance(item, Region):
            executor = compiled.regions[item]
            report = executor.explain_example(compiled.examples(item), imported.device)
            is_new, name = executor not in regions, regions.setdefault(executor, f"region {len(regions)}")
            cuts, tuning = (tuple(f"{title}, {name}: {x}" for x in lines) for lines in (report.cuts, report.tuning))
            titled = replace(report, graph=f"{title}, {name}: {report.graph}", cuts=cuts, tuning=tuning)
            yield from _section(name, [titled], is_new)
        elif subgraphs := subgraphs_of(item):
            yield _heading(f"{higher_order_name(item)}:")
            for each in subgraphs:
                if is_new := each not in bodies:
                    name = f"body {len(bodies)}"
                    bodies[each] = name, list(_parts(f"{title}, {name}", compiled.subgraphs[each]))
                yield from map(_indented, _section(*bodies[each], is_new))
        elif (collective := as_collective(item)) is not None:
            name = started[item] = f"c{len(started)}"
            yield replace(_heading(f"start {name}: {collective}"), collectives=(collective,))
        elif is_wait(item):
            yield _heading(f"wait for {started.get(awaited(item), 'an argument')}")
        elif (reason := imported.calls[item]) is not None:
            if item.target in _BATCHED and (refusal := why_not_generated(item)):
                reason += f"; the attention that it is part of has no kernel, as {refusal}"
            if item.target in MATMULS and (refusal := item.meta.get("custom", {}).get(LOSS_REFUSAL)):
                reason += f"; its linear layer is not fused with the loss, as {refusal}"
            yield replace(_heading(op_name(item)), fallbacks=(Fallback(op_name(item), reason),))
    for reason in dict.fromkeys(imported.expanded.values()):
        yield Report("", "", "", cuts=(f"{title}: a dequantised weight is stored, as {reason}",))


def _section(name: str, parts: Sequence[Report], is_new: bool) -> Iterator[Report]:
    """The parts under a heading. Those that have been shown before only count their kernels and fallbacks again."""
    yield _heading(f"{name}:" if is_new else f"{name} again")
    for part in parts:
        yield _indented(part) if is_new else replace(part, graph="", plan=(), cuts=(), tuning=(), _programs=())


def _heading(line: str) -> Report:
    return Report("", "", "", plan=(line,))


def _indented(part: Report) -> Report:
    return replace(part, plan=tuple(f"  {line}" for line in part.plan))
