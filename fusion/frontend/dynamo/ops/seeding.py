"""Two ops that make the random numbers between them a function of a seed, and leave torch's generator as it was."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import fx


class _Suspended(threading.local):
    """The generator's state before each `push_seed` of this thread that has not been popped."""

    def __init__(self) -> None:
        self.states: list[torch.Tensor] = []


_SUSPENDED = _Suspended()


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@torch.library.custom_op("fusion::push_seed", mutates_args=())
def _push_seed(seed: torch.Tensor) -> None:
    """Seeds the generator of the seed's device."""
    generator = _generator(seed.device)
    _SUSPENDED.states.append(generator.get_state())
    generator.manual_seed(int(seed))


@torch.library.custom_op("fusion::pop_seed", mutates_args=())
def _pop_seed(seed: torch.Tensor, results: list[torch.Tensor]) -> None:
    """Gives the generator of the seed's device the state that it had before `push_seed`.

    It takes the body's results so that tracing keeps every draw, also where a backward pass needs only some of them.
    """
    _generator(seed.device).set_state(_SUSPENDED.states.pop())


_push_seed.register_fake(lambda seed: None)
_pop_seed.register_fake(lambda seed, results: None)
PUSH_SEED: Any = fx.has_side_effect(torch.ops.fusion.push_seed.default)
POP_SEED: Any = fx.has_side_effect(torch.ops.fusion.pop_seed.default)
