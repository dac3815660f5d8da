"""The parts that a module hands to the fuser. The fuser knows these types, and none of the modules' own classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fusion.nn.launching import TensorOrList
from fusion.nn.op_defs import OpDef
from fusion.nn.running import DelayedGradient
from fusion.nn.scaling import Slots


class FusiblePart:
    """What the fuser needs from a basic operation. Only linear layers override the methods on weight gradients."""

    num_extra_inputs: int
    num_extra_outputs: int
    scaling: dict[str, Slots]
    """The delayed-scaling state of each role (input, weight or gradient) that the operation quantises."""
    delay_wgrad_compute = False
    is_random = False
    """True if the op definition reads a `key`, which each call draws from torch's generator."""
    overwrites_extra_input = False
    """True if the result goes into the memory of the extra input."""
    is_deferred = False
    """True if the operation was made on the meta device, so that its first call must make its parameters."""
    repeats_init = False
    """True while a checkpoint recomputes that first call, which must draw as many random numbers again."""

    def lacks_parameters(self) -> bool:
        """True if a parameter is still on the meta device."""
        raise NotImplementedError

    def make_parameters(self, device: torch.device) -> None:
        """Initialises the parameters that are on the meta device, on `device`."""
        raise NotImplementedError

    def op_def(self) -> OpDef:
        """What the operation computes, with its current settings."""
        raise NotImplementedError

    def tensors(self, *extra_inputs: Tensor) -> dict[str, TensorOrList]:
        """The operation's parameters and extra inputs, under the names that its op definition reads."""
        return {}

    def main_grad_owner(self) -> Tensor | None:
        """The operation's first weight, if this call's weight gradient goes into `main_grad`."""
        return None

    def wants_dummy_wgrad(self) -> bool:
        """True if hooks on the weight must see a gradient of zeros, while `main_grad` gets the real one."""
        owner = self.main_grad_owner()
        return owner is not None and hasattr(owner, "grad_added_to_main_grad")

    def mark_wgrad_added(self) -> None:
        """Sets `grad_added_to_main_grad` on every weight."""
        raise NotImplementedError

    def delay_wgrad(self, gradient: DelayedGradient) -> None:
        """Queues a weight gradient until `backward_dw` is called."""
        raise NotImplementedError


class UnfusedPart:
    """An operation that runs by itself: a user's own, or one that is called as a module, as for its hooks."""

    def __init__(self, module: Callable[..., Any], num_extra_inputs: int, num_extra_outputs: int) -> None:
        self.module, self.num_extra_inputs, self.num_extra_outputs = module, num_extra_inputs, num_extra_outputs

    def __call__(self, *inputs: Tensor) -> Any:
        return self.module(*inputs)


Part: TypeAlias = FusiblePart | Callable[..., Any]
"""A basic operation, or any other callable, such as a module or a collective. No fusion crosses such a callable."""
