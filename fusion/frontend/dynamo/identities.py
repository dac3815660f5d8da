"""Makes a call that returns its own argument in eager do so in tracing too, where torch would trace a copy.

The difference shows when either is then written in place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusion.frontend.dynamo.nodes import first
from fusion.frontend.dynamo.ops.table import aten


def _dropout(
    op: Callable[..., torch.Tensor], input: torch.Tensor, p: Any = 0.5, *flags: Any, **options: Any
) -> torch.Tensor:
    trains = flags[0] if flags else options.get("training", options.get("train", True))
    is_idle = 0 <= p <= 1 and (not trains or p == 0)
    return input if is_idle else op(input, p, *flags, **options)


def _standing_in_for(op: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def dropout(*arguments: Any, **options: Any) -> torch.Tensor:
        return _dropout(op, *arguments, **options)

    return dropout


_AS_IN_EAGER = {op: _standing_in_for(op) for op in (F.dropout, torch.dropout, aten.dropout, aten.dropout.default)}


def keep_identities(module: fx.GraphModule) -> None:
    """Rewrites Dynamo's graph, and the bodies of its checkpoints."""
    changed = False
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _AS_IN_EAGER:
            node.target, changed = _AS_IN_EAGER[node.target], True
        elif node.target is torch.ops.higher_order.tag_activation_checkpoint:
            keep_identities(getattr(module, str(first(node).target)))
    if changed:
        module.recompile()
