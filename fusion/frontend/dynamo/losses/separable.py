"""Finds out whether all the gradients of a loss's rows come from one number, which is a sum of one term for each row.

Then a row's gradient is known in the forward pass, up to that number's own, as soon as the row's softmax is.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from fusion.frontend.dynamo.attention.effects import is_in_place, records_gradients, writes
from fusion.frontend.dynamo.attention.elementwise import is_cast, is_step, plain_name
from fusion.frontend.dynamo.attention.examples import is_tensor, name_of, same, value_of
from fusion.frontend.dynamo.attention.patterns import readers
from fusion.frontend.dynamo.losses.patterns import RESHAPES, Reader
from fusion.frontend.dynamo.tracing.identities import storage_of

_ADDITIVE = ("add", "sub", "subtract", "neg", "negative", "sum", "mean")
_PRODUCTS = ("mul", "multiply")
_QUOTIENTS = ("div", "divide", "truediv", "true_divide")


class _Kind(enum.Enum):
    BY_ROW = enum.auto()
    """Its nth element depends on the nth row alone."""
    SUM = enum.auto()
    """Each element is a sum of terms, each of which depends on one row."""
    OTHER = enum.auto()


def scalar_loss(sources: Sequence[Reader]) -> list[fx.Node] | None:
    """The nodes from the readers of the logits to that number, which is the last. None if there is no such number."""
    starts = {
        each.node: _Kind.SUM if each.loss and each.loss["reduction"] != "none" else _Kind.BY_ROW for each in sources
    }
    graph, kinds, awaited = sources[0].node.graph, dict[fx.Node, _Kind](), set(starts)
    differentiable = _differentiable(graph)
    for node in graph.nodes:
        operands = [x for x in node.all_input_nodes if x in kinds and node in readers(x)]
        if node in starts or operands:
            kinds[node] = starts.get(node) or _kind(node, {x: kinds[x] for x in operands})
        if node in awaited:
            awaited.remove(node)
            if kinds[node] is _Kind.OTHER:
                return None
            if node in differentiable and not awaited and value_of(node).dim() == 0:
                body = _leading_to(node, kinds)
                return body if all(x in body for x in kinds if writes(x)) else None
            awaited.update(differentiable.intersection(readers(node)))
    return None


def _differentiable(graph: fx.Graph) -> set[fx.Node]:
    """The nodes through which a gradient may flow back, from the graph's outputs or from what it writes."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_end = node.op == "output" or writes(node) or node.is_impure()
        if (is_end or not found.isdisjoint(node.users)) and (not is_tensor(node) or value_of(node).requires_grad):
            found.add(node)
    return found


def _kind(node: fx.Node, operands: Mapping[fx.Node, _Kind]) -> _Kind:
    """The kind of a node, from the kinds of those operands that depend on the logits."""
    if not is_tensor(node) or _Kind.OTHER in operands.values() or (writes(node) and not _updates(node, operands)):
        return _Kind.OTHER
    if value_of(node).requires_grad and not records_gradients(node):  # It is a write or a view that autograd misses.
        return _Kind.OTHER
    name, given = plain_name(node), node.args
    only_moves = (name in RESHAPES and value_of(node).dtype is value_of(given[0]).dtype) or is_cast(node)
    if set(operands.values()) == {_Kind.BY_ROW}:
        keeps_rows = all(same(value_of(x).numel(), value_of(node).numel()) for x in operands)
        if keeps_rows and (only_moves or is_step(node) or name == "detach" or _is_pairwise_extreme(node)):
            return _Kind.BY_ROW
    places = [place for place, x in enumerate(given) if isinstance(x, fx.Node) and x in operands]
    is_scaled = not node.kwargs and (places == [0] or (name in _PRODUCTS and places == [1]))
    if name in _ADDITIVE or (name in (*_PRODUCTS, *_QUOTIENTS) and is_scaled):
        return _Kind.SUM
    return _Kind.SUM if places == [0] and len(operands) == 1 and (only_moves or name == "getitem") else _Kind.OTHER


def _updates(node: fx.Node, operands: Mapping[fx.Node, _Kind]) -> bool:
    """Whether the node overwrites a term of the loss that has no other name or reader, as `loss += other` does."""
    old: Any = node.args[0]
    is_own = is_in_place(node) and old in operands and len(readers(old)) == 1
    return is_own and all(storage_of(x) is not storage_of(old) for x in old.all_input_nodes if not is_in_place(old))


def _is_pairwise_extreme(node: fx.Node) -> bool:
    return name_of(node) in ("min", "max") and len(node.args) == 2 and all(map(is_tensor, node.args))


def _leading_to(end: fx.Node, among: Mapping[fx.Node, Any]) -> list[fx.Node]:
    found, frontier = {end}, [end]
    while frontier:
        node = frontier.pop()
        fresh = [x for x in node.all_input_nodes if x in among and x not in found and node in readers(x)]
        found.update(fresh)
        frontier += fresh
    return sorted(found)
