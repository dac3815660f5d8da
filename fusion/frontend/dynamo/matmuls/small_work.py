"""Gathers the small work around matmuls in one place, where equal kernels share a launch.

Under autocast, each of an adapter's weights is cast before its matmul, and each of its gradients after one. Left
between the matmuls, every cast would be a launch of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from fusion.frontend.dynamo.matmuls.editor import Editor, cone, is_write, may_move
from fusion.frontend.dynamo.matmuls.matrices import elements
from fusion.frontend.dynamo.nodes import example, is_plain_matmul, is_view

SMALL_BYTES = 1 << 20
"""Moving a tensor of this size takes less time than a launch."""
MOST_HELD_BYTES = 32 << 20
"""The work that is gathered in one place holds at most this much memory for longer than it did."""


def gather_small_work(editor: Editor) -> None:
    """Moves up what computes small operands from inputs alone, and down what only turns small results into outputs."""
    nodes = [node for node in editor.graph.nodes if node.op == "call_function"]
    _gather(nodes, lambda node: node.all_input_nodes, "placeholder", Node.prepend)
    nodes = [node for node in reversed(editor.graph.nodes) if node.op == "call_function"]
    _gather(nodes, lambda node: node.users, "output", Node.append)


def _gather(
    nodes: list[Node], neighbours: Callable[[Node], Iterable[Node]], end: str, move: Callable[[Node, Node], None]
) -> None:
    """Visits the nodes from one `end` of the graph, and moves small work back to the first matmul that it has met."""
    small: dict[Node, int] = {}  # The small work that depends only on that end, with its number in the visit.
    placed: set[Node] = set()  # What of it is between that end and `place` already.
    place, held = None, 0.0
    for number, node in enumerate(nodes):
        if is_write(node) or held > MOST_HELD_BYTES:
            place, held = None, 0
        if all(x.op == end or x in small for x in neighbours(node)) and _is_small(node):
            small[node] = number
        elif is_plain_matmul(node) and place is None:
            place = node
            placed.update(small)
        elif is_plain_matmul(node) and place is not None:
            work = cone([node], lambda each: (x for x in neighbours(each) if x in small and x not in placed))
            for each in sorted(set(work) - {node}, key=small.__getitem__):
                move(place, each)
                placed.add(each)
                held += 0 if is_view(each) else _bytes(each)


def _is_small(node: Node) -> bool:
    return may_move(node) and all(_bytes(each) <= SMALL_BYTES for each in (node, *node.all_input_nodes))


def _bytes(node: Node) -> float:
    """A tensor whose size depends on data counts as large."""
    value = example(node)
    return (elements(node) or math.inf) * value.itemsize if isinstance(value, torch.Tensor) else 0
