"""Decides where each output lives: in an input, in memory of its own, or in a view of either."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from fusion.backends.outputs import is_view_of_input
from fusion.ir import primitives
from fusion.ir.formats.scale_layouts import is_cropped_buffer
from fusion.ir.graph import Graph, Output
from fusion.ir.layout import Layouts, as_view
from fusion.ir.movement import view_base
from fusion.ir.passes.complexity import bound_complexity, store_around_searches
from fusion.ir.passes.precision import mark_precision
from fusion.ir.passes.simplify import simplify
from fusion.ir.passes.totals import total_by_rows
from fusion.ir.passes.verify import verify
from fusion.ir.tensor import Broadcast, Copy, ExternMatmul, Input, Permute, Reshape, Scatter, Tensor
from fusion.scheduler.attention.operands import copy_attention_operands


@dataclass(frozen=True)
class Result:
    """A returned tensor: `value` is `base`, or a view of it."""

    value: Tensor
    base: Tensor


def optimize(
    graph: Graph,
    *,
    assign: Callable[[Graph], Graph] = lambda graph: graph,
    history: list[tuple[str, Graph]] | None = None,
) -> tuple[Graph, list[Result]]:
    """Runs the graph passes. Gives a graph whose outputs are the distinct values to store, and what to return.

    Only an output that was written as a view of an input shares its memory, whatever the simplifier finds. `assign`
    decides who runs each matmul. `history` gets the graph after each pass.
    """
    passes: dict[str, Callable[[Graph], Graph]] = {
        "simplify": simplify,
        "total_by_rows": total_by_rows,
        "bound_complexity": bound_complexity,
        "store_around_searches": store_around_searches,
        "dispatch_matmuls": assign,
        "copy_attention_operands": copy_attention_operands,
        "mark_precision": mark_precision,
        "scatter_into_copies": _scatter_into_copies,
    }
    simple, history = graph, [] if history is None else history
    for name, rewrite in passes.items():
        simple = rewrite(simple)
        history.append((name, simple))
    storage = _Storage(Layouts(simple.nodes))
    targets = {graph.inputs[output.target] for output in graph.outputs if output.target is not None}
    updates: dict[Tensor, Output] = {}
    returned = []
    results: dict[Tensor, Result] = {}
    for written, output in zip(graph.outputs, simple.outputs, strict=True):
        x, base = written.value, view_base(written.value)
        if output.target is not None:
            target = graph.inputs[output.target]
            assert isinstance(target, Input)
            is_there = isinstance(output.value, Scatter) and output.value.source is target
            updates[target] = output if is_there else replace(output, value=primitives.copy(output.value, target.order))
            returned += [Result(target, target)] * output.returned
            continue
        if isinstance(base, Input) and base not in targets and as_view(x, base, storage.layouts[base]) is not None:
            results.setdefault(x, Result(x, base))
        elif x not in results:
            results[x] = storage.result(output.value, required_order(x))
        returned.append(results[x])
    # In-place writes go last, so that other readers of their targets tend to run before them.
    placed = verify(Graph(simple.inputs, (*map(Output, storage.values), *updates.values())))
    history.append(("place_outputs", placed))
    return placed, returned


def simplify_keeping_copies(graph: Graph) -> Graph:
    """Simplifies for a back end that places its own outputs. One that needs its own memory or order stays a `Copy`."""
    simple, outputs = simplify(graph), []
    for written, output in zip(graph.outputs, simple.outputs, strict=True):
        order = required_order(written.value)
        became_a_view = is_view_of_input(output.value) and not is_view_of_input(written.value)
        outputs.append(
            replace(output, value=primitives.copy(output.value, order)) if order or became_a_view else output
        )
    return replace(simple, outputs=tuple(outputs))


def _scatter_into_copies(graph: Graph) -> Graph:
    """Gives each scatter a copy of its source to overwrite.

    It needs none of an input that it updates in place, or of another scatter's result that nothing else reads.
    """
    values = {output.value for output in graph.outputs}
    expendable = {
        x.source
        for output in graph.outputs
        if isinstance(x := output.value, Scatter) and output.target is not None
        if x.source is graph.inputs[output.target]
    }
    expendable |= {x.source for x in graph.nodes if isinstance(x, Scatter) and isinstance(x.source, Scatter)}
    originals = iter(graph.nodes)

    def may_overwrite(x: Tensor) -> bool:
        is_private = graph.users[x.source] == [x] and x.source not in values and x.source not in x.operands[1:]
        return is_private and x.source in expendable

    def rewrite(x: Tensor) -> Tensor:
        original = next(originals)
        if not isinstance(x, Scatter) or may_overwrite(original):
            return x
        return replace(x, operands=(primitives.copy(x.source, boundary=True), *x.operands[1:]))

    return graph.rewritten(rewrite)


def required_order(x: Tensor) -> tuple[int, ...] | None:
    """The memory order that was asked for an output, if any."""
    while isinstance(x, Copy):
        if x.order is not None:
            return x.order
        x = x.source
    return None


class _Storage:
    """The values that are stored for the caller. No two outputs share one."""

    def __init__(self, layouts: Layouts) -> None:
        self.layouts = layouts
        self.values: dict[Tensor, None] = {}

    def result(self, x: Tensor, order: tuple[int, ...] | None) -> Result:
        """Stores an output. A broadcast stores only its source, and a view of a library's result needs no copy."""
        base = x
        while isinstance(base, Permute | Reshape):
            base = base.source
        rearranges = isinstance(base, ExternMatmul) and base not in self.values and as_view(x, base, self.layouts[base])
        if order is None and rearranges:
            return Result(x, self._store(base))
        if order is None and (isinstance(x, Broadcast) or is_cropped_buffer(x)):
            base = self._store(x.source)
            return Result(replace(x, operands=(base, *x.scalars)), base)
        base = self._store(x, order)
        return Result(base, base)

    def _store(self, x: Tensor, order: tuple[int, ...] | None = None) -> Tensor:
        in_an_input = isinstance(x.source if isinstance(x, Scatter) else x, Input)
        if in_an_input or x in self.values or order not in (None, self.layouts.order(x)):
            x = primitives.copy(x, order)
        self.values[x] = None
        return x
