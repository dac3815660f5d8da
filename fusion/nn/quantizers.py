"""Quantises tensors and weights outside any operation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusion.gemm.settings import BACKEND
from fusion.nn.modules.fuser import state_tensors
from fusion.nn.modules.weights import LinearBase
from fusion.nn.op_defs import Quantize
from fusion.nn.quantized import QuantizedTensor
from fusion.nn.recipes import DelayedScaling, Recipe
from fusion.nn.recording import record_scaling
from fusion.nn.running import run
from fusion.nn.scaling import Slots, Update
from fusion.nn.tape import INPUT, ROLES, Settings


class Quantizer:
    """Quantises tensors as `recipe` would an input, a weight or a gradient. Gradients pass straight through.

    With `columnwise`, a result also holds the columnwise encoding that a backward pass reads, made from the original
    values.
    """

    def __init__(self, recipe: Recipe, role: str = INPUT, *, columnwise: bool = False) -> None:
        if role not in ROLES:
            raise ValueError(f"role must be one of {', '.join(ROLES)}, but is {role!r}")
        self.recipe = recipe
        self._op_def = Quantize("Quantizer", True, False, recipe.schemes()[ROLES.index(role)], columnwise)
        self._scaling = {INPUT: Slots(role, 1, torch.device("cpu"))} if recipe.delayed() else {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes the state that an earlier release pickled, in which the op definition had another name."""
        vars(self).update({"_op_def" if name == "_step" else name: value for name, value in state.items()})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, tensor: Tensor) -> QuantizedTensor:
        tensors = state_tensors(self._scaling, tensor.device)
        record_scaling(list(self._scaling.values()))
        result = run([self._op_def], [tensors], Settings(backend=BACKEND.get()), tensor)
        assert isinstance(result, QuantizedTensor)
        result.fp8_meta = ({"scaling_fwd": self._scaling[INPUT]}, 0) if self._scaling else None
        return result

    def update(self) -> None:
        """Under delayed scaling, updates the scale from the magnitudes seen so far. Other recipes have no state."""
        if isinstance(self.recipe, DelayedScaling):
            Update(self.recipe, None).apply(list(self._scaling.values()))


def get_fp8_meta_from_fp8_tensor(tensor: QuantizedTensor) -> tuple[dict[str, Any], int]:
    """The tensor's FP8 metadata, whose `["scaling_fwd"]` has `scale` and `amax_history`, and its index in both."""
    if not isinstance(tensor, QuantizedTensor) or tensor.encoding.scheme.block_k:
        raise ValueError("only a tensor that is quantised with one scale for all its elements has FP8 metadata")
    if tensor.fp8_meta is not None:
        return tensor.fp8_meta
    inverse = tensor.arrays[1]
    state = Slots(INPUT, len(inverse), tensor.device)
    state.scale = inverse.reciprocal()
    return {"scaling_fwd": state}, 0


def quantize_weights(module: torch.nn.Module, recipe: Recipe) -> None:
    """For inference: freezes the weights of all linear layers in `module`, and keeps them only in quantised form."""
    for each in module.modules():
        if isinstance(each, LinearBase):
            each.quantize_weights(recipe)
