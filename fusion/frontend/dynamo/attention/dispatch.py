"""Asks whether a generated kernel should run one attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_int

from fusion.backends.interface import CodegenBackend
from fusion.backends.registry import backend_for
from fusion.frontend.dynamo.attention.racing import Sdpa, raced_refusal
from fusion.frontend.dynamo.importing.sizes import UNKNOWN_SIZE
from fusion.frontend.dynamo.nodes import traced_value
from fusion.frontend.dynamo.options import Options
from fusion.ir import DataType
from fusion.scheduler.attention.choice import AttentionCall
from fusion.scheduler.attention.config import MMA_M
from fusion.scheduler.partition.dispatch import Dispatcher


def refusal(
    options: Options,
    device: torch.device,
    dtype: torch.dtype,
    *shapes: Sequence[Any],
    sdpa: Sdpa | None = None,
    is_training: bool,
    is_plain: bool,
    is_lean_in_aten: bool = False,
) -> str | None:
    """Why no kernel runs this attention. If there is no reason, its head dims are made static.

    `shapes` are those of the query, the key and the value, and end in [heads, length, head dim]. `sdpa` describes the
    program's call of SDPA, against which measured tuning can race. The last three are fields of `AttentionCall`.
    """
    if device.type not in ("cpu", "cuda"):
        return f"kernels do not run on {device.type}"
    backend = backend_for(options.backend, device, options.arch)
    if not isinstance(backend, CodegenBackend):
        return f"the {backend.name} back end is given no attention"
    if any(traced_value(shape[-1]) is None for shape in shapes):
        return "its head dim depends on data"
    (*batch, heads, queries, dim), (*_, key_heads, keys, _), (*_, value_dim) = map(_typical, shapes)
    sizes = math.prod(batch), heads, key_heads, queries, keys, dim, value_dim
    # With few queries, copying each key head for its query heads would be most of ATen's traffic.
    is_lean = is_lean_in_aten and not (sdpa and sdpa.repeats_heads and queries <= MMA_M)
    call = AttentionCall(DataType.from_torch(dtype), *sizes, is_training, is_plain, is_lean)
    dispatcher = Dispatcher(backend.target(device), options.matmul)
    rejection = dispatcher.attention_refusal(call)
    if options.autotune and sdpa and dispatcher.has_choice(call):
        rejection = raced_refusal(call, sdpa, rejection, backend, device)
    if rejection is not None:
        return rejection.reason
    for shape in shapes:
        guard_int(shape[-1])
    return None


def _typical(shape: Sequence[Any]) -> list[int]:
    return [UNKNOWN_SIZE if (hint := traced_value(size)) is None else hint for size in (1, *shape)]
