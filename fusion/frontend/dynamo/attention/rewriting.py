"""Finds attention in Dynamo's graph, however it is written, and replaces it by fusion's attention op.

This comes before autograd, because the forward and the backward kernel share statistics that ATen's do not give.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from fusion.frontend.dynamo.attention.examples import Mismatch
from fusion.frontend.dynamo.attention.sdpa import SDPA, rewrite_sdpa
from fusion.frontend.dynamo.options import Options

_INLINED = ("tag_activation_checkpoint", "autograd_function_apply", "wrap", "hints_wrapper")
"""The higher-order ops whose bodies become part of the ATen graph."""
_REASON = "attention_refusal"


def rewrite_attention(module: fx.GraphModule, options: Options) -> None:
    for each in _inlined_modules(module):
        changed = False
        for node in list(each.graph.nodes):
            try:
                if node.op == "call_function" and node.target in SDPA:
                    rewrite_sdpa(node, options)
                    changed = True
            except Mismatch as reason:
                node.meta["custom"] = {**node.meta.get("custom", {}), _REASON: str(reason)}
        if changed:
            each.recompile()


def why_not_generated(node: fx.Node) -> str | None:
    """For an ATen op that was traced from attention, the reason why that attention got no kernel."""
    reason: str | None = node.meta.get("custom", {}).get(_REASON)
    return reason


def _inlined_modules(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    yield module
    for node in module.graph.find_nodes(op="get_attr"):
        is_inlined = all(getattr(user.target, "__name__", None) in _INLINED for user in node.users)
        if is_inlined and isinstance(body := getattr(module, str(node.target), None), fx.GraphModule):
            yield from _inlined_modules(body)
