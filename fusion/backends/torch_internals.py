"""Calls of torch's private API. One that only gains speed has a public stand-in, for a torch that lacks it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
import torch.compiler.config
from torch._compile import _disable_dynamo
from torch._functorch import config as aot_config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.compiler import is_dynamo_compiling
from torch.compiler._cache import CacheArtifact as CacheArtifact
from torch.compiler._cache import CacheArtifactFactory, CacheArtifactManager

Function = TypeVar("Function", bound=Callable[..., Any])
Subclass = TypeVar("Subclass", bound=torch.Tensor)
_guards: Any = torch._C._dynamo.guards


def _public_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)
"""The driver's handle of torch's current stream on a device."""


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """A function that allocates as `torch.empty_strided` does, and where it can, without going through the dispatcher.

    The direct call knows only the current device, and does not fill new memory as deterministic mode asks.
    """
    return _allocator(device, torch.are_deterministic_algorithms_enabled())


@functools.cache
def _allocator(device: torch.device, is_deterministic: bool) -> Callable[..., torch.Tensor]:
    def public(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    direct: Callable[..., torch.Tensor] | None = getattr(_guards, f"_empty_strided_{device.type}", None)
    if direct is None or is_deterministic:
        return public
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return direct
    current, index = torch._C._cuda_getDevice, device.index
    return lambda shape, strides, dtype: (direct if current() == index else public)(shape, strides, dtype)


def _public_reinterpret(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, int(base.storage_offset()) + offset).detach()


reinterpret: Callable[..., torch.Tensor] = getattr(_guards, "_reinterpret_tensor", _public_reinterpret)
"""A tensor on another's memory, from a shape, strides and an offset in elements. To autograd it is no view."""

_frame_hook: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def dynamo_is_watching() -> bool:
    """Whether Dynamo is tracing the caller, or would trace what that calls."""
    return is_dynamo_compiling() or bool(_frame_hook())


def hidden_from_dynamo(function: Function) -> Function:
    """Like `torch.compiler.disable`, but Dynamo is not imported until the first call."""
    return cast(Function, _disable_dynamo(function))


def outside_dynamo(function: Function) -> Function:
    """Like `hidden_from_dynamo`, but a call that Dynamo is not watching never imports it or pays for it."""
    hidden = hidden_from_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (hidden if dynamo_is_watching() else function)(*args, **kwargs)

    return cast(Function, call)


register_artifact, record_artifact = CacheArtifactFactory.register, CacheArtifactManager.record_artifact


def caches_graphs() -> bool:
    """Whether the user's settings let `torch.compile` keep its work on disk."""
    return bool(aot_config.enable_autograd_cache) and not torch.compiler.config.force_disable_caches


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def openmp_runtime() -> ctypes.CDLL:
    """A library whose dependencies include torch's OpenMP, if it has one."""
    return ctypes.CDLL(torch._C.__file__)


is_zero_tensor: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor
"""Whether a tensor stands for zeros and has no memory, as the gradient that autograd gives for `sgn` does."""


def layout_guard(*tensors: torch.Tensor, resizable: Container[int] = ()) -> Callable[..., bool]:
    """Makes a quick test that its arguments have the types, dtypes, devices, sizes and strides of `tensors`.

    At the positions in `resizable`, any sizes and strides pass. The test keeps no tensor alive. It may give a false
    negative, and always does on a torch without `TensorGuards`.
    """
    guards = getattr(_guards, "TensorGuards", None)
    if guards is None:
        return lambda *_: False
    sizes, strides = (
        [[None] * x.dim() if position in resizable else list(numbers(x)) for position, x in enumerate(tensors)]
        for numbers in (torch.Tensor.size, torch.Tensor.stride)
    )
    check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return check


def spin(cycles: int) -> None:
    """Queues a kernel that keeps the current CUDA stream busy for this many clock cycles."""
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Asserts a condition that is in a tensor. The host does not wait for a GPU to evaluate it."""
    torch._assert_async(condition, message)


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def wrapper_subclass(kind: type[Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Subclass:
    """A tensor without memory of its own."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def named_arguments(op: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a call of an ATen overload was given, by their names in its schema."""
    return {formal.name: value for formal, value in zip(op._schema.arguments, arguments, strict=False)} | {**options}


def written_arguments(op: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Iterator[Any]:
    """The arguments that a call of an ATen overload mutates, with lists flattened."""
    given = named_arguments(op, arguments, options)
    if op.name().startswith("aten::_fused_") and given.get("grad_scale") is None:
        given.pop("grads", None)  # An optimiser writes them only to unscale them.
    # Unlike the schema, this knows that a norm's flags decide whether it updates its running statistics.
    effects = torch._C._SchemaInfo(op._schema)
    effects.add_argument_values({name: value for name, value in given.items() if isinstance(value, bool)})
    for name, value in given.items():
        if effects.is_mutable(name):
            yield from value if isinstance(value, list | tuple) else [value]


def fake_tensor_mode() -> AbstractContextManager[Any]:
    """A context in which factories make fake tensors, which have no memory."""
    return FakeTensorMode()


def is_out_of_memory(error: Exception) -> bool:
    """Torch's allocator for the CPU raises a plain `RuntimeError`, which only its text tells from others."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
