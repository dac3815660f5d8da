"""Takes the copies out of the loss's ops, once a graph is partitioned and it is known which gradients there are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.losses import ops
from fusion.frontend.dynamo.nodes import WHY_IN_ATEN, base, example, fence, is_view, write_over
from fusion.frontend.dynamo.ops.table import aten

_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def lower_losses(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _LOWERINGS:
            with graph.inserting_before(node):
                _LOWERINGS[node.target](node)


def _set_apart(node: fx.Node) -> None:
    given: Any = node.args[0]
    _replace(node, [_call(fence, _contiguous(x), like=x) for x in given])


def _with_targets(node: fx.Node) -> None:
    _replace(node, [_in_aten(scatter_targets_, "it writes one element of each row in place", *node.args)])


def scatter_targets_(exponentials: torch.Tensor, targets: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Writes in place, even to a saved tensor, and leaves its version as it is.

    Nothing else reads the exponentials. A second backward pass overwrites the same elements before it reads any.
    """
    exponentials.data.scatter_(1, targets, values)
    return exponentials


def _with_logit_gradient(node: fx.Node) -> None:
    if node.args[2] is None:
        _replace(node, node.args[:2])


def _accumulated(node: fx.Node) -> None:
    total, a, b = node.args
    if not isinstance(total, fx.Node):
        return
    if example(total).dtype is example(a).dtype:  # type: ignore[arg-type]
        _replace(node, [_in_aten(addmm_, "cuBLAS adds the matmul in place", _private(total, node), a, b)])
    else:
        _overwrite(node, 1)


def addmm_(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return total.addmm_(a, b)


def _overwrite(node: fx.Node, count: int) -> None:
    """Has the op's kernel write its results over its first `count` operands."""
    given: Any = node.args
    homes = [_call(fence, _private(x, node), like=x) for x in given[:count]]
    arguments: Any = node.target, *homes, *given[count:]
    node.graph.call_function(write_over, arguments)
    _replace(node, [_call(fence, x, like=x) for x in homes])


def _private(x: fx.Node, user: fx.Node) -> fx.Node:
    """`x` if `user` may overwrite it, and otherwise a copy. A tensor that was saved for the backward pass must stay."""
    others = (each for each in x.users if each is not user and each.target not in _SIZE_QUERIES)
    is_private = base(x).op == "call_function" and not is_view(x) and not any(others)
    return x if is_private else _call(aten.clone.default, x, like=x)


def _contiguous(x: fx.Node) -> fx.Node:
    if example(x).is_contiguous():
        return x
    copy = x.graph.call_function(aten.clone.default, (x,), {"memory_format": torch.contiguous_format})
    with example(x).fake_mode:
        copy.meta["val"] = example(x).contiguous()
    return copy


def _call(target: Any, *arguments: Any, like: fx.Node) -> fx.Node:
    node = like.graph.call_function(target, arguments)
    node.meta["val"] = example(arguments[0] if target is fence else like)
    return node


def _in_aten(function: Any, reason: str, *arguments: Any) -> fx.Node:
    """A call of a function that writes to its first argument, and returns it."""
    node = _call(function, *arguments, like=arguments[0])
    node.meta[WHY_IN_ATEN] = reason
    return node


def _replace(node: fx.Node, results: Sequence[Any]) -> None:
    for pick in list(node.users):
        position: Any = pick.args[1]
        pick.replace_all_uses_with(results[position])
        node.graph.erase_node(pick)
    node.graph.erase_node(node)


_LOWERINGS: dict[Any, Callable[[fx.Node], None]] = {
    ops.SET_APART: _set_apart,
    ops.WITH_TARGETS: _with_targets,
    ops.WITH_LOGIT_GRADIENT: _with_logit_gradient,
    ops.ACCUMULATED: _accumulated,
    ops.REBASED: lambda node: _overwrite(node, 2),
}
