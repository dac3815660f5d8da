"""Prepares the in-place ops of Dynamo's graph for tracing, which turns each into a new value of the written tensor."""

from __future__ import annotations

import inspect
import itertools
import math
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusion.frontend.dynamo.eager.refused_writes import written_by_torch
from fusion.frontend.dynamo.internals import (
    FunctionalTensor,
    OpOverload,
    OpOverloadPacket,
    TorchDispatchMode,
    is_plain_example,
    tree_leaves,
)
from fusion.frontend.dynamo.nodes import called, first, method_name, written_operands
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.running.overlap import overlaps_itself
from fusion.frontend.dynamo.tracing.identities import is_idle_dropout
from fusion.frontend.dynamo.tracing.offsets import is_as_strided, viewed_by

_IN_PLACE_VIEWS = ("detach_", "requires_grad_", "squeeze_", "t_", "transpose_", "unsqueeze_")
"""Their names look like those of writes, but they change no element."""
_VIEWS_OR_COPIES = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")
_SPLITS = ("chunk", "split", "split_with_sizes", "unbind")


def untraceable_write(module: fx.GraphModule, addressed: Collection[fx.Node]) -> str | None:
    """Why tracing would get one of the graph's writes wrong. `addressed` has the arguments that `as_strided` views."""
    targets = [target for node in module.graph.nodes for target in _written(node)]
    roots = set(map(_root, targets))
    for node in module.graph.nodes:
        if method_name(node) == "set_" and first(node).op != "placeholder":
            return "it gives a tensor the memory of another with set_"
        if method_name(node).startswith("_foreach") and _reads_own_write(node):
            return "a _foreach op reads a tensor that it has just written"
        # After a write, eager gives such a view's gradient to all of the base, and tracing only to the view between.
        if is_as_strided(node) and len([*viewed_by(node)]) > 1 and _root(node) in roots:
            return "it writes to a tensor that it also sees through as_strided of a view"
        # Dynamo's examples of all that follows are those of a dense copy, so they cannot say what is a view.
        is_doubtful = roots and is_idle_dropout(node) and _root(node) in roots
        if is_doubtful and not _has_strides(_example(node), _example(node.all_input_nodes[0]).stride()):
            return "it writes to a tensor with gaps that it also passes through an idle dropout"
    for target in targets:
        *views, root = chain = [target, *viewed_by(target)]
        if root in addressed:
            return "it writes to an argument that it also views with as_strided"
        if any(overlaps_itself(_example(each)) for each in chain):
            return "it writes to a tensor whose elements share memory"
        is_detached = any(method_name(each) in ("detach", "_get_data_attr") for each in views)
        if is_detached and root.op == "placeholder" and _example(target).requires_grad:
            return "it writes a value that has a gradient to a detached argument"
        for view, source in zip(views, chain[1:]):
            skips = not statically_known_true(_example(view).numel() == _example(source).numel())
            if method_name(view) == "unfold" and skips:  # Tracing would put zeros there.
                return "it writes through an unfold that may skip elements"
    return None


def _reads_own_write(node: fx.Node) -> bool:
    """Whether a `_foreach` op reads a tensor that it wrote earlier in its list. Tracing would read the old value."""
    written: set[fx.Node] = set()
    for position, target in enumerate(_written(node)):
        operands = (each[position] if isinstance(each, list | tuple) else each for each in node.args)
        if any(isinstance(each, fx.Node) and _root(each) in written for each in operands):
            return True
        written.add(_root(target))
    return False


def rewrite_writes(module: fx.GraphModule) -> None:
    """Replaces the calls around a write that tracing would change, with equal ones that it does not."""
    writes = {node: targets for node in module.graph.nodes if (targets := _written(node))}
    roots = {_root(target) for targets in writes.values() for target in targets}
    # AOTAutograd traces with a dense copy in the place of each of these.
    copied = {root for root in roots if root.op == "placeholder" and _example(root).requires_grad}
    stand_ins = {node: _stand_in(node, writes.get(node, []), copied) for node in module.graph.nodes}
    for node, function in stand_ins.items():
        if function is not None:
            node.op, node.target = "call_function", function
    if any(stand_ins.values()):
        module.recompile()


def _stand_in(node: fx.Node, targets: list[fx.Node], copied: set[fx.Node]) -> Callable[..., Any] | None:
    """The function to call in the place of a node, or None if tracing gets the node right."""
    name = method_name(node)
    if name == "fill_diagonal_" and targets:
        return _fill_diagonal
    if any(_may_change(each, node) for each in targets):
        return _keeping_strides(called(node))
    sources = node.all_input_nodes[:1] if node.args and name in (*_VIEWS_OR_COPIES, *_SPLITS) else []
    if not any(_root(each) in copied for each in sources):
        return None
    if name in _SPLITS:
        return _as_single_views(called(node), drops_dim=name == "unbind")
    return None if any(viewed_by(node)) else _copying(called(node))


