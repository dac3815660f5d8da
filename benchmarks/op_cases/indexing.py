"""`scatter_reduce`, `EmbeddingBag`, upsampling's gradients, routers, and an AdamW with 8-bit state."""

import functools
from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.op_cases.base import Inputs, Op

FEATURES = 128
BLOCK = 256
"""The elements of the optimiser's state that share a scale."""


class Partial(functools.partial):
    """Compares by value, so that a case is still equal to itself after it has been pickled."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Partial) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> Hashable:
        return self.func, self.args, tuple(self.keywords.items())


def aggregate(reduce: str, messages: Tensor, nodes: Tensor, targets: Tensor) -> Tensor:
    """The aggregation of a graph network: each node reduces the messages along its incoming edges."""
    return nodes.scatter_reduce(0, targets[:, None].expand_as(messages), messages, reduce, include_self=False)


def edges(make: Inputs, gradient: bool = False) -> list[Tensor]:
    nodes, count = make.size(1 << 15), make.size(1 << 19)
    messages, states = (make.randn(rows, FEATURES, dtype=torch.float32) for rows in (count, nodes))
    return [messages, states, make.randint(nodes, count), *[torch.randn_like(states)] * gradient]


def pool(mode: str, table: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
    return F.embedding_bag(ids, table, offsets, mode=mode)


def bags(dtype: torch.dtype, make: Inputs, gradient: bool = False) -> list[Tensor]:
    """Bags of 32 ids on average."""
    rows, count = make.size(1 << 19), make.size(4096)
    offsets = F.pad(make.randint(32 * count, count - 1).sort().values, (1, 0))
    given = [make.randn(rows, FEATURES, dtype=dtype), make.randint(rows, 32 * count), offsets]
    return [*given, *[make.randn(count, FEATURES, dtype=dtype)] * gradient]


def resize(mode: str, size: int, x: Tensor) -> Tensor:
    return F.interpolate(x, size, mode=mode)


def images(dims: int, old: int, new: int, channels_last: bool, make: Inputs) -> list[Tensor]:
    pair = (
        make.randn(4, make.size(256 if dims == 2 else 32), *[side] * dims, dtype=torch.float32) for side in (old, new)
    )
    return [x.contiguous(memory_format=torch.channels_last) if channels_last else x for x in pair]


def upsampling(mode: str, old: int, new: int, channels_last: bool = False) -> Op:
    title = f"{mode} {old} to {new}" + " channels-last" * channels_last
    inputs = Partial(images, 3 if mode == "trilinear" else 2, old, new, channels_last)
    return Op("upsample", title, Partial(resize, mode, new), inputs, differentiated=1)


def route_after_softmax(logits: Tensor) -> Tensor:
    weights = logits.softmax(-1).topk(8).values
    return weights / weights.sum(-1, keepdim=True)


def route_before_softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    best, experts = logits.topk(4)
    return best.softmax(-1), experts


def router_logits(make: Inputs, gradient: bool = False) -> list[Tensor]:
    """No two logits of a token are equal, so that there is one right answer."""
    tokens = make.size(1 << 15)
    logits = make.randn(tokens, 128, dtype=torch.float32).argsort(-1) / 16
    return [logits, *[make.randn(tokens, 8, dtype=torch.float32)] * gradient]


def requantize(x: Tensor, codes: Tensor, scales: Tensor, levels: Tensor) -> None:
    """Stores each block as its largest magnitude and, for each element, the number of the nearest of 256 levels."""
    scales.copy_(x.abs().amax(-1, keepdim=True).clamp(min=1e-12))
    x, below = x / scales, torch.zeros_like(codes, dtype=torch.int64)
    for bit in reversed(range(8)):
        below = below + torch.where(x >= levels[below + 2**bit], 2**bit, 0)
    above = (below + 1).clamp(max=255)
    codes.copy_(torch.where(2 * x >= levels[below] + levels[above], above, below))


def adamw_8bit(weight: Tensor, gradient: Tensor, *state: Tensor) -> Tensor:
    """A step in place, with blockwise 8-bit moments as in torchao. Each moment is its codes, scales and levels."""
    moments, g = [], gradient.float()
    for (codes, scales, levels), term, rate in ((state[:3], g, 0.1), (state[3:], g * g, 0.001)):
        moments.append((levels[codes.int()] * scales).lerp(term, rate))
        requantize(moments[-1], codes, scales, levels)
    return weight.copy_(weight.float() * 0.999 - 0.1 * moments[0] / (moments[1].sqrt() + 1e-8))


def optimizer_state(make: Inputs) -> list[Tensor]:
    blocks, state = make.size(1 << 16), []
    for least in (-1, 0):
        codes, scales = make.randint(256, blocks, BLOCK).byte(), make.randn(blocks, 1, dtype=torch.float32).abs() + 1
        state += [codes, scales, torch.linspace(least, 1, 256, device=make.device) ** 3]
    return [make.randn(blocks, BLOCK), make.randn(blocks, BLOCK), *state]


CASES = [
    *(
        Op("scatter", f"scatter_reduce {how}", Partial(aggregate, how), edges)
        for how in ("sum", "mean", "amax", "prod")
    ),
    *(
        Op("scatter", f"scatter_reduce {how}", Partial(aggregate, how), Partial(edges, gradient=True), differentiated=1)
        for how in ("mean", "amax")
    ),
    *(
        Op(
            "bag",
            f"EmbeddingBag {mode} {name}",
            Partial(pool, mode),
            Partial(bags, dtype, gradient=trains),
            int(trains),
        )
        for mode, name, dtype in (
            ("sum", "fp32", torch.float32),
            ("mean", "bf16", torch.bfloat16),
            ("max", "fp32", torch.float32),
        )
        for trains in (False, True)
    ),
    upsampling("nearest", 64, 128),
    upsampling("bilinear", 64, 128),
    upsampling("bilinear", 64, 100, channels_last=True),
    upsampling("bilinear", 16, 128),
    upsampling("bicubic", 64, 128),
    upsampling("trilinear", 24, 48),
    Op("topk", "softmax and top 8 of 128", route_after_softmax, router_logits),
    Op(
        "topk", "softmax and top 8 of 128", route_after_softmax, Partial(router_logits, gradient=True), differentiated=1
    ),
    Op("topk", "top 4 of 128 and softmax", route_before_softmax, router_logits),
    Op("adamw", "8-bit AdamW", adamw_8bit, optimizer_state),
]
