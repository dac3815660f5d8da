"""Sorts small integers, such as the experts that a router chose, as bytes. A radix sort takes a pass for each byte."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion.frontend.dynamo.nodes import example, first, insert_call
from fusion.frontend.dynamo.ops.table import aten

SORTS = (aten.sort.default, aten.sort.stable)
_NARROW = (torch.uint8, torch.int16)
_SAME_VALUES = (aten.view.default, aten._unsafe_view.default, aten.clone.default, aten.detach.default)


def narrow_sort_keys(graph: Graph) -> None:
    for sort in [node for target in SORTS for node in graph.find_nodes(op="call_function", target=target)]:
        keys, results = first(sort), list(sort.users)
        if (dtype := _narrow_type(keys)) is None or not results or not example(keys).is_contiguous():
            continue
        narrow = insert_call(sort, aten._to_copy.default, keys, dtype=dtype)
        ordered = insert_call(sort, sort.target, narrow, *sort.args[1:], **sort.kwargs)
        for result in results:
            picked = insert_call(result, operator.getitem, ordered, result.args[1])
            if result.args[1] == 0:
                picked = insert_call(result, aten._to_copy.default, picked, dtype=torch.int64)
            result.replace_all_uses_with(picked)
            graph.erase_node(result)
        graph.erase_node(sort)


def _narrow_type(keys: Node) -> torch.dtype | None:
    """The narrowest type that holds the keys, if they are the positions that a `topk` found along a short dim."""
    while keys.target in _SAME_VALUES:
        keys = first(keys)
    if keys.target is not operator.getitem or keys.args[1] != 1 or first(keys).target is not aten.topk.default:
        return None
    scores, dim = example(first(first(keys))), (*first(keys).args, -1)[2]
    count: Any = scores.shape[dim] if scores.dim() else 1
    return next((dtype for dtype in _NARROW if statically_known_true(count <= torch.iinfo(dtype).max + 1)), None)
