"""The base classes of fusible operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from fusion.nn import extra_state
from fusion.nn.internals import replace_contents
from fusion.nn.modules.custom import OperationContext, run_custom
from fusion.nn.modules.fuser import run_parts
from fusion.nn.modules.parts import FusiblePart, Part, UnfusedPart
from fusion.nn.parallel import Sharding, local_shard
from fusion.nn.planning import FLOATS
from fusion.nn.quantized import unrounded
from fusion.nn.scaling import Slots
from fusion.nn.utils import canonicalize_device, canonicalize_dtype


class FusibleOperation(torch.nn.Module):
    """A module that can be fused with its neighbours in a `Sequential`."""

    num_extra_inputs = 0
    num_extra_outputs = 0
    is_fused_op = False

    def parts(self) -> Sequence[Part]:
        """The basic operations and other callables that the module consists of, in order."""
        raise NotImplementedError

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        return run_parts(type(self).__name__, self.parts(), input, extra_inputs)


class BasicOperation(FusibleOperation):
    """An operation that consists of no others.

    A subclass defines `op_forward` and `op_backward`. If it has extra inputs or outputs, it defines `fuser_forward` and
    `fuser_backward`, whose lists have one entry. It runs by itself, between two fusion groups.
    """

    awaits_first_forward = True

    def op_forward(self, ctx: OperationContext, input_: Tensor, **options: Any) -> Tensor:
        """Returns the result. `options` are the call's keywords, and two quantisers that are always None."""
        raise NotImplementedError(f"{type(self).__name__} has no op_forward; call the module itself")

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor, Iterable[Tensor | None]]:
        """Returns the input's gradient, and a gradient for each of `parameters()`."""
        raise NotImplementedError(f"{type(self).__name__} has no op_backward")

    def fuser_forward(
        self,
        basic_op_ctxs: list[OperationContext],
        input_: Tensor,
        *,
        basic_op_extra_inputs: list[tuple[Tensor, ...]],
        basic_op_kwargs: list[dict[str, Any]],
        **quantizers: None,
    ) -> tuple[Tensor, Sequence[Iterable[Tensor]]]:
        """Returns the result and the extra outputs."""
        if self.num_extra_inputs or self.num_extra_outputs:
            raise NotImplementedError(f"{type(self).__name__} has extra inputs or outputs, so it needs a fuser_forward")
        return self.op_forward(basic_op_ctxs[0], input_, **quantizers, **basic_op_kwargs[0]), [()]

    def fuser_backward(
        self,
        basic_op_ctxs: list[OperationContext],
        grad_output: Tensor,
        *,
        basic_op_grad_extra_outputs: list[tuple[Tensor, ...]],
    ) -> tuple[Tensor, Sequence[Iterable[Tensor | None]], Sequence[Iterable[Tensor | None]]]:
        """Returns the gradients of the input, of the parameters and of the extra inputs."""
        if self.num_extra_inputs or self.num_extra_outputs:
            raise NotImplementedError(
                f"{type(self).__name__} has extra inputs or outputs, so it needs a fuser_backward"
            )
        grad_input, grad_parameters = self.op_backward(basic_op_ctxs[0], grad_output)
        return grad_input, [grad_parameters], [()]

    def pre_first_fuser_forward(self) -> None:
        """Runs once, before a user's operation is first called."""

    def pre_fuser_forward(self, *, requires_grad: bool) -> None:
        """Runs before each call of a user's operation."""

    def parts(self) -> Sequence[Part]:
        return [self._as_part({})]

    def forward(self, input: Tensor, *extra_inputs: Tensor, **options: Any) -> Any:
        parts = self.parts()
        if options:
            if not (parts and isinstance(parts[0], UnfusedPart)):
                raise TypeError(f"{type(self).__name__} takes no keywords, but got {', '.join(options)}")
            parts = [self._as_part(options)]
        return run_parts(type(self).__name__, parts, input, extra_inputs)

    def _as_part(self, options: dict[str, Any]) -> UnfusedPart:
        return UnfusedPart(
            functools.partial(run_custom, self, **options), self.num_extra_inputs, self.num_extra_outputs
        )

    def get_extra_state(self) -> Tensor:
        return extra_state.serialize(())

    def set_extra_state(self, state: object) -> None:
        extra_state.restore(type(self).__name__, (), state)


_PASSES = ("op_forward", "op_backward", "fuser_forward", "fuser_backward")


