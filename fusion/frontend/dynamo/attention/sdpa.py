"""Replaces a call of `scaled_dot_product_attention` in Dynamo's graph by fusion's attention op."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fusion.frontend.dynamo.attention.attending import Settings, attend, causal_mask, laid_out, rounded_by_autocast
from fusion.frontend.dynamo.attention.dispatch import refusal
from fusion.frontend.dynamo.attention.effects import is_ever_written
from fusion.frontend.dynamo.attention.elementwise import ScoreFunctionBuilder
from fusion.frontend.dynamo.attention.examples import Mismatch, named, require_plain, static, value_of
from fusion.frontend.dynamo.attention.heads import without_repeats
from fusion.frontend.dynamo.attention.racing import Sdpa
from fusion.frontend.dynamo.attention.replacing import output_order, replace, tensor_for
from fusion.frontend.dynamo.attention.varlen import rewrite_jagged
from fusion.frontend.dynamo.options import Options

SDPA = (
    torch.nn.functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)


def rewrite_sdpa(node: fx.Node, options: Options) -> None:
    """Raises `Mismatch` if ATen should run the call."""
    defaults = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    given = named(node, "query", "key", "value", **defaults)
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    if value_of(query).is_nested:
        rewrite_jagged(node, given, options)
        return
    require_plain((node, query, key, value, mask))
    result, is_causal, dropout = value_of(node), static(given["is_causal"]), static(given["dropout_p"])
    if guard_or_false((keys := value_of(key).size(-2)) != (values := value_of(value).size(-2))):
        # Tracing does not check this, and nor does ATen's kernel for CPUs, which would read out of bounds.
        raise RuntimeError(f"scaled_dot_product_attention needs a value for each key, but got {values} for {keys}")
    shared = without_repeats(value_of(query).shape, key, value, node)
    kind = {
        "is_training": result.requires_grad,
        "is_plain": mask is None and not dropout,
        "is_lean_in_aten": mask is None,
    }
    shapes, sdpa = (value_of(x).shape for x in (query, *shared)), Sdpa(bool(is_causal), shared[0] is not key)
    if reason := refusal(options, result.device, result.dtype, *shapes, sdpa=sdpa, **kind):
        raise Mismatch(reason)
    if not _is_well_formed(*map(value_of, (query, key, value, mask))) or not 0 <= dropout <= 1:
        raise Mismatch("no kernel takes operands of these shapes")
    scale = 1 / math.sqrt(static(value_of(query).size(-1))) if given["scale"] is None else static(given["scale"])

    builder = ScoreFunctionBuilder()
    scores = builder.score
    if not 0 < scale < math.inf:
        scores, scale = builder.call(operator.mul, scores, scale), 1.0
    if mask is not None and value_of(mask).dtype is torch.bool:
        scores = builder.call(torch.where, builder.read(mask), scores, -math.inf)
    elif mask is not None:
        scores = builder.call(operator.add, scores, builder.read(mask))
    if is_causal:
        scores = builder.call(torch.where, builder.operand(torch.bool), scores, -math.inf)
    function = builder.finish(scores, trains=result.requires_grad)
    settings = Settings(function, result.dtype, output_order(node), scale, dropout)
    is_written = is_ever_written(node)

    def scaled_dot_product_attention(query: Any, key: Any, value: Any, *operands: Any) -> torch.Tensor:
        tensors = [rounded_by_autocast(tensor_for(x, query), settings.dtype) for x in operands]
        if is_causal:
            tensors.append(causal_mask(query, key))
        return laid_out(attend(settings, query, key, value, tensors)[0], settings.order, is_written)

    replace(node, scaled_dot_product_attention, (query, *shared, *builder.operands))


def _is_well_formed(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Tracing has refused most bad calls. ATen is left the others, and those whose key and value differ in heads."""
    key_heads, value_heads = (x.size(-3) if x.dim() > 2 else 1 for x in (key, value))
    pairs = [(key.size(-2), value.size(-2)), (query.size(-1), key.size(-1))]
    pairs += [(key_heads, value_heads)] * (not guard_or_false((key_heads == 1) | (value_heads == 1)))
    if query.dim() > 2 and not guard_or_false((query.size(-3) == 1) | (query.size(-3) % key_heads == 0)):
        return False
    on_device = all(x.device == query.device for x in (key, value, mask) if x is not None)
    return on_device and all(guard_or_false(a == b) for a, b in pairs)
