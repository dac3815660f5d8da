"""Recognises the *updates* of an ATen graph: nodes that give a whole new tensor of which only a part has changed.

Tracing turns a write through views into an op on the innermost view, and then one op for each view that puts the
changed part back.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusion.frontend.dynamo.importing.sizes import UNKNOWN_SIZE
from fusion.frontend.dynamo.internals import tree_leaves
from fusion.frontend.dynamo.nodes import base, example, first, operand, traced_op, traced_value
from fusion.frontend.dynamo.ops.table import aten

WINDOWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
"""The ops that replace a window of a tensor, each with the op that views that window."""
_BY_SLICES = (aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce)
_BY_ELEMENTS = (aten.scatter, aten.scatter_add, aten.scatter_reduce)
_RELAYOUTS = (aten.view, aten._unsafe_view, aten.permute, aten.transpose, aten.t, aten.squeeze, aten.unsqueeze)
FUNCTIONALIZED, TRITON = "auto_functionalized_v2", "triton_kernel_wrapper_functional"
"""The wrappers that run a custom op, or a Triton kernel, on copies of what it writes."""


@dataclass(frozen=True)
class Update:
    """A write to a part of `source`."""

    source: Node
    views: tuple[Node, ...]
    """The views that lead from the source to the tensor that is written. An op of `WINDOWS` stands for its window."""
    nodes: tuple[Node, ...]
    """The op that writes, and then the nodes that lead from it to the new value of the source."""
    further: tuple[Update, ...] = ()
    """A Triton kernel's writes to other views of the source. Each starts from the result of the one before."""

    @property
    def parts(self) -> tuple[Update, ...]:
        """An update for each view that is written."""
        return self, *self.further

    @property
    def write(self) -> Node:
        return self.nodes[0]

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def wrapper(self) -> str | None:
        """The name of the wrapper, if a custom op or a Triton kernel writes."""
        return name if (name := _name(self.write)) in (FUNCTIONALIZED, TRITON) else None

    @property
    def share(self) -> float:
        """The fraction of the source that is written at the traced sizes. What a wrapped op writes is unknown."""
        if self.wrapper:
            return 0
        if self.write.target in WINDOWS:
            return _bytes(operand(self.write, 1)) / _bytes(self.source)
        return _indexed_share(self.write) * _bytes(self.write) / _bytes(self.source)


def update_of(node: Node) -> Update | None:
    """The update that has this node as its result, if there is one."""
    if node.target is operator.getitem:
        source = _wrapped_target(first(node), node.args[1])
        return None if source is None else Update(source, (), (first(node), node))
    if _packet(node) in (aten.index_put, *_BY_SLICES, *_BY_ELEMENTS):
        return Update(first(node), (), (node,))
    if node.target in WINDOWS:
        inner = _inner_update(operand(node, 1))
        if inner is None or not _is_window(inner, node):
            return Update(first(node), (), (node,))
        return Update(first(node), (node, *inner.views), (*inner.nodes, node))
    if _packet(node) in _RELAYOUTS and (inner := _inner_update(first(node))):
        # Tracing detaches a view that has another type.
        view = first(inner.source) if _packet(inner.source) in (aten.detach, aten.alias) else inner.source
        if _undoes(node, view) and not _views_again(node, inner):
            return Update(first(view), (view, *inner.views), (*inner.nodes, node))
    return None


def whole_update_of(node: Node) -> Update | None:
    """Like `update_of`, but with all the views that one Triton kernel writes, such as a layer's keys and values."""
    last = update_of(node)
    if last is None or not _is_written_by(last.source, last.write) or not (earlier := whole_update_of(last.source)):
        return last
    return replace(earlier, nodes=(*earlier.nodes, *last.nodes[1:]), further=(*earlier.further, last))


def _is_written_by(node: Node, call: Node) -> bool:
    """Whether the node puts a result of this Triton kernel back into a larger tensor."""
    if _name(call) != TRITON or not node > call:
        return False
    return (update := update_of(node)) is not None and update.write is call


def as_view(node: Node) -> tuple[Any, tuple[Any, ...]]:
    """The op of a view, or of a scatter's window, and its positional arguments after the tensor."""
    return (WINDOWS[node.target], node.args[2:]) if node.target in WINDOWS else (node.target, node.args[1:])


