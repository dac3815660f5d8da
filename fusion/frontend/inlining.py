"""The custom ops that have a form in the IR. The `torch.compile` back end uses that, and other back ends call them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from fusion.ir import Graph

Examples: TypeAlias = Callable[[Any], Any]
"""Gives the fake tensor or the symbolic number that an argument was traced with."""


@dataclass(frozen=True)
class Body:
    """The IR of one call of a custom op."""

    graph: Graph
    arguments: Sequence[Any]
    """For each input of the graph, one of the op's arguments, or a list of them that is to be stacked."""


BODIES: dict[str, Callable[..., Body | str]] = {}
"""For each op's name, a function that takes `Examples` and the op's arguments, and gives a body or why it has none."""

Effect: TypeAlias = tuple[Callable[..., None], tuple[Any, ...]]
"""A function for the host to call, and its arguments. Calling it twice does no more than calling it once."""

EFFECTS: dict[str, Callable[..., Iterable[Effect]]] = {}
"""For each op's name, a function that takes the op's arguments, and gives the host's work that its body leaves out.

The back end does that work before each run of a graph, so any tensor that it takes must be an input of the graph.
"""


def is_traced(x: torch.Tensor) -> bool:
    """Whether it is one of the tensors without memory that stand in for real ones."""
    return x.is_meta or intercepts_ops(x)


def is_ordinary(x: object) -> bool:
    """Whether it is a tensor or a parameter of a class that changes what no op does."""
    kind: Any = type(x)
    if not issubclass(kind, torch.nn.Parameter):
        return kind is torch.Tensor
    return all(getattr(kind, x) is getattr(torch.nn.Parameter, x) for x in ("__torch_function__", "__torch_dispatch__"))


def intercepts_ops(x: torch.Tensor) -> bool:
    """Whether it is a subclass that handles ops itself, as the fake and functional tensors of a trace do."""
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
