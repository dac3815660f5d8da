"""The gradients of a linear layer's operands, from those of its logits. This code runs while AOTAutograd traces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusion.frontend.dynamo.losses import ops
from fusion.frontend.dynamo.losses.softmax import Gradient, Layer, widened


class Products:
    """Collects the gradients of the input, the weight and the bias over chunks of rows.

    `wanted` says which of the three are needed. With `in_fp32`, a generated GEMM sums the weight's gradient in FP32.
    """

    def __init__(self, layer: Layer, wanted: Sequence[bool], *, in_fp32: bool = False) -> None:
        self._layer, self._wanted, self._in_fp32 = layer, wanted, in_fp32
        self._is_transposed = layer.weight.stride(0) == 1 != layer.weight.stride(1)
        self._inputs: list[Gradient] = []
        self._weight: Any = None
        self._bias: Any = 0
        self._waiting: tuple[Gradient, torch.Tensor] | None = None

    def add(self, gradient: Gradient, x: torch.Tensor, *, waits: bool = False) -> None:
        """Takes the next rows. A row's factor is applied to the small operand or to the result, never to the matrix.

        The last rows may wait with the weight's matmul until `finish`, so that scaling the sum is its epilogue.
        """
        (matrix, factors), (of_input, of_weight, of_bias) = gradient, self._wanted
        if of_bias:
            self._bias = self._bias + _times(widened(matrix), factors).sum(0)
        if of_input:
            self._inputs.append(Gradient(matrix @ self._layer.weight, factors))
        if of_weight and waits:
            self._waiting = gradient, x
        elif of_weight:
            a, b = self._operands(gradient, x)
            is_plain = self._weight is None and not self._in_fp32
            self._weight = a @ b if is_plain else ops.ACCUMULATED(self._weight, a, b)[0]

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The results of the matmuls and the sums so far."""
        found = *(each.matrix for each in self._inputs), self._weight, self._bias
        return [each for each in found if isinstance(each, torch.Tensor)]

    def finish(self, scale: torch.Tensor | None = None) -> list[torch.Tensor | None]:
        """The three gradients, each multiplied by `scale`."""
        dtype, (of_input, of_weight, of_bias) = self._layer.weight.dtype, self._wanted
        d_x = d_weight = d_bias = None
        if of_input:
            parts = [_times(_times(*each), scale).to(dtype) for each in self._inputs]
            d_x = torch.cat(parts) if len(parts) > 1 else parts[0]
        if of_weight:
            total = _times(self._weight, scale)
            if self._waiting is not None:
                gradient, x = self._waiting
                total = total + torch.mm(*self._operands(gradient, _times(x, scale)))
            d_weight = total.to(dtype).T if self._is_transposed else total.to(dtype)
        if of_bias:
            d_bias = _times(self._bias, scale).to(dtype)
        return [d_x, d_weight, d_bias]

    def _operands(self, gradient: Gradient, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The operands of the weight's gradient, such that it has the weight's layout."""
        x = _times(x, gradient.factors).to(gradient.matrix.dtype)
        return (x.T, gradient.matrix) if self._is_transposed else (gradient.matrix.T, x)


def _times(x: torch.Tensor, factors: torch.Tensor | None) -> torch.Tensor:
    return x if factors is None else widened(x) * factors
