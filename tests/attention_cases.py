"""Attention with any modifiers, both as IR and as FP64 torch code that shares nothing with the compiler."""

import math
from dataclasses import dataclass

import torch
from graphs import Compiled

from fusion.ir import DataType, primitives
from fusion.ir import attention as ir
from fusion.ir import functions as fn
from fusion.ir.attention.dropout import with_dropout
from fusion.ir.scalar import ONE, constant
from fusion.scheduler.attention.summaries import Summaries

FLOAT = DataType.Float
CAP, WINDOW = 2.0, 150


def positions(shape):
    """The positions of the queries and of the keys, as a column and a row."""
    return primitives.reshape(primitives.iota(shape[2]), (shape[2], ONE)), primitives.iota(shape[3])


def along(x, dims, shape):
    return primitives.broadcast(x, shape, dims)


MASKS = {
    # Each has its data, its IR and its torch code.
    "causal": (lambda c: None, lambda q, k, *_: k <= q, lambda q, k, _: k <= q),
    "window": (
        lambda c: None,
        lambda q, k, *_: (k <= q) & (q - k < WINDOW),
        lambda q, k, _: (k <= q) & (q - k < WINDOW),
    ),
    "lengths": (
        lambda c: torch.linspace(c.keys // 3, c.keys - 1, c.batch).long(),
        lambda q, k, n, shape: k < along(n, [0], shape),
        lambda q, k, n: k < n[:, None, None, None],
    ),
    "padding": (
        lambda c: torch.arange(c.keys) >= torch.linspace(c.keys // 2, 3, c.batch)[:, None],
        lambda q, k, real, shape: along(real, [0, 3], shape),
        lambda q, k, real: real[:, None, None],
    ),
    "documents": (
        lambda c: (torch.rand(c.batch, c.keys) < 3 / c.keys).cumsum(1).int(),
        lambda q, k, ids, shape: fn.eq(along(ids, [0, 2], shape), along(ids, [0, 3], shape)) & (k <= q),
        lambda q, k, ids: (ids[:, None, :, None] == ids[:, None, None]) & (k <= q),
    ),
    "tensor": (
        lambda c: torch.ones(c.batch, 1, c.queries, c.keys, dtype=torch.bool).tril(c.keys - c.queries - 5),
        lambda q, k, mask, _: mask,
        lambda q, k, mask: mask,
    ),
    "added": (
        lambda c: torch.full((1, 1, c.queries, c.keys), torch.finfo(c.dtype).min, dtype=c.dtype).triu(-2),
        lambda q, k, mask, _: primitives.cast(mask, FLOAT),
        lambda q, k, mask: mask,
    ),
}


@dataclass(frozen=True)
class Case:
    batch: int = 1
    heads: int = 1
    key_heads: int = 1
    queries: int = 200
    keys: int = 200
    dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    mask: str | None = None
    score: str | None = None
    """None, "cap" for a soft cap, "alibi", or "bias" for a tensor that gets a gradient."""
    dropout: float = 0.0
    backward: bool = False
    deterministic: bool = False
    sms: int | None = None
    """With few SMs, small cases take several waves."""

    def inputs(self):
        """The query, the key, the value, the output's gradient, the mask's data, the bias and dropout's draws."""

        def heads(count, length, dim):
            return torch.randn(self.batch, length, count, dim).to(self.dtype).transpose(1, 2)

        value_dim, unused = self.value_dim or self.dim, torch.zeros(1)
        data = MASKS[self.mask][0](self) if self.mask else None
        bias = torch.randn(self.heads, self.queries, self.keys).to(self.dtype) if self.score == "bias" else unused
        return [
            heads(self.heads, self.queries, self.dim),
            heads(self.key_heads, self.keys, self.dim),
            heads(self.key_heads, self.keys, value_dim),
            heads(self.heads, self.queries, value_dim),
            unused if data is None else data,
            bias,
            torch.rand(self.batch, self.heads, self.queries, 2) if self.dropout else unused,
        ]

    def modifiers(self, shape, data, bias, draws):
        """The modifiers, and the derivative and the captured gradients of the score function."""
        (q, k), scores, gradient = positions(shape), ir.raw_scores(shape), ir.score_gradient(shape)
        derivative, captured = None, []
        if self.score == "cap":
            capped = fn.tanh(scores / CAP)
            scores, derivative = capped * CAP, gradient * (1 - capped * capped)
        elif self.score == "alibi":
            slopes = along(primitives.cast(primitives.iota(shape[1]) + 1, FLOAT), [1], shape) / 64
            scores -= slopes * primitives.cast(abs(q - k), FLOAT)
        elif self.score == "bias":
            scores += primitives.cast(bias, FLOAT)
            captured = [
                ir.CapturedGradient(bias.numel, primitives.reshape(primitives.iota(bias.numel), bias.shape), gradient)
            ]
        mask = MASKS[self.mask][1](q, k, data, shape) if self.mask else None
        summary = None if mask is None else Summaries().of(mask, shape)
        modifiers = ir.Modifiers(constant(self.dim**-0.5, FLOAT), scores, mask, summary)
        modifiers = with_dropout(modifiers, draws, shape[3], self.dropout) if self.dropout else modifiers
        return modifiers, derivative, captured

    def build(self, query, key, value, d_output, *others):
        modifiers, derivative, captured = self.modifiers(ir.score_shape(query, key), *others)
        forward = ir.attention(query, key, value, modifiers, order=(0, 2, 1, 3))
        if not self.backward:
            return [forward.output, forward.logsumexp]
        backward, orders = ir.Backward(d_output, None, derivative, captured), [(0, 2, 1, 3)] * 3
        options = {"deterministic": self.deterministic, "orders": orders}
        return [forward.output, *ir.attention_gradients(query, key, value, modifiers, forward, backward, **options)]

    def compiled(self, backend, inputs):
        return Compiled(backend, self.build, *inputs, sm_count=self.sms)

    def schedules(self, backend):
        inputs = self.inputs()
        return [x.schedule for x in self.compiled(backend, inputs).kernels(*inputs) if x.scheduler == "attention"]

    def kept(self, backend, inputs):
        """Which weights dropout keeps, from a kernel that is not attention's."""

        def build(query, key, value, d_output, *others):
            return [self.modifiers(ir.score_shape(query, key), *others)[0].keep]

        return Compiled(backend, build, *inputs)(*inputs)[0]

    def reference(self, inputs, kept=None):
        query, key, value, d_output, data, bias, _ = inputs
        query, key, value, bias = leaves = [x.double().requires_grad_() for x in (query, key, value, bias)]
        key, value = (x.repeat_interleave(self.heads // self.key_heads, 1) for x in (key, value))
        q, k = (torch.arange(n, device=query.device) for n in (self.queries, self.keys))
        q, scores = q[:, None], query @ key.mT * self.dim**-0.5
        if self.score == "cap":
            scores = CAP * (scores / CAP).tanh()
        elif self.score == "alibi":
            scores = scores - (torch.arange(self.heads, device=q.device)[:, None, None] + 1) / 64 * (q - k).abs()
        elif self.score == "bias":
            scores = scores + bias
        if self.mask:
            mask = MASKS[self.mask][2](q, k, data)
            scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
        is_unseeing = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(is_unseeing, 0).softmax(-1).masked_fill(is_unseeing, 0)
        output = (weights if kept is None else weights * kept / (1 - self.dropout)) @ value
        if not self.backward:
            return [output.detach(), scores.detach().logsumexp(-1)]
        gradients = torch.autograd.grad(output, leaves[: 3 + (self.score == "bias")], d_output.double())
        return [output.detach(), *gradients[:3], *(x.flatten() for x in gradients[3:])]

    def check(self, backend, inputs=None):
        inputs = inputs or self.inputs()
        results = self.compiled(backend, inputs)(*inputs)
        references = self.reference(inputs, self.kept(backend, inputs) if self.dropout else None)
        # With one key, a score's gradient is the difference of two equal terms. Dropout's factor rounds one of them,
        # through the output, and the key's gradient adds up those roundings over all its queries.
        cancelled = math.sqrt(self.queries * self.heads / self.key_heads) if self.dropout and self.keys <= 2 else 0.1
        assert_close(results, references, self.dtype, least_scale=cancelled)


def assert_close(results, references, dtype, least_scale=0.1):
    """Each result is within a few roundings of the largest element of its reference."""
    for result, reference in zip(results, references, strict=True):
        scale = max(reference.nan_to_num(neginf=0).abs().max().item(), least_scale)
        torch.testing.assert_close(result.double(), reference, rtol=0, atol=3 * torch.finfo(dtype).eps * scale)
