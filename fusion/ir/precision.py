"""Decides where floating-point arithmetic may be loose, and where it must be exact to the bit."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from fusion.ir.dtypes import DataType, Kind
from fusion.ir.graph import Graph
from fusion.ir.movement import VIEWS
from fusion.ir.ops import OPS
from fusion.ir.tensor import Cat, Copy, Gather, Pad, Pointwise, Tensor


def mark_precision(graph: Graph, *, contract: bool = True) -> Graph:
    """Sets `approximate` and `rounded` on the graph's elementwise ops.

    Without `contract`, every product is rounded, as a compiler may fuse one copy of an expression and not another.
    """
    exact, shared = _needed_exactly(graph), _shared(graph)
    originals = iter(graph.nodes)

    def mark(x: Tensor) -> Tensor:
        original = next(originals)
        if not isinstance(x, Pointwise) or x.op == "cast" or x.dtype.kind is not Kind.FLOAT or x.exact:
            return x
        # Fused into a subtraction, a product would differ from itself: `a * b - max(a * b)` could overflow an `exp`.
        if x.op == "mul" and (original in shared or not contract) and not x.dtype.is_narrow:
            return replace(x, rounded=True)
        if OPS[x.op].approximate and (x.dtype.is_narrow or (x.dtype is DataType.Float and original not in exact)):
            return replace(x, approximate=True)
        return x

    return graph.rewritten(mark)


def _needed_exactly(graph: Graph) -> set[Tensor]:
    """The values that reach an output, or a decision, without being rounded to a narrow float on the way."""
    exact = {output.value for output in graph.outputs}
    for x in reversed(graph.nodes):
        rounds = isinstance(x, Pointwise) and x.op == "cast" and x.dtype.is_narrow
        if not rounds and (x in exact or decides(x)):
            exact.update(x.tensors)
    return exact


def decides(x: Tensor) -> bool:
    """Whether a rounding error in an operand can change the result by more than a rounding error."""
    return isinstance(x, Pointwise) and (x.dtype.kind is not Kind.FLOAT if x.op == "cast" else not OPS[x.op].continuous)


def _shared(graph: Graph) -> set[Tensor]:
    uses = Counter(output.value for output in graph.outputs)
    for x in reversed(graph.nodes):
        for operand in x.tensors:
            uses[operand] += uses[x] if _passes_on(x) else 1
    return {x for x, count in uses.items() if count > 1}


def _passes_on(x: Tensor) -> bool:
    """Whether its elements are its operands' own, but for sign, so that a compiler can fuse a product through it."""
    if isinstance(x, Pointwise):
        return x.op in ("neg", "where")
    return isinstance(x, (*VIEWS, Pad, Cat, Gather, Copy))
