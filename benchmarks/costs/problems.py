"""The problems on which the cost model is measured, and how they are drawn from a seed."""

import itertools
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from benchmarks import races, timing
from benchmarks.costs.programs import PROGRAMS
from benchmarks.low_precision_cases.dense import Dense
from benchmarks.low_precision_cases.grouped import Contiguous, Masked
from benchmarks.matmul_cases import Plain
from fusion.gemm.m_grouped import MASKED_ALIGNMENT
from fusion.scheduler.access import round_up
from fusion.scheduler.gemm.sizes import Sizes

LAYOUTS = ("nt", "nn", "tn", "tt")
FAMILIES = {
    "model": (*LAYOUTS, "tn+c"),
    "odd": LAYOUTS,
    "few-rows": ("nt", "nt", "nn"),
    "fused": ("bias-gelu", "residual", "swiglu", "transposed-residual"),
    "dequantised": ("int8-weight", "int4-weight", "fp8-weight"),
    "fp8": ("fp8", "fp8", "fp8+c"),
    "grouped-fp8": ("contiguous", "masked"),
    "grouped-bf16": ("spans", "spans", "spans-of-k"),
}
"""The forms that each family of problems takes in turn. A layout stands for a plain BF16 GEMM."""

WIDTHS = (512, 768, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192, 11008, 14336)
TOKENS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384)
LEAST_BYTES = timing.ROTATED_BYTES // timing.MAX_INPUT_SETS
"""The copies of a smaller problem's tensors would not push each other out of L2."""
MOST_BYTES = 600 << 20
MOST_MULTIPLY_ADDS = 1 << 38
"""This takes under a millisecond. A larger problem would only repeat the same waves."""


@dataclass(frozen=True)
class Problem:
    """All that names a problem in a run's JSON. With groups, `m` or `k` is the size around which they vary."""

    family: str
    form: str
    groups: int
    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"{self.form} {f'{self.groups} of ' * (self.groups > 1)}{self.m}x{self.n}x{self.k}"

    @property
    def case(self) -> races.Case:
        """The case that makes the problem's arguments, and checks its results."""
        suite, form, groups, sizes = self.family, self.form, self.groups, (self.m, self.n, self.k)
        match form:
            case "fp8":
                return Dense(suite, form, *sizes)
            case "fp8+c":
                return Dense(suite, form, *sizes, b_rows=1, accumulates=True)
            case "contiguous":
                return Contiguous(suite, groups, *sizes)
            case "masked":
                return Masked(suite, groups, *sizes, capacity=round_up(2 * self.m, 128))
            case "tn+c":
                return Plain(suite, form, *sizes, "tn", torch.float32, accumulates=True)
        return Plain(suite, form, *sizes, form) if form in LAYOUTS else PROGRAMS[form](suite, form, *sizes, groups)

    @property
    def sizes(self) -> Sizes:
        """The sizes that the kernel really meets. The scheduler may know only their classes, or a caller's guess."""
        sizes, case = Sizes(self.groups, self.m, self.n, self.k), self.case
        match self.form:
            case "contiguous":
                return sizes._replace(m=case.starts[-1] // self.groups)
            case "masked":
                return sizes._replace(m=_mean([round_up(each, MASKED_ALIGNMENT) for each in case.lengths]))
            case "spans":
                return sizes._replace(m=_mean(case.lengths))
            case "spans-of-k":
                return sizes._replace(k=_mean(case.lengths))
        return sizes

    @property
    def least_bytes(self) -> int:
        """A lower bound on the bytes that one call reads and writes."""
        batch, m, n, k, _ = self.sizes
        a = 1 if self.family in ("fp8", "grouped-fp8") else 2
        b = {"int4-weight": 0.5, "int8-weight": 1, "fp8-weight": 1}.get(self.form, a)
        return int(batch * (m * k * a + n * k * b + m * n * 2))

    def shrunk(self) -> "Problem":
        """The same form at a size that the emulator runs at once."""
        return replace(self, groups=min(self.groups, 2), m=min(self.m, 72), n=128, k=256)


def _mean(lengths: Sequence[int]) -> int:
    return round(statistics.fmean(lengths))


def draw(seed: int, families: Sequence[str]) -> Iterator[Problem]:
    """Endless problems that take the families in turn, so that a run which stops at any point has them all."""
    streams = [_family(random.Random(f"{seed} {family}"), family) for family in families]
    return itertools.chain.from_iterable(zip(*streams))


def _family(source: random.Random, family: str) -> Iterator[Problem]:
    for form in itertools.cycle(FAMILIES[family]):
        drawn = (Problem(family, form, *_sizes(source, family, form)) for _ in itertools.count())
        yield next(filter(_is_worth_timing, drawn))


def _is_worth_timing(problem: Problem) -> bool:
    sizes = problem.sizes
    return LEAST_BYTES <= problem.least_bytes <= MOST_BYTES and sizes.elements * sizes.k <= MOST_MULTIPLY_ADDS


def _sizes(source: random.Random, family: str, form: str) -> tuple[int, int, int, int]:
    """The number of groups, M, N and K. Any size that may be a row's length is a multiple of 8, for TMA."""

    def between(least: int, most: int, step: int = 1) -> int:
        return round_up(round(least * (most / least) ** source.random()), step)

    tokens, (n, k) = source.choice(TOKENS), source.choices(WIDTHS, k=2)
    if form == "spans-of-k":
        return source.choice((4, 8, 16)), k, n, between(256, 4096)
    if family.startswith("grouped"):
        return source.choice((4, 8, 16, 32)), between(16, 1024) if form == "masked" else between(64, 4096), n, k
    if family == "odd":
        return 1, between(128, 16384, 8 if form[0] == "t" else 1), between(128, 16384, 8), between(64, 16384, 8)
    if family == "few-rows":
        return 1, between(1, 96), n * source.choice((1, 1, 4)), k
    if family == "dequantised":  # With 16 rows or fewer, the GEMV would run.
        return 1, between(17, 2048), n, k
    if family == "fused":  # The epilogue's constants show only where K is short.
        return 1, between(256, 16384, 8), n, between(128, 8192, 64)
    if form == "fp8":
        return 1, source.choice((tokens, between(1, 8192))), n, k
    return (1, k, n, tokens) if form in ("tn", "tn+c", "fp8+c") else (1, tokens, n, k)
