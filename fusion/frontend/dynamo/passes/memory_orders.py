"""Lays out elementwise results for all their readers, where eager would follow the first operand.

A residual stream that leaves a convolution transposed stays so in eager, although every norm and matmul that meets it
wants rows. Here the results of connected elementwise ops, as far as nothing can observe their strides, form a *family*.
Each tensor that the family reads or leads to, and each reduction of its rows, votes for the family's memory order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from networkx.utils import UnionFind
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.nodes import example, has_memory, memory_order, mutates, traced_value
from fusion.frontend.dynamo.ops import TABLE
from fusion.frontend.dynamo.ops.table import aten, prims
from fusion.ir import Tensor, primitives

LEAD = 2
"""The votes by which an order must beat eager's, as changing the order may take a pass over memory of its own."""
_COPIES = (aten.clone, aten._to_copy, prims.convert_element_type)
_REDUCTIONS = (aten.sum, aten.mean, aten.var, aten.var_mean, aten.amax, aten.amin, aten.linalg_vector_norm)


def choose_memory_orders(graph: Graph) -> None:
    """Changes the traced strides of the nodes that are better laid out otherwise.

    The ops stay as they are, so ATen can still run the graph. In a joint graph, a saved tensor changes in both passes.
    """
    elementwise = set(filter(_is_elementwise, graph.nodes))
    members = {node for node in elementwise if all(x in elementwise or _ignores_strides(x) for x in node.users)}
    families: UnionFind[Node] = UnionFind(members)
    for node in members:
        families.union(node, *members.intersection(_full_operands(node)))
    for family in families.to_sets():
        _choose(sorted(family))


def in_chosen_order(node: Node, value: Any) -> Any:
    """The node's value in the IR, with the order that was chosen for it. Later values follow their operands'."""
    if "transposes" not in node.meta or not isinstance(value, Tensor):
        return value
    return primitives.copy(value, memory_order(example(node)), boundary=node.meta["transposes"] == "first")


def follows_chosen_order(node: Node) -> bool:
    """Whether ATen could give an elementwise result other strides than the traced ones, as an order was changed.

    That matters for the few such ops that have no kernel, such as a copy to another device.
    """
    return any("is_reordered" in each.meta for each in (node, *node.all_input_nodes)) and _is_elementwise(node)


def _choose(family: list[Node]) -> None:
    members = set(family)
    operands = dict.fromkeys(x for node in family for x in _full_operands(node) if x not in members)
    readers = dict.fromkeys(x for node in family for x in node.users if x not in members)
    results = (x for x in readers if _packet(x) not in _REDUCTIONS and not members.isdisjoint(_full_operands(x)))
    norms = sum(map(_reduces_rows, readers))
    votes = Counter(memory_order(example(x)) for x in (*operands, *results))
    votes[tuple(range(example(family[0]).dim()))] += norms
    ((winner, most),) = votes.most_common(1)
    for node in family:
        x = example(node)
        if most >= votes[memory_order(x)] + LEAD:
            with x.fake_mode:
                node.meta["val"] = torch.empty_permuted(x.shape, winner, dtype=x.dtype, device=x.device)
            node.meta["is_reordered"] = True
            if any(memory_order(example(each)) != winner for each in _full_operands(node)):
                # A row kernel would read the operand with a stride, so a kernel before it transposes.
                node.meta["transposes"] = "first" if norms else "anywhere"


def _is_elementwise(node: Node) -> bool:
    """Whether a kernel computes the node's result element by element, and could store it in any order."""
    op, x = node.target, example(node)
    if not isinstance(op, OpOverload) or op.overloadpacket not in TABLE or mutates(node) or not has_memory(node):
        return False
    follows_operands = (torch.Tag.pointwise in op.tags or op.overloadpacket in _COPIES) and not _has_format(node)
    return follows_operands and x.dim() > 1 and (x.is_floating_point() or x.dtype is torch.bool) and _is_known(x)


def _full_operands(node: Node) -> Iterator[Node]:
    """The operands that have an element of their own for each element of the node's result."""
    result = example(node)
    for each in node.all_input_nodes:
        x = example(each)
        is_full = has_memory(each) and x.dim() == result.dim() and statically_known_true(sym_eq(x.shape, result.shape))
        if is_full and all(map(traced_value, x.stride())):
            yield each


def _has_format(node: Node) -> bool:
    return node.kwargs.get("memory_format") not in (None, torch.preserve_format)


def _is_known(x: torch.Tensor) -> bool:
    return None not in map(traced_value, x.shape)


def _ignores_strides(reader: Node) -> bool:
    """Whether neither a reader's values nor its strides depend on its operand's strides, in a kernel or in ATen."""
    return _packet(reader) in _REDUCTIONS or (_packet(reader) in _COPIES and _has_format(reader))


def _reduces_rows(node: Node) -> bool:
    """Whether the node reduces the last dim alone, or is a copy for an op that does."""
    if _packet(node) in _COPIES:
        return any(map(_reduces_rows, node.users))
    if _packet(node) not in _REDUCTIONS:
        return False
    dims: Any = next((each for each in node.args[1:] if isinstance(each, list)), [])
    return len(dims) == 1 and (dims[0] + 1) % max(example(node.all_input_nodes[0]).dim(), 1) == 0


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
