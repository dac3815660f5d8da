"""Finds the writes and the changes of mode in Dynamo's graph, which limit where a tensor may be read."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import fx

from fusion.frontend.dynamo.attention.examples import name_of, value_of
from fusion.frontend.dynamo.internals import data_aliases, set_grad_enabled, tree_leaves
from fusion.frontend.dynamo.tracing.identities import storage_of
from fusion.frontend.dynamo.tracing.writes import has_inplace_flag

_AUGMENTED = frozenset("iadd isub imul itruediv ifloordiv imod ipow iand ior ixor setitem".split())  # noqa: SIM905


def is_in_place(node: fx.Node) -> bool:
    """Whether the op's name says that it writes to its first argument."""
    name = name_of(node)
    return name in _AUGMENTED or (name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_"))


def writes(node: fx.Node) -> bool:
    """Whether the op's name or its arguments say that it writes to a tensor."""
    return is_in_place(node) or has_inplace_flag(node) or "out" in node.kwargs


def is_ever_written(x: fx.Node) -> bool:
    """Whether any node of the graph writes to the tensor. A `foreach` op leaves no mark on Dynamo's example."""
    names = x, *(each for each in data_aliases(x.graph) if storage_of(each) is storage_of(x))
    has_foreach = any(name_of(user).startswith("_foreach") for each in names for user in each.users)
    return has_foreach or any(value_of(each)._version for each in names)


def caller_may_write(x: fx.Node) -> bool:
    """Whether the graph returns the tensor or a view of it, which may then change before the backward pass."""
    returned = x.graph.output_node().all_input_nodes
    return value_of(x).requires_grad and any(storage_of(each) is storage_of(x) for each in returned)


def may_be_written(tensors: Collection[fx.Node], start: fx.Node, end: fx.Node) -> bool:
    """Whether a node between `start` and `end` may write to one of the tensors."""
    storages = {storage_of(x) for x in tensors if is_ever_written(x)}
    node = start.next
    while storages and node < end:
        if any(storage_of(x) in storages for x in _written_by(node)):
            return True
        node = node.next
    return False


def _written_by(node: fx.Node) -> list[fx.Node]:
    if not name_of(node) or "out" in node.kwargs:
        return node.all_input_nodes
    is_written = is_in_place(node) or has_inplace_flag(node)
    return [x for x in tree_leaves(node.args[:1]) if isinstance(x, fx.Node)] if is_written else []


def records_gradients(node: fx.Node) -> bool:
    """Whether the node runs with gradients enabled."""
    switches = [x for x in node.graph.find_nodes(op="call_function", target=set_grad_enabled) if x < node]
    return bool(switches[-1].args[0]) if switches else torch.is_grad_enabled()


def stands_for(source: fx.Node, derived: fx.Node, user: fx.Node) -> bool:
    """Whether `user` may read `source` in the place of `derived`, which is made of it by views, casts and copies."""
    chain = [derived]
    while chain[-1] is not source:
        chain.append(chain[-1].all_input_nodes[0])
    if any(records_gradients(x) != records_gradients(user) for x in chain[:-1]) and value_of(source).requires_grad:
        return False
    return source is derived or not may_be_written(chain, chain[-2], user)
