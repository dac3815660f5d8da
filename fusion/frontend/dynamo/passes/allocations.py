"""Lets ATen allocate the uninitialised tensors that a custom op or a Triton kernel fills.

In a kernel, an empty tensor is zeros. Storing those for an op that overwrites them would cost a pass over the memory.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fusion.frontend.dynamo.nodes import base, example, first
from fusion.frontend.dynamo.ops.factories import EMPTY
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.updates import TRITON, update_of


def allocate_outputs(graph: Graph) -> None:
    """Gives each empty operand that such an op writes an allocation of its own, as tracing may have merged several."""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        update = update_of(node)
        if update is None or getattr(base(update.source).target, "overloadpacket", None) not in EMPTY:
            continue
        call: Any = first(node)
        fresh, key = _allocation(call, update.source), node.args[1]
        if update.wrapper == TRITON:
            call.update_kwarg("kwargs", {**call.kwargs["kwargs"], key: fresh})
        else:
            bases = list(call.kwargs["_all_bases"])
            bases[key - len(example(call))] = fresh
            call.update_kwarg("_all_bases", bases)


def _allocation(before: Node, like: Node) -> Node:
    graph, x = before.graph, example(like)

    def number(op: Any, dim: int, value: int | torch.SymInt) -> int | Node:
        if isinstance(value, int):
            return value
        made = graph.call_function(op, (like, dim))
        made.meta["val"] = value
        return made

    options = {"dtype": x.dtype, "device": x.device}
    with graph.inserting_before(before), x.fake_mode:
        shape = [number(aten.sym_size.int, *each) for each in enumerate(x.shape)]
        strides = [number(aten.sym_stride.int, *each) for each in enumerate(x.stride())]
        node = graph.call_function(aten.empty_strided.default, (shape, strides), options)
        node.meta.update(val=aten.empty_strided.default(x.shape, x.stride(), **options), is_allocation=True)
    return node
