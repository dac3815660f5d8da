"""Operations without parameters: reshaping, dropout, quantisation, a scale, and the ends of a residual connection."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

from torch import Tensor

from fusion.nn import op_defs
from fusion.nn.launching import TensorOrList
from fusion.nn.modules.base import CompiledOperation
from fusion.nn.modules.parts import Part
from fusion.nn.tape import GRADIENT, INPUT
from fusion.nn.thread_state import this_thread
from fusion.nn.utils import canonicalize_device


class Identity(CompiledOperation):
    """Returns its input. Its neighbours fuse as if it were not there."""

    def parts(self) -> Sequence[Part]:
        return []


class Reshape(CompiledOperation):
    """Gives its input another shape, in which one size may be -1."""

    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self.shape = tuple(map(operator.index, shape))
        if self.shape.count(-1) > 1 or any(size < -1 for size in self.shape):
            raise ValueError(f"the shape of Reshape may have one -1 and no other negative size, but is {self.shape}")

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Reshape("Reshape", self.shape)

    def extra_repr(self) -> str:
        return str(self.shape)


class Dropout(CompiledOperation):
    """In training, zeroes each element with chance `p`, and divides the others by `1 - p`."""

    is_random = True

    def __init__(self, p: float) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p of Dropout must be between 0 and 1, but is {p}")
        self.dropout_probability = float(p)

    def parts(self) -> Sequence[Part]:
        return [self] if self.training else []

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Dropout("Dropout", self.dropout_probability)

    def extra_repr(self) -> str:
        return f"p={self.dropout_probability}"


class Quantize(CompiledOperation):
    """Quantises its input, its gradient, or both, with the active recipe. Outside `autocast` it does nothing."""

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__([INPUT] * forward + [GRADIENT] * backward, device=canonicalize_device(None))
        self._values, self._gradients = bool(forward), bool(backward)

    def parts(self) -> Sequence[Part]:
        return [] if this_thread().mode.recipe is None else [self]

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Quantize("Quantize", self._values, self._gradients)


class ConstantScale(CompiledOperation):
    """Multiplies its input by a constant."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = float(scale)

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Scale("ConstantScale", self.scale)


class AddExtraInput(CompiledOperation):
    """Adds an extra input of the same shape, such as a residual. With `in_place`, the sum overwrites that input."""

    num_extra_inputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self.overwrites_extra_input = bool(in_place)

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Add("AddExtraInput", has_addend_dtype=self.overwrites_extra_input)

    def tensors(self, *extra_inputs: Tensor) -> dict[str, TensorOrList]:
        return {"addend": extra_inputs[0]}


class MakeExtraOutput(CompiledOperation):
    """Passes its input on, and also returns it as an extra output. That must be stored, so no fusion crosses it.

    `in_place` allows the two gradients to be added in place. Autograd does that whenever nothing else holds them, so it
    changes nothing.
    """

    num_extra_outputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
