"""The score functions of fusion's attention op. An op cannot take a function, so it takes a number that names one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fusion.frontend.dynamo.attention.mods import ModImporter, PerScore
from fusion.frontend.dynamo.internals import in_a_new_thread
from fusion.frontend.dynamo.nodes import example
from fusion.frontend.dynamo.ops import Unsupported
from fusion.frontend.dynamo.tracing.decompositions import decompositions
from fusion.ir import DataType, primitives
from fusion.ir.scalar import ONE, as_index


@dataclass(frozen=True)
class ScoreFunction:
    """An elementwise function of an FP32 score and of other operands, traced to ATen ops on 0-d tensors.

    It includes the mask, as a step that gives -inf or adds a huge negative number.
    """

    function: Callable[..., torch.Tensor]
    dtypes: tuple[torch.dtype, ...]
    """The types of the operands after the score."""

    @functools.cached_property
    def forward(self) -> fx.GraphModule:
        return _traced(self.function, (torch.float32, *self.dtypes))

    @functools.cached_property
    def joint(self) -> fx.GraphModule:
        """Takes the result's gradient first. Gives the result, then the gradient of each argument, or None."""

        def joint(gradient: torch.Tensor, *arguments: torch.Tensor) -> list[torch.Tensor | None]:
            leaves = [x.requires_grad_() for x in arguments if x.is_floating_point()]
            result = self.function(*arguments)
            found = iter(torch.autograd.grad(result, leaves, gradient, allow_unused=True))
            return [result, *(next(found) if x.is_floating_point() else None for x in arguments)]

        return _traced(joint, (torch.float32, torch.float32, *self.dtypes))

    def refusal(self, *, trains: bool) -> str | None:
        """Why no kernel can compute the function, or its derivative. It is tried on a single score."""
        try:
            mod = self.joint if trains else self.forward
        except (RuntimeError, TypeError):
            return "its score function has no derivative, or has an option that varies with sizes"
        shape = (ONE,) * 4
        dtypes = (example(node).dtype for node in mod.graph.find_nodes(op="placeholder"))
        arguments = [PerScore(primitives.placeholder(shape, DataType.from_torch(dtype))) for dtype in dtypes]
        try:
            ModImporter(shape, as_index)(mod, arguments)
        except Unsupported as reason:
            return str(reason)
        return None


FUNCTIONS: list[ScoreFunction] = []
_NUMBERS: dict[Hashable, int] = {}


def register(function: Callable[..., torch.Tensor], key: Hashable, dtypes: Sequence[torch.dtype]) -> int:
    """The function's position in `FUNCTIONS`. Those with equal keys and types are traced once.

    Float operands are given to the function in FP32, so that their gradients are not rounded score by score.
    """
    widened = tuple(torch.float32 if dtype.is_floating_point else dtype for dtype in dtypes)
    if (key, widened) not in _NUMBERS:
        _NUMBERS[key, widened] = len(FUNCTIONS)
        FUNCTIONS.append(ScoreFunction(function, widened))
    return _NUMBERS[key, widened]


def _traced(function: Callable[..., Any], dtypes: Sequence[torch.dtype]) -> fx.GraphModule:
    def examples() -> list[torch.Tensor]:
        return [torch.ones((), dtype=dtype, device="cpu") for dtype in dtypes]

    def trace() -> fx.GraphModule:
        written = make_fx(lambda *arguments: function(*arguments), decompositions())(*examples())
        # Some derivatives, such as that of `clamp`, are computed in place.
        return make_fx(torch.func.functionalize(written), decompositions())(*examples())

    return in_a_new_thread(trace)