class CompiledOperation(BasicOperation, FusiblePart):
    """An operation with one op definition. It owns its parameters and state, so no fusion changes a state dict."""

    shardings: Mapping[str, Sharding] = MappingProxyType({})
    """The tensor-parallel parameters, by name."""

    def __init__(self, roles: Iterable[str] = (), groups: int = 1, device: torch.device | None = None) -> None:
        super().__init__()
        self.is_deferred = device is not None and device.type == "meta"
        device = torch.device("cpu") if device is None or self.is_deferred else device
        self.scaling = {role: Slots(role, groups, device) for role in roles}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in (*_PASSES, "pre_first_fuser_forward", "pre_fuser_forward"):
            if getattr(cls, name) is not getattr(BasicOperation, name):
                raise TypeError(
                    f"{cls.__name__} derives from an operation that the compiler runs, which would never call its "
                    f"{name}; derive it from BasicOperation"
                )

    def reset_parameters(self) -> None:
        """Gives the parameters their initial values."""

    def lacks_parameters(self) -> bool:
        return any(each is not None and each.is_meta for each in self._parameters.values())

    @torch.inference_mode(False)
    def make_parameters(self, device: torch.device) -> None:
        """Each parameter stays the same object, so an optimiser or a layer that shares it sees the new values."""
        own = {name: each for name, each in self._parameters.items() if each is not None}
        try:
            self._parameters.update({name: _meta_like(each) for name, each in own.items()})
            self._apply(lambda x: torch.empty_like(x, device=device) if x.is_meta else x.to(device), recurse=False)
            self.reset_parameters()
            for name, each in own.items():
                if each.is_meta:
                    replace_contents(each, getattr(self, name))
        finally:
            self._parameters.update(own)

    def parts(self) -> Sequence[Part]:
        return [self]

    def get_extra_state(self) -> Tensor:
        return extra_state.serialize(self.scaling.values())

    def set_extra_state(self, state: object) -> None:
        extra_state.restore(type(self).__name__, self.scaling.values(), state)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Saves a quantised weight as its plain values, and a tensor-parallel parameter as a `DTensor`."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        for name, _ in self.named_parameters(recurse=False, remove_duplicate=False):
            values = unrounded(destination[prefix + name])
            destination[prefix + name] = self.shardings[name].as_dtensor(values) if name in self.shardings else values

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """Runs `_prepare_load` as the last pre-hook, so that it reads the entries as the other hooks have left them."""
        with self.register_load_state_dict_pre_hook(CompiledOperation._prepare_load):  # type: ignore[no-untyped-call]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _prepare_load(self, state: dict[str, Any], prefix: str, metadata: Any, *_: object) -> None:
        """Gives meta parameters memory, and replaces a tensor-parallel parameter's `DTensor` with this rank's shard."""
        entries = (state.get(prefix + name) for name in self._parameters)
        is_loaded = any(isinstance(each, Tensor) and not each.is_meta for each in entries)
        if self.is_deferred and is_loaded and self.lacks_parameters() and not metadata.get("assign_to_params_buffers"):
            self.make_parameters(canonicalize_device(None))  # Torch would drop the values.
        keys = [prefix + name for name in self.shardings if prefix + name in state]
        state.update({key: local_shard(state[key]) for key in keys})  # Torch gives each module a copy to change.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for each in self.scaling.values():
            each.move(fn(each.scale).device)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


def _meta_like(x: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(x.shape, dtype=x.dtype, device="meta"), x.requires_grad)


class FusedOperation(FusibleOperation):
    """Several operations that act as one module."""

    is_fused_op = True

    def __init__(self, basic_ops: Iterable[FusibleOperation]) -> None:
        super().__init__()
        ops = list(basic_ops)
        self.basic_ops = torch.nn.ModuleList(ops)
        self.num_extra_inputs = sum(op.num_extra_inputs for op in ops)
        self.num_extra_outputs = sum(op.num_extra_outputs for op in ops)

    def parts(self) -> Sequence[Part]:
        return flattened(self.basic_ops)


def flattened(modules: Iterable[torch.nn.Module]) -> list[Part]:
    """The parts of all the modules, in order. One with hooks or a replaced `forward` is called as a module."""
    parts: list[Part] = []
    for module in modules:
        if isinstance(module, FusibleOperation):
            counts = module.num_extra_inputs, module.num_extra_outputs
            is_wrapped = has_hooks(module) or "forward" in module.__dict__
            parts += [UnfusedPart(module, *counts)] if is_wrapped else module.parts()
        else:
            parts.append(module)
    return parts


def has_hooks(module: torch.nn.Module) -> bool:
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(len(each) for each in hooks)


def checked_dtype(name: str, dtype: torch.dtype | None) -> torch.dtype:
    if (dtype := canonicalize_dtype(dtype)) not in FLOATS:
        raise ValueError(f"the parameters of {name} must be FP32, FP16 or BF16, not {dtype}")
    return dtype


def expect_positive(name: str, **sizes: object) -> None:
    for key, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise ValueError(f"{key} of {name} must be a positive integer, but is {size!r}")
