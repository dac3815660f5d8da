"""Reads `cache[:, a:b] = new` as a scatter, which can be done in place, and not as a whole new tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from fusion.frontend.dynamo.nodes import first, is_view, operand
from fusion.frontend.dynamo.ops import TABLE, Result
from fusion.frontend.dynamo.ops.table import aten, axis, positions_along, reshaped
from fusion.ir import DataType, Tensor, primitives
from fusion.ir.tensor import with_extent

_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default)


def window_of_input(node: Node) -> Node | None:
    """If `node` is the new value of an input, of which only a window changes, the node that fills that window.

    The window may be inside leading slices of other dims, as in `cache[:batch, a:b]`. Nothing may read the old value.
    """
    if node.target not in _SCATTERS or (target := first(node)).op != "placeholder":
        return None
    chain = [node]
    while _is_leading(outer := chain[-1]) and _fills_slice(inner := operand(outer, 1), outer):
        chain.append(inner)
    writes = [user for user in node.users if user.target is aten.copy_.default and first(user) is target]
    return chain[-1] if writes and not is_read(target, {*chain, *writes}) else None


def scatter_window(node: Node, window: Node, value: Callable[[Any], Any]) -> Tensor:
    """The scatter that writes the window into the input. `value` gives what an argument is in the IR."""
    target, (inside, part, *place) = value(first(node)), map(value, window.args)
    dim = axis(place[0] if place else 0, inside.rank)
    is_select = window.target is aten.select_scatter.default
    row = TABLE[aten.select if is_select else aten.slice]
    positions = row(Result(part.shape, DataType.Int), positions_along(inside.shape, dim), *place)
    shape = with_extent(inside.shape, dim, 1) if is_select else part.shape
    updates = primitives.cast(part, target.dtype)
    return primitives.scatter(target, reshaped(positions, shape), reshaped(updates, shape), dim)


def _is_leading(node: Node) -> bool:
    """Whether the node writes a slice that starts at 0 and has no step."""
    start, step = node.args[3:4], node.args[5:6]
    return node.target is aten.slice_scatter.default and start in ((), (0,), (None,)) and step in ((), (1,))


def _fills_slice(inner: Node, outer: Node) -> bool:
    """Whether `inner` computes the new value of exactly the slice that `outer` writes."""
    if inner.target not in _SCATTERS or len(inner.users) > 1:
        return False
    return first(inner).target is aten.slice.Tensor and first(inner).args == (first(outer), *outer.args[2:])


def is_read(node: Node, writers: set[Node]) -> bool:
    """Whether any value depends on its elements. The writers, `copy` and `fill` overwrite their first argument."""

    def reads(user: Node) -> bool:
        if user in writers or user.target in (aten.copy.default, aten.fill.Tensor, aten.fill.Scalar):
            return node in user.args[1:]
        if is_view(user):
            return is_read(user, writers)
        return user.target is not aten.sym_size.int

    return any(map(reads, node.users))
