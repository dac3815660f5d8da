"""Finds the tensors that a graph alone can see, and so may overwrite: those that it made, and those that were saved."""

from __future__ import annotations

import inspect
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.internals import OpOverload, has_dispatch_mode, is_only_owner, outside_tracing, tree_leaves
from fusion.frontend.dynamo.nodes import (
    base,
    example,
    first,
    has_memory,
    is_attention,
    is_loss_gemm,
    is_plain_matmul,
    is_view,
    mutates,
    readers,
    returned,
)


def only_reads(node: fx.Node) -> bool:
    """Whether a call is done with its operands when it returns, and returns their memory only as a known view.

    A custom op may keep a tensor, a collective reads it later, and a few of ATen's ops return it undeclared.
    """
    op = node.target
    is_aten = isinstance(op, OpOverload) and op.namespace in ("aten", "prims")
    is_known = is_aten or is_attention(node) or is_plain_matmul(node) or is_loss_gemm(node)
    if not is_known or mutates(node):
        return False
    operands = _storages([example(each) for each in node.all_input_nodes])
    return is_view(node) or not any(each is other for each in _storages(example(node)) for other in operands)


def has_own_memory(node: fx.Node) -> bool:
    """Whether the node's tensor is newly allocated, and no other result of its op shares that memory."""
    maker = first(node) if node.target is operator.getitem else node
    if not has_memory(node) or is_view(node) or not only_reads(maker):
        return False
    storages = _storages(example(maker))
    return len(set(map(id, storages))) == len(storages)


def is_written_later(node: fx.Node) -> bool:
    """Whether the node's tensor goes to a write in place: one of ATen's, or a function that a pass has inserted."""
    others = (each for each in readers(node) if not only_reads(each))
    return any(mutates(each) or inspect.isfunction(each.target) for each in others)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.layout is torch.strided)
    return [x.untyped_storage() for x in tensors]


def donate_saved(forward: fx.Graph, backward: fx.Graph, results: int) -> None:
    """Marks the arguments of the backward graph that the forward graph has made for it alone.

    The forward graph's outputs after the first `results` are what is saved. A node has one name in both graphs.
    """
    outputs = returned(forward)
    names = Counter(base(node) for node in outputs if isinstance(node, fx.Node))
    private = {node.name for node in outputs[results:] if names[base(node)] == 1 and has_own_memory(base(node))}
    for node in backward.find_nodes(op="placeholder"):
        if node.name in private:
            node.meta["donated"] = True


def owning(run: Callable[[list[Any]], Any], positions: Sequence[int]) -> Callable[[list[Any]], Any]:
    """Wraps a backward graph that overwrites saved tensors, so that it is given a copy of any that is still needed.

    That is each of them under `retain_graph`, and otherwise one that a hook on saved tensors holds on to.
    """

    def run_on_own_memory(arguments: list[Any]) -> Any:
        for position in positions:
            # The tensor that was saved dies here, unless something else refers to it.
            arguments[position] = arguments[position].detach()
            if not is_only_owner(arguments[position]):
                arguments[position] = arguments[position].clone()
        return run(arguments)

    return run_on_own_memory if positions else run


def safe_to_overwrite(x: torch.Tensor) -> torch.Tensor:
    """The tensor, or under a dispatch mode a copy of it. A mode may keep any tensor, as a checkpoint's does."""
    if not has_dispatch_mode():
        return x
    with outside_tracing():
        return x.clone()
