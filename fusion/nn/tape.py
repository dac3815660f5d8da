"""What an op definition sees while its fusion group is traced: its tensors, the recipe and the tape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fusion.ir import DataType, Scalar, Tensor
from fusion.ir.formats.quantization import finite_or_zero
from fusion.ir.functions import maximum
from fusion.ir.graph import topological
from fusion.ir.primitives import cast, reshape
from fusion.ir.tensor import ExternMatmul, Input, Matmul, Reduce
from fusion.nn.schemes import Encoded, Encoder, Scheme, amax
from fusion.nn.splits import Splits

ROLES = INPUT, WEIGHT, GRADIENT = "input", "weight", "gradient"
"""The kinds of tensor that a recipe quantises, each with a scheme of its own."""
MAIN_GRADS = ADD_TO_MAIN_GRAD, OVERWRITE_MAIN_GRAD = "main_grad", "overwritten_main_grad"
"""The two names of a parameter's `main_grad` as an argument: the gradient is either added to it or replaces it."""


class Settings(NamedTuple):
    """The context of a call that changes what its operations compute."""

    schemes: tuple[Scheme, ...] = ()
    """The recipe's scheme for each of the `ROLES`. It is empty if there is no recipe."""
    calibrating: bool = False
    """True if delayed scaling only records amaxes, and nothing is quantised."""
    dtype: str | None = None
    """The name of `torch.autocast`'s dtype, if that is on."""
    backend: str | None = None


@dataclass(frozen=True)
class Value:
    """The activation or gradient that passes from one op to the next: a matrix, with any quantised encodings."""

    dense: Tensor
    rowwise: Encoded | None = None
    columnwise: Encoded | None = None
    original: Tensor | None = None
    """The matrix before it was quantised, if the fusion group has it."""
    interleave_size: int = 0
    """If the matrix interleaves two computed tensors, how many columns come from each in turn. Otherwise 0."""
    is_recomputed: bool = False
    """True if a linear layer's backward pass should compute the matrix again, and not read a saved copy."""

    @property
    def unquantized(self) -> Tensor:
        return self.dense if self.original is None else self.original

    def to(self, dtype: DataType) -> Tensor:
        return cast(self.dense, dtype)


Backward: TypeAlias = Callable[[Value], Value]
"""Maps the gradient of an op's result to the gradient of its input."""


@dataclass
class Tape:
    """What the ops of a fusion group record while they build the joint graph of its forward and backward pass."""

    settings: Settings
    tensors: dict[str, Value]
    saved: dict[Tensor, None] = field(default_factory=dict)
    """The values that the backward pass may read from memory. The joint graph is later cut at these."""
    writes: dict[Tensor, Tensor] = field(default_factory=dict)
    """The new value of each input that the current pass overwrites."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    delayed_operands: dict[str, list[Tensor]] = field(default_factory=dict)
    """For each delayed weight gradient, the values that must be kept until it is computed."""
    checks: dict[tuple[Tensor, Scalar], tuple[Tensor, str]] = field(default_factory=dict)
    """For split sizes and the rows that they must add up to, a 0-d Bool that must be true, and the error message."""


@dataclass(frozen=True)
class OpContext:
    """One op's view of the tape, like the `ctx` of an autograd function. `ctx[name]` is one of the op's tensors."""

    tape: Tape
    prefix: str

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tape.tensors

    def __getitem__(self, name: str) -> Value:
        return self.tape.tensors[self.prefix + name]

    def dtype(self, default: DataType) -> DataType:
        """The op's result type: that of `torch.autocast` if it is on, and otherwise `default`."""
        return DataType[name] if (name := self.tape.settings.dtype) else default

    def scheme(self, role: str) -> Scheme | None:
        """How the recipe quantises this role, or None if nothing is quantised."""
        settings = self.tape.settings
        return settings.schemes[ROLES.index(role)] if settings.schemes and not settings.calibrating else None

    def save(self, *values: Tensor | Encoded) -> None:
        """Lets the backward pass read these values. Every other forward value that it uses is recomputed."""
        for x in values:
            self.tape.saved.update(dict.fromkeys(x.in_memory if isinstance(x, Encoded) else [x]))

    def can_recompute(self, x: Tensor) -> bool:
        """True if elementwise work on the saved values gives `x`."""
        others = (each for each in topological([x], self.tape.saved) if each not in self.tape.saved)
        return not any(isinstance(each, Input | Matmul | ExternMatmul | Reduce) for each in others)

    def encoder(
        self, role: str, x: Value, splits: Splits | None = None, scheme: Scheme | None = None
    ) -> Encoder | None:
        """An encoder of `x` in this role, or None if nothing is quantised.

        Under delayed scaling this also records the amax of `x`, unless that is inf or NaN.
        """
        source, multiplier = x.unquantized, None
        if f"{role}.scale" in self:
            multiplier = self[f"{role}.scale"].dense
        if f"{role}.amax" in self:
            seen = self[f"{role}.amax"].dense
            self.tape.writes[seen] = maximum(seen, finite_or_zero(amax(source, splits)))
        scheme = scheme or self.scheme(role)
        return scheme and Encoder(scheme, source, splits, multiplier, x.interleave_size)

    def set_gradient(self, name: str, gradient: Tensor, delayed_operands: list[Tensor] | None = None) -> None:
        """Records the gradient of one of the op's tensors. With `delayed_operands`, a pass of its own computes it."""
        self.tape.gradients[self.prefix + name] = reshape(gradient, self[name].dense.shape)
        if delayed_operands is not None:
            self.tape.delayed_operands[self.prefix + name] = delayed_operands
