"""What a step sees while a window is traced: its tensors, the recipe, and where to note what outlives the pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fusion.ir import DataType, Tensor
from fusion.ir.formats.bitwise import op
from fusion.ir.formats.quantization import finite_or_zero
from fusion.ir.graph import topological
from fusion.ir.primitives import cast, reshape
from fusion.ir.tensor import Call, Input, Matmul, Reduce
from fusion.nn.schemes import Encoded, Encoder, Scheme, amax
from fusion.nn.splits import Splits

ROLES = INPUT, WEIGHT, GRADIENT = "input", "weight", "gradient"
MAIN_GRADS = ADD_TO_MAIN_GRAD, OVERWRITE_MAIN_GRAD = "main_grad", "overwritten_main_grad"
"""The tensors that a gradient may go into, and not to autograd: one that it is added to, and one that it replaces."""


class Settings(NamedTuple):
    schemes: tuple[Scheme, ...] = ()
    """One for each role, or none."""
    calibrating: bool = False
    """Whether delayed scaling only watches, and nothing is quantised."""
    dtype: str | None = None
    """That of `torch.autocast`."""
    backend: str | None = None


@dataclass(frozen=True)
class Value:
    """What passes from step to step, forward or backward: a matrix, which may have been quantised."""

    dense: Tensor
    rowwise: Encoded | None = None
    columnwise: Encoded | None = None
    original: Tensor | None = None
    """What was quantised, if the window has it."""
    interleave_size: int = 0
    """If it interleaves two computed tensors, the length of their runs."""

    @property
    def unquantized(self) -> Tensor:
        return self.dense if self.original is None else self.original

    def to(self, dtype: DataType) -> Tensor:
        return cast(self.dense, dtype)


Backward: TypeAlias = Callable[[Value], Value]


@dataclass
class Tape:
    """The forward and the backward pass are one graph, which is cut afterwards at what the steps saved."""

    settings: Settings
    tensors: dict[str, Value]
    saved: dict[Tensor, None] = field(default_factory=dict)
    writes: dict[Tensor, Tensor] = field(default_factory=dict)
    """The new contents of inputs, in the current pass."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    delayed_operands: dict[str, list[Tensor]] = field(default_factory=dict)
    """For a gradient that can be put off, what must be kept until then."""
    checks: dict[Tensor, tuple[Tensor, str]] = field(default_factory=dict)
    """For an argument whose values only the device can test, the 0-d verdict and the rule."""


@dataclass(frozen=True)
class OpContext:
    """One step's part of the tape."""

    tape: Tape
    prefix: str

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tape.tensors

    def __getitem__(self, name: str) -> Value:
        return self.tape.tensors[self.prefix + name]

    def dtype(self, default: DataType) -> DataType:
        return DataType[name] if (name := self.tape.settings.dtype) else default

    def scheme(self, role: str) -> Scheme | None:
        settings = self.tape.settings
        return settings.schemes[ROLES.index(role)] if settings.schemes and not settings.calibrating else None

    def save(self, *values: Tensor | Encoded) -> None:
        """Keeps values for the backward pass, if it needs them. All else that it refers to is computed again."""
        for x in values:
            self.tape.saved.update(dict.fromkeys(x.in_memory if isinstance(x, Encoded) else [x]))

    def can_recompute(self, x: Tensor) -> bool:
        """Whether elementwise work on what has been saved gives `x`."""
        others = (each for each in topological([x], self.tape.saved) if each not in self.tape.saved)
        return not any(isinstance(each, Input | Matmul | Call | Reduce) for each in others)

    def encoder(
        self, role: str, x: Value, splits: Splits | None = None, scheme: Scheme | None = None
    ) -> Encoder | None:
        """None if nothing is quantised. Delayed scaling notes each tensor's largest magnitude, if it is finite."""
        source, multiplier = x.unquantized, None
        if f"{role}.scale" in self:
            multiplier, seen = self[f"{role}.scale"].dense, self[f"{role}.amax"].dense
            self.tape.writes[seen] = op("maximum", seen, finite_or_zero(amax(source, splits)))
        scheme = scheme or self.scheme(role)
        return scheme and Encoder(scheme, source, splits, multiplier, x.interleave_size)

    def set_gradient(self, name: str, gradient: Tensor, delayed_operands: list[Tensor] | None = None) -> None:
        self.tape.gradients[self.prefix + name] = reshape(gradient, self[name].dense.shape)
        if delayed_operands is not None:
            self.tape.delayed_operands[self.prefix + name] = delayed_operands
