"""Recipes: how inputs, weights and gradients are quantised."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fusion.ir.formats.quantization import MX_BLOCK, NVFP4_BLOCK
from fusion.ir.scaled_mm import BLOCK
from fusion.nn.schemes import Scheme

_E4M3, _E5M2 = "Float8_e4m3fn", "Float8_e5m2"


class Format(enum.Enum):
    """The FP8 types of the forward pass's tensors and of gradients."""

    E4M3 = _E4M3, _E4M3
    E5M2 = _E5M2, _E5M2
    HYBRID = _E4M3, _E5M2


class Recipe:
    """The base class of quantisation recipes."""

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        """The quantisation schemes of inputs, of weights and of gradients."""
        raise NotImplementedError

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return isinstance(self, NVFP4BlockScaling)


def _dtype_names(fp8_format: Format) -> tuple[str, str]:
    if fp8_format not in (Format.E4M3, Format.HYBRID):
        raise ValueError(f"fp8_format must be Format.E4M3 or Format.HYBRID, but is {fp8_format!r}")
    types: tuple[str, str] = fp8_format.value
    return types


@dataclass(frozen=True)
class DelayedScaling(Recipe):
    """One scale for each tensor, from the largest magnitudes (amaxes) of earlier iterations."""

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[[Tensor], Tensor] = "max"
    """`max`, `most_recent`, or a function from a history `[length, slots]` to `[slots]`."""
    scaling_factor_compute_algo: Callable[[Tensor, Tensor, float, DelayedScaling], Tensor] | None = None
    """Gives the new scales, from the amaxes, the old scales, the format's largest value and the recipe."""
    reduce_amax: bool = True

    def __post_init__(self) -> None:
        _dtype_names(self.fp8_format)
        if self.amax_history_len < 1:
            raise ValueError(f"amax_history_len must be at least 1, but is {self.amax_history_len}")
        if not callable(self.amax_compute_algo) and self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(
                f'amax_compute_algo must be "max", "most_recent" or a function, not {self.amax_compute_algo!r}'
            )

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        values, gradients = _dtype_names(self.fp8_format)
        return Scheme("delayed", values), Scheme("delayed", values), Scheme("delayed", gradients)


@dataclass(frozen=True)
class Float8CurrentScaling(Recipe):
    """One scale for each tensor, from its own largest magnitude."""

    fp8_format: Format = Format.HYBRID
    use_power_2_scales: bool = False
    amax_epsilon: float = 0.0

    def __post_init__(self) -> None:
        _dtype_names(self.fp8_format)

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        values, gradients = (
            Scheme("current", each, power_of_two=self.use_power_2_scales, least_amax=self.amax_epsilon)
            for each in _dtype_names(self.fp8_format)
        )
        return values, values, gradients


@dataclass(frozen=True)
class Float8BlockScaling(Recipe):
    """One scale for each 1 x 128 block, or for each 128 x 128 block where a `block_scaling_dim` is 2."""

    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    use_f32_scales: bool = False
    """If false, scales are powers of two."""

    def __post_init__(self) -> None:
        _dtype_names(self.fp8_format)
        dims = [self.x_block_scaling_dim, self.w_block_scaling_dim, self.grad_block_scaling_dim]
        if sorted(dims) not in ([1, 1, 1], [1, 1, 2]):
            raise ValueError(f"each block scaling dim must be 1 or 2, and at most one 2, but they are {dims}")

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        def scheme(target: str, dims: int) -> Scheme:
            return Scheme("block", target, BLOCK if dims == 2 else 1, BLOCK, power_of_two=not self.use_f32_scales)

        values, gradients = _dtype_names(self.fp8_format)
        inputs, weights = scheme(values, self.x_block_scaling_dim), scheme(values, self.w_block_scaling_dim)
        return inputs, weights, scheme(gradients, self.grad_block_scaling_dim)


@dataclass(frozen=True)
class MXFP8BlockScaling(Recipe):
    """One power-of-two scale for each 32 elements. As in Transformer Engine, `margin` changes nothing."""

    margin: int = 0
    fp8_format: Format = Format.E4M3

    def __post_init__(self) -> None:
        _dtype_names(self.fp8_format)

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        values, gradients = (Scheme("mxfp8", each, block_k=MX_BLOCK) for each in _dtype_names(self.fp8_format))
        return values, values, gradients


@dataclass(frozen=True)
class NVFP4BlockScaling(Recipe):
    """E2M1 values, with an E4M3 scale for each 16 of them and one FP32 factor for each tensor."""

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        hadamard, stochastic = not self.disable_rht, not self.disable_stochastic_rounding
        return (
            Scheme("nvfp4", block_k=NVFP4_BLOCK, hadamard=hadamard),
            Scheme("nvfp4", block_k=NVFP4_BLOCK, block_rows=1 if self.disable_2d_quantization else NVFP4_BLOCK),
            Scheme("nvfp4", block_k=NVFP4_BLOCK, hadamard=hadamard, stochastic=stochastic),
        )
