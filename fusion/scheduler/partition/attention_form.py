"""Rewrites the extern calls of the builder's attention ops as attention nodes, which have four dims."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusion.ir import primitives
from fusion.ir.arithmetic import apply, cast
from fusion.ir.attention import (
    Attended,
    Backward,
    Modifiers,
    Order,
    attention,
    attention_gradients,
    raw_scores,
    score_shape,
)
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.extern import sdpfa
from fusion.ir.functions import broadcast_to
from fusion.ir.graph import Graph, topological
from fusion.ir.index import product
from fusion.ir.layout import Layouts
from fusion.ir.scalar import FALSE, ONE, ZERO, constant
from fusion.ir.tensor import (
    Broadcast,
    ExternCall,
    Input,
    Pointwise,
    Reduce,
    Reshape,
    ResultOf,
    Shape,
    Tensor,
    with_extent,
)
from fusion.scheduler.attention.choice import AttentionCall
from fusion.scheduler.attention.summaries import Summaries
from fusion.scheduler.segment import Rejection

FLOAT, LONG = DataType.Float, DataType.Int
DROPOUT = Rejection("the seed and the offset of dropout must give torch's own mask in every definition")


def with_attention_nodes(
    graph: Graph, sizes: Evaluator, refusal: Callable[[AttentionCall], Rejection | None], *, deterministic: bool
) -> Graph:
    """Replaces each call that a kernel should run, and gives every other the reason why not.

    The two passes may decide differently, because the log-sum-exp means the same to ATen and to a kernel.
    """
    originals, layouts, summaries = iter(graph.nodes), Layouts(()), Summaries()
    replacements: dict[Tensor, Tensor] = {}

    def rule(x: Tensor) -> Tensor:
        original = next(originals)
        if isinstance(x, ExternCall) and sdpfa.is_sdpfa(x):
            used = {y.position if isinstance(y, ResultOf) else 0: y for y in graph.results_of(original)}
            qkv = _grouped(*sdpfa.qkv(x))
            if sdpfa.is_backward(x):
                totals = {at: _group_total(y, qkv[at], graph) for at, y in used.items() if at}
                if None in totals.values():  # The gradient of each repeated head is needed.
                    qkv = tuple(map(_with_one_batch_dim, sdpfa.qkv(x)))
                else:
                    used |= {at: y for at, y in totals.items() if y is not None}
            is_training = sdpfa.is_backward(x) or (x.op == sdpfa.FORWARD and 1 in used)
            if rejection := refusal(_described(x, qkv, sizes, is_training)) or _dropout_refusal(x):
                return replace(x, reason=rejection.reason)
            if sdpfa.is_backward(x):
                results = _backward(x, qkv, layouts, deterministic)
            else:
                results = _forward(x, qkv, layouts, summaries)
            for position, y in used.items():
                replacements[y] = primitives.cast(primitives.reshape(results[position], y.shape), y.dtype)
        return replacements.get(original, x)

    return graph.rewritten(rule)


def _described(x: Tensor, qkv: Sequence[Tensor], sizes: Evaluator, is_training: bool) -> AttentionCall:
    (batch, heads, queries, dim), (_, key_heads, keys, _) = (sizes.all(each.shape) for each in qkv[:2])
    # For a shard's diagonal, ATen would have to join the results of several calls.
    is_plain = not sdpfa.masks(x) and sdpfa.options(x).diagonal is constant(0, LONG)
    shapes = batch, heads, key_heads, queries, keys, dim, dim
    return AttentionCall(x.source.dtype, *shapes, is_training, is_plain, is_lean_in_aten=is_plain)


def _dropout_refusal(x: Tensor) -> Rejection | None:
    return None if sdpfa.options(x).has_dropout is ZERO else DROPOUT


def _forward(x: ExternCall, qkv: Sequence[Tensor], layouts: Layouts, summaries: Summaries) -> Sequence[Tensor]:
    query, key, value = qkv
    shape = score_shape(query, key)
    modifiers = _modifiers(x, shape)
    if sdpfa.masks(x) and modifiers.mask is not None and ZERO not in shape:
        modifiers = modifiers._replace(summary=summaries.of(modifiers.mask, shape))
    found = attention(query, key, value, modifiers, _order_like(query, layouts))
    if x.op != sdpfa.FORWARD:
        return found
    seed, offset = (primitives.full(each, constant(0, DataType.UInt64)) for each in sdpfa.STATE_SHAPES)
    return found.output, found.logsumexp, seed, offset


def _backward(x: Tensor, qkv: Sequence[Tensor], layouts: Layouts, deterministic: bool) -> Sequence[Tensor]:
    query, key, value = qkv
    d_output, output = (_with_one_batch_dim(x.tensors[position]) for position in (0, 4))
    logsumexp = primitives.reshape(x.tensors[5], query.shape[:3])
    forward = Attended(output, logsumexp, primitives.full(logsumexp.shape, constant(0, FLOAT)))
    modifiers, orders = _modifiers(x, score_shape(query, key)), [_order_like(y, layouts) for y in qkv]
    return attention_gradients(
        query, key, value, modifiers, forward, Backward(d_output), deterministic=deterministic, orders=orders
    )


def _group_total(gradient: Tensor, distinct: Tensor, graph: Graph) -> Tensor | None:
    """The gradient of the `distinct` heads, or None if the graph needs more of `gradient` than its sum over repeats."""
    x, outputs = gradient, {each.value for each in graph.outputs}
    if x.shape[-3] is distinct.shape[-3]:
        return x
    while x not in outputs and len(graph.users[x]) == 1:
        (x,) = graph.users[x]
        if isinstance(x, Reduce) and (x.op, x.dims) == ("sum", (x.source.rank - 3,)):
            return x if x.shape[-2:] == distinct.shape[-2:] and x.numel is distinct.numel else None
        if not (isinstance(x, Reshape) or (isinstance(x, Pointwise) and x.op == "cast" and x.dtype is FLOAT)):
            break
    return None


def _modifiers(x: Tensor, shape: Shape) -> Modifiers:
    """The scale, the bias and the masks of a call, for scores of this four-dimensional shape."""
    options, (query, key, _) = sdpfa.options(x), sdpfa.qkv(x)
    default = constant(1 / math.sqrt(query.shape[-1].value), options.scale.dtype)
    scale = cast(apply("where", apply("isnan", options.scale), default, options.scale), FLOAT)

    def fitted(y: Tensor) -> Tensor:
        return primitives.reshape(broadcast_to(y, (*query.shape[:-1], key.shape[-2])), shape)

    tests = [fitted(y) for y in sdpfa.masks(x) if y.dtype is DataType.Bool]
    if options.is_causal is not FALSE:
        # A flag that is only known at run time moves the diagonal past the last key, so the mask is still a band.
        diagonal = apply("where", options.is_causal, options.diagonal, cast(shape[3], LONG))
        queries, keys = (primitives.broadcast(primitives.iota(shape[dim]), shape, [dim]) for dim in (2, 3))
        tests.append(keys <= queries + diagonal)
    mask = functools.reduce(operator.and_, tests) if tests else None
    if (bias := next((y for y in sdpfa.masks(x) if y.dtype is not DataType.Bool), None)) is None:
        return Modifiers(scale, mask=mask)
    addend = primitives.cast(fitted(bias), FLOAT)
    # A bias that the heads share may well hide whole tiles, and is small enough to be worth a summary.
    if mask is None and _is_uniform(bias, bias.rank - 3):
        return Modifiers(scale, mask=addend)
    return Modifiers(scale, raw_scores(shape) + addend, mask)


def _with_one_batch_dim(x: Tensor) -> Tensor:
    return x if x.rank == 4 else primitives.reshape(x, (product(x.shape[:-3]), *x.shape[-3:]))


def _grouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """The operands with one batch dim, and with each key head once if both the key and the value repeat theirs."""
    distinct = [_distinct_heads(x) for x in (key, value)]
    keeps_repeats = distinct[0].shape[-3] is not distinct[1].shape[-3]
    return tuple(map(_with_one_batch_dim, (query, *((key, value) if keeps_repeats else distinct))))


def _distinct_heads(x: Tensor) -> Tensor:
    """Undoes an expansion of one head, or `repeat_kv`, which expands a new dim and merges it into the heads."""
    heads = x.rank - 3
    if _is_uniform(x, heads):
        return _first(x, heads)
    if not isinstance(x, Reshape):
        return x
    apart = x.source
    merges_heads = apart.rank == x.rank + 1 and (*apart.shape[:heads], *apart.shape[-2:]) == with_extent(x.shape, heads)
    if not (merges_heads and _is_uniform(apart, heads + 1)):
        return x
    return primitives.reshape(_first(apart, heads + 1), with_extent(x.shape, heads, apart.shape[heads]))


def _is_uniform(x: Tensor, dim: int) -> bool:
    """True if `x` plainly does not vary along `dim`."""
    if isinstance(x, Broadcast):
        return dim not in x.dims or _is_uniform(x.source, x.dims.index(dim))
    return x.shape[dim] is ONE or (isinstance(x, Input) and x.scalars[dim] is ZERO)


def _first(x: Tensor, dim: int) -> Tensor:
    """The first slice of `x` along `dim`."""
    shape = with_extent(x.shape, dim, 1)
    return x if x.shape[dim] is ONE else primitives.narrow(x, [ZERO] * x.rank, shape)


def _order_like(x: Tensor, layouts: Layouts) -> Order:
    """The memory order of `x` with the head dim innermost, so that merging a result's heads needs no copy."""
    layouts.add(list(topological([x], layouts)))
    return *(dim for dim in layouts.order(x) if dim != 3), 3
