"""Replaces attention that is written out, as two matmuls around a softmax, by fusion's attention op."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.attention.attending import Settings, attend, laid_out
from fusion.frontend.dynamo.attention.contractions import Factor, arranged, contraction
from fusion.frontend.dynamo.attention.dispatch import refusal
from fusion.frontend.dynamo.attention.effects import (
    caller_may_write,
    is_ever_written,
    is_in_place,
    may_be_written,
    records_gradients,
    stands_for,
)
from fusion.frontend.dynamo.attention.elementwise import ScoreFunctionBuilder, is_cast, plain_name, varies_with_sizes
from fusion.frontend.dynamo.attention.examples import (
    Mismatch,
    erase_unused,
    is_tensor,
    name_of,
    named,
    note_refusal,
    require_plain,
    same,
    static,
    value_of,
)
from fusion.frontend.dynamo.attention.heads import without_repeats
from fusion.frontend.dynamo.attention.patterns import Softmax, is_regrouping, is_scaling, products_behind, steps_after
from fusion.frontend.dynamo.attention.replacing import output_order, replace, tensor_for
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.tracing.identities import storage_of
from fusion.frontend.dynamo.tracing.writes import has_inplace_flag


def rewrite_written_out(node: fx.Node, options: Options) -> bool:
    """Rewrites the attention that this softmax is part of. Returns whether there was one that a kernel can run."""
    try:
        softmax = Softmax.of(node)
    except Mismatch:
        return False
    for product in products_behind(softmax.scores):
        try:
            _Attention(Softmax.of(node), product).rewrite(options)
        except Mismatch as reason:
            note_refusal(product, reason)
        else:
            return True
    return False


@dataclass(frozen=True)
class _Call:
    """What runs in the place of the last matmul."""

    settings: Settings
    dims: Sequence[Sequence[int | None]]
    """The dims of the query, the key and the value, in attention's order."""
    output_dims: tuple[int, ...]
    order: tuple[int, ...]
    frames: Sequence[int]
    """For each tensor, the step at whose batch it broadcasts. The last step is the matmul with the values."""
    has_sink: bool
    is_written: bool

    def __call__(self, shaped: Sequence[torch.Tensor], *given: Any) -> torch.Tensor:
        """Only the shapes of `shaped` are read, so tracing drops the ops that compute them."""
        tensors = [*map(arranged, given[:3], self.dims), *(tensor_for(x, given[0]) for x in given[3:])]
        batches = [x.shape[:-2] for x in (*shaped, tensors[2])]
        finest = max(batches, key=len)
        if shaped:
            tensors = [_regrouped(x, batches[at], finest) for x, at in zip(tensors, self.frames, strict=False)]
        sink = tensors.pop() if self.has_sink else None
        output, row_max, log_sum = attend(self.settings, tensors[0], tensors[1], tensors[2], tensors[3:])
        if sink is not None:
            share = torch.sigmoid(row_max.unsqueeze(-1) - sink + log_sum.unsqueeze(-1))
            output = (output * share).to(output.dtype)
        output = _regrouped(output, finest, batches[-1])
        return laid_out(arranged(output, self.output_dims), self.order, self.is_written)


