"""Asks whether a generated kernel should run one attention."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_int

from fusion.backends.interface import CodegenBackend
from fusion.backends.registry import backend_for
from fusion.frontend.dynamo.importing.sizes import UNKNOWN_SIZE
from fusion.frontend.dynamo.nodes import traced_value
from fusion.frontend.dynamo.options import Options
from fusion.ir import DataType
from fusion.scheduler.attention.choice import AttentionCall
from fusion.scheduler.partition.dispatch import Dispatcher


def refusal(
    options: Options, query: torch.Tensor, key: Any, value: Any, dtype: torch.dtype, **kind: bool
) -> str | None:
    """Why no kernel runs attention on these traced operands, or None, and then their head dims are made static.

    `key` and `value` are shapes, which end in [heads, length, head dim]. `kind` has the last fields of `AttentionCall`.
    """
    if query.device.type not in ("cpu", "cuda"):
        return f"kernels do not run on {query.device.type}"
    backend = backend_for(options.backend, query.device)
    if not isinstance(backend, CodegenBackend):
        return f"the {backend.name} back end is given no attention"
    if None in map(traced_value, (query.shape[-1], value[-1])):
        return "its head dim depends on data"
    (*batch, heads, queries, dim), (key_heads, keys) = _typical((1, 1, *query.shape)), _typical((1, *key))[-3:-1]
    sizes = int(torch.Size(batch).numel()), heads, key_heads, queries, keys, dim, traced_value(value[-1])
    call = AttentionCall(DataType.from_torch(dtype), *sizes, **kind)
    if (rejection := Dispatcher(backend.target(query.device), options.matmul).attention_refusal(call)) is not None:
        return rejection.reason
    for head_dim in (query.shape[-1], key[-1], value[-1]):
        guard_int(head_dim)
    return None


def _typical(shape: Any) -> list[int]:
    return [UNKNOWN_SIZE if (hint := traced_value(size)) is None else hint for size in shape]
