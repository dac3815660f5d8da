"""Makes a call that returns its own argument in eager do so in tracing too, where torch would trace a copy.

The difference shows when either is then written in place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusion.frontend.dynamo.internals import is_plain_example
from fusion.frontend.dynamo.ops.table import aten


def _is_idle(input: Any, p: Any = 0.5, *flags: Any, **options: Any) -> bool:
    """Whether a dropout, in any spelling, returns its input. A rate that is out of range is left for it to refuse."""
    trains = flags[0] if flags else options.get("training", options.get("train", True))
    return bool(0 <= p <= 1 and (not trains or p == 0))


def _standing_in_for(op: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def dropout(input: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        return input if _is_idle(input, *arguments, **options) else op(input, *arguments, **options)

    return dropout


_AS_IN_EAGER = {op: _standing_in_for(op) for op in (F.dropout, torch.dropout, aten.dropout, aten.dropout.default)}


def is_dropout(node: fx.Node) -> bool:
    return node.target in _AS_IN_EAGER or node.target in _AS_IN_EAGER.values()


def is_idle_dropout(node: fx.Node) -> bool:
    """Whether the node is a dropout that returns its input. Dynamo's own example of its result is still a copy."""
    if node.target not in _AS_IN_EAGER.values():
        return False
    arguments, options = fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("example_value"))
    return _is_idle(*arguments, **options)


def keep_identities(module: fx.GraphModule, *, may_alias_arguments: bool = True) -> None:
    """Replaces the dropouts of Dynamo's graph and its bodies. Only a checkpoint's body may alias its arguments."""
    arguments = {storage_of(node) for node in module.graph.find_nodes(op="placeholder")}
    changed = False
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _AS_IN_EAGER:
            if may_alias_arguments or arguments.isdisjoint(map(storage_of, node.all_input_nodes[:1])):
                node.target, changed = _AS_IN_EAGER[node.target], True
        elif node.op == "get_attr" and isinstance(body := getattr(module, str(node.target), None), fx.GraphModule):
            is_inlined = all(user.target is torch.ops.higher_order.tag_activation_checkpoint for user in node.users)
            keep_identities(body, may_alias_arguments=may_alias_arguments and is_inlined)
    if changed:
        module.recompile()


def storage_of(node: fx.Node) -> torch.UntypedStorage | None:
    """The memory of Dynamo's example of a node, if that is a plain tensor."""
    value: Any = node.meta.get("example_value")
    return value.untyped_storage() if is_plain_example(value) else None
