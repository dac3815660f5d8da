"""DeepGEMM's einsums: a matmul that also sums over a batch, and a matmul for each head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor

from benchmarks.low_precision_cases.base import (
    BLOCK,
    Call,
    Maker,
    blocks,
    dequantised,
    difference,
    picked,
    sampled,
)
from benchmarks.results import Record


@dataclass(frozen=True)
class OverBatch(Call):
    batch: int
    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"bmk {self.batch} of {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def shrunk(self) -> "OverBatch":
        return replace(self, batch=5, m=64, n=128, k=64)

    def make(self, maker: Maker) -> list[Tensor]:
        operands = [maker.normal(self.batch, rows, self.k) for rows in (self.m, self.n)]
        return [*operands, maker.normal(self.m, self.n, dtype=torch.float32, deviation=32)]

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        library.einsum("bmk,bnk->mn", *arguments, arguments[2])
        return [arguments[2]]

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [results[0][sampled(self.m, 24)][:, sampled(self.n, 24)]]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        a, b = (x[:, sampled(x.size(1), 24)].double() for x in arguments[:2])
        return [(a @ b.mT).sum(0) + self.sample(arguments[2:])[0]]


@dataclass(frozen=True)
class WithHeads(Call):
    batch: int
    h: int
    r: int
    d: int

    @property
    def sizes(self) -> str:
        return f"b={self.batch} h={self.h} r={self.r} d={self.d}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.h * self.r * self.d

    def shrunk(self) -> "WithHeads":
        return replace(self, batch=min(self.batch, 128), h=2, r=256, d=128)


@dataclass(frozen=True)
class PerHead(WithHeads):
    summed: str
    is_fp8: bool

    @property
    def expr(self) -> str:
        return "bhr,hdr->bhd" if self.summed == "r" else "bhd,hdr->bhr"

    @property
    def name(self) -> str:
        return f"{self.expr} {'fp8' if self.is_fp8 else 'bf16'} {self.sizes}"

    @property
    def refusal(self) -> str | None:
        return "needs a K-major FP8 b" if self.is_fp8 and self.summed == "d" else None

    def make(self, maker: Maker) -> list[Tensor]:
        k, n = (self.r, self.d) if self.summed == "r" else (self.d, self.r)
        d = maker.poisoned(self.batch, self.h, n)
        if not self.is_fp8:
            return [maker.normal(self.batch, self.h, k), maker.normal(self.h, self.d, self.r), d]
        a, a_scales = maker.quantised(self.h, self.batch, k)
        b = maker.quantised(self.h, self.d, self.r, rows=BLOCK)
        return [a.view(self.batch, self.h, k), a_scales.transpose(0, 1), *b, d]

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        if self.is_fp8:
            library.fp8_einsum(self.expr, arguments[:2], arguments[2:4], arguments[4])
        else:
            library.einsum(self.expr, *arguments)
        return [arguments[-1]]

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [results[0][sampled(self.batch)]]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        """The FP64 result, and for BF16 also torch's own."""
        rows = sampled(self.batch)
        if self.is_fp8:
            a, b = dequantised(picked(arguments[0], rows), arguments[1][rows]), dequantised(*arguments[2:4], BLOCK)
            return [torch.einsum(self.expr, a, b)]
        a, b = arguments[:2]
        return [torch.einsum(self.expr, a[rows].double(), b.double()), torch.einsum(self.expr, a, b)[rows]]

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        """Also notes a difference from torch. DeepGEMM, which adds in torch's order, has under 1e-10. It is allowed."""
        found = super().check(sample, reference[:1])
        if not self.is_fp8:
            found["difference_from_torch"] = from_torch = difference(sample, reference[1:])
            found |= {"note": f"{from_torch:.1g} from torch's einsum"} if from_torch > 1e-10 else {}
        return found


@dataclass(frozen=True)
class HeadGradient(WithHeads):
    @property
    def name(self) -> str:
        return f"bhd,bhr->hdr fp8 {self.sizes}"

    @property
    def refusal(self) -> str:
        return "needs K-major FP8 operands"

    def make(self, maker: Maker) -> list[Tensor]:
        a, b = (
            [maker.fp8(self.batch, self.h, size), maker.scales(self.h, blocks(self.batch), size).transpose(0, 1)]
            for size in (self.d, self.r)
        )
        return [*a, *b, maker.normal(self.h, self.d, self.r, dtype=torch.float32, deviation=32)]

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        d = arguments[4]
        library.fp8_einsum("bhd,bhr->hdr", arguments[:2], arguments[2:4], d, d, (1, 1, BLOCK))
        return [d]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        a, b = (dequantised(*(x.permute(1, 2, 0) for x in pair)) for pair in (arguments[:2], arguments[2:4]))
        return [a @ b.mT + arguments[4]]
