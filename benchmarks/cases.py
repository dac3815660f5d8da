"""The suites: which families run at which shapes."""

import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.families.base import Family
from benchmarks.families.norms import BatchNorm, LayerNorm, LayerNormBackward, RmsNorm, RmsNormBackward
from benchmarks.families.pointwise import AdamW, AddTranspose, BiasGeluDropout, Rope, SwiGlu
from benchmarks.families.quantized import AddRmsNormFp8, SwiGluFp8
from benchmarks.families.softmax import CrossEntropy, CrossEntropyBackward, Softmax, SoftmaxBackward
from benchmarks.families.sums import Sum


@dataclass(frozen=True)
class Case:
    family: Family
    sizes: tuple[int, ...]
    # A latency-bound case says nothing about bandwidth, and is left out of means.
    in_means: bool = True
    suites: tuple[str, ...] = ()
    # What stands in for BF16.
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        return f"{self.family.name} {'x'.join(map(str, self.sizes))}" + " fp32" * (self.dtype == torch.float32)

    def inputs(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)
        with torch.device(device):
            return [x.to(self.dtype) if x.dtype == torch.bfloat16 else x for x in self.family.inputs(*self.sizes)]

    def scaled(self, divisor: int) -> "Case":
        """The case with fewer rows, images, sequences or layers. A latency-bound case keeps the few that it has."""
        first = max(self.sizes[0] // divisor, 1) if self.in_means else self.sizes[0]
        return replace(self, sizes=(first, *self.sizes[1:]))

    def shrunk(self) -> "Case":
        """The case at a size that a CPU runs at once. A width keeps its remainder by 128, and so its alignment."""
        if len(self.sizes) > 2:
            return replace(self, sizes=tuple(min(size, limit) for size, limit in zip(self.sizes, (2, 16, 6, 4))))
        rows, width = self.sizes
        return replace(self, sizes=(min(rows, 24 + rows % 7), min(width, 128 * (2 + width % 5) + width % 128)))


COLUMN_SUM = Sum("column_sum", [0])
TOTAL_SUM = Sum("total_sum", [0, 1])
TOKENS = (16384, 4096)

FIXED_SUITES = {
    "core": [
        Case(RmsNorm(), TOKENS),
        Case(LayerNorm(), TOKENS),
        Case(Softmax(), TOKENS),
        Case(SwiGlu(), (8192, 14336)),
    ],
    "measured": [
        *(Case(RmsNorm(), sizes) for sizes in (TOKENS, (32768, 768), (16384, 4099), (2048, 65536))),
        *(Case(RmsNormBackward(), sizes) for sizes in (TOKENS, (32768, 768), (8192, 16384))),
        *(Case(Softmax(), sizes) for sizes in (TOKENS, (131072, 512), (2048, 131072), (4096, 50257))),
        Case(SwiGlu(), (8192, 14336)),
        Case(SwiGluFp8(), (8192, 14336)),
        Case(COLUMN_SUM, (32768, 4096)),
        Case(AddTranspose(), (8192, 8192)),
        Case(CrossEntropy(), (4096, 128256)),
        Case(Softmax(), (16, 131072), in_means=False),
    ],
    "added": [
        Case(LayerNorm(), TOKENS),
        Case(LayerNormBackward(), TOKENS),
        Case(AddRmsNormFp8(), TOKENS),
        Case(BiasGeluDropout(), TOKENS),
        Case(SoftmaxBackward(), TOKENS),
        Case(TOTAL_SUM, TOKENS),
        Case(Rope(), (8, 2048, 32, 8)),
        Case(CrossEntropyBackward(), (4096, 128256)),
        Case(BatchNorm(channels_last=False), (128, 256, 56, 56)),
        Case(BatchNorm(channels_last=True), (128, 256, 56, 56)),
        Case(AdamW(), (12, 768, 50257, 1024)),
    ],
}
SUITES = (*FIXED_SUITES, "random")

# The families that take any number of rows and any width.
RANDOM_FAMILIES = (
    RmsNorm(),
    RmsNormBackward(),
    LayerNorm(),
    LayerNormBackward(),
    Softmax(),
    SoftmaxBackward(),
    CrossEntropy(),
    CrossEntropyBackward(),
    SwiGlu(),
    BiasGeluDropout(),
    AddTranspose(),
    COLUMN_SUM,
    TOTAL_SUM,
)

HOST_CASE = Case(RmsNorm(), (8, 1024))


def random_cases(seed: int, count: int) -> list[Case]:
    """Widths are log-uniform in 64 to 131072, every other one no multiple of 8; each case moves 50 MB to 1 GB."""
    generator = random.Random(seed)

    def log_uniform(low: float, high: float) -> float:
        return math.exp(generator.uniform(math.log(low), math.log(high)))

    families = generator.sample(RANDOM_FAMILIES, len(RANDOM_FAMILIES))
    cases = []
    for index in range(count):
        family = families[index % len(families)]
        width = int(log_uniform(64, 131072)) // 8 * 8 + (generator.randint(1, 7) if index % 2 else 0)
        rows = math.ceil(log_uniform(50e6, 1e9) / (width * family.bytes_per_element))
        cases.append(Case(family, (rows, width)))
    return cases


def select(suites: Sequence[str], only: str, seed: int, count: int) -> list[Case]:
    """The cases of `suites` whose names match `only`. One that is in several suites appears once."""
    chosen: dict[str, Case] = {}
    for suite in dict.fromkeys(suites):
        for case in random_cases(seed, count) if suite == "random" else FIXED_SUITES[suite]:
            if re.search(only, case.name):
                chosen[case.name] = replace(case, suites=(*chosen.get(case.name, case).suites, suite))
    # What may run into the time limit goes last, so that a run cut short loses least.
    return sorted(chosen.values(), key=lambda case: case.family.slow_to_compile)
