"""Gives eager's memory order to the results of the ops that torch traces with another.

Which order eager chooses depends on the device and the version, so eager is asked. That takes an operand that is not
contiguous, and costs one call of the op on stand-ins, at compile time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.internals import is_plain_example, outside_tracing
from fusion.frontend.dynamo.nodes import SYMBOLIC, called, method_name, traced_value
from fusion.ir.layout import order_of_strides

_DIVISIONS = ("div", "floor_divide", "floordiv")
_DOUBTFUL = """
    batch_norm bernoulli channel_shuffle copysign cross_entropy heaviside isin ldexp log_sigmoid logaddexp logical_and
    logical_or logical_xor max_pool1d native_channel_shuffle nll_loss normal poisson pow roll rrelu
"""


def keep_orders(module: fx.GraphModule) -> None:
    """Wraps each doubtful op of Dynamo's graph so that its result has eager's memory order."""
    names, changed = {*_DOUBTFUL.split(), *_DIVISIONS}, False
    for node in module.graph.nodes:
        if method_name(node) in names and _is_doubtful(node) and (order := _eager_order(node)) is not None:
            node.op, node.target, changed = "call_function", _in_order(called(node), order), True
    if changed:
        module.recompile()


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _order(x: torch.Tensor) -> tuple[int, ...]:
    return order_of_strides([*map(traced_value, x.shape)], [*map(traced_value, x.stride())])


def _is_doubtful(node: fx.Node) -> bool:
    """Whether tracing may give this call another memory order than eager does."""
    result, operands = _example(node), [_example(each) for each in node.all_input_nodes]
    if not isinstance(result, torch.Tensor) or not all(map(_can_stand_in, (result, *operands))):
        return False
    if "generator" in node.kwargs or any(result is x for x in operands):
        return False
    match method_name(node):  # The common forms of these ops are traced rightly.
        case "pow" if node.args and isinstance(node.args[0], fx.Node):
            return False
        case "div" if "rounding_mode" not in node.kwargs:
            return False
        case "batch_norm" if result.dim() > 3 and _order(result)[-1] == 1:
            return False
        case "cross_entropy" | "nll_loss":
            return _is_permuted(result)
    return any(_is_permuted(x) for x in operands if isinstance(x, torch.Tensor))


def _is_permuted(x: torch.Tensor) -> bool:
    return _order(x) != tuple(range(x.dim()))


def _can_stand_in(x: Any) -> bool:
    if not isinstance(x, torch.Tensor):
        return isinstance(x, SYMBOLIC) and traced_value(x) is not None
    return is_plain_example(x) and x.device.type in ("cpu", "cuda") and None not in map(traced_value, x.shape)


def _eager_order(node: fx.Node) -> tuple[int, ...] | None:
    """The memory order of eager's result, or None if eager refuses the call, which tracing then finds too."""

    def stand_in(operand: fx.Node) -> Any:
        if not isinstance(x := _example(operand), torch.Tensor):
            return traced_value(x)
        made = torch.empty_permuted([*map(traced_value, x.shape)], _order(x), dtype=x.dtype, device=x.device)
        return made.fill_(method_name(node) in _DIVISIONS).requires_grad_(x.requires_grad and result.requires_grad)

    result = _example(node)
    with outside_tracing(), torch.random.fork_rng([result.device] * result.is_cuda):
        arguments, options = fx.map_arg((node.args, node.kwargs), stand_in)
        try:
            return _order(called(node)(*arguments, **options))
        except (RuntimeError, ValueError):
            return None


def _in_order(op: Callable[..., torch.Tensor], order: tuple[int, ...]) -> Callable[..., torch.Tensor]:
    def in_eager_order(*arguments: Any, **options: Any) -> torch.Tensor:
        result = op(*arguments, **options)
        if _order(result) == order:
            return result
        return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)

    return in_eager_order
