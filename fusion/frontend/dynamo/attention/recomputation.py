"""Has the backward pass compute a mask again from positions and small tensors, so that it stays a formula there."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusion.frontend.dynamo.attention.flex import ONE_BLOCK
from fusion.frontend.dynamo.attention.mods import is_elementwise
from fusion.frontend.dynamo.attention.ops import ATTENTION_BACKWARD
from fusion.frontend.dynamo.nodes import FLEX_BACKWARD, example, is_view, traced_value
from fusion.frontend.dynamo.ops import TABLE
from fusion.frontend.dynamo.ops.table import aten, prims

_BLOCK_MASK = 9
_MOVEMENTS = {aten.index, aten.index_select, aten.gather, aten.embedding, aten.cat, aten.constant_pad_nd, aten.repeat}
_MOVEMENTS |= {aten.flip, aten.slice_scatter, aten.select_scatter}
_FACTORIES = {aten.arange, prims.iota, aten.full, aten.ones, aten.zeros, aten.scalar_tensor, aten.eye, aten.empty}


def recompute_masks(joint: fx.Graph) -> None:
    """Tags the nodes that compute the operands of score functions, as far back as they are formulas."""
    formulas: dict[int, set[fx.Node]] = {}
    for call in joint.find_nodes(op="call_function", target=ATTENTION_BACKWARD):
        arguments: Any = call.args
        query, key, _, operands, summary = arguments[:5]
        scores = _typical(example(query).size(2) * example(key).size(2))
        if scores not in formulas:
            formulas[scores] = _formulas(joint, scores)
        _tag([x for x in operands if summary is None or example(x).dim() < 2], formulas[scores])
    for call in joint.find_nodes(op="call_function", target=FLEX_BACKWARD):
        arguments = call.args
        if arguments[_BLOCK_MASK][-2] == ONE_BLOCK:  # No kernel reads these constant lists, so none should save them.
            _tag([x for x in arguments[_BLOCK_MASK][2:6] if x is not None], {*filter(_is_cheap, joint.nodes)})


def _tag(frontier: list[fx.Node], untagged: set[fx.Node]) -> None:
    while frontier:
        if (node := frontier.pop()) in untagged:
            untagged.remove(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            frontier += node.all_input_nodes


def _formulas(joint: fx.Graph, scores: int) -> set[fx.Node]:
    """The nodes that a kernel computes an element at a time from the graph's inputs, and from small tensors.

    A float that is small, and comes from data, is left to the partitioner, which knows whether to save it.
    """
    found: set[fx.Node] = set()
    for node in filter(_is_cheap, joint.nodes):
        others = [x for x in node.all_input_nodes if x not in found and isinstance(example(x), torch.Tensor)]
        is_small_float = example(node).is_floating_point() and _elements(node) < scores
        if not (is_small_float and others) and all(x.op != "call_function" or _elements(x) < scores for x in others):
            found.add(node)
    return found


def _is_cheap(node: fx.Node) -> bool:
    op = getattr(node.target, "overloadpacket", None)
    if op not in TABLE or not isinstance(example(node), torch.Tensor):
        return False
    return is_elementwise(node.target) or is_view(node) or op in _MOVEMENTS or op in _FACTORIES


def _elements(node: fx.Node) -> int:
    return _typical(example(node).numel())


def _typical(size: torch.SymInt | int) -> int:
    return traced_value(size) or 0
