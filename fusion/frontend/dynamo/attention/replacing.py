"""Puts a call of fusion's attention in the place of a node of Dynamo's graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.attention.attending import order_of
from fusion.frontend.dynamo.attention.effects import (
    caller_may_write,
    is_ever_written,
    may_be_written,
    records_gradients,
)
from fusion.frontend.dynamo.attention.examples import is_tensor, name_of, named, value_of


def replace(node: fx.Node, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """The backward pass reads the arguments again, so it is given a copy of any that the program overwrites."""
    end = node.graph.output_node()
    trains = records_gradients(node) and any(value_of(x).requires_grad for x in arguments if is_tensor(x))

    def preserved(x: Any) -> Any:
        if not (trains and is_tensor(x) and may_be_written([x], node, end)):
            return x
        with node.graph.inserting_before(node):
            return node.graph.call_method("clone", (x,))

    node.op, node.target, node.args, node.kwargs = "call_function", function, tuple(map(preserved, arguments)), {}


def tensor_for(operand: Any, query: torch.Tensor) -> torch.Tensor:
    """An operand of a score function, which may be a symbolic number, or a 0-d tensor on the host."""
    if isinstance(operand, torch.Tensor):
        return operand.to(query.device)
    return torch.full((), operand, dtype=torch.float32, device=query.device)


def output_order(node: fx.Node) -> tuple[int, ...]:
    """The memory order for the output of attention: eager's, unless the program only copies it into another."""
    value, users = value_of(node), list(node.users)
    dims = permutation(users[0]) if len(users) == 1 and not is_ever_written(node) else None
    is_copied = dims and dims[-1] == value.dim() - 1 and all(map(_makes_contiguous, users[0].users))
    return dims if dims and is_copied else order_of(value)


def permutation(node: Any) -> tuple[int, ...] | None:
    """The dims of a node that reorders those of its operand."""
    name = name_of(node)
    if name not in ("transpose", "swapaxes", "swapdims", "permute", "mT", "T", "t") or not is_tensor(node):
        return None
    dims = list(range(rank := value_of(node).dim()))
    if name == "permute":
        given = node.kwargs.get("dims") or (node.args[1] if len(node.args) == 2 else node.args[1:])
        is_literal = isinstance(given, list | tuple) and all(isinstance(dim, int) for dim in given)
        return tuple(dim % rank for dim in given) if is_literal else None
    if name == "T" or rank < 2:
        return tuple(reversed(dims))
    a, b = (-2, -1) if name in ("mT", "t") else list(named(node, "input", "dim0", "dim1").values())[1:]
    if not (isinstance(a, int) and isinstance(b, int)):
        return None
    dims[a], dims[b] = dims[b], dims[a]
    return tuple(dims)


def _makes_contiguous(node: fx.Node) -> bool:
    """Whether the node's result is row-major and is never written, so that it may as well be a view."""
    is_copy = name_of(node) in ("contiguous", "reshape", "flatten")
    is_row_major = is_copy and order_of(value_of(node)) == tuple(range(value_of(node).dim()))
    return is_row_major and not is_ever_written(node) and not caller_may_write(node)
