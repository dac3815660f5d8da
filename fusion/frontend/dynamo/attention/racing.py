"""Under measured tuning, races the generated attention kernels against ATen's, before either is chosen."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from fusion.backends.interface import CodegenBackend
from fusion.frontend.dynamo.internals import sdpa_settings, unset_fake_temporarily
from fusion.ir import DataType, Graph, primitives
from fusion.ir.attention import Backward, Modifiers, attention, attention_gradients, score_shape
from fusion.ir.graph import Output
from fusion.ir.scalar import as_index, constant
from fusion.ir.tensor import Input
from fusion.runtime import Executor
from fusion.runtime.autotuning import verdicts
from fusion.runtime.autotuning.racing import Timing, race
from fusion.runtime.autotuning.scratch import randomized
from fusion.runtime.invariants import octave
from fusion.runtime.progress import progress
from fusion.scheduler.attention.choice import AttentionCall
from fusion.scheduler.segment import Rejection

KERNELS = "the generated attention kernels"
_BY_TOKEN = (0, 2, 1, 3)
"""The order in memory of [batch, heads, length, head dim], as a projection leaves it."""


class Sdpa(NamedTuple):
    """How the program calls `scaled_dot_product_attention`, apart from its sizes."""

    is_causal: bool
    repeats_heads: bool
    """True if it first copies each key head for its query heads, which only a generated kernel spares it."""


def raced_refusal(
    call: AttentionCall, sdpa: Sdpa, estimated: Rejection | None, backend: CodegenBackend, device: torch.device
) -> Rejection | None:
    """Why ATen should run a plain attention. The `estimated` choice stands unless it loses by more than the noise."""
    is_described = backend.needs_gpu and device.type != "cuda"
    if is_described or torch.are_deterministic_algorithms_enabled() or 0 in (call.batch, call.queries, call.keys):
        return estimated
    top = call._replace(batch=octave(call.batch), queries=octave(call.queries), keys=octave(call.keys))
    key = verdicts.key_of(device, backend.name, repr((backend.target(device).device, top, sdpa, sdpa_settings())))
    with progress(lambda: "tuning: racing attention against ATen"), unset_fake_temporarily():
        run = functools.partial(_race, call, sdpa, backend, device)
        timings = (verdicts.find(key) or verdicts.decide(key, run)).timings
    if len(timings) < 2:
        return estimated
    ours, theirs = timings[KERNELS], timings[verdicts.LIBRARY]
    if theirs.beats(ours):
        return Rejection(f"ATen's attention was timed at {theirs.median:.1f} us, and ours at {ours.median:.1f} us")
    return None if ours.beats(theirs) else estimated


def _race(
    call: AttentionCall, sdpa: Sdpa, backend: CodegenBackend, device: torch.device
) -> dict[str, Timing | Exception]:
    """In training, each contender runs both passes."""
    shapes, dtype = _shapes(call), call.dtype.torch_dtype
    executor = Executor(
        _graph(call, sdpa.is_causal), backend.name, arch=backend.arch, few_kernels=True, matmul="fusion"
    )

    def allocate() -> list[torch.Tensor]:
        by_token = (torch.empty([shape[dim] for dim in _BY_TOKEN], dtype=dtype, device=device) for shape in shapes)
        return [randomized(x).permute(_BY_TOKEN) for x in by_token]

    def in_aten(tensors: list[torch.Tensor]) -> None:
        query, key, value = operands = [x.detach().requires_grad_(call.is_training) for x in tensors[:3]]
        if sdpa.repeats_heads:
            key, value = (x.repeat_interleave(call.heads // call.key_heads, 1) for x in (key, value))
        is_grouped = key.size(1) != call.heads
        attend = torch.nn.functional.scaled_dot_product_attention
        output = attend(query, key, value, is_causal=sdpa.is_causal, enable_gqa=is_grouped)
        if call.is_training:
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(output, operands, tensors[3])

    contenders: dict[str, Callable[[list[torch.Tensor]], object]] = {KERNELS: executor.run, verdicts.LIBRARY: in_aten}
    return race(contenders, allocate, sum(map(math.prod, shapes)) * dtype.itemsize, device)


def _shapes(call: AttentionCall) -> list[tuple[int, ...]]:
    """The shapes of the query, the key and the value and, in training, of the output's gradient."""
    queries, keys = (call.batch, call.heads, call.queries), (call.batch, call.key_heads, call.keys)
    shapes = [(*queries, call.head_dim), (*keys, call.head_dim), (*keys, call.value_dim), (*queries, call.value_dim)]
    return list(shapes[: 3 + call.is_training])


def _graph(call: AttentionCall, is_causal: bool) -> Graph:
    inputs = [Input((), tuple(map(as_index, shape)), call.dtype, _BY_TOKEN) for shape in _shapes(call)]
    query, key, value = inputs[:3]
    shape = score_shape(query, key)
    queries, keys = (primitives.broadcast(primitives.iota(shape[dim]), shape, [dim]) for dim in (2, 3))
    modifiers = Modifiers(constant(call.head_dim**-0.5, DataType.Float), mask=keys <= queries if is_causal else None)
    forward = attention(query, key, value, modifiers, _BY_TOKEN)
    results = [forward.output]
    if call.is_training:
        results += attention_gradients(
            query, key, value, modifiers, forward, Backward(inputs[3]), orders=[_BY_TOKEN] * 3
        )
    return Graph(tuple(inputs), tuple(map(Output, results)))
