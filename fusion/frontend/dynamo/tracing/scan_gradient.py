"""A scan over tuples with its gradient, which is a second such scan, from the end.

For `y[t] = f(y[t - 1], x[t])`, the total gradient of `y[t]` is the linear recurrence `h[t] = M[t] @ h[t + 1] + g[t]`,
where `M[t]` is the transposed Jacobian of `y[t + 1]` by `y[t]`. The scan composes the affine maps `(M, g)`. It leaves
out the components that no gradient reaches, and the entries of `M` that are always zero.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import networkx as nx
import torch
from torch import fx

from fusion.frontend.dynamo.ops.tuple_scan import tuple_scan
from fusion.frontend.dynamo.tracing.combiners import Leaves, call_combiner
from fusion.ir import DataType, Scalar
from fusion.ir.arithmetic import apply, cast
from fusion.ir.combining import CombineFunction, parameters
from fusion.ir.scalar import constant

Entry: TypeAlias = tuple[int, int]
"""A row and a column of an affine map."""
_OFFSET = -1
"""The column of an affine map that holds its offset."""


class DifferentiableScan(torch.autograd.Function):
    """`tuple_scan` of the leaves. `body` is Dynamo's graph of the same combiner, for autograd to differentiate."""

    @staticmethod
    def forward(ctx: Any, body: fx.GraphModule, combiner: str, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = tuple_scan(leaves, combiner)
        ctx.body = body
        ctx.save_for_backward(*leaves, *results)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(gradients)
        xs, ys = saved[:count], saved[count:]
        given = {n: g for n, g in enumerate(gradients) if g is not None}
        if not given:
            return (None,) * (2 + count)
        # The padding reaches no result. As it is part of a gradient, the forward pass cannot save the shifted copies.
        padding = next(iter(given.values()))[:1]
        previous_ys = [torch.cat([padding.to(y.dtype), y[:-1]]) for y in ys]
        earlier = [torch.cat([y[:-1], padding.to(y.dtype)]).flip(0) for y in ys]
        later = [torch.cat([x[1:], padding.to(x.dtype)]).flip(0) for x in xs]
        backwards = _solve(_transposed_jacobian(ctx.body, earlier, later), {n: g.flip(0) for n, g in given.items()})
        totals = {n: total.flip(0) for n, total in backwards.items()}
        xs = _variables(xs)
        with torch.enable_grad():
            through_combiner = _pull_back(call_combiner(ctx.body, [y.detach() for y in previous_ys], xs), xs, totals)
        is_first = (torch.arange(ys[0].size(0), device=ys[0].device) == 0).view(-1, *[1] * (ys[0].dim() - 1))
        reached = totals.keys() | through_combiner.keys()
        found = {n: torch.where(is_first, totals.get(n, 0), through_combiner.get(n, 0)) for n in sorted(reached)}
        return None, None, *map(found.get, range(count))


def _variables(leaves: Leaves) -> list[torch.Tensor]:
    return [x.detach().requires_grad_(x.is_floating_point()) for x in leaves]


def _pull_back(results: Leaves, operands: Leaves, gradients: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """The gradients of those operands that the results with `gradients` depend on. Both are keyed by position."""
    used, wanted = (
        [n for n in gradients if results[n].requires_grad],
        [n for n, x in enumerate(operands) if x.requires_grad],
    )
    if not used:
        return {}
    outputs, inputs = [results[n] for n in used], [operands[n] for n in wanted]
    found = torch.autograd.grad(outputs, inputs, [gradients[n] for n in used], retain_graph=True, allow_unused=True)
    return {n: gradient for n, gradient in zip(wanted, found, strict=True) if gradient is not None}


def _transposed_jacobian(body: fx.GraphModule, earlier: Leaves, later: Leaves) -> dict[Entry, torch.Tensor]:
    """The derivative of each result, as a column, by each component of `earlier` that it depends on, as a row."""
    earlier = _variables(earlier)
    with torch.enable_grad():
        results = call_combiner(body, earlier, [x.detach() for x in later])
    columns = (_pull_back(results, earlier, {n: torch.ones_like(result)}) for n, result in enumerate(results))
    return {(row, column): x for column, entries in enumerate(columns) for row, x in entries.items()}


def _solve(matrix: dict[Entry, torch.Tensor], given: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """The components of `h[t] = matrix[t] @ h[t - 1] + given[t]` that are not always zero."""
    known = matrix | {(row, _OFFSET): x for row, x in given.items()}
    # A product of the maps has an entry wherever a path leads from its row to its column.
    paths = nx.transitive_closure(nx.DiGraph(list(known)), reflexive=False)
    entries = sorted(
        (row, column) for row, column in paths.edges if column == _OFFSET or paths.has_edge(column, _OFFSET)
    )
    like = {row: x for (row, _), x in known.items()}
    leaves = [known[entry] if entry in known else torch.zeros_like(like[entry[0]]) for entry in entries]
    combiner = _composition(entries, [DataType.from_torch(x.dtype) for x in leaves])
    scanned = tuple_scan(leaves, combiner.to_json())
    return {row: x for (row, column), x in zip(entries, scanned, strict=True) if column == _OFFSET}


def _composition(entries: Sequence[Entry], dtypes: Sequence[DataType]) -> CombineFunction:
    """The function that composes two affine maps with these entries. The earlier map is applied first."""
    symbols = parameters(dtypes)
    first, second = dict(zip(entries, symbols, strict=False)), dict(zip(entries, symbols[len(entries) :], strict=True))

    def entry(row: int, column: int) -> Scalar:
        dtype = second[row, column].dtype
        pairs = ((x, first[k, column]) for (at, k), x in second.items() if at == row and (k, column) in first)
        terms = [apply("mul", cast(a, dtype), cast(b, dtype)) for a, b in pairs]
        terms += [second[row, column]] * (column == _OFFSET)
        return functools.reduce(functools.partial(apply, "add"), terms) if terms else constant(0, dtype)

    return CombineFunction(tuple(entry(*each) for each in entries))
