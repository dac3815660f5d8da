"""Recognises the collectives of DTensor and `torch.distributed` in a traced graph, so that `explain` lists them."""

from __future__ import annotations

import torch
from torch.fx import Node

from fusion.frontend.dynamo.internals import OpOverload, tree_leaves
from fusion.frontend.dynamo.nodes import example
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
"""By the start of an op's name."""


def _name(node: Node) -> str:
    op = node.target
    return op.__name__ if isinstance(op, OpOverload) and op.namespace in ("_c10d_functional", "_dtensor") else ""


def is_wait(node: Node) -> bool:
    return _name(node).startswith("wait_tensor")


def as_collective(node: Node) -> Collective | None:
    kind = next((kind for stem, kind in _KINDS.items() if _name(node).startswith(stem)), None)
    if kind is None:
        return None
    assert isinstance(node.target, OpOverload)
    names = (each.name for each in node.target._schema.arguments)
    arguments = dict(zip(names, node.args)) | dict(node.kwargs)
    group, op = arguments["group_name"], arguments.get("reduce_op", "")
    buffers = [*map(example, node.all_input_nodes)], example(node)
    nbytes = max(sum(int(x.numel()) * x.itemsize for x in tree_leaves(each) if torch.is_tensor(x)) for each in buffers)
    return Collective(kind, nbytes, ranks_of_group(example(group) if isinstance(group, Node) else group), str(op))
