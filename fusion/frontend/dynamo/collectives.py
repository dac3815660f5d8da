"""Recognises the collectives of DTensor and `torch.distributed` in a traced graph."""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from fusion.backends.torch_internals import named_arguments
from fusion.frontend.dynamo.internals import OpOverload, tree_leaves
from fusion.frontend.dynamo.nodes import base, example, first
from fusion.runtime.communication import Collective
from fusion.runtime.sharded.internals import ranks_of_group

_KINDS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "shard_dim_alltoall": "all_to_all",
    "broadcast": "broadcast",
}
"""The kind of collective for each prefix of an op's name."""


def _name(node: Node) -> str:
    op = node.target
    return op.__name__ if isinstance(op, OpOverload) and op.namespace in ("_c10d_functional", "_dtensor") else ""


def is_wait(node: Node) -> bool:
    """Whether the node waits for the result of a collective."""
    return _name(node).startswith("wait_tensor")


def _kind(node: Node) -> str | None:
    name = _name(node)
    return next((kind for stem, kind in _KINDS.items() if name.startswith(stem)), None) if name else None


def is_start(node: Node) -> bool:
    """Whether the node starts a collective."""
    return _kind(node) is not None


def awaited(wait: Node) -> Node:
    """The node that started what a wait is for. That is an argument if the collective began outside the graph."""
    source = base(first(wait))
    return first(source) if source.target is operator.getitem else source


def as_collective(node: Node) -> Collective | None:
    """The collective that the node starts, if it starts one."""
    if (kind := _kind(node)) is None:
        return None
    arguments = named_arguments(node.target, node.args, node.kwargs)
    group, op = arguments["group_name"], arguments.get("reduce_op", "")
    buffers = [*map(example, node.all_input_nodes)], example(node)
    nbytes = max(sum(int(x.numel()) * x.itemsize for x in tree_leaves(each) if torch.is_tensor(x)) for each in buffers)
    return Collective(kind, nbytes, ranks_of_group(example(group) if isinstance(group, Node) else group), str(op))
