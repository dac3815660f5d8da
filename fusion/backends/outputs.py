"""Keeps the outputs of the `aten` and `nvfuser` back ends from aliasing, unless they are views of an input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusion.ir.graph import Graph
from fusion.ir.movement import view_base
from fusion.ir.tensor import Input, Tensor


def is_view_of_input(x: Tensor) -> bool:
    return isinstance(view_base(x), Input)


def with_own_memory(graph: Graph, arguments: Sequence[Any], results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies each result that aliases an argument or an earlier result, unless it was written as an input's view."""
    taken = {each.untyped_storage().data_ptr() for each in arguments if isinstance(each, torch.Tensor)}
    separate = []
    for output, result in zip(graph.outputs, results, strict=True):
        address = result.untyped_storage().data_ptr()
        separate.append(result.clone() if address in taken and not is_view_of_input(output.value) else result)
        taken.add(address)
    return separate
