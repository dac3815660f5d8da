"""The base classes of fusible operations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from fusion.nn import extra_state
from fusion.nn.modules.fuser import run_parts
from fusion.nn.modules.parts import FusiblePart, HookedPart, Part
from fusion.nn.parallel import Sharding, local_shard
from fusion.nn.planning import FLOATS
from fusion.nn.quantized import as_plain
from fusion.nn.scaling import Slots
from fusion.nn.utils import canonicalize_dtype


class FusibleOperation(torch.nn.Module):
    """A module that can be fused with its neighbours in a `Sequential`."""

    num_extra_inputs = 0
    num_extra_outputs = 0

    def parts(self) -> Sequence[Part]:
        """The basic operations and other callables that the module consists of, in order."""
        raise NotImplementedError

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        return run_parts(type(self).__name__, self.parts(), input, extra_inputs)


class BasicOperation(FusibleOperation, FusiblePart):
    """An operation with one op definition. It owns its parameters and state, so no fusion changes a state dict."""

    shardings: Mapping[str, Sharding] = MappingProxyType({})
    """The tensor-parallel parameters, by name."""

    def __init__(self, roles: Iterable[str] = (), groups: int = 1, device: torch.device | None = None) -> None:
        super().__init__()
        self.scaling = {role: Slots(role, groups, device or torch.device("cpu")) for role in roles}

    def parts(self) -> Sequence[Part]:
        return [self]

    def get_extra_state(self) -> Tensor:
        return extra_state.serialize(self.scaling.values())

    def set_extra_state(self, state: object) -> None:
        extra_state.restore(type(self).__name__, self.scaling.values(), state)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Saves a quantised weight as its plain values, and a tensor-parallel parameter as a `DTensor`."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, _ in () if keep_vars else self.named_parameters(recurse=False, remove_duplicate=False):
            values = as_plain(destination[prefix + name])
            destination[prefix + name] = self.shardings[name].as_dtensor(values) if name in self.shardings else values

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A tensor-parallel parameter may come as a `DTensor` or as this rank's plain shard."""
        keys = [prefix + name for name in self.shardings if prefix + name in state]
        super()._load_from_state_dict(state | {key: local_shard(state[key]) for key in keys}, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for each in self.scaling.values():
            each.move(fn(each.scale).device)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


class FusedOperation(FusibleOperation):
    """Several operations that act as one module."""

    def __init__(self, basic_ops: Iterable[FusibleOperation]) -> None:
        super().__init__()
        ops = list(basic_ops)
        self.basic_ops = torch.nn.ModuleList(ops)
        self.num_extra_inputs = sum(op.num_extra_inputs for op in ops)
        self.num_extra_outputs = sum(op.num_extra_outputs for op in ops)

    def parts(self) -> Sequence[Part]:
        return flattened(self.basic_ops)


def flattened(modules: Iterable[torch.nn.Module]) -> list[Part]:
    """The parts of all the modules, in order."""
    parts: list[Part] = []
    for module in modules:
        if isinstance(module, FusibleOperation):
            counts = module.num_extra_inputs, module.num_extra_outputs
            parts += [HookedPart(module, *counts)] if _has_hooks(module) else module.parts()
        else:
            parts.append(module)
    return parts


def _has_hooks(module: torch.nn.Module) -> bool:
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
