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
    """Up to `most` evenly spread indices. Their step is no power of two, so they fall on all parts of a tile."""
    return list(range(size)) if size <= most else [each * (size - 1) // (most - 1) for each in range(most)]


def dequantised(q: Tensor, scales: Tensor, rows: int = 1) -> Tensor:
    """The values in FP64. Each scale covers `rows` rows and `BLOCK` columns."""
    spread = scales.repeat_interleave(rows, -2)[..., : q.size(-2), :].repeat_interleave(BLOCK, -1)
    return q.double() * spread[..., : q.size(-1)]


def picked(x: Tensor, indices: Sequence[int]) -> Tensor:
    """Indexes the first dim, through a view of bytes for FP8, which torch cannot index on every device."""
    return x.view(torch.uint8)[indices].view(x.dtype) if x.dtype.itemsize == 1 else x[indices]


def difference(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    """DeepGEMM's measure, Σ(x - y)² / Σ(x² + y²), of the worst output. Equal infinities are left out."""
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
    """Makes the tensors of a case. Unless `filled`, floating-point ones are left uninitialised."""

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
        """FP8 data and its scales. Scales for single rows are MN-major and aligned, so that no library copies them."""
        *groups, mn, k = shape
        if rows == 1:
            return [self.fp8(*shape), self.scales(*groups, blocks(k), blocks(mn, 4) * 4).mT[..., :mn, :]]
        return [self.fp8(*shape), self.scales(*groups, blocks(mn, rows), blocks(k))]

    def integers(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class Call(races.Case):
    """A case that calls one function, with the same arguments, in `fusion.gemm` and in DeepGEMM."""

    tolerance: ClassVar[float] = 1e-5
    """The largest `difference` from a reference that starts from the quantised inputs.

    DeepGEMM allows FP8 1e-3 from the unquantised inputs' result, of which quantising takes 7e-4. This is less than the
    rest.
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
        """The reason that DeepGEMM cannot run this case on Hopper, if there is one."""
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
