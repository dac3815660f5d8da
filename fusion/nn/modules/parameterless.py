"""Operations without parameters: quantisation, a constant scale, and the two ends of a residual connection."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fusion.nn import op_defs
from fusion.nn.launching import TensorOrList
from fusion.nn.modules.base import BasicOperation
from fusion.nn.modules.parts import Part
from fusion.nn.tape import GRADIENT, INPUT
from fusion.nn.thread_state import this_thread
from fusion.nn.utils import canonicalize_device


class Quantize(BasicOperation):
    """Quantises its input, its gradient, or both, with the active recipe. Outside `autocast` it does nothing."""

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__([INPUT] * forward + [GRADIENT] * backward, device=canonicalize_device(None))
        self._values, self._gradients = bool(forward), bool(backward)

    def parts(self) -> Sequence[Part]:
        return [] if this_thread().mode.recipe is None else [self]

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Quantize("Quantize", self._values, self._gradients)


class ConstantScale(BasicOperation):
    """Multiplies its input by a constant."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = float(scale)

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Scale("ConstantScale", self.scale)


class AddExtraInput(BasicOperation):
    """Adds an extra input of the same shape, such as a residual."""

    num_extra_inputs = 1

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Add("AddExtraInput")

    def tensors(self, *extra_inputs: Tensor) -> dict[str, TensorOrList]:
        return {"addend": extra_inputs[0]}


class MakeExtraOutput(BasicOperation):
    """Passes its input on, and also returns it as an extra output. That must be stored, so no fusion crosses it."""

    num_extra_outputs = 1
