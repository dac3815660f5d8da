"""Times linear layers whose weights are dequantised in registers, beside our own with BF16 weights, and Inductor."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import fusion
from benchmarks import races, timing
from benchmarks.results import Record
from fusion.runtime import Report

SUITES = INT8, FP8, INT4 = "int8", "fp8", "int4"
RIVALS = "bf16", "inductor"
GROUP = 128
TOLERANCE = 1e-2
"""The largest relative RMS error against FP64. Rounding the weights and the result to BF16 takes about a third."""
ROWS = (1, 16, 64, 1024)
LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
"""The outputs and the inputs of the linear layers in Llama 3 8B."""


def row_scaled(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, codes.to(x.dtype)) * scales


def unpacked(packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, GROUP)
    return ((codes.to(scales.dtype) - zeros) * scales).flatten(1)


def in_groups(x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return F.linear(x, unpacked(packed, scales, zeros))


def plain(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


@dataclass(frozen=True)
class Linear(races.Case):
    """A linear layer, on its input, the same weight in BF16, and then the weight's codes and scales."""

    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"{self.suite} {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def shrunk(self) -> "Linear":
        return replace(self, m=3, n=72, k=2 * GROUP)

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        n, k, x = self.n, self.k, torch.randn(self.m, self.k, device=device).bfloat16()
        if self.suite == INT4:
            packed = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
            scales, zeros = torch.rand(2, n, k // GROUP, 1, device=device)
            weight = [packed, (scales / 64).bfloat16(), (zeros * 16).floor().bfloat16()]
            return [x, unpacked(*weight), *weight]
        codes = torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device)
        codes = codes.float().to(torch.float8_e4m3fn) if self.suite == FP8 else codes
        scales = (torch.rand(n, device=device) / 1024).bfloat16()
        return [x, codes.bfloat16() * scales[:, None], codes, scales]

    def rotated(self, arguments: list[Tensor]) -> list[list[Tensor]]:
        """A contender reads only one form of the weight, so the smaller form alone must exceed L2."""
        x, weight, *quantized = arguments
        return [[own, timing.twin(weight), *rest] for own, *rest in timing.input_sets([x, *quantized])]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        x, _, codes, *scales = arguments
        return [self._layer(x.double(), codes, *(each.double() for each in scales))]

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        error = float((sample[0] - reference[0]).norm() / reference[0].norm())
        return {"difference": error} | ({} if error <= TOLERANCE else {"error": f"differs from FP64 by {error:.2g}"})

    def contender(self, name: str, backend: str | None) -> timing.Run | None:
        if name == "fusion":  # It comes first in each case. The cases share their functions, and so Dynamo's limit.
            torch.compiler.reset()
        compiler, options = "fusion", {"backend": backend, "strict": True, "matmul": "fusion"}
        if name == "inductor":  # With this option, it multiplies one row in a reduction that reads the codes.
            compiler, options = name, {"coordinate_descent_tuning": True}
        layer = plain if name == "bf16" else self._layer
        compiled = torch.compile(layer, backend=compiler, options=options, dynamic=False, fullgraph=True)
        return lambda given: [compiled(*given[:2]) if name == "bf16" else compiled(given[0], *given[2:])]

    def explain(self, device: str, backend: str | None) -> Report:
        x, _, *weight = self.arguments(device)
        return fusion.explain(self._layer, x, *weight, backend=backend, matmul="fusion")

    def _layer(self, x: Tensor, *weight: Tensor) -> Tensor:
        return (in_groups if self.suite == INT4 else row_scaled)(x, *weight)


def main() -> int:
    parser = races.argument_parser("quantized", __doc__, SUITES)
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=RIVALS, help="give none to time only fusion")
    parser.set_defaults(time_limit=120, rounds=7)
    options = parser.parse_args()
    cases = [Linear(suite, m, *layer) for suite in SUITES for m in ROWS for layer in LAYERS]
    cases, run = races.selected(cases, options), races.machine(options)
    print(f"{run['device']}, torch {run['torch']}, sizes as M x N x K", flush=True)
    return int(not races.race_all(cases, run, options))


if __name__ == "__main__":
    sys.exit(main())
