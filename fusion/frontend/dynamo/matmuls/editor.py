"""Adds, moves and drops the nodes of an ATen graph, and keeps their traced values right."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.matmuls.matrices import Matrix, Product, as_matrix, as_product, is_column_major
from fusion.frontend.dynamo.nodes import example, is_plain_matmul, is_view, mutates
from fusion.frontend.dynamo.ops import TABLE
from fusion.frontend.dynamo.ops.table import aten

REACH = 16
"""A matmul may move past this many others. Moving it further would hold its operands or its result for too long."""


class Editor:
    def __init__(self, graph: Graph, least_elements: int) -> None:
        self.graph, self.least_elements = graph, least_elements
        self._made: dict[tuple[Any, str], Node] = {}

    def products(self) -> Iterator[Product]:
        return filter(None, map(as_product, list(self.graph.nodes)))

    def call(self, target: Callable[..., Any], *arguments: Any, **options: Any) -> Node:
        """Adds a node at the graph's insertion point. An equal `cat` or `t` that is nearby is used again."""
        node = self.graph.call_function(target, arguments, options)
        equal = self._made.get(key := (target, repr((arguments, options))))
        if equal is not None and _can_stand_in(equal, node):
            if node < equal:
                node.prepend(equal)
            self.graph.erase_node(node)
            return equal
        with example(node.all_input_nodes[0]).fake_mode:
            node.meta["val"] = target(*map_arg(arguments, example), **options)
        self._made[key] = node
        return node

    def view(self, matrix: Matrix) -> Node:
        return self.call(aten.t.default, matrix.source) if matrix.is_transposed else matrix.source

    def transposed(self, x: Node) -> Node:
        source, is_transposed = as_matrix(x)
        return self.view(Matrix(source, not is_transposed))

    def joined(self, parts: Sequence[Node], dim: int, *, column_major: bool) -> Node:
        """The matrices side by side along `dim`, in a copy with this memory order. One that has it stays as it is."""
        if len(parts) == 1 and is_column_major(parts[0]) == column_major:
            return parts[0]
        if column_major:
            return self.transposed(self.joined([*map(self.transposed, parts)], 1 - dim, column_major=False))
        parts = [self.view(as_matrix(each)) for each in parts]
        return self.call(aten.cat.default, parts, dim) if len(parts) > 1 else self.dense(parts[0])

    def dense(self, x: Node) -> Node:
        return self.call(aten.clone.default, x, memory_format=torch.contiguous_format)

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.drop(old)

    def drop(self, node: Node) -> None:
        """Erases a node if nothing uses it, and then likewise the nodes that only it used."""
        if (
            not node.users
            and not node._erased
            and node.op == "call_function"
            and (is_plain_matmul(node) or may_move(node))
        ):
            operands = node.all_input_nodes
            self.graph.erase_node(node)
            for each in operands:
                self.drop(each)


def is_write(node: Node) -> bool:
    """Whether the node may write in place. A Python function, such as a fence, does not declare that."""
    return mutates(node) or (inspect.isfunction(node.target) and not is_plain_matmul(node))


def may_move(node: Node) -> bool:
    return _is_light(node) and not node.is_impure()


def is_within_reach(start: Node, end: Node) -> bool:
    """Whether at most `REACH` matmuls lie between two nodes, and no other call or write."""
    passed = 0
    while (start := start.next) is not end:
        passed += is_plain_matmul(start)
        if passed > REACH or not (is_plain_matmul(start) or _is_light(start)):
            return False
    return True


def cone(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The nodes that any number of steps to `neighbours` lead to from `starts`, in the graph's order."""
    found = frontier = set(starts)
    while frontier := {each for node in frontier for each in neighbours(node)} - found:
        found = found | frontier
    return sorted(found)


def _can_stand_in(equal: Node, node: Node) -> bool:
    """Whether an equal node that is still in use can do for `node`. A view costs no memory, so it may be far away."""
    if not equal.users or node.target not in (aten.cat.default, aten.t.default):
        return False
    return is_view(node) or is_within_reach(*sorted((equal, node)))


def _is_light(node: Node) -> bool:
    """Whether the node is a view, arithmetic on sizes, or work for a memory-bound kernel."""
    if isinstance(op := node.target, OpOverload):
        is_known = is_view(node) or op.overloadpacket in TABLE or op.overloadpacket is aten.sym_size
        return is_known and not mutates(node) and not node.meta.get("unbacked_bindings")
    return node.op in ("placeholder", "get_attr") or getattr(op, "__module__", "") == operator.add.__module__
