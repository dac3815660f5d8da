"""Finds attention in Dynamo's graph, however it is written, and replaces it by fusion's attention op.

This comes before autograd, because the forward and the backward kernel share statistics that ATen's do not give.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from fusion.frontend.dynamo.attention.examples import Mismatch, name_of, note_refusal
from fusion.frontend.dynamo.attention.multi_head import MULTI_HEAD, rewrite_multi_head
from fusion.frontend.dynamo.attention.sdpa import SDPA, rewrite_sdpa
from fusion.frontend.dynamo.attention.varlen import is_varlen, rewrite_varlen
from fusion.frontend.dynamo.attention.written_out import rewrite_written_out
from fusion.frontend.dynamo.internals import starts_transform
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.subgraphs import higher_order_name, subgraphs_of

_REWRITES: dict[Any, Callable[[fx.Node, Options], None]] = {
    **dict.fromkeys(SDPA, rewrite_sdpa),
    MULTI_HEAD: rewrite_multi_head,
}
_INLINED = ("tag_activation_checkpoint", "autograd_function_apply", "wrap", "hints_wrapper")
"""The higher-order ops whose bodies become part of the ATen graph."""


def rewrite_attention(module: fx.GraphModule, options: Options) -> None:
    modules = list(_compiled_modules(module))
    is_transformed = any(starts_transform(node.target) for each in modules for node in each.graph.nodes)
    for each in modules:
        if sum(_rewrite(node, options, is_transformed) for node in each.graph.nodes):
            each.recompile()


def _rewrite(node: fx.Node, options: Options, is_transformed: bool) -> bool:
    rewrite = rewrite_varlen if is_varlen(node) else _REWRITES.get(node.target)
    if is_transformed:
        if rewrite is not None:
            note_refusal(node, Mismatch("its graph has a function transform or forward-mode gradients"))
        return False
    if rewrite is None:
        return name_of(node) == "softmax" and rewrite_written_out(node, options)
    try:
        rewrite(node, options)
    except Mismatch as reason:
        note_refusal(node, reason)
        return False
    return True


def _compiled_modules(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    yield module
    for node in module.graph.find_nodes(op="get_attr"):
        is_compiled = all(higher_order_name(user) in _INLINED or subgraphs_of(user) for user in node.users)
        if is_compiled and isinstance(body := getattr(module, str(node.target), None), fx.GraphModule):
            yield from _compiled_modules(body)
