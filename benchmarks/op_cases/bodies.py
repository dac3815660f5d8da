"""Higher-order ops, and small writes to a large tensor."""

import torch
from torch import Tensor

from benchmarks.op_cases.base import Inputs, Op


def recurrence(decays: Tensor, x: Tensor) -> Tensor:
    """`h[t] = decays[t] * h[t - 1] + x[t]`, as in a state-space layer."""
    return torch.ops.higher_order.associative_scan(lambda a, b, c, d: [a * c, b * c + d], [decays, x], ())[1]


def sequences(make: Inputs) -> list[Tensor]:
    decays, x = (make.randn(make.size(2048), make.size(8192), dtype=torch.float32) for _ in range(2))
    return [decays.sigmoid(), x]


def normalised_if(flag: Tensor, x: Tensor) -> Tensor:
    return torch.cond(flag > 0, lambda x: (x * 2).softmax(-1), lambda x: x.sin(), (x,))


def flagged(make: Inputs) -> list[Tensor]:
    return [make.randint(1) + 1, make.randn(make.size(16384), 4096)]


def append_to_layers(cache: Tensor, position: Tensor, x: Tensor) -> Tensor:
    """A decoding step on a KV cache that holds all its layers in one tensor."""
    for layer in range(cache.size(0)):
        cache[layer].index_copy_(0, position, x)
        x = (cache[layer, :1] + x).tanh()
    return x


def stacked_cache(make: Inputs) -> list[Tensor]:
    length = make.size(8192)
    return [make.randn(4, length, 1024), make.randint(length - 1, 1) + 1, make.randn(1, 1024)]


CASES = [
    Op("bodies", "linear recurrence", recurrence, sequences),
    Op("bodies", "cond", normalised_if, flagged, synchronizes=True),
    Op("bodies", "stacked KV cache", append_to_layers, stacked_cache),
]
