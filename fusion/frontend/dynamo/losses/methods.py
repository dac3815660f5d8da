"""The ways to run a linear layer with its softmax, and their gradients. This code runs while AOTAutograd traces."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fusion.frontend.dynamo.losses import ops
from fusion.frontend.dynamo.losses.products import Products
from fusion.frontend.dynamo.losses.softmax import (
    Dense,
    Gradient,
    Layer,
    Rows,
    Squash,
    Statistics,
    softmax_for_gradients,
    widened,
)
from fusion.frontend.dynamo.ops.table import aten

CHUNK_ALIGNMENT = 256
"""A chunk of a static size has whole tiles of rows."""


class Method(enum.Enum):
    """When the gradient of the logits is formed."""

    WHOLE = enum.auto()
    """In the backward pass, from one saved matrix. It takes three matmuls."""
    EARLY = enum.auto()
    """In the forward pass, chunk by chunk, up to one number that the backward pass supplies. It takes three matmuls."""
    RECOMPUTED = enum.auto()
    """In the backward pass, from chunks of logits that are computed again. It takes four matmuls."""


@dataclass(frozen=True)
class Plan:
    """All that one fused loss is besides its tensors."""

    method: Method
    dtype: torch.dtype
    """The type of the logits. Under autocast, the operands may have another."""
    squash: Squash
    width: int | None
    """See `Layer.width`."""
    chunks: int = 1
    alignment: int = 1
    """The classes are padded to a multiple of this."""
    in_fp32: bool = False
    """See `Products`."""


class Head(NamedTuple):
    """The results of a fused loss. Its rows have the input's leading dims."""

    rows: Rows
    logits: torch.Tensor | None = None
    carrier: torch.Tensor | None = None
    """With `Method.EARLY` the rows are detached. Adding this zero to the loss gives the operands their gradients."""


def run_head(
    plan: Plan,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    smoothing: torch.Tensor | None,
    loss: Callable[[Rows], torch.Tensor] | None,
) -> Head:
    """`smoothing` has the weight of each class in `Rows.total`. `loss` is the scalar function of `Method.EARLY`."""
    leading, classes = x.shape[:-1], weight.size(0)
    with _without_autocast(x):
        x, weight, targets = x.to(plan.dtype).reshape(-1, x.size(-1)), weight.to(plan.dtype), targets.flatten().int()
        bias, total = None if bias is None else bias.to(plan.dtype), None
        if smoothing is not None and plan.squash.cap is None:
            total, smoothing = plan.squash.scale * _total_logit(x, weight, bias, smoothing), None
        if padding := -classes % plan.alignment:
            weight = F.pad(weight, (0, 0, 0, padding))
            bias = None if bias is None else F.pad(bias, (0, padding), value=-math.inf)
    operands = x, weight, bias
    layer = Layer(weight.detach(), None if bias is None else bias.detach(), smoothing, classes, plan.squash, plan.width)

    def shaped(rows: Rows) -> Rows:
        rows = rows if total is None else rows._replace(total=total)
        return Rows(*(None if each is None else each.reshape(leading) for each in rows))

    wanted = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in operands]
    if plan.method is Method.EARLY:
        assert loss is not None
        products = Products(layer, wanted, in_fp32=plan.in_fp32)
        rows = _early(plan, layer, x.detach(), targets, products, lambda rows: loss(shaped(rows)))
        return Head(shaped(rows), carrier=_Carrier.apply(products, *operands))  # type: ignore[no-untyped-call]
    if plan.method is Method.RECOMPUTED:
        return Head(shaped(Rows(*_Recomputed.apply(plan, layer, targets, *operands))))  # type: ignore[no-untyped-call]
    logits, *results = _Whole.apply(any(wanted), layer, targets, *operands)  # type: ignore[no-untyped-call]
    return Head(shaped(Rows(*results)), aten._unsafe_view(logits, (*leading, classes)))


def _total_logit(x: torch.Tensor, weight: torch.Tensor, bias: Any, smoothing: torch.Tensor) -> torch.Tensor:
    """The weighted sum of each row's logits, which needs none of them."""
    total = (widened(x) * (widened(weight) * smoothing[:, None]).sum(0)).sum(-1)
    return total if bias is None else total + (widened(bias) * smoothing).sum()


def _without_autocast(x: torch.Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)


