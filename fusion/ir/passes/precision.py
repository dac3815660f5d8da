"""Decides where floating-point arithmetic may be approximate or contracted into an FMA, and where it must be exact.

Each choice is made here, once for each node, and the C++ compilers are told to make none. So a value has the same bits
in every loop and kernel that computes it, and on the emulator as on the GPU.

An op *decides* if an error in an operand's last bit can change its result by more than a rounding error, as a
comparison does. A value is *pinned* if its precision is settled, so that it is the same in any graph that recomputes
it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Reversible, Sequence
from dataclasses import replace
from typing import TypeVar

from fusion.ir.attention import AttentionNode
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.graph import Graph, rebuild, topological
from fusion.ir.movement import VIEWS
from fusion.ir.ops import OPS
from fusion.ir.tensor import ExternMatmul, Matmul, Pointwise, Reduce, Scan, Search, Tensor, TupleScan

Node = TypeVar("Node")


def mark_precision(graph: Graph) -> Graph:
    """Sets `approximate` on the elementwise ops that may take cheaper code, or be contracted into an FMA."""
    outputs = {output.value for output in graph.outputs}
    exact, compared = _needed_exactly(graph.nodes, outputs), compared_values(graph)

    def sole_user(x: Tensor) -> Tensor | None:
        return graph.users[x][0] if len(graph.users[x]) == 1 and x not in outputs else None

    def is_private_product(x: Tensor) -> bool:
        return _is(x, "mul") and not x.dtype.is_narrow and sole_user(x) is not None

    def may_contract(product: Tensor) -> bool:
        """Whether an FMA may skip this rounding. `a * b - max(a * b)` and `a * a - b * b` must still be 0 at a tie."""
        user = sole_user(product)
        if isinstance(user, Pointwise):
            could_cancel = len(user.tensors) == 2 and all(_is(each, "mul") for each in user.tensors)
            return user.op in ("add", "sub", "tanh") and not (user.pinned or could_cancel)
        while isinstance(user, VIEWS):
            user = sole_user(user)
        return isinstance(user, Reduce) and user.op == "sum"

    def is_loose(x: Pointwise) -> bool:
        if x.op == "mul":
            return is_private_product(x) and may_contract(x)
        if x.op == "add":  # A kernel that loads the `erf` or `tanh` cannot merge the addition into it.
            return _is(x.source, "erf", "tanh") and (x not in compared or sole_user(x.source) is x)
        return _may_approximate(x, exact)

    originals = iter(graph.nodes)

    def mark(x: Tensor) -> Tensor:
        original = next(originals)
        if isinstance(x, Pointwise) and isinstance(original, Pointwise) and _is_open(x) and is_loose(original):
            return replace(x, approximate=True)
        return x

    return graph.rewritten(mark)


def pin(results: Sequence[Tensor], operands: Container[Tensor], *, exact: bool) -> list[Tensor]:
    """Pins all the ops between `operands` and `results`, and returns the new results.

    Without `exact`, the results are known to be rounded to a narrow float before anything depends on their last bits.
    """
    nodes = [x for x in topological(results, operands) if x not in operands]
    forms = _pinned_forms(nodes, set(results), _needed_exactly(nodes, results if exact else ()))
    new = rebuild(results, lambda old, x: replace(forms[old], operands=x.operands) if old in forms else x, operands)
    return [new[x] for x in results]


def without_fma(graph: Graph) -> Graph:
    """Pins every multiplication, addition and subtraction of floats, so that each is rounded by itself."""

    def rule(x: Tensor) -> Tensor:
        if isinstance(x, Pointwise) and x.op in ("mul", "add", "sub") and _is_open(x):
            return replace(x, pinned=True)
        return x

    return graph.rewritten(rule)


def pinned_forms(graph: Graph) -> dict[Tensor, Tensor]:
    """For a graph that will be cut into several: the pinned form of each op that leads to a decision or an extreme."""
    compared = {operand for x in filter(_chooses, graph.nodes) for operand in x.tensors}
    return _pinned_forms(graph.nodes, compared, _needed_exactly(graph.nodes, (each.value for each in graph.outputs)))


def _pinned_forms(nodes: Sequence[Tensor], reached: set[Tensor], exact: Container[Tensor]) -> dict[Tensor, Tensor]:
    """Pins the `reached` values, and all that could be recomputed on the way to them."""
    recomputed = upstream(nodes, _operands, seeds=reached, stops=_accumulates)
    return {
        x: replace(x, pinned=True, approximate=_may_approximate(x, exact))
        for x in nodes
        if x in recomputed and isinstance(x, Pointwise) and x.dtype.kind is Kind.FLOAT and not x.pinned
    }


def compared_values(graph: Graph) -> set[Tensor]:
    """The values that lead to a decision, or to a maximum or a minimum."""
    return upstream(graph.nodes, _operands, starts=_chooses)


def _needed_exactly(nodes: Sequence[Tensor], results: Iterable[Tensor]) -> set[Tensor]:
    """The values that reach a result, or a decision, without being rounded to a narrow float on the way."""
    return upstream(nodes, _operands, seeds=results, starts=_decides, stops=_rounds)


def upstream(
    nodes: Reversible[Node],
    operands: Callable[[Node], Iterable[Node]],
    *,
    seeds: Iterable[Node] = (),
    starts: Callable[[Node], bool] = lambda x: False,
    stops: Callable[[Node], bool] = lambda x: False,
) -> set[Node]:
    """The `seeds`, the operands of each node for which `starts` holds, and all the values that those depend on.

    The search does not look behind a value for which `stops` holds. `nodes` are in topological order, and may be of
    any kind: the `torch.compile` front end asks the same questions of FX nodes.
    """
    found = set(seeds)
    for x in reversed(nodes):
        if starts(x) or (x in found and not stops(x)):
            found.update(operands(x))
    return found


def _operands(x: Tensor) -> Iterable[Tensor]:
    return x.tensors


def _rounds(x: Tensor) -> bool:
    """Attention counts too, as it rounds its weights to the type of its operands."""
    return (_is(x, "cast") and x.dtype.is_narrow) or (isinstance(x, AttentionNode) and x.source.dtype.is_narrow)


def _may_approximate(x: Pointwise, exact: Container[Tensor]) -> bool:
    has_cheaper_code = x.op not in ("cast", "mul") and OPS[x.op].approximate is not None
    return has_cheaper_code and (x.dtype.is_narrow or (x.dtype is DataType.Float and x not in exact))


def _decides(x: Tensor) -> bool:
    """Whether a rounding error in an operand can change the result by more than a rounding error."""
    if isinstance(x, TupleScan):
        return not all(OPS[op].continuous for op in x.combiner.ops)
    if not isinstance(x, Pointwise):
        return isinstance(x, Search)
    return x.dtype.kind is not Kind.FLOAT if x.op == "cast" else not OPS[x.op].continuous


def _chooses(x: Tensor) -> bool:
    """Whether `x` decides, or picks a maximum or a minimum."""
    return _decides(x) or (isinstance(x, Reduce | Scan) and not _accumulates(x))


def _accumulates(x: Tensor) -> bool:
    """Whether the result depends on the order of its terms. Such a value is computed once, and then stored."""
    is_total = isinstance(x, Reduce | Scan) and x.op not in ("max", "min")
    return isinstance(x, Matmul | ExternMatmul | AttentionNode) or is_total


def _is_open(x: Pointwise) -> bool:
    """Whether the precision of `x` is still to be chosen."""
    return x.op != "cast" and x.dtype.kind is Kind.FLOAT and not x.pinned


def _is(x: Tensor, *ops: str) -> bool:
    return isinstance(x, Pointwise) and x.op in ops
