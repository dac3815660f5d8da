"""Recipes: how inputs, weights and gradients are quantised."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fusion.ir.formats.quantization import MX_BLOCK, NVFP4_BLOCK
from fusion.ir.scaled_mm import BLOCK
from fusion.nn.schemes import Scheme

_E4M3, _E5M2 = "Float8_e4m3fn", "Float8_e5m2"


class Maxima(NamedTuple):
    """The largest magnitudes that a format holds, in the forward pass and in gradients."""

    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """The element types of the forward pass's tensors and of gradients."""

    E2M1 = Maxima(6, 6)
    E4M3 = Maxima(448, 448)
    E5M2 = Maxima(57344, 57344)
    HYBRID = Maxima(448, 57344)

    @classmethod
    def _missing_(cls, value: object) -> Format | None:
        """Finds a format by the names of its two types, which is how an earlier release pickled it."""
        return next((each for each, names in _DTYPE_NAMES.items() if names == value), None)


_DTYPE_NAMES = {Format.E4M3: (_E4M3, _E4M3), Format.HYBRID: (_E4M3, _E5M2)}


@dataclass(frozen=True, kw_only=True)
class _FixedOptions:
    """The options that every recipe of Transformer Engine has, and that can only keep their defaults here."""

    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def __post_init__(self) -> None:
        for name in ("fp8_dpa", "fp8_mha"):
            if getattr(self, name):
                raise ValueError(f"{name} must be False, as fusion.nn has no attention operation to run in FP8")
        if self.backward_override is not None:
            raise ValueError("backward_override must be None, as a backward pass always uses its forward pass's recipe")


class Recipe:
    """The base class of quantisation recipes."""

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        """The quantisation schemes of inputs, of weights and of gradients."""
        raise NotImplementedError

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return isinstance(self, NVFP4BlockScaling)

    def custom(self) -> bool:
        """False, as Transformer Engine's `CustomRecipe` has no counterpart."""
        return False


def _dtype_names(fp8_format: Format) -> tuple[str, str]:
    if fp8_format not in _DTYPE_NAMES:
        raise ValueError(f"fp8_format must be Format.E4M3 or Format.HYBRID, but is {fp8_format!r}")
    return _DTYPE_NAMES[fp8_format]


def checked_epsilon(amax_epsilon: float) -> float:
    if not 0 <= amax_epsilon < math.inf:
        raise ValueError(f"amax_epsilon must be finite and not negative, but is {amax_epsilon}")
    return amax_epsilon


@dataclass(frozen=True)
class DelayedScaling(Recipe, _FixedOptions):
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
        super().__post_init__()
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
class Float8CurrentScaling(Recipe, _FixedOptions):
    """One scale for each tensor, from its own largest magnitude."""

    fp8_format: Format = Format.HYBRID
    use_power_2_scales: bool = False
    amax_epsilon: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_epsilon(self.amax_epsilon)
        _dtype_names(self.fp8_format)

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        values, gradients = (
            Scheme("current", each, power_of_two=self.use_power_2_scales, least_amax=self.amax_epsilon)
            for each in _dtype_names(self.fp8_format)
        )
        return values, values, gradients


@dataclass(frozen=True)
class Float8BlockScaling(Recipe, _FixedOptions):
    """One scale for each 1 x 128 block, or for each 128 x 128 block where a `block_scaling_dim` is 2."""

    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    use_f32_scales: bool = False
    """If false, scales are powers of two."""

    def __post_init__(self) -> None:
        super().__post_init__()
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
class MXFP8BlockScaling(Recipe, _FixedOptions):
    """One power-of-two scale for each 32 elements. As in Transformer Engine, `margin` changes nothing."""

    margin: int = 0
    fp8_format: Format = Format.E4M3

    def __post_init__(self) -> None:
        super().__post_init__()
        _dtype_names(self.fp8_format)

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        values, gradients = (Scheme("mxfp8", each, block_k=MX_BLOCK) for each in _dtype_names(self.fp8_format))
        return values, values, gradients


@dataclass(frozen=True)
class NVFP4BlockScaling(Recipe, _FixedOptions):
    """E2M1 values, with an E4M3 scale for each 16 of them and one FP32 factor for each tensor."""

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.fp4_format, self.fp8_format) != (Format.E2M1, Format.E4M3):
            raise ValueError("fp4_format must be Format.E2M1 and fp8_format Format.E4M3, as those define NVFP4")

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        hadamard, stochastic = not self.disable_rht, not self.disable_stochastic_rounding
        return (
            Scheme("nvfp4", block_k=NVFP4_BLOCK, hadamard=hadamard),
            Scheme("nvfp4", block_k=NVFP4_BLOCK, block_rows=1 if self.disable_2d_quantization else NVFP4_BLOCK),
            Scheme("nvfp4", block_k=NVFP4_BLOCK, hadamard=hadamard, stochastic=stochastic),
        )


def get_default_recipe() -> Recipe:
    """The recipe of an `autocast` or a `quantized_model_init` that is given none."""
    return _DEFAULT


def recipe_or_default(recipe: object) -> Recipe:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a recipe of fusion.nn, but is of type {type(recipe).__name__}")
    return _DEFAULT if recipe is None else recipe


_DEFAULT = DelayedScaling()
