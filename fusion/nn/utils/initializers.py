"""Factories of functions that fill a tensor in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from torch import Tensor
from torch.nn import init


def init_method_constant(val: float) -> Callable[[Tensor], Tensor]:
    return functools.partial(init.constant_, val=val)


def init_method_normal(sigma: float) -> Callable[[Tensor], Tensor]:
    return functools.partial(init.normal_, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> Callable[[Tensor], Tensor]:
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


def get_default_init_method() -> Callable[[Tensor], Tensor]:
    return init_method_normal(0.023)
