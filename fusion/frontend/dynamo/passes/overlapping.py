"""Starts each collective as early as memory allows, and waits for it where its result is first needed.

Tracing puts a wait right after its collective, so nothing would run while the data is in flight. Collectives never
change places with each other, so the ranks agree on their order even if their sizes, and so their plans, differ.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch.fx import Graph, Node

from fusion.frontend.dynamo.collectives import is_start, is_wait
from fusion.frontend.dynamo.internals import OpOverload, tree_leaves
from fusion.frontend.dynamo.nodes import (
    SYMBOLIC,
    base,
    example,
    first,
    is_attention,
    is_plain_matmul,
    is_view,
    mutates,
    readers,
    traced_value,
)
from fusion.frontend.dynamo.ops import TABLE
from fusion.frontend.dynamo.passes.draws import reads_generator

REACH = 512
"""The most nodes that a collective or a wait moves past, which keeps the pass linear. That is several layers."""


def overlap_collectives(graph: Graph) -> None:
    """Reorders the graph. Its peak of memory grows by at most the buffers of its largest collective."""
    if not (starts := list(filter(is_start, graph.nodes))):
        return
    order = _Order(graph, slack=max(sum(map(_nbytes, [node, *node.all_input_nodes])) for node in starts))
    for node in starts:
        _start_early(order, node)
    for node in filter(is_wait, order.nodes[::-1]):
        if not _is_bypassed(node):
            _wait_late(order, node)
    output = graph.output_node()
    for node in order.nodes[:-1]:
        output.prepend(node)


def _start_early(order: _Order, start: Node) -> None:
    """Moves a collective, and what its operands are computed from, ahead of the library calls that it does not need."""
    end, needed, places = order.position[start], {start}, []
    for place in range(end - 1, max(end - REACH, 0) - 1, -1):
        node = order.nodes[place]
        is_needed = not needed.isdisjoint(node.users)
        if _is_barrier(node) or is_start(node) or (is_needed and (is_wait(node) or reads_generator(node))):
            break
        if is_needed:
            needed.add(node)
        elif _is_long(node):
            places.append(place)
    order.move_furthest([range(place, end + 1) for place in places], needed, to_front=True)


def _wait_late(order: _Order, wait: Node) -> None:
    """Moves a wait, and the fusible work on its result, behind the calls and collectives that do not need it."""
    start, following, ends, has_passed = order.position[wait], {wait}, [], False
    for place in range(start + 1, min(start + REACH, len(order.nodes))):
        node = order.nodes[place]
        follows, is_call = not following.isdisjoint(node.all_input_nodes), _is_long(node) or is_start(node)
        stops = _is_barrier(node) or (follows and (is_call or reads_generator(node)))
        if has_passed and (stops or is_call):  # A call keeps the work that may become its epilogue.
            ends.append(place)
        if stops:
            break
        if follows:
            following.add(node)
        has_passed |= is_call
    order.move_furthest([range(start, end) for end in ends], following, to_front=False)


def _is_long(node: Node) -> bool:
    """Whether a node is a matmul, attention or another library call, which is worth running beside a collective."""
    if is_plain_matmul(node) or is_attention(node):
        return True
    op = node.target
    is_call = isinstance(op, OpOverload) and op.namespace == "aten" and op.overloadpacket not in TABLE
    return is_call and not is_view(node) and _nbytes(node) > 0


def _is_barrier(node: Node) -> bool:
    """Whether nothing may move across a node. A custom op or a subgraph may make collectives of its own."""
    op = node.target
    if node.op == "get_attr" or op is operator.getitem or is_plain_matmul(node) or is_attention(node):
        return False
    if node.op != "call_function" or mutates(node) or node.meta.get("unbacked_bindings"):
        return True
    if is_wait(node):
        return _is_bypassed(node)
    if not isinstance(op, OpOverload):
        return not isinstance(example(node), SYMBOLIC)
    is_known = op.namespace in ("aten", "prims") or op.overloadpacket in TABLE
    return not (is_start(node) or (is_known and not node.is_impure(impure_random=False)))


def _is_bypassed(wait: Node) -> bool:
    """Whether later work reads the awaited memory, but not through the wait's result. Only the order protects that."""
    return any(node > wait and not is_wait(node) for node in readers(base(first(wait))))


class _Order:
    """An order of the graph's nodes, with the memory that is held between them if no ops are fused."""

    def __init__(self, graph: Graph, slack: int) -> None:
        self.nodes = list(graph.nodes)
        self.position = {node: place for place, node in enumerate(self.nodes)}
        self._nbytes = {node: _nbytes(node) for node in self.nodes if _allocates(node)}
        self._touched = {node: self._nbytes.keys() & map(_owner, _in_use(node)) for node in self.nodes}
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for node, owners in self._touched.items():
            for owner in owners:
                self._users[owner].append(node)
        self._held = [0] * (len(self.nodes) + 1)
        """The bytes that are held just before each position."""
        peak, self._held = self._simulate(0, self.nodes)
        self._budget = peak + slack

    def move_furthest(self, spans: Sequence[range], moved: set[Node], *, to_front: bool) -> None:
        """Moves nodes to one end of the longest span for which memory suffices. Each span contains the one before."""

        def reordered(span: range) -> list[Node]:
            return sorted(self.nodes[span.start : span.stop], key=lambda node: (node in moved) != to_front)

        def is_too_far(span: range) -> bool:
            return self._simulate(span.start, reordered(span))[0] > self._budget

        if count := bisect.bisect_left(spans, True, key=is_too_far):
            span = spans[count - 1]
            nodes = self.nodes[span.start : span.stop] = reordered(span)
            self._held[span.start : span.stop + 1] = self._simulate(span.start, nodes)[1]
            self.position.update(zip(nodes, span, strict=True))

    def _simulate(self, start: int, nodes: Sequence[Node]) -> tuple[int, list[int]]:
        """The peak, and what is held before and after each node, if the nodes from `start` on had this order."""
        last = {owner: node for node in nodes for owner in self._touched[node]}
        freed: dict[Node, int] = defaultdict(int)
        for owner, node in last.items():
            if all(self.position[user] < start + len(nodes) for user in self._users[owner]):
                freed[node] += self._nbytes[owner]
        peak, held = 0, [self._held[start]]
        for node in nodes:
            peak = max(peak, during := held[-1] + self._nbytes.get(node, 0))
            held.append(during - freed[node])
        return peak, held


def _allocates(node: Node) -> bool:
    """Whether a node brings memory that the graph frees. Of the arguments, only what was saved for it counts."""
    return "donated" in node.meta if node.op == "placeholder" else node.op == "call_function" and _owner(node) is node


def _owner(node: Node) -> Node:
    """The node that allocated this one's memory."""
    while is_view(node) or is_wait(node) or node.target is operator.getitem:
        node = first(node)
    return node


def _in_use(node: Node) -> Iterable[Node]:
    """The nodes whose memory must exist when this one runs. A collective reads its operands until its wait."""
    in_flight = _owner(node).all_input_nodes if is_wait(node) else ()
    return node, *node.all_input_nodes, *in_flight


def _nbytes(node: Node) -> int:
    """The bytes of a node's tensors at the traced sizes. A size that depends on data counts as 1."""
    tensors = (x for x in tree_leaves(example(node)) if isinstance(x, torch.Tensor) and not x.is_nested)
    return sum(math.prod(traced_value(size) or 1 for size in x.shape) * x.itemsize for x in tensors)
