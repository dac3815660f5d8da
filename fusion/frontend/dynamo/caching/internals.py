"""All that the graph cache takes from torch's private modules.

AOTAutograd can describe the wrappers around its compiled graphs as a cache entry, and build them again from one. Its
own key and folder are Inductor's, so only the entry is used here.
"""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import _config as shapes_config

from fusion.frontend.dynamo.internals import sdpa_settings
from fusion.frontend.inlining import is_ordinary

__all__ = ["FakeTensor", "HigherOrderOperator", "SerializableCallable"]

_SWITCHES = """
    _get_cudnn_deterministic _get_cudnn_enabled _get_cudnn_benchmark _get_mkldnn_enabled _get_nnpack_enabled
    _get_cublas_allow_fp16_accumulation _is_fwd_grad_enabled _is_view_replay_enabled is_anomaly_enabled
"""
_TRACED_KEYS = ("Autocast", "Autograd", "CompositeImplicit", "Functionalize")
"""The prefixes of the dispatch keys whose kernels tracing runs, and so writes into a graph."""


class GraphFunction(OutputCode):
    """The function that runs an ATen graph on a list of arguments, in the form that AOTAutograd can put in an entry."""

    def __init__(self, run: Callable[[list[Any]], Any]) -> None:
        self.run, self._boxed_call = run, True

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)

    def post_compile(self, *_: Any, **__: Any) -> None:
        """A loaded function is ready to run."""


def asking_for_entry(compiler: Callable[..., Any]) -> Callable[..., Any]:
    """Marks the compiler of forward graphs, so that AOTAutograd makes a cache entry. It needs `collecting_entries`."""
    return SerializableAOTDispatchCompiler(GraphFunction, compiler)


@contextmanager
def collecting_entries() -> Iterator[list[Any]]:
    """Makes AOTAutograd's cache miss in this thread, and append each new entry to a list and not to its folder."""
    entries: list[Any] = []
    cache, front = autograd_cache.AOTAutogradCache, importlib.import_module("torch._functorch.aot_autograd")
    with (
        aot_config.patch(bundled_autograd_cache=True),
        _replaced_in_this_thread(front, "should_use_local_autograd_cache", lambda: True),
        _replaced_in_this_thread(autograd_cache, "autograd_cache_key", lambda *_, **__: ("fusion", [])),
        _replaced_in_this_thread(cache, "_lookup", lambda *_, **__: None),
        _replaced_in_this_thread(cache, "save", lambda _, entry, **__: entries.append(entry)),
    ):
        yield entries


def _replaced_in_this_thread(owner: object, name: str, replacement: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Patches one of torch's functions. Other threads keep the original, as Inductor may compile in one meanwhile."""
    thread, original = threading.get_ident(), getattr(owner, name)

    def choose(*arguments: Any, **options: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*arguments, **options)

    return mock.patch.object(owner, name, choose)


def portable(entry: Any, local_name: str) -> Any:
    """The entry without its guards, and without the copy of its backward graph if that calls `local_name`.

    Only compiled autograd reads that copy. It raises if there is none.
    """
    backward = entry.serialized_bw_module
    is_local = backward is not None and local_name in backward.args[0]["_code"]
    return replace(entry, guards_expr=None, serialized_bw_module=None if is_local else backward)


def orders_effects(entry: Any) -> bool:
    """Whether the graphs take effect tokens, which the wrappers that are built from an entry do not supply."""
    return bool(entry.runtime_metadata.tokens)


def has_subclasses(entry: Any) -> bool:
    return entry.maybe_subclass_meta is not None


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled()


def function_of(entry: Any, *, was_autocasting: bool) -> Callable[..., Any]:
    """Builds AOTAutograd's wrappers again from an entry.

    The wrappers turn autocast off around the graphs only if it is on while they are built, so it is set as in tracing.
    """
    with torch.autocast("cpu", enabled=was_autocasting):
        boxed = entry.wrap_post_compile([], entry.sanitized_aot_config, {})
    return lambda *arguments: boxed(list(arguments))


def is_plain_tensor(x: torch.Tensor) -> bool:
    """Whether a real tensor is strided, and is no subclass and no wrapper of `vmap` or its like."""
    is_strided = is_ordinary(x) and x.layout is torch.strided
    return is_strided and not (x.is_nested or x.is_quantized or torch._C._functorch.is_functorch_wrapped_tensor(x))


def is_compiling_ahead() -> bool:
    """Whether the back end has been called by `aot_compile`."""
    return bool(aot_config.bundled_autograd_cache)


def why_tracing_is_needed() -> str | None:
    """The reason why a loaded graph cannot stand in for tracing in the present state of torch, if there is one."""
    if (context := TracingContext.try_get()) is None:
        return "Dynamo has not captured it"
    if context.fakify_first_call:
        return "it is a part of a graph that was split for DistributedDataParallel"
    if torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled:
        return "compiled autograd will read its backward graph, which cannot always be stored"
    if aot_config._sync_decision_cross_ranks:
        return "the ranks partition it together"
    kernels = (each for each in torch.library._impls if each.startswith("aten/"))
    if overridden := [each for each in kernels if each.rpartition("/")[2].startswith(_TRACED_KEYS)]:
        return f"a library has replaced torch's kernel {min(overridden)}"
    return None


def shape_env() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def traced_values(shapes: Any) -> dict[Any, Any]:
    """The value of each symbol in the call that is being compiled. Torch 2.10 has another name for the table."""
    return dict(shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val)


def aliasing_guards() -> list[Any]:
    """The guards that AOTAutograd has added on which arguments are the same tensor."""
    return TracingContext.get().guards_context.aotautograd_guards


def private_settings() -> dict[str, Any]:
    """The settings that decide what tracing gives, and that have no public name."""
    return {
        **{name: getattr(torch._C, name)() for name in _SWITCHES.split()},
        **sdpa_settings(),
        "functorch": aot_config.get_config_copy(),
        "shapes": shapes_config.get_config_copy(),  # type: ignore[attr-defined]
        "partitioner": (inductor_config.post_grad_fusion_options, inductor_config.fallback_random),
        "dual level": torch.autograd.forward_ad._current_level,
    }