class _Whole(torch.autograd.Function):
    """Gives the logits and then the fields of `Rows`."""

    @staticmethod
    def forward(ctx: Any, trains: bool, layer: Layer, targets: torch.Tensor, x: torch.Tensor, *_: Any) -> Any:
        ctx.set_materialize_grads(False)
        with _without_autocast(x):
            # Otherwise the matmul could move ahead of its epilogue, which would work out the targets in every tile.
            targets, ctx.x = ops.set_apart([targets, x])
            ctx.softmax = (softmax_for_gradients if trains else Dense.of)(layer, ctx.x, targets)
            return ctx.softmax.logits[:, : layer.classes].contiguous(), *ctx.softmax.statistics.rows()

    @staticmethod
    def backward(ctx: Any, d_logits: Any, *d_rows: Any) -> Any:
        with _without_autocast(ctx.x):
            gradient = ctx.softmax.gradient(Rows(*d_rows))
            if d_logits is not None:
                gradient = Gradient(*ops.WITH_LOGIT_GRADIENT(*gradient, d_logits))
            products = Products(ctx.softmax.layer, ctx.needs_input_grad[3:])
            products.add(gradient, ctx.x)
            return None, None, None, *products.finish()


class _Recomputed(torch.autograd.Function):
    """Gives the fields of `Rows`. A GEMM that summarises its logits stores none, so it needs no chunks."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, layer: Layer, targets: torch.Tensor, x: torch.Tensor, *_: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.layer, ctx.targets, ctx.x = plan, layer, targets, x.detach()
        with _without_autocast(x):
            chunks = _chunks(x.size(0), plan.chunks if layer.width is None else 1)
            ctx.statistics = _joined([Dense.of(layer, *_apart(chunk, x, targets)).statistics for chunk in chunks])
            return tuple(ctx.statistics.rows())

    @staticmethod
    def backward(ctx: Any, *d_rows: Any) -> Any:
        plan, layer = ctx.plan, ctx.layer
        products = Products(layer, ctx.needs_input_grad[3:], in_fp32=plan.in_fp32)
        with _without_autocast(ctx.x):
            for chunk in _chunks(ctx.x.size(0), plan.chunks):
                x, targets, *rest = _apart(chunk, ctx.x, ctx.targets, *d_rows, *ctx.statistics)
                softmax = Dense(layer, targets, layer.logits(x), Statistics(*rest[len(d_rows) :]))
                products.add(softmax.gradient(Rows(*rest[: len(d_rows)])), x)
            return None, None, None, *products.finish()


def _early(
    plan: Plan,
    layer: Layer,
    x: torch.Tensor,
    targets: torch.Tensor,
    products: Products,
    loss: Callable[[Rows], torch.Tensor],
) -> Rows:
    """Adds each chunk's gradients to `products`, as if the gradient of the loss were 1.

    The loss is a sum of one term for each row. So a chunk's gradients do not depend on the rows of the other chunks,
    which zeros stand in for.
    """
    found = []
    for chunk in _chunks(x.size(0), plan.chunks):
        with _without_autocast(x):
            own, own_targets = _apart(chunk, x, targets)
            softmax = softmax_for_gradients(layer, own, own_targets)
            found.append(softmax.statistics)
        padding = chunk.start, x.size(0) - chunk.stop
        leaves = [F.pad(each, padding).requires_grad_() for each in found[-1].rows() if each is not None]
        d_rows = torch.autograd.grad(loss(Rows(*leaves)), leaves, allow_unused=True)
        with _without_autocast(x):
            waits = layer.width is not None and len(found) == plan.chunks
            products.add(softmax.gradient(Rows(*_apart(chunk, *d_rows))), own, waits=waits)
    return _joined(found).rows()


class _Carrier(torch.autograd.Function):
    """Gives a zero, whose gradients are the `Products`."""

    @staticmethod
    def forward(ctx: Any, products: Products, x: torch.Tensor, *_: Any) -> Any:
        ctx.products = products
        return ops.ZERO_AFTER(products.tensors)[0].to(torch.promote_types(x.dtype, torch.float32))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, *ctx.products.finish(gradient)


def _chunks(rows: Any, count: int) -> Iterator[slice]:
    size = rows // count
    if isinstance(rows, int) and size >= count * CHUNK_ALIGNMENT:
        size += -size % CHUNK_ALIGNMENT
    return itertools.starmap(slice, itertools.pairwise([*(size * n for n in range(count)), rows]))


def _apart(chunk: slice, *tensors: torch.Tensor | None) -> list[Any]:
    parts = iter(ops.set_apart([x[chunk] for x in tensors if x is not None]))
    return [None if x is None else next(parts) for x in tensors]


def _joined(chunks: list[Statistics]) -> Statistics:
    fields: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in zip(*chunks, strict=True)]
    return Statistics(*fields)
