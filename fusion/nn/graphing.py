"""`make_graphed_callables`: captures modules' forward and backward passes as CUDA graphs."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from fusion.gemm.checks import either_name
from fusion.nn.context import autocast
from fusion.nn.modules.base import CompiledOperation, has_hooks
from fusion.nn.recipes import Recipe
from fusion.nn.replaying import Capturer, GraphedCall, Timeline
from fusion.nn.scaling import updates_withheld
from fusion.nn.thread_state import ThreadState, this_thread

_either = functools.partial(either_name, error=ValueError)
_ADDED = "grad_added_to_main_grad"


class _Step(NamedTuple):
    """One graph to capture: a pass of the module at one index, on the sample at another."""

    module: int
    sample: int
    is_forward: bool


def make_graphed_callables(
    modules: Module | tuple[Module, ...],
    sample_args: Sequence[Any],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Any = None,
    fp8_enabled: bool | tuple[bool, ...] | None = None,
    fp8_calibrating: bool | None = None,
    fp8_recipe: Recipe | None = None,
    fp8_group: dist.ProcessGroup | None = None,
    fp8_weight_caching: bool | None = None,
    enabled: bool | tuple[bool, ...] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | None = None,
    amax_reduction_group: dist.ProcessGroup | None = None,
    cache_quantized_params: bool | None = None,
    _order: Sequence[int] | None = None,
    _num_layers_per_chunk: Sequence[int] | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    _reuse_graph_input_output_buffers: bool = False,
    pre_warmup_hook: Callable[[], object] | None = None,
    post_warmup_hook: Callable[[], object] | None = None,
) -> Any:
    """Returns the modules, whose `forward` now replays CUDA graphs under `autocast(enabled, calibrating, recipe, ...)`.

    With `_order`, it returns a function for each sample instead. The `fp8_` arguments are older names of those after
    them. `_reuse_graph_input_output_buffers` changes nothing, as it only asks for less memory.
    """
    is_single = not isinstance(modules, tuple)
    layers = modules if isinstance(modules, tuple) else (modules,)
    if is_single and _order is None:
        sample_args, sample_kwargs = (sample_args,), (sample_kwargs or {},)
    _check(layers, num_warmup_iters)
    enabled = _either("enabled", enabled, fp8_enabled) or False
    flags = enabled if isinstance(enabled, tuple) else (enabled,) * len(layers)
    options = (
        bool(_either("calibrating", calibrating, fp8_calibrating)),
        _either("recipe", recipe, fp8_recipe),
        _either("amax_reduction_group", amax_reduction_group, fp8_group),
    )
    steps = _steps(len(layers), _order, _num_layers_per_chunk)
    owners = dict(sorted((step.sample, step.module) for step in steps))
    keywords: Sequence[Mapping[str, Any]] = sample_kwargs or [{}] * len(sample_args)
    if len(flags) != len(layers) or not len(sample_args) == len(keywords) == len(owners):
        raise ValueError(f"these modules need {len(owners)} samples, and one value of enabled or {len(layers)}")
    if any(isinstance(each, Tensor) for each in sample_args):
        raise TypeError("each sample must be a tuple of the module's arguments, but one is a tensor")
    timeline = Timeline()
    calls = [
        GraphedCall(
            layers[module],
            sample_args[sample],
            keywords[sample],
            autocast(flags[module], *options),
            timeline,
            allows_unused=allow_unused_input,
            retains_graph=retain_graph_in_backward,
            takes_cache_hint=bool(_either("cache_quantized_params", cache_quantized_params, fp8_weight_caching)),
        )
        for sample, module in owners.items()
    ]
    _capture(calls, steps, pool, num_warmup_iters, (pre_warmup_hook, post_warmup_hook))
    if _order is not None:
        return tuple(calls)
    for layer, call in zip(layers, calls):
        layer.forward = call
    return modules


def _check(layers: Sequence[Module], num_warmup_iters: int) -> None:
    if num_warmup_iters < 1:
        raise ValueError("num_warmup_iters must be at least 1, as kernels cannot be compiled during a capture")
    if torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled():
        raise ValueError("torch.autocast needs cache_enabled=False, as a graph would keep reading the cached weights")
    for layer in layers:
        if not isinstance(layer, Module):
            raise TypeError(f"make_graphed_callables takes a module or a tuple of modules, not {type(layer).__name__}")
        for each in layer.modules():
            if has_hooks(each):
                raise ValueError(f"{type(each).__name__} has hooks, which a replay would not run")
            if isinstance(each, CompiledOperation) and each.delay_wgrad_compute:
                raise ValueError("delay_wgrad_compute queues work on the host, which a replay would not do")


def _steps(modules: int, order: Sequence[int] | None, layers_per_chunk: Sequence[int] | None) -> list[_Step]:
    """The graphs in the order of their capture.

    In `order`, `n` is the next micro-batch's forward pass through the `n`-th chunk of the modules, and `-n` is its
    backward pass. The samples are sorted by chunk, then by micro-batch, and then by layer.
    """
    order = (1, -1) if order is None else order
    if not order or not all(isinstance(each, int) and each for each in order):
        raise ValueError(f"_order must hold the numbers of chunks, as integers from 1 and their negatives: {order}")
    chunks = max(map(abs, order))
    batches, sizes = order.count(1), layers_per_chunk or [modules // chunks] * chunks
    if len(sizes) != chunks or sum(sizes) != modules:
        raise ValueError(f"{modules} modules cannot be divided into {chunks} chunks of {list(sizes)} layers")
    firsts, steps = [0, *itertools.accumulate(sizes)], []
    seen: collections.Counter[int] = collections.Counter()
    for entry in order:
        first, size, batch = firsts[abs(entry) - 1], sizes[abs(entry) - 1], seen[entry]
        if entry < 0 and batch >= seen[-entry]:
            raise ValueError(f"_order has a backward pass of chunk {-entry} before its forward pass")
        seen[entry] += 1
        layers = range(size) if entry > 0 else reversed(range(size))
        steps += [_Step(first + layer, first * batches + batch * size + layer, entry > 0) for layer in layers]
    if len(seen) != 2 * chunks or set(seen.values()) != {batches}:
        raise ValueError("_order must have as many forward and backward passes for each chunk")
    return steps


@torch.inference_mode(False)
def _capture(
    calls: Sequence[GraphedCall],
    steps: Sequence[_Step],
    pool: Any,
    num_warmup_iters: int,
    hooks: tuple[Callable[[], object] | None, Callable[[], object] | None],
) -> None:
    everything = torch.nn.ModuleList(call.module for call in calls)
    capturer = Capturer(pool, [*(x for call in calls for x in call.inputs), *everything.parameters()])
    before, after = (hook or (lambda: None) for hook in hooks)
    with _leaving_no_trace(everything):
        with capturer.warming_up(), updates_withheld():
            for call in calls:
                before()
                for _ in range(num_warmup_iters):
                    call.warm_up()
                after()
        for _, sample, is_forward in steps:
            (calls[sample].capture_forward if is_forward else calls[sample].capture_backward)(capturer)


@contextlib.contextmanager
def _leaving_no_trace(module: Module) -> Iterator[None]:
    """Undoes what calls of the module do to its scaling state, buffers and `main_grad`s, and to the generators."""
    states = [state for op in module.modules() if isinstance(op, CompiledOperation) for state in op.scaling.values()]
    main_grads = (getattr(x, "main_grad", None) for x in module.parameters())
    tensors = [(x, x.detach().clone()) for x in (*module.buffers(), *main_grads) if isinstance(x, Tensor)]
    flags = [(x, getattr(x, _ADDED)) for x in module.parameters() if hasattr(x, _ADDED)]
    scaling = [(each, each.amax.clone(), each.is_used, each.update) for each in states]
    thread = vars(this_thread())
    outer = dict(thread)
    thread.update(vars(ThreadState()))  # Inside an open `autocast`, no update would fall due.
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
            yield
    finally:
        thread.update(outer)
        for x, old in tensors:
            x.detach().copy_(old)
        for x, flag in flags:
            setattr(x, _ADDED, flag)
        for each, amax, is_used, update in scaling:
            each.amax.copy_(amax)
            each.is_used, each.update = is_used, update
