"""Dense FP8 GEMMs, and the variants of them that DeepGEMM has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import ClassVar

import torch
from torch import Tensor

from benchmarks.low_precision_cases.base import BLOCK, Call, Maker, dequantised, picked, sampled


@dataclass(frozen=True)
class Dense(Call):
    """A block-scaled GEMM. Both operands are K-major, even for gradients, as DeepGEMM takes no others on Hopper."""

    kind: str
    m: int
    n: int
    k: int
    b_rows: int = BLOCK
    """The number of rows of `b` that share a scale."""
    accumulates: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind} {self.b_rows}x128 {'fp32+c' if self.accumulates else 'bf16'} {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def refusal(self) -> str | None:
        return "needs an FP32 c with 1x128 scales for b" if self.b_rows == 1 and not self.accumulates else None

    def shrunk(self) -> "Dense":
        return replace(self, m=min(self.m, 136), n=256, k=256 + self.k % BLOCK)

    def make(self, maker: Maker) -> list[Tensor]:
        return [*maker.quantised(self.m, self.k), *maker.quantised(self.n, self.k, rows=self.b_rows), self._d(maker)]

    def _d(self, maker: Maker) -> Tensor:
        if self.accumulates:
            return maker.normal(self.m, self.n, dtype=torch.float32, deviation=32)
        return maker.poisoned(self.m, self.n)

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        a, b, d = arguments[:2], arguments[2:4], arguments[4]
        c = d if self.accumulates else None
        library.fp8_gemm_nt(a, b, d, c, recipe=(1, self.b_rows, BLOCK), compiled_dims="nk")
        return [d]

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [results[0][sampled(self.m)]]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        a, a_scales, b, b_scales, d = arguments
        rows = sampled(self.m)
        result = dequantised(picked(a, rows), a_scales[rows]) @ dequantised(b, b_scales, self.b_rows).T
        return [result + d[rows] if self.accumulates else result]


@dataclass(frozen=True)
class SkipHeadMid(Dense):
    """A GEMM whose result leaves a gap in the middle of each head."""

    splits: ClassVar[tuple[int, int, int]] = (128, 64, 128)

    def _d(self, maker: Maker) -> Tensor:
        left, middle, right = self.splits
        return maker.normal(self.m, self.n + self.n // (left + right) * middle, deviation=32)

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        library.fp8_gemm_nt_skip_head_mid(arguments[:2], arguments[2:4], arguments[4], self.splits)
        return [arguments[4]]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        left, middle, right = self.splits
        heads = super().reference(arguments)[0].unflatten(1, (-1, left + right))
        kept = arguments[4][sampled(self.m)].unflatten(1, (-1, sum(self.splits)))[..., left : left + middle]
        return [torch.cat([heads[..., :left], kept.double(), heads[..., left:]], -1).flatten(1)]


@dataclass(frozen=True)
class Prenorm(Call):
    """A TF32 GEMM that also sums the squares of each row of `a`, optionally in `splits` parts of K."""

    m: int
    n: int
    k: int
    splits: int | None

    tolerance: ClassVar[float] = 1e-8

    @property
    def name(self) -> str:
        return f"prenorm {self.m}x{self.n}x{self.k}" + (f" in {self.splits}" if self.splits else "")

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def shrunk(self) -> "Prenorm":
        return replace(self, m=min(self.m, 137), k=1024)

    def make(self, maker: Maker) -> list[Tensor]:
        # FP16 values are exact in TF32, so the reference holds however a library rounds.
        b = maker.normal(self.n, self.k, dtype=torch.float16).float()
        rows = (self.splits, self.m) if self.splits else (self.m,)
        outputs = [maker.poisoned(*shape, dtype=torch.float32) for shape in ((*rows, self.n), rows)]
        return [maker.normal(self.m, self.k), b, *outputs]

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        library.tf32_hc_prenorm_gemm(*arguments, self.splits)
        return list(arguments[2:])

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [(x.sum(0) if self.splits else x)[sampled(self.m)] for x in results]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        a = arguments[0][sampled(self.m)].double()
        return [a @ arguments[1].double().T, a.square().sum(1)]
