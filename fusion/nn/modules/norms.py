"""LayerNorm, RMSNorm and L2 normalisation."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from fusion.nn import op_defs
from fusion.nn.launching import TensorOrList
from fusion.nn.modules.base import CompiledOperation, checked_dtype, expect_positive
from fusion.nn.utils import canonicalize_device


class _Norm(CompiledOperation):
    """The base class of both norms. `zero_centered_gamma` scales by `1 + weight`. `sm_margin` changes nothing."""

    _centres: bool

    def __init__(
        self,
        normalized_shape: int | Iterable[int],
        *,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        sm_margin: int | dict[str, int] = 0,
    ) -> None:
        device, dtype = canonicalize_device(device), checked_dtype(type(self).__name__, dtype)
        super().__init__(device=device)
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Iterable) else (normalized_shape,)
        for size in shape or [shape]:
            expect_positive(type(self).__name__, normalized_shape=size)
        self.normalized_shape, self.eps, self.zero_centered_gamma = shape, float(eps), zero_centered_gamma
        self.weight = Parameter(torch.empty(shape, device=device, dtype=dtype))
        if self._centres:
            self.bias = Parameter(torch.empty_like(self.weight))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0 if self.zero_centered_gamma else 1)
        if self._centres:
            torch.nn.init.zeros_(self.bias)

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Norm(type(self).__name__, self.normalized_shape, self.eps, self.zero_centered_gamma)

    def tensors(self, *extra_inputs: Tensor) -> dict[str, TensorOrList]:
        return {"weight": self.weight, "bias": self.bias} if self._centres else {"weight": self.weight}

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last dims."""

    _centres = True


class RMSNorm(_Norm):
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last dims."""

    _centres = False


class L2Normalization(CompiledOperation):
    """`x / sqrt(sum(x * x) + eps)`, over the last dim.

    `seq_length` and `micro_batch_size` only tell Transformer Engine what to compile early, and change nothing here.
    """

    def __init__(
        self, *, eps: float = 1e-6, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.eps = float(eps)

    def op_def(self) -> op_defs.OpDef:
        return op_defs.L2Norm("L2Normalization", self.eps)
