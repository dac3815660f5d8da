"""The logits of an indexer with one key head, over plain and paged keys."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import ClassVar

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.low_precision_cases.base import Call, Maker, blocks, lengths_around, picked, sampled

CHECKED_QUERIES = 16


def logits(q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor) -> Tensor:
    """The FP64 logits of `[S, H, D]` queries and `[T, D]` keys."""
    return (weights.double()[..., None] * (q.double() @ keys.double().T).relu()).sum(1) * scales


@dataclass(frozen=True)
class Logits(Call):
    """MQA logits for the last queries of a causal sequence. Both libraries fill the rest of each row with -inf."""

    queries: int
    keys: int
    heads: int
    width: int

    tolerance: ClassVar[float] = 5e-6

    @property
    def name(self) -> str:
        return f"mqa S={self.queries} T={self.keys} H={self.heads} D={self.width}"

    @property
    def ends(self) -> range:
        return range(self.keys - self.queries + 1, self.keys + 1)

    @property
    def flops(self) -> int:
        return 2 * sum(self.ends) * self.heads * self.width

    def shrunk(self) -> "Logits":
        return replace(self, queries=8, keys=256)

    def make(self, maker: Maker) -> list[Tensor]:
        q, keys = maker.fp8(self.queries, self.heads, self.width), maker.fp8(self.keys, self.width)
        weights = maker.normal(self.queries, self.heads, dtype=torch.float32)
        bounds = maker.integers([0] * self.queries), maker.integers(list(self.ends))
        return [q, keys, maker.scales(self.keys), weights, *bounds]

    def moved_bytes(self, arguments: list[Tensor]) -> int:
        return timing.nbytes(arguments) + 4 * self.queries * self.keys

    def footprint(self) -> int:
        return self.moved_bytes(self.arguments("meta", filled=False))

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        return [library.fp8_mqa_logits(arguments[0], arguments[1:3], *arguments[3:], clean_logits=True)]

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [results[0][sampled(self.queries, CHECKED_QUERIES)]]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        q, keys, scales, weights, _, ends = arguments
        rows = sampled(self.queries, CHECKED_QUERIES)
        is_beyond = torch.arange(self.keys, device=q.device) >= ends[rows, None]
        return [logits(picked(q, rows), keys, scales, weights[rows]).masked_fill(is_beyond, -math.inf)]


@dataclass(frozen=True)
class PagedLogits(Call):
    """MQA logits over a paged cache. Each request has pages of its own, in random order."""

    requests: int
    length: int
    queries: int

    heads: ClassVar[int] = 64
    width: ClassVar[int] = 128
    page: ClassVar[int] = 64
    tolerance: ClassVar[float] = 5e-6

    @property
    def name(self) -> str:
        return f"paged B={self.requests} length={self.length} n={self.queries}"

    @property
    def lengths(self) -> list[list[int]]:
        """The number of keys that each query of each request sees."""
        return [list(range(last - self.queries + 1, last + 1)) for last in lengths_around(self.length, self.requests)]

    @property
    def flops(self) -> int:
        return 2 * sum(map(sum, self.lengths)) * self.heads * self.width

    def shrunk(self) -> "PagedLogits":
        return replace(self, requests=3, length=200)

    def make(self, maker: Maker) -> list[Tensor]:
        lengths = self.lengths
        counts = torch.tensor([blocks(each[-1], self.page) for each in lengths])
        pages, most = int(counts.sum()), int(counts.max())
        slots = (counts.cumsum(0) - counts).to(maker.device)[:, None] + torch.arange(most, device=maker.device)
        table = torch.randperm(pages, dtype=torch.int32, device=maker.device)[slots.clamp(max=pages - 1)]
        cache = torch.empty(pages, self.page, 1, self.width + 4, dtype=torch.uint8, device=maker.device)
        if maker.filled:
            keys, scales = self._parts(cache)
            keys.copy_(maker.fp8(*keys.shape))
            scales.copy_(maker.scales(*scales.shape))
        q = maker.fp8(self.requests, self.queries, self.heads, self.width)
        weights = maker.normal(self.requests * self.queries, self.heads, dtype=torch.float32)
        return [q, cache, weights, maker.integers(lengths), table]

    def _parts(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        keys, scales = cache.flatten(1).split([self.page * self.width, self.page * 4], 1)
        return keys.view(torch.float8_e4m3fn), scales.view(torch.float32)

    def prepared(self, library: ModuleType, arguments: list[Tensor]) -> list[Tensor]:
        return [library.get_paged_mqa_logits_metadata(arguments[3], self.page, library.get_num_sms())]

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        return [library.fp8_paged_mqa_logits(*arguments, arguments[4].size(1) * self.page, clean_logits=False)]

    def _checked(self) -> Iterator[tuple[int, int, int]]:
        """Yields the request, the result's row and the number of keys of each query that is checked."""
        lengths = self.lengths
        for request in sampled(self.requests, CHECKED_QUERIES):
            yield from ((request, request * self.queries + query, end) for query, end in enumerate(lengths[request]))

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat([results[0][row, :end] for _, row, end in self._checked()])]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        q, cache, weights, _, table = arguments
        rows = []
        for request, row, end in self._checked():
            keys, scales = self._parts(cache[table[request]])
            found = logits(q.flatten(0, 1)[row, None], keys.reshape(-1, self.width), scales.flatten(), weights[[row]])
            rows.append(found[0, :end])
        return [torch.cat(rows)]