def _fill_diagonal(x: torch.Tensor, fill_value: Any, wrap: bool = False) -> torch.Tensor:
    """`fill_diagonal_` without `as_strided`, which torch cannot trace for a view or an argument with an offset."""
    if x.dim() != 2 or (wrap and x.size(0) > x.size(1)):
        return x.fill_diagonal_(fill_value, wrap)
    x.diagonal().fill_(fill_value)
    return x


def _copying(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Makes a `reshape` of an argument with gaps copy, as in eager. Tracing would take a view of a dense argument."""

    def copy(*arguments: Any, **options: Any) -> torch.Tensor:
        return function(*arguments, **options).clone()

    return copy


def _as_single_views(function: Callable[..., Any], *, drops_dim: bool) -> Callable[..., Any]:
    """Makes each part of a split a separate view. AOTAutograd would return tensors that no later write reaches."""

    def split(x: torch.Tensor, *arguments: Any, **options: Any) -> tuple[torch.Tensor, ...]:
        dim = [*arguments[not drops_dim :], options.get("dim", 0)][0]
        parts = function(x.detach(), *arguments, **options)
        if drops_dim:
            return tuple(x.select(dim, position) for position in range(len(parts)))
        lengths = [part.size(dim) for part in parts]
        return tuple(x.narrow(dim, *each) for each in zip(itertools.accumulate(lengths, initial=0), lengths))

    return split


def _written(node: fx.Node) -> list[fx.Node]:
    """The plain tensors that a node of Dynamo's graph writes in place."""
    op: Any = node.target
    name = method_name(node)
    if isinstance(op, OpOverloadPacket):
        op = getattr(op, op.overloads()[0])  # type: ignore[no-untyped-call]
    if name in _IN_PLACE_VIEWS:
        return []
    if isinstance(op, OpOverload):
        found = written_operands(op, node.args, node.kwargs)
    elif has_inplace_flag(node) or (name.startswith("_foreach") and name.endswith("_")):
        found = tree_leaves(node.args[:1])
    else:
        found = written_by_torch(node)
    return [each for each in found if isinstance(each, fx.Node) and is_plain_example(_example(each))]


def has_inplace_flag(node: fx.Node) -> bool:
    """Whether a function of `torch.nn.functional` is called with `inplace`, by name or by position."""
    if not isinstance(node.target, types.FunctionType):
        return False
    names = inspect.signature(node.target).parameters
    return bool((dict(zip(names, node.args)) | dict(node.kwargs)).get("inplace"))


def _root(node: fx.Node) -> fx.Node:
    """The argument, or the result of an op, whose memory a node shares."""
    return [node, *viewed_by(node)][-1]


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _may_change(target: fx.Node, write: fx.Node) -> bool:
    """Whether tracing may change the target's strides. It does not for a copy, or an op on a contiguous tensor."""
    x = _example(target)
    is_contiguous = _has_strides(x, [math.prod(x.shape[dim + 1 :]) for dim in range(x.dim())])
    return method_name(write) != "copy_" and (not is_contiguous or "out" in write.kwargs)


def _keeping_strides(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a write so that its target keeps its strides. Tracing would give it those of the out-of-place result.

    The strides decide whether a later `reshape` is a copy, and the layout of what is computed from the tensor.
    """

    def write_in_place(*arguments: Any, **options: Any) -> Any:
        if not any(isinstance(x, FunctionalTensor) for x in tree_leaves(arguments)):
            return function(*arguments, **options)
        with _KeepingStrides():  # type: ignore[no-untyped-call]
            return function(*arguments, **options)

    return write_in_place


class _KeepingStrides(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Restores the strides of what each op writes. It works below autograd, which must not see that second write."""

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        result = op(*arguments, **(options or {}))
        for x in written_operands(op, arguments, options or {}):
            value = x.from_functional()  # The wrapper has eager's strides, but views are made from this.
            if statically_known_true(sym_eq(value.shape, x.shape)) and not _has_strides(value, x.stride()):
                aten.copy.out(aten.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device), x, out=x)
        return result


def _has_strides(x: torch.Tensor, strides: Sequence[Any]) -> bool:
    dims = zip(x.shape, x.stride(), strides)
    return all(statically_known_true(size == 1) or statically_known_true(a == b) for size, a, b in dims)
