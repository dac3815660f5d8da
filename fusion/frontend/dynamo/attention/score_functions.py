"""The score functions of fusion's attention op. An op cannot take a function, so it takes a number that names one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fusion.frontend.dynamo.internals import in_a_new_thread
from fusion.frontend.dynamo.tracing.decompositions import decompositions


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
    def trace() -> fx.GraphModule:
        examples = (torch.ones((), dtype=dtype, device="cpu") for dtype in dtypes)
        return make_fx(lambda *arguments: function(*arguments), decompositions())(*examples)

    return in_a_new_thread(trace)