class _Attention:
    """The parts of one attention. Its *batch* is all the dims before the queries, which the program may regroup."""

    def __init__(self, softmax: Softmax, product: fx.Node) -> None:
        self.softmax, self.product, self.result = softmax, product, softmax.follow_weights()
        self.steps = steps_after(product, softmax)
        first, second = contraction(product), contraction(self.result)
        *batch, queries, keys = first.result
        query, key = sorted(first.factors, key=lambda factor: queries not in factor.labels)
        weights, value = sorted(second.factors, key=lambda factor: factor.node is not softmax.weights)
        *rows, summed = weights.labels
        own = [label for label in second.result if label not in rows]
        is_whole = weights.node is softmax.weights is not value.node and name_of(self.result) != "baddbmm"
        if not is_whole or summed != second.summed or len(own) != 1 or len({*weights.labels}) < len(weights.labels):
            raise Mismatch
        self.output_dims = tuple([*rows, *own].index(label) for label in second.result)
        """For each dim of the result, the dim of [batch, queries, head dim] that it is."""
        if not same([value_of(weights.node).size(dim) for dim in range(len(rows))], self._rows()):
            raise Mismatch
        orders = [*batch, queries, first.summed], [*batch, keys, first.summed], [*rows[:-1], summed, *own]
        self.factors = query, key, value
        self.operands, self.dims = zip(*map(self._operand, self.factors, orders), strict=True)
        batches = [value_of(x).shape[:-2] for x in (product, *self.steps, softmax.weights)]
        self.shaped = [] if all(same(each, batches[0]) for each in batches) else [product, *self.steps]
        """If the program regroups its batch, the scores at each step, which show how it is grouped there."""

    def _rows(self) -> list[Any]:
        return [value_of(self.result).size(self.output_dims.index(dim)) for dim in range(len(self.output_dims) - 1)]

    def _operand(self, factor: Factor, labels: Sequence[Any]) -> tuple[fx.Node, tuple[int | None, ...]]:
        """The tensor that an operand is a transposition or a widening of, and its dims in attention's order."""
        dtype = value_of(self.result).dtype
        for each in (factor, factor.unpermuted()):
            source = each.node.all_input_nodes[0] if is_cast(each.node) else None
            if source is not None and value_of(source).dtype is dtype and value_of(each.node).itemsize > dtype.itemsize:
                return self._operand(each._replace(node=source), labels)
        factor = factor if _is_sorted(factor.dims(labels)) else factor.unpermuted()
        return factor.node, factor.dims(labels)

    def rewrite(self, options: Options) -> None:
        softmax, result = self.softmax, value_of(self.result)
        nodes = [self.product, *self.steps, *softmax.before, softmax.node, *softmax.after]
        require_plain([self.result, *self.operands])
        query, key, value = self.operands
        if not self.shaped and all(map(_is_sorted, self.dims[1:])):
            key, value = without_repeats(_shape(query, self.dims[0]), key, value, self.result)
        self._check_operands(options, query, key, value)
        builder, scale, frames = self._score_function()
        arguments = [query, key, value, *builder.operands, *filter(None, [softmax.sink])]
        require_plain(arguments)
        self._check_effects(nodes, [*filter(is_tensor, arguments[3:])])

        order = output_order(self.result)
        rank = max(value_of(x).dim() for x in (*self.shaped, self.result))
        inner_order = tuple(range(rank) if self.shaped else (self.output_dims[dim] for dim in order))
        trains = result.requires_grad or value_of(self.product).requires_grad
        function = builder.finish(builder.values[softmax.scores], trains=trains)
        settings = Settings(function, result.dtype, inner_order, scale, softmax.dropout, softmax.sink is None)
        frames = [0, 0, -1, *frames, -2]
        is_written = is_ever_written(self.result) or caller_may_write(self.result)
        call = _Call(settings, self.dims, self.output_dims, order, frames, softmax.sink is not None, is_written)

        def attention(*arguments: Any) -> torch.Tensor:
            return call(*arguments)

        replace(self.result, attention, (self.shaped, *arguments))
        erase_unused(nodes)

    def _check_operands(self, options: Options, *operands: fx.Node) -> None:
        result = value_of(self.result)
        q, k, v = map(_shape, operands, self.dims)
        kind = {"is_training": result.requires_grad, "is_plain": False}
        if reason := refusal(options, result.device, result.dtype, q, k, v, **kind):
            raise Mismatch(reason)
        has_one_type = all(value_of(x).dtype is result.dtype for x in operands[:2])
        if not (has_one_type or value_of(self.product).dtype is result.dtype):
            raise Mismatch("its query and key have another type than its value")
        batch = value_of(self.softmax.weights).shape[:-2]
        has_same_heads = same(v[:-2], batch) if self.shaped else same(k[-3:-2], v[-3:-2])
        if not (has_same_heads and same(q[-1], k[-1]) and same(k[-2], v[-2])):
            raise Mismatch("no kernel takes operands of these shapes")

    def _score_function(self) -> tuple[ScoreFunctionBuilder, float, list[int]]:
        """Also gives the scale that comes first, and for each operand the number of the step that reads it."""
        builder, scale, frames = ScoreFunctionBuilder(), 1.0, list[int]()
        builder.values[self.product] = builder.score
        if name_of(self.product) == "baddbmm":
            given = named(self.product, "input", "batch1", "batch2", beta=1, alpha=1)
            if not 0 < (scale := static(given["alpha"])) < math.inf:
                raise Mismatch
            if beta := static(given["beta"]):
                bias = builder.call(operator.mul, builder.read(given["input"]), beta)
                builder.values[self.product] = builder.call(operator.add, builder.score, bias)
        for number, node in enumerate(self.steps):
            frames += [number] * (len(builder.operands) - len(frames))
            source = next(x for x in node.all_input_nodes if x in builder.values and x not in builder.operands)
            is_first = builder.values[source] is builder.score and not builder.score.users and self._is_only_path(node)
            if is_first and (factor := _factor(node)) and 0 < factor * scale < math.inf:
                scale, builder.values[node] = scale * factor, builder.score
            elif is_regrouping(node):
                builder.values[node] = builder.values[source]
            else:
                builder.step(node)
            if is_in_place(node) or has_inplace_flag(node):
                written = [x for x in (self.product, *self.steps[:number]) if storage_of(x) is storage_of(node)]
                if not written:
                    raise Mismatch("its scores are written into another tensor")
                builder.values.update(dict.fromkeys(written, builder.values[node]))
        frames += [len(self.steps)] * (len(builder.operands) - len(frames))
        return builder, scale, frames

    def _is_only_path(self, step: fx.Node) -> bool:
        """Whether no later node reads the scores as they were before this step."""
        earlier = [x for x in (self.product, *self.steps) if x < step]
        if is_in_place(step):
            earlier = [x for x in earlier if storage_of(x) is not storage_of(step)]
        return not any(user > step and is_tensor(user) for x in earlier for user in x.users)

    def _check_effects(self, nodes: Sequence[fx.Node], others: Sequence[fx.Node]) -> None:
        """Checks that all the `nodes` may run where the last matmul does. `others` are the tensors that they read."""
        if any(records_gradients(x) != records_gradients(self.result) for x in nodes):
            raise Mismatch("only a part of it is computed with gradients")
        factors = [factor.node for factor in self.factors]
        first_reads = {x: min({*x.users} & {*nodes}, default=self.result) for x in (*factors, *others)}
        is_written = any(may_be_written([x], reader, self.result) for x, reader in first_reads.items())
        if is_written or not all(stands_for(*pair, self.result) for pair in zip(self.operands, factors, strict=True)):
            raise Mismatch("one of its operands is written before it ends, or is made with gradients off")


def _factor(node: fx.Node) -> float | None:
    """The constant that the node multiplies the scores by, if that is all that it does."""
    numbers = [x for x in node.args if not is_tensor(x)]
    if not is_scaling(node) or varies_with_sizes(value_of(numbers[0])) or not (number := static(numbers[0])):
        return None
    return float(number if plain_name(node).startswith("mul") else 1 / number)


def _shape(x: fx.Node, dims: Sequence[int | None]) -> list[Any]:
    return [1 if dim is None else value_of(x).size(dim) for dim in dims]


def _is_sorted(dims: Sequence[int | None]) -> bool:
    return tuple(dims) == tuple(range(len(dims)))


def _regrouped(x: torch.Tensor, old: Sequence[int], new: Sequence[int]) -> torch.Tensor:
    """A tensor that broadcasts to the batch `old`, as one that broadcasts to the batch `new`."""
    if same(list(old), list(new)) or x.dim() <= 2:
        return x
    return x.expand(*old, -1, -1).reshape(*new, *x.shape[-2:])
