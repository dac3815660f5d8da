"""Takes the bias out of convolutions on a GPU, so that its addition and its gradient's sum fuse with their neighbours.

With cuDNN, ATen spends a pass over the result on each. A CPU's convolutions include both, and so keep their bias.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion.backends.registry import backend_for
from fusion.frontend.dynamo.ops.table import aten


def without_biases(backend: str | None) -> dict[Any, Callable[..., Any]]:
    """The decompositions for this back end."""
    return {
        aten.convolution.default: functools.partial(_convolution, backend),
        aten.convolution_backward.default: functools.partial(_convolution_gradients, backend),
    }


def _fuses(backend: str | None, x: torch.Tensor) -> bool:
    return x.is_floating_point() and backend_for(backend, x.device).generates_cuda


def _convolution(backend: str | None, x: torch.Tensor, weight: torch.Tensor, bias: Any, *settings: Any) -> Any:
    if bias is None or not _fuses(backend, x):
        return NotImplemented
    *_, is_transposed, _, groups = settings
    channels = weight.shape[1] * groups if is_transposed else weight.shape[0]
    if (bias.dim(), bias.dtype, bias.device) != (1, x.dtype, x.device):
        return NotImplemented  # Eager says what is wrong with it.
    if not statically_known_true(bias.shape[0] == channels):
        return NotImplemented
    return aten.convolution(x, weight, None, *settings) + bias.reshape(-1, *[1] * (x.dim() - 2))


def _convolution_gradients(backend: str | None, gradient: torch.Tensor, *arguments: Any) -> Any:
    *operands, wanted = arguments
    if not (wanted[2] and _fuses(backend, gradient)):
        return NotImplemented
    others: Sequence[Any] = (None, None)
    if any(wanted[:2]):
        others = aten.convolution_backward(gradient, *operands, [*wanted[:2], False])
    return *others[:2], gradient.sum([0, *range(2, gradient.dim())])
