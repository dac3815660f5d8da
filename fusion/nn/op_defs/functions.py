"""The activation functions, each with its derivative, on FP32 tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fusion.ir import Tensor
from fusion.ir.composites import gelu_tanh, gelu_tanh_derivative
from fusion.ir.functions import maximum, sigmoid
from fusion.ir.primitives import cast

QUICK_GELU_SLOPE = 1.702


class Function(NamedTuple):
    value: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor], Tensor]


def _swish(slope: float) -> Function:
    """`x * sigmoid(slope * x)`."""

    def derivative(x: Tensor) -> Tensor:
        s = sigmoid(x * slope)
        return s * (x * (1 - s) * slope + 1)

    return Function(lambda x: x * sigmoid(x * slope), derivative)


def _relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


FUNCTIONS = {
    "gelu": Function(gelu_tanh, gelu_tanh_derivative),
    "quick_gelu": _swish(QUICK_GELU_SLOPE),
    "relu": Function(_relu, lambda x: cast(x > 0, x.dtype)),
    "sigmoid": Function(sigmoid, lambda x: sigmoid(x) * (1 - sigmoid(x))),
    "silu": _swish(1.0),
    "squared_relu": Function(lambda x: _relu(x) * _relu(x), lambda x: _relu(x) * 2),
}
