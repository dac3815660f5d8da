"""What dense and grouped linear layers share: how weights are initialised, quantised and saved, and their gradients."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusion.nn import extra_state
from fusion.nn.broadcasting import broadcast_exactly
from fusion.nn.internals import around_coalesced_broadcast
from fusion.nn.launching import TensorOrList
from fusion.nn.modules.base import CompiledOperation
from fusion.nn.quantized import QuantizedTensor
from fusion.nn.running import DelayedGradient
from fusion.nn.schemes import Scheme
from fusion.nn.tape import ADD_TO_MAIN_GRAD, OVERWRITE_MAIN_GRAD, ROLES
from fusion.nn.thread_state import WeightInit, this_thread
from fusion.nn.weight_records import WeightRecord, finish_loading, record_of

around_coalesced_broadcast(broadcast_exactly)


class LinearBase(CompiledOperation):
    """The base class of `BasicLinear` and `GroupedLinear`."""

    _wgrad_hooks: tuple[Callable[[], object], ...] = ()
    _weight_init: WeightInit | None = None
    """What `quantized_model_init` had set when the layer was built. A meta weight is quantised once it has memory."""
    _loaded_records: Sequence[WeightRecord] = ()
    """What `set_extra_state` has read about the weights, for the load that has called it."""

    def __init__(
        self,
        groups: int,
        device: torch.device,
        rng_state_tracker_function: Callable[[], Any] | None,
        accumulate_into_main_grad: bool,
        delay_wgrad_compute: bool = False,
    ) -> None:
        super().__init__(ROLES, groups, device)
        self.rng_state_tracker_function = rng_state_tracker_function
        self.accumulate_into_main_grad, self.delay_wgrad_compute = accumulate_into_main_grad, delay_wgrad_compute
        self._waiting: collections.deque[DelayedGradient] = collections.deque()
        self._weight_init = this_thread().weight_init

    def weights(self) -> TensorOrList:
        """The weight, or a list with the weight of each group."""
        raise NotImplementedError

    def quantize_weights(self, scheme: Scheme) -> None:
        """Replaces the weights with quantised ones, which are new parameters."""
        raise NotImplementedError

    def _weight_names(self) -> list[str]:
        return ["weight"]

    def _each_weight(self) -> Sequence[Tensor]:
        weights = self.weights()
        return [weights] if isinstance(weights, Tensor) else weights

    def _init_weights(self, in_features: int) -> None:
        tracker, bound = self.rng_state_tracker_function, 1 / math.sqrt(in_features)
        self._quantize_new_weights()
        with contextlib.nullcontext() if tracker is None else tracker().fork():
            for weight in self._each_weight():
                if not isinstance(weight, QuantizedTensor):
                    torch.nn.init.uniform_(weight, -bound, bound)
                    continue
                values = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device).uniform_(-bound, bound)
                weight.quantize_(values)
                if self._weight_init is not None and self._weight_init.keeps_initial_values:
                    weight.keep_initial(values)

    def _quantize_new_weights(self) -> None:
        """Quantises the plain weights that a layer of `quantized_model_init` has just been given, unless meta."""
        weights = self._each_weight()
        is_plain = not all(isinstance(each, QuantizedTensor) for each in weights)
        if self._weight_init is not None and is_plain and not any(each.is_meta for each in weights):
            self.quantize_weights(self._weight_init.scheme)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Keeps attributes such as `main_grad`, which torch drops when it moves a parameter of a subclass."""
        was_meta = self._each_weight()[0].is_meta
        attributes = [(x, dict(vars(x))) for x in self._each_weight() if isinstance(x, QuantizedTensor)]
        super()._apply(fn, recurse)
        for weight, old in attributes:
            vars(weight).update({name: value for name, value in old.items() if not hasattr(weight, name)})
        if was_meta:
            self._quantize_new_weights()
        return self

    def get_extra_state(self) -> Tensor:
        return extra_state.serialize(self.scaling.values(), [record_of(each) for each in self._each_weight()])

    def set_extra_state(self, state: object) -> None:
        super().set_extra_state(state)
        self._loaded_records = extra_state.parse(type(self).__name__, state)[0]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """Also restores what the values of a quantised weight do not tell: its master copy and its exact bits."""
        self._loaded_records = ()
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        records: Sequence[WeightRecord] = self._loaded_records
        self._loaded_records = ()
        if metadata.get("assign_to_params_buffers"):
            self._quantize_new_weights()
        for name, record in zip(self._weight_names(), records):
            weight, values = getattr(self, name), state.get(prefix + name)
            if isinstance(weight, QuantizedTensor) and isinstance(values, Tensor):
                finish_loading(weight, values, record)

    def _accumulates(self) -> bool:
        """True if this call's weight gradient goes into `main_grad`, and not to autograd."""
        return self.accumulate_into_main_grad and torch.is_grad_enabled() and self._each_weight()[0].requires_grad

    def main_grad_owner(self) -> Tensor | None:
        return self._each_weight()[0] if self._accumulates() else None

    def _weight_tensors(self) -> dict[str, TensorOrList]:
        """The weights and any `main_grad` tensors, under the names that `op_defs.Linear` reads."""
        weights, each = self.weights(), self._each_weight()
        if not self._accumulates():
            return {"weight": weights}
        main_grads = [self._main_grad(weight) for weight in each]
        overwrites = [bool(getattr(weight, "overwrite_main_grad", False)) for weight in each]
        if any(overwrites) != all(overwrites):
            raise RuntimeError(f"the weights of {type(self).__name__} must agree in overwrite_main_grad")
        target = f"weight.{OVERWRITE_MAIN_GRAD if overwrites[0] else ADD_TO_MAIN_GRAD}"
        return {"weight": weights, target: main_grads[0] if isinstance(weights, Tensor) else main_grads}

    def _main_grad(self, weight: Tensor) -> Tensor:
        main_grad = getattr(weight, "main_grad", None)
        if not isinstance(main_grad, Tensor) or main_grad.shape != weight.shape:
            raise RuntimeError(
                f"{type(self).__name__} has accumulate_into_main_grad, "
                f"so each weight needs a main_grad tensor of its own shape, {list(weight.shape)}"
            )
        return main_grad.detach() if main_grad.requires_grad else main_grad

    def mark_wgrad_added(self) -> None:
        for weight in self._each_weight():
            weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]

    def delay_wgrad(self, gradient: DelayedGradient) -> None:
        self._waiting.append(gradient)

    def need_backward_dw(self) -> bool:
        return self.delay_wgrad_compute

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        """Has `backward_dw` call `hook` after each gradient that it delivers."""
        self._wgrad_hooks = (*self._wgrad_hooks, hook)

    @torch.no_grad()
    def backward_dw(self) -> None:
        """Computes the oldest weight gradient that was delayed, if there is one, and adds it to `.grad`."""
        if not self._waiting:
            return
        if self._waiting[0].is_stale:
            self._waiting.popleft()
            raise RuntimeError(
                f"{type(self).__name__} cannot compute a delayed weight gradient, as its input, its split sizes or "
                "its output's gradient has been modified by an inplace operation; call backward_dw before that"
            )
        gradient, is_single = self._waiting[0].compute(), isinstance(self.weights(), Tensor)
        self._waiting.popleft()
        if gradient is not None:
            for weight, part in zip(self._each_weight(), [gradient] if is_single else gradient, strict=True):
                weight.grad = part if weight.grad is None else weight.grad.add_(part)
        for hook in self._wgrad_hooks:
            hook()
