"""Activations, plain and gated."""

from __future__ import annotations

from torch import Tensor

from fusion.nn import op_defs
from fusion.nn.launching import TensorOrList
from fusion.nn.modules.base import CompiledOperation, expect_positive


class _Activation(CompiledOperation):
    """The base class of activations. With `cache_quantized_input`, the input is saved for the backward pass in FP8."""

    _function: str

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        self.cache_quantized_input = cache_quantized_input

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Activation(type(self).__name__, self._function, self.cache_quantized_input)


class GELU(_Activation):
    """GELU in its `tanh` approximation."""

    _function = "gelu"


class QGELU(_Activation):
    """Quick GELU: `x * sigmoid(1.702 * x)`."""

    _function = "quick_gelu"


class ReLU(_Activation):
    """`max(x, 0)`."""

    _function = "relu"


class SReLU(_Activation):
    """Squared ReLU: `max(x, 0) ** 2`."""

    _function = "squared_relu"


class SiLU(_Activation):
    """`x * sigmoid(x)`."""

    _function = "silu"


class ScaledSReLU(CompiledOperation):
    """`SReLU` times a factor for each row, which is an extra input."""

    num_extra_inputs = 1

    def __init__(self, *, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__()
        self.activation_recompute_in_mlp = activation_recompute_in_mlp

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Activation("ScaledSReLU", "squared_relu", is_recomputed=self.activation_recompute_in_mlp)

    def tensors(self, *extra_inputs: Tensor) -> dict[str, TensorOrList]:
        return {"probs": extra_inputs[0]}


class _Glu(_Activation):
    """The base class of gated linear units. The gate is the first half of the features, unlike in torch's `glu`."""

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Glu(type(self).__name__, self._function, self.cache_quantized_input)


class GLU(_Glu):
    """`sigmoid(gate) * linear`."""

    _function = "sigmoid"


class GEGLU(_Glu):
    """`GELU(gate) * linear`."""

    _function = "gelu"


class QGEGLU(_Glu):
    """`QGELU(gate) * linear`."""

    _function = "quick_gelu"


class ReGLU(_Glu):
    """`ReLU(gate) * linear`."""

    _function = "relu"


class SReGLU(_Glu):
    """`SReLU(gate) * linear`."""

    _function = "squared_relu"


class Gated(CompiledOperation):
    """The base class of `SwiGLU` and its clamped and scaled forms, which halve the number of features.

    The gate is the first half of the features. With `glu_interleave_size`, blocks of that many gate features and linear
    features alternate.
    """

    activation_recompute_in_mlp = False

    def __init__(
        self,
        glu_interleave_size: int | None,
        cache_quantized_input: bool = False,
        limit: float | None = None,
        alpha: float = 1.0,
        glu_linear_offset: float = 0.0,
    ) -> None:
        super().__init__()
        if glu_interleave_size is not None:
            expect_positive(type(self).__name__, glu_interleave_size=glu_interleave_size)
        self.glu_interleave_size, self.cache_quantized_input = glu_interleave_size, cache_quantized_input
        self.limit, self.alpha = None if limit is None else float(limit), float(alpha)
        self.glu_linear_offset = float(glu_linear_offset)

    def op_def(self) -> op_defs.OpDef:
        shaping = self.limit, self.alpha, self.glu_linear_offset, self.activation_recompute_in_mlp
        return op_defs.SwiGlu(type(self).__name__, self.glu_interleave_size, self.cache_quantized_input, *shaping)

    def tensors(self, *extra_inputs: Tensor) -> dict[str, TensorOrList]:
        return {"probs": extra_inputs[0]} if extra_inputs else {}


class SwiGLU(Gated):
    """`silu(gate) * linear`."""

    def __init__(self, *, cache_quantized_input: bool = False, glu_interleave_size: int | None = None) -> None:
        super().__init__(glu_interleave_size, cache_quantized_input)


class ClampedSwiGLU(Gated):
    """`gate * sigmoid(alpha * gate) * (linear + glu_linear_offset)`, with both halves first clamped to `limit`.

    The gate is clamped only from above.
    """

    def __init__(
        self,
        *,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
        cache_quantized_input: bool = False,
        glu_interleave_size: int | None = None,
    ) -> None:
        super().__init__(glu_interleave_size, cache_quantized_input, limit, alpha, glu_linear_offset)


class ScaledSwiGLU(Gated):
    """`SwiGLU` times a factor for each row, which is an extra input."""

    num_extra_inputs = 1

    def __init__(self, glu_interleave_size: int | None = None, *, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__(glu_interleave_size)
        self.activation_recompute_in_mlp = activation_recompute_in_mlp


class ScaledClampedQGeGLU(Gated):
    """`ClampedSwiGLU` times a factor for each row, which is an extra input."""

    num_extra_inputs = 1

    def __init__(
        self,
        glu_interleave_size: int | None = None,
        *,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
        activation_recompute_in_mlp: bool = False,
    ) -> None:
        super().__init__(glu_interleave_size, False, limit, alpha, glu_linear_offset)
        self.activation_recompute_in_mlp = activation_recompute_in_mlp
