"""Grouped GEMMs, whose groups vary in size around a mean."""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from types import ModuleType
from typing import ClassVar

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.low_precision_cases.base import (
    BLOCK,
    Call,
    Maker,
    blocks,
    dequantised,
    lengths_around,
    picked,
    sampled,
)


@dataclass(frozen=True)
class MGrouped(Call):
    """A GEMM grouped by M. Its arguments are `a` and `b` with their scales, `d`, and the layout of the groups."""

    groups: int
    rows: int
    n: int
    k: int

    kind: ClassVar[str]

    @property
    def name(self) -> str:
        return f"{self.kind} {self.groups} of {self.rows}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * sum(self.lengths) * self.n * self.k

    @property
    def lengths(self) -> list[int]:
        return lengths_around(self.rows, self.groups)

    @property
    def starts(self) -> list[int]:
        """The first row of each group, and then the row after the last group."""
        return list(accumulate((blocks(length) * BLOCK for length in self.lengths), initial=0))

    def shrunk(self) -> "MGrouped":
        return replace(self, groups=3, rows=min(self.rows, 120), n=128, k=256)

    def operands(self, maker: Maker, *rows: int) -> list[Tensor]:
        b = maker.quantised(self.groups, self.n, self.k, rows=BLOCK)
        return [*maker.quantised(*rows, self.k), *b, maker.poisoned(*rows, self.n)]

    def moved_bytes(self, arguments: list[Tensor]) -> int:
        return arguments[2].nbytes + sum(self.lengths) * (self.k + 2 * self.n)

    def checked_rows(self) -> Iterator[list[int]]:
        """Yields the rows of each group that are compared with the reference, numbered through all of `a`."""
        for start, length in zip(self.starts, self.lengths):
            yield [start + row for row in sampled(length, 96)]

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [results[0].flatten(0, -2)[[row for rows in self.checked_rows() for row in rows]]]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        a, a_scales = (x.flatten(0, -2) for x in arguments[:2])
        results = [
            dequantised(picked(a, rows), a_scales[rows]) @ dequantised(b, b_scales, BLOCK).T
            for rows, b, b_scales in zip(self.checked_rows(), *arguments[2:4], strict=True)
        ]
        return [torch.cat(results)]


@dataclass(frozen=True)
class Contiguous(MGrouped):
    """Groups that are padded to whole blocks, with a group id for each row."""

    kind: ClassVar[str] = "contiguous"

    def make(self, maker: Maker) -> list[Tensor]:
        ids = [-1] * self.starts[-1]
        operands = self.operands(maker, len(ids))
        for group, ((start, following), length) in enumerate(zip(pairwise(self.starts), self.lengths)):
            ids[start : start + length] = [group] * length
            operands[0].view(torch.uint8)[start + length : following] = 0
        return [*operands, maker.integers(ids)]

    def checked_rows(self) -> Iterator[list[int]]:
        """Samples the padding too, as it must come out zero."""
        for start, following in pairwise(self.starts):
            yield [start + row for row in sampled(following - start, 96)]

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        library.m_grouped_fp8_gemm_nt_contiguous(arguments[:2], arguments[2:4], *arguments[4:])
        return [arguments[4]]


@dataclass(frozen=True)
class WithCapacity(MGrouped):
    """Groups whose sizes only the device knows. The host has their capacity, and a guess at their size."""

    capacity: int

    @property
    def guess(self) -> int:
        return int(1.2 * self.rows)

    def shrunk(self) -> "WithCapacity":
        return replace(super().shrunk(), capacity=256)


@dataclass(frozen=True)
class Masked(WithCapacity):
    """Groups that each start at a multiple of the capacity, with a count of rows for each."""

    kind: ClassVar[str] = "masked"

    @property
    def starts(self) -> list[int]:
        return [group * self.capacity for group in range(self.groups + 1)]

    def make(self, maker: Maker) -> list[Tensor]:
        return [*self.operands(maker, self.groups, self.capacity), maker.integers(self.lengths)]

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        library.m_grouped_fp8_fp4_gemm_nt_masked(arguments[:2], arguments[2:4], *arguments[4:], self.guess)
        return [arguments[4]]


@dataclass(frozen=True)
class PrefixSums(WithCapacity):
    """Groups that are padded to whole blocks, with the end of each in a tensor."""

    kind: ClassVar[str] = "psum"

    def make(self, maker: Maker) -> list[Tensor]:
        operands = self.operands(maker, self.groups * self.capacity)
        ends = [start + length for start, length in zip(self.starts, self.lengths)]
        for end, following in zip(ends, self.starts[1:]):
            operands[0].view(torch.uint8)[end:following] = 0
        return [*operands, maker.integers(ends)]

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        library.m_grouped_fp8_gemm_nt_contiguous(
            arguments[:2], arguments[2:4], *arguments[4:], use_psum_layout=True, expected_m_for_psum_layout=self.guess
        )
        return [arguments[4]]


@dataclass(frozen=True)
class KGrouped(Call):
    """A GEMM grouped by K, as for weight gradients. Each operand is its groups' K-major matrices, end to end."""

    groups: int
    m: int
    n: int
    k: int

    function: ClassVar[str] = "k_grouped_fp8_gemm_nt_contiguous"

    @property
    def name(self) -> str:
        return f"k-grouped {self.groups} of {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * sum(self.ks)

    @property
    def ks(self) -> list[int]:
        return [blocks(length) * BLOCK for length in lengths_around(self.k, self.groups)]

    def shrunk(self) -> "KGrouped":
        return replace(self, groups=3, m=128, n=192, k=256)

    def make(self, maker: Maker) -> list[Tensor]:
        (a, a_scales), (b, b_scales) = (maker.quantised(rows, sum(self.ks)) for rows in (self.m, self.n))
        d = maker.normal(self.groups, self.m, self.n, dtype=torch.float32, deviation=32)
        return [a.flatten(), a_scales, b.flatten(), b_scales, d, maker.integers(self.ks)]

    def _matrices(self, data: Tensor, scales: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        rows = len(scales)
        for start, end in pairwise(accumulate(self.ks, initial=0)):
            yield data[rows * start : rows * end].view(rows, -1), scales[:, start // BLOCK : end // BLOCK]

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        a, b, (d, layout) = arguments[:2], arguments[2:4], arguments[4:]
        getattr(library, self.function)(a, b, d, self.ks, layout, d)
        return [d]

    def _loops(self, name: str) -> bool:
        return name != "fusion" and not hasattr(importlib.import_module(name), self.function)

    def contender(self, name: str, backend: str | None) -> timing.Run:
        if not self._loops(name):
            return super().contender(name, backend)
        dense = importlib.import_module(name).fp8_gemm_nt

        def run(arguments: list[Tensor]) -> list[Tensor]:
            for a, b, d in zip(self._matrices(*arguments[:2]), self._matrices(*arguments[2:4]), arguments[4]):
                dense(a, b, d, d, recipe=(1, 1, BLOCK), compiled_dims="mn")
            return [arguments[4]]

        return run

    def note(self, name: str) -> str | None:
        return "a loop over its dense kernel" if self._loops(name) else None

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [results[0][:, sampled(self.m, 64)]]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        rows = sampled(self.m, 64)
        results = [
            dequantised(picked(a, rows), a_scales[rows]) @ dequantised(*b).T
            for (a, a_scales), b in zip(self._matrices(*arguments[:2]), self._matrices(*arguments[2:4]))
        ]
        return [torch.stack(results) + arguments[4][:, rows]]
