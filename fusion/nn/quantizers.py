"""Quantises tensors and weights outside any operation."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusion.gemm.settings import BACKEND
from fusion.nn.launching import TensorOrList
from fusion.nn.modules.fuser import state_tensors
from fusion.nn.modules.weights import LinearBase
from fusion.nn.op_defs import Quantize
from fusion.nn.quantized import QuantizedTensor, as_plain, encoded
from fusion.nn.recipes import DelayedScaling, Recipe
from fusion.nn.recording import record_scaling
from fusion.nn.running import parts_of, run
from fusion.nn.scaling import Slots, Update
from fusion.nn.schemes import Encoding, Scheme
from fusion.nn.tape import INPUT, ROLES, Settings
from fusion.nn.utils import canonicalize_device


class Quantizer:
    """Quantises tensors as `recipe` would an input, a weight or a gradient. Gradients pass straight through.

    With `columnwise`, a result also holds the columnwise encoding that a backward pass reads, made from the original
    values. The subclasses take their settings from arguments, in place of a recipe.
    """

    rowwise_usage = True

    def __init__(self, recipe: Recipe, role: str = INPUT, *, columnwise: bool = False) -> None:
        if role not in ROLES:
            raise ValueError(f"role must be one of {', '.join(ROLES)}, but is {role!r}")
        self.recipe, self.columnwise_usage = recipe, columnwise
        self._scheme = recipe.schemes()[ROLES.index(role)]
        self._scaling = {INPUT: Slots(role, 1, torch.device("cpu"))} if recipe.delayed() else {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes the states that earlier releases pickled, which held an op definition under one of two names."""
        vars(self).update(state)
        if op_def := vars(self).pop("_op_def", None) or vars(self).pop("_step", None):
            self._scheme, self.columnwise_usage = op_def.scheme, op_def.with_columnwise

    def scheme(self) -> Scheme:
        """How values are encoded under the current settings. Raises `ValueError` if one cannot be honoured."""
        return self._scheme

    def encoding(self) -> Encoding:
        scheme = self.scheme()
        is_symmetric = scheme.block_k in (0, scheme.block_rows) and not scheme.hadamard
        if not (self.rowwise_usage or (self.columnwise_usage and is_symmetric)):
            raise ValueError(
                "a quantised tensor stands for the values of its rowwise encoding, "
                "so rowwise=False needs columnwise=True, and one scale or square blocks"
            )
        return Encoding(scheme, self.columnwise_usage)

    def __call__(self, tensor: Tensor) -> QuantizedTensor:
        return self.quantize(tensor)  # type: ignore[no-any-return]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def quantize(
        self, tensor: Tensor, *, out: QuantizedTensor | None = None, dtype: torch.dtype | None = None
    ) -> QuantizedTensor:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{type(self).__name__} takes a tensor, but its input is of type {type(tensor).__name__}")
        if dtype not in (None, tensor.dtype):
            raise ValueError(f"a quantised tensor has its input's dtype, {tensor.dtype}; convert the input to {dtype}")
        if out is not None:
            return self.update_quantized(tensor, out)
        return self._quantized(tensor, self.encoding())

    def multi_quantize(self, list_of_tensors: Iterable[Tensor]) -> list[QuantizedTensor]:
        return [self(each) for each in list_of_tensors]

    @torch.no_grad()
    def update_quantized(
        self, src: Tensor, dst: QuantizedTensor, *, noop_flag: Tensor | None = None
    ) -> QuantizedTensor:
        """Quantises `src` into `dst`, unless `noop_flag` holds 1. The host reads that flag."""
        if not isinstance(dst, QuantizedTensor) or dst.encoding.scheme != self.scheme() or dst.encoding.is_stack:
            raise ValueError(f"{type(self).__name__} can only update a tensor that was quantised with its settings")
        if src.shape != dst.shape:
            raise ValueError(f"a tensor of shape {list(src.shape)} cannot update one of shape {list(dst.shape)}")
        if noop_flag is None or noop_flag.item() != 1:
            dst.copy_(self._quantized(as_plain(src).to(dst.device), dst.encoding))
        return dst

    def make_empty(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        requires_grad: bool = False,
    ) -> QuantizedTensor:
        """A quantised tensor of zeros, for `update_quantized` to fill."""
        result = encoded(torch.zeros(shape, dtype=dtype, device=canonicalize_device(device)), self.encoding())
        result.requires_grad_(requires_grad)
        return result

    def calibrate(self, tensor: Tensor) -> None:
        """Under delayed scaling, records the tensor's largest magnitude. Other recipes have no state."""
        if self._scaling:
            self.quantize(tensor.detach())

    def update(self) -> None:
        """Under delayed scaling, updates the scale from the magnitudes seen so far. Other recipes have no state."""
        if isinstance(self.recipe, DelayedScaling):
            Update(self.recipe, None).apply(list(self._scaling.values()))

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        self.rowwise_usage = self.rowwise_usage if rowwise is None else rowwise
        self.columnwise_usage = self.columnwise_usage if columnwise is None else columnwise

    def get_usages(self) -> dict[str, bool]:
        return {"rowwise": self.rowwise_usage, "columnwise": self.columnwise_usage}

    def copy(self) -> Quantizer:
        """A quantiser with settings of its own, which shares this one's scale and amax."""
        twin = copy.copy(self)
        vars(twin).update(vars(self))  # Pickling, which `copy` uses, leaves a process group out.
        return twin

    def _scaling_tensors(self, tensor: Tensor) -> dict[str, TensorOrList]:
        """Any scale that `tensor` is to be multiplied by, and any amax to record its largest magnitude in."""
        tensors = state_tensors(self._scaling, tensor.device)
        record_scaling(list(self._scaling.values()))
        return tensors

    def _quantized(self, tensor: Tensor, encoding: Encoding) -> QuantizedTensor:
        op_def = Quantize(type(self).__name__, True, False, encoding.scheme, encoding.has_columnwise)
        result = run([op_def], [self._scaling_tensors(tensor)], Settings(backend=BACKEND.get()), tensor)
        assert isinstance(result, QuantizedTensor)
        result.fp8_meta = ({"scaling_fwd": self._scaling[INPUT]}, 0) if self._scaling else None
        return result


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
            each.quantize_weights(recipe.schemes()[1])
            for weight in parts_of(each.weights()):
                weight.requires_grad_(False)
