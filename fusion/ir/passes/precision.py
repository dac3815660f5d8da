"""Decides where floating-point arithmetic may be loose, and where it must be exact to the bit.

Each choice is made here, once for each node, and C++ compilers are told to make none. So a value has the same bits in
every loop and kernel that computes it, and the emulator's are the GPU's.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from fusion.ir.dtypes import DataType, Kind
from fusion.ir.graph import Graph, rebuild, topological
from fusion.ir.movement import VIEWS
from fusion.ir.ops import OPS
from fusion.ir.tensor import Call, Matmul, Pointwise, Reduce, Scan, Tensor


def mark_precision(graph: Graph) -> Graph:
    """Sets `approximate` on the elementwise ops that may take cheaper code, or be contracted into an FMA."""
    outputs = {output.value for output in graph.outputs}
    exact, compared = _needed_exactly(graph.nodes, outputs), compared_values(graph)

    def sole_user(x: Tensor) -> Tensor | None:
        return graph.users[x][0] if len(graph.users[x]) == 1 and x not in outputs else None

    def is_private_product(x: Tensor) -> bool:
        return _is(x, "mul") and not x.dtype.is_narrow and sole_user(x) is not None

    def may_contract(product: Tensor) -> bool:
        """A product must equal itself: `a * b - max(a * b)` is 0 at the maximum, and so is `a * a - b * b` at a tie."""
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
    """The results, with the precision of the ops since `operands` settled, whatever graph they are later part of.

    Without `exact`, the results are known to be rounded to a narrow float before anything depends on their last bits.
    """
    nodes = [x for x in topological(results, operands) if x not in operands]
    forms = _pinned_forms(nodes, set(results), _needed_exactly(nodes, results if exact else ()))
    new = rebuild(results, lambda old, x: replace(forms[old], operands=x.operands) if old in forms else x, operands)
    return [new[x] for x in results]


def pinned_forms(graph: Graph) -> dict[Tensor, Tensor]:
    """For a graph that will be cut apart: each op that leads to a decision, with its precision settled."""
    compared = {operand for x in filter(_chooses, graph.nodes) for operand in x.tensors}
    return _pinned_forms(graph.nodes, compared, _needed_exactly(graph.nodes, (each.value for each in graph.outputs)))


def _pinned_forms(nodes: Sequence[Tensor], reached: set[Tensor], exact: Container[Tensor]) -> dict[Tensor, Tensor]:
    """Pins the `reached` values, and all that could be computed again on the way to them."""
    forms: dict[Tensor, Tensor] = {}
    for x in reversed(nodes):
        if x in reached and not _accumulates(x):
            reached.update(x.tensors)
            if isinstance(x, Pointwise) and x.dtype.kind is Kind.FLOAT and not x.pinned:
                forms[x] = replace(x, pinned=True, approximate=_may_approximate(x, exact))
    return forms


def compared_values(graph: Graph) -> set[Tensor]:
    """The values that lead to a decision, or to a maximum or a minimum."""
    compared: set[Tensor] = set()
    for x in reversed(graph.nodes):
        if x in compared or _chooses(x):
            compared.update(x.tensors)
    return compared


def _needed_exactly(nodes: Sequence[Tensor], results: Iterable[Tensor]) -> set[Tensor]:
    """The values that reach a result, or a decision, without being rounded to a narrow float on the way."""
    exact = set(results)
    for x in reversed(nodes):
        rounds = _is(x, "cast") and x.dtype.is_narrow
        if not rounds and (x in exact or _decides(x)):
            exact.update(x.tensors)
    return exact


def _may_approximate(x: Pointwise, exact: Container[Tensor]) -> bool:
    has_cheaper_code = x.op not in ("cast", "mul") and OPS[x.op].approximate is not None
    return has_cheaper_code and (x.dtype.is_narrow or (x.dtype is DataType.Float and x not in exact))


def _decides(x: Tensor) -> bool:
    """Whether a rounding error in an operand can change the result by more than a rounding error."""
    return isinstance(x, Pointwise) and (x.dtype.kind is not Kind.FLOAT if x.op == "cast" else not OPS[x.op].continuous)


def _chooses(x: Tensor) -> bool:
    return _decides(x) or (isinstance(x, Reduce | Scan) and not _accumulates(x))


def _accumulates(x: Tensor) -> bool:
    """Whether the result depends on the order of its terms. Such a value is computed once, and then stored."""
    return isinstance(x, Matmul | Call) or (isinstance(x, Reduce | Scan) and x.op in ("sum", "prod"))


def _is_open(x: Pointwise) -> bool:
    return x.op != "cast" and x.dtype.kind is Kind.FLOAT and not x.pinned


def _is(x: Tensor, *ops: str) -> bool:
    return isinstance(x, Pointwise) and x.op in ops
