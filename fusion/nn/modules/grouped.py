"""`GroupedLinear`: the linear layer of a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fusion.nn import op_defs
from fusion.nn.launching import TensorOrList
from fusion.nn.modules.base import checked_dtype, expect_positive
from fusion.nn.modules.stacks import GroupedParameter, can_lend, views, with_own_storage
from fusion.nn.modules.weights import LinearBase
from fusion.nn.quantized import QuantizedTensor, encoded, pack, unrounded, unstacked
from fusion.nn.schemes import Encoding, Scheme
from fusion.nn.utils import canonicalize_device
from fusion.runtime.stacking import packed_view


class GroupedLinear(LinearBase):
    """A linear layer with its own weight and bias for each group of consecutive rows.

    Its extra inputs are the split sizes and, with `scale_bias`, a factor for each row's bias. The groups' parameters
    are views of one buffer. If they are given other memory, each call must stack them.
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        delay_wgrad_compute: bool = False,
        scale_bias: bool = False,
    ) -> None:
        expect_positive("GroupedLinear", num_groups=num_groups, in_features=in_features, out_features=out_features)
        device, dtype = canonicalize_device(device), checked_dtype("GroupedLinear", dtype)
        super().__init__(num_groups, device, rng_state_tracker_function, accumulate_into_main_grad, delay_wgrad_compute)
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self.single_grouped_weight, self.single_grouped_bias = single_grouped_weight, single_grouped_bias
        self.has_bias, self.scale_bias = bias, scale_bias and bias
        self.num_extra_inputs = 1 + self.scale_bias
        self._register("weight", torch.empty(num_groups, out_features, in_features, device=device, dtype=dtype))
        self._register("bias", torch.empty(num_groups, out_features, device=device, dtype=dtype) if bias else None)
        self.reset_parameters()

    def _is_single(self, kind: str) -> bool:
        """True if one parameter holds the `kind`, "weight" or "bias", of all groups."""
        return self.single_grouped_weight if kind == "weight" else self.single_grouped_bias

    def _names(self, kind: str) -> list[str]:
        return [kind] if self._is_single(kind) else [f"{kind}{group}" for group in range(self.num_groups)]

    def _register(self, kind: str, stack: Tensor | None, *, requires_grad: bool = True) -> None:
        """Registers the stacked weights or biases, as one parameter or as a view for each group."""
        names = self._names(kind)
        parts: Iterable[Tensor | None] = [stack] * len(names)
        if stack is not None and not self._is_single(kind):
            parts = unstacked(stack) if isinstance(stack, QuantizedTensor) else views(stack)
        for name, part in zip(names, parts, strict=True):
            self.register_parameter(name, None if part is None else Parameter(part, requires_grad))

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Gives a single parameter its `quantized_tensors`, whoever has made it."""
        super().register_parameter(name, param)
        self._mark_single_parameters()

    def _mark_single_parameters(self) -> None:
        for kind in ("weight", "bias"):
            if type(parameter := self._parameters.get(kind)) is Parameter:
                parameter.__class__ = GroupedParameter

    def _weight_names(self) -> list[str]:
        return self._names("weight")

    def _of_groups(self, kind: str) -> Any:
        """The weight or bias parameter, or a list with one for each group."""
        parts = [getattr(self, name) for name in self._names(kind)]
        return parts[0] if self._is_single(kind) else parts

    def reset_parameters(self) -> None:
        self._init_weights(self.in_features)
        for name in self._names("bias") * self.has_bias:
            torch.nn.init.zeros_(getattr(self, name))

    def op_def(self) -> op_defs.OpDef:
        outputs, inputs = self._each_weight()[0].shape[-2:]
        sizes = inputs, outputs, self.num_groups
        return op_defs.Linear("GroupedLinear", *sizes, delays_wgrad=self.delay_wgrad_compute)

    def weights(self) -> TensorOrList:
        weights: TensorOrList = self._of_groups("weight")
        return weights

    def tensors(self, *extra_inputs: Tensor) -> dict[str, TensorOrList]:
        tensors = {**dict(zip(("splits", "probs"), extra_inputs)), **self._weight_tensors()}
        return {**tensors, "bias": self._of_groups("bias")} if self.has_bias else tensors

    def quantize_weights(self, scheme: Scheme) -> None:
        weights, requires_grad = self.weights(), self._each_weight()[0].requires_grad
        stack = unrounded(weights) if isinstance(weights, Tensor) else torch.stack([*map(unrounded, weights)])
        self._register("weight", encoded(stack, Encoding(scheme, is_stack=True)), requires_grad=requires_grad)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Gives each group's entry a storage of its own, as safetensors refuses a tensor that is a part of one."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        for kind in filter(self._is_packed, ("weight", "bias")):
            for name in self._names(kind):
                destination[prefix + name] = with_own_storage(destination[prefix + name], self.num_groups)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        packed = [kind for kind in ("weight", "bias") if self._is_packed(kind)]
        super()._apply(fn, recurse)
        self._pack([kind for kind in packed if not self._is_packed(kind)])
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._pack(("weight", "bias"))

    def _plain_parts(self, kind: str) -> list[Tensor]:
        """The groups' separate parameters, or an empty list if they are absent, quantised or a single parameter."""
        parts = [] if self._is_single(kind) else self._of_groups(kind)
        return parts if all(type(each) is Parameter for each in parts) else []

    def _is_packed(self, kind: str) -> bool:
        """True if the groups' separate parameters lie side by side in one buffer."""
        parts = self._plain_parts(kind)
        return bool(parts) and (parts[0].is_meta or packed_view(parts) is not None)

    def _pack(self, kinds: Iterable[str]) -> None:
        """Puts the groups' parameters back into one buffer, after torch has moved or copied them one by one."""
        self._mark_single_parameters()
        pack(self._each_weight())
        for kind in kinds:
            if (parts := self._plain_parts(kind)) and not (self._is_packed(kind) and can_lend(parts[0])):
                for part, view in zip(parts, views(torch.stack([each.detach() for each in parts])), strict=True):
                    part.data = view

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.in_features}, {self.out_features}, bias={self.has_bias}"
