"""What the cases share: how operands are made, how a library is called, and how results are judged."""

import importlib
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import torch
from torch import Tensor

import fusion.gemm
from benchmarks import races, timing
from benchmarks.results import Record
from fusion.runtime import Report

BLOCK = 128
# Quantising blocks of normal values gives E4M3 values of about this deviation.
DEVIATION = 128


def blocks(size: int, block: int = BLOCK) -> int:
    return -(-size // block)


def lengths_around(mean: int, count: int) -> list[int]:
    draw = random.Random(mean + count)
    return [int(mean * draw.uniform(0.7, 1.3)) for _ in range(count)]


def sampled(size: int, most: int = 256) -> list[int]:
    """Indices from first to last. Their step is no power of two, so they fall on all parts of a tile."""
    return list(range(size)) if size <= most else [each * (size - 1) // (most - 1) for each in range(most)]


def dequantised(q: Tensor, scales: Tensor, rows: int = 1) -> Tensor:
    """In FP64. A scale covers this many rows, and a block of columns."""
    spread = scales.repeat_interleave(rows, -2)[..., : q.size(-2), :].repeat_interleave(BLOCK, -1)
    return q.double() * spread[..., : q.size(-1)]


def picked(x: Tensor, indices: Sequence[int]) -> Tensor:
    """Along the first dim. Torch cannot index FP8 on every device."""
    return x.view(torch.uint8)[indices].view(x.dtype) if x.dtype.itemsize == 1 else x[indices]


def difference(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    """DeepGEMM's measure, Σ(x - y)² / Σ(x² + y²), for the worst output. Only equal infinities are left out."""
    found = []
    for result, reference in zip(results, references, strict=True):
        if result.shape != reference.shape:
            raise ValueError(f"a result has shape {list(result.shape)}, and not {list(reference.shape)}")
        is_masked = reference.isinf() & (result == reference)
        x, y = (each.double().masked_fill(is_masked, 0) for each in (result, reference))
        found.append(((x - y).square().sum() / (x.square() + y.square()).sum()).item())
    return max(math.inf if math.isnan(each) else each for each in found)


@dataclass(frozen=True)
class Maker:
    device: str
    filled: bool

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16, deviation: float = 1) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device=self.device)
        return x.normal_(0, deviation) if self.filled else x

    def poisoned(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device=self.device)
        return x.fill_(math.nan) if self.filled else x

    def fp8(self, *shape: int) -> Tensor:
        if not self.filled:
            return torch.empty(shape, dtype=torch.float8_e4m3fn, device=self.device)
        return self.normal(*shape, deviation=DEVIATION).clamp_(-448, 448).to(torch.float8_e4m3fn)

    def scales(self, *shape: int) -> Tensor:
        x = torch.empty(shape, device=self.device)
        return x.uniform_(0.5 / DEVIATION, 1.5 / DEVIATION) if self.filled else x

    def quantised(self, *shape: int, rows: int = 1) -> list[Tensor]:
        """Data and scales. Scales for single rows are MN-major and aligned, so that no library has to move them."""
        *groups, mn, k = shape
        if rows == 1:
            return [self.fp8(*shape), self.scales(*groups, blocks(k), blocks(mn, 4) * 4).mT[..., :mn, :]]
        return [self.fp8(*shape), self.scales(*groups, blocks(mn, rows), blocks(k))]

    def integers(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class Call(races.Case):
    """One function, with the same arguments in both libraries."""

    tolerance: ClassVar[float] = 1e-5
    """DeepGEMM allows FP8 1e-3 from the unquantised inputs' product, of which quantising takes 7e-4.

    References here start from the quantised inputs, and this is less than that leaves.
    """

    def make(self, maker: Maker) -> list[Tensor]:
        raise NotImplementedError

    def call(self, library: ModuleType, *arguments: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def prepared(self, library: ModuleType, arguments: list[Tensor]) -> list[Tensor]:
        """Further arguments, which a library computes once and which are not timed."""
        return []

    @property
    def refusal(self) -> str | None:
        """Why DeepGEMM cannot run this on Hopper."""
        return None

    def moved_bytes(self, arguments: list[Tensor]) -> int:
        return timing.nbytes(arguments)

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        return self.make(Maker(device, filled))

    def rotated(self, arguments: list[Tensor]) -> list[list[Tensor]]:
        copies = timing.copy_count(self.moved_bytes(arguments))
        return [arguments, *([timing.twin(x) for x in arguments] for _ in range(copies))]

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        found = difference(sample, reference)
        error = {"error": f"differs from FP64 by {found:.2g}, over {self.tolerance:g}"}
        return {"difference": found} | (error if found > self.tolerance else {})

    def agreement(self, sample: Sequence[Tensor], ours: Sequence[Tensor]) -> Record:
        found = difference(sample, ours)
        note = {"note": f"the two differ by {found:.2g}"}
        return {"difference_from_fusion": found} | (note if found > self.tolerance else {})

    def contender(self, name: str, backend: str | None) -> timing.Run:
        if name != "fusion" and self.refusal is not None:
            raise races.Refused(self.refusal)
        library = fusion.gemm if name == "fusion" else importlib.import_module(name)
        further: list[Tensor] | None = None

        def run(arguments: list[Tensor]) -> list[Tensor]:
            nonlocal further
            with fusion.gemm.backend(backend):
                further = self.prepared(library, arguments) if further is None else further
                return self.call(library, *arguments, *further)

        return run

    def explain(self, device: str, backend: str | None) -> Report:
        arguments = self.arguments(device, filled=False)
        further = self.prepared(fusion.gemm, arguments)
        with fusion.gemm.backend(backend):
            return fusion.gemm.explain(self.call, fusion.gemm, *arguments, *further)