def has_layout(x: torch.Tensor, like: torch.Tensor) -> bool:
    """Whether two tensors have one type, one shape and the same strides, in the dims whose strides place an element."""
    if (x.dtype, x.dim(), x.is_conj(), x.is_neg()) != (like.dtype, like.dim(), like.is_conj(), like.is_neg()):
        return False
    dims = zip(x.shape, x.stride(), like.stride())
    is_alike = all(statically_known_true(size == 1) or statically_known_true(a == b) for size, a, b in dims)
    return is_alike and statically_known_true(sym_eq(x.shape, like.shape))


def _inner_update(node: Node) -> Update | None:
    """The update that gives the new value of a view. A custom op is given whole tensors, and so makes none."""
    found = update_of(node) if len(node.users) == 1 else None
    return None if found is None or found.wrapper == FUNCTIONALIZED else found


def _is_window(inner: Update, scatter: Node) -> bool:
    """Whether the source of `inner` has the elements that `scatter` replaces, however that view was made."""
    view, memory = inner.source, base(first(scatter))
    # A kernel's second result goes back into the tensor that has its first, but was computed from the original.
    while memory is not base(view) and _is_written_by(memory, inner.write) and (earlier := update_of(memory)):
        if not has_layout(example(memory), example(earlier.source)):
            return False
        memory = base(earlier.source)
    if memory is not base(view):
        return False
    op, place = as_view(scatter)
    with example(view).fake_mode:
        window = op(example(first(scatter)), *map_arg(place, example), **scatter.kwargs)
    is_there = statically_known_true(window.storage_offset() == example(view).storage_offset())
    return is_there and has_layout(window, example(view))


def _views_again(node: Node, inner: Update) -> bool:
    """Whether the node makes anew the view that `inner` has just undone, as tracing does for that view's next use."""
    return _packet(inner.result) in _RELAYOUTS and has_layout(example(node), example(inner.views[0]))


def _undoes(node: Node, view: Node) -> bool:
    """Whether applying the node's op to `view` gives back the tensor that `view` views."""
    if _packet(view) not in _RELAYOUTS:
        return False
    op: Any = torch.reshape if node.target in (aten.view.default, aten._unsafe_view.default) else node.target
    with example(view).fake_mode:
        undone = op(example(view), *map_arg(node.args[1:], example))
    return undone.untyped_storage() is example(view).untyped_storage() and has_layout(undone, example(first(view)))


def _wrapped_target(call: Node, key: Any) -> Node | None:
    """The operand whose new value a wrapper returns under `key`. Fusion's own ops are inlined, and so left out."""
    options: Any = call.kwargs
    if _name(call) == TRITON:
        written: Node = options["kwargs"][key]
        return written
    if _name(call) != FUNCTIONALIZED or getattr(traced_op(call), "namespace", None) == "fusion":
        return None
    bases = options["_all_bases"]
    position = key - (len(example(call)) - len(bases))
    return bases[position] if position >= 0 else None


def _indexed_share(write: Node) -> float:
    shape = example(first(write)).shape
    if _packet(write) in _BY_ELEMENTS:
        return _count(example(operand(write, 2)).shape) / _count(shape)
    if _packet(write) in _BY_SLICES:
        return _count(example(operand(write, 2)).shape) / _count(shape[write.args[1] :][:1])
    indices = {dim: example(x) for dim, x in enumerate(tree_leaves(write.args[1])) if x is not None}
    if any(x.dtype in (torch.bool, torch.uint8) for x in indices.values()):
        return 1
    return max(_count(x.shape) for x in indices.values()) / _count([shape[dim] for dim in indices])


def _count(shape: Any) -> int:
    """The number of elements at the traced sizes, and at least 1."""
    return max(math.prod(UNKNOWN_SIZE if (size := traced_value(each)) is None else size for each in shape), 1)


def _bytes(node: Node) -> int:
    value: torch.Tensor = example(node)
    return _count(value.shape) * value.itemsize


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _name(node: Node) -> str | None:
    return getattr(node.target, "__name__", None)
