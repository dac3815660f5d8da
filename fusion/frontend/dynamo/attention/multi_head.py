"""Reaches the attention inside `nn.MultiheadAttention`, whose function Dynamo records as one call."""

from __future__ import annotations

import inspect
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusion.frontend.dynamo.attention.attending import Settings, attend, causal_mask, rounded_by_autocast
from fusion.frontend.dynamo.attention.dispatch import refusal
from fusion.frontend.dynamo.attention.examples import Mismatch, require_plain, static, value_of
from fusion.frontend.dynamo.attention.score_functions import register
from fusion.frontend.dynamo.options import Options

MULTI_HEAD = F.multi_head_attention_forward
_LENGTH_FIRST = 2, 0, 1, 3
"""The memory order that it copies the output of attention into."""


def rewrite_multi_head(node: fx.Node, options: Options) -> None:
    """Raises `Mismatch` if ATen should run the attention."""
    bound = inspect.signature(MULTI_HEAD).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if static(given["need_weights"]):
        raise Mismatch("`need_weights` asks for its weights")
    require_plain(node.all_input_nodes)
    query, key, output = value_of(given["query"]), value_of(given["key"]), value_of(node)[0]
    heads = static(given["num_heads"])
    dim, dropout = static(query.size(-1)) // heads, static(given["dropout_p"]) * static(given["training"])
    shapes = ((*x.shape[1:-1], heads, x.size(0), dim) for x in (query, key, key))
    is_lean = given["key_padding_mask"] is None and bool(given["attn_mask"] is None or given["is_causal"])
    kind = {"is_training": output.requires_grad, "is_plain": is_lean and not dropout, "is_lean_in_aten": is_lean}
    if reason := refusal(options, output.device, output.dtype, *shapes, **kind):
        raise Mismatch(reason)

    def attention(query: Any, key: Any, value: Any, mask: Any, _: float, is_causal: bool) -> torch.Tensor:
        """By now, any mask is one to add, and a causal call has none."""
        operands = [causal_mask(query, key)] if is_causal else [] if mask is None else [mask]
        function = _where_visible if is_causal else operator.pos if mask is None else operator.add
        number = register(function, function, [x.dtype for x in operands])
        settings = Settings(number, output.dtype, _LENGTH_FIRST, 1 / math.sqrt(dim), dropout)
        return attend(settings, query, key, value, [rounded_by_autocast(x, output.dtype) for x in operands])[0]

    node.target = _calling(attention)


def _where_visible(score: torch.Tensor, is_visible: torch.Tensor) -> torch.Tensor:
    return torch.where(is_visible, score, -math.inf)


def _calling(attention: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """A copy of torch's function, in which the name `scaled_dot_product_attention` stands for `attention`."""
    names = {**MULTI_HEAD.__globals__, "scaled_dot_product_attention": attention}
    copy = types.FunctionType(MULTI_HEAD.__code__, names, argdefs=MULTI_HEAD.__defaults__)
    names[copy.__name__] = copy  # Under a torch function mode, it calls itself by name.

    def multi_head_attention(*arguments: Any, **options: Any) -> Any:
        return copy(*arguments, **options)

    return multi_head_attention
