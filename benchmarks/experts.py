"""Times the FP8 expert MLP of `fusion.nn` beside DeepGEMM in inference, and beside Inductor in training."""

import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import races, timing
from benchmarks.low_precision_cases.base import BLOCK, Maker, blocks, difference, lengths_around
from benchmarks.results import Record
from fusion import gemm, nn
from fusion.runtime import Report

SUITES = INFERENCE, TRAINING = "inference", "training"
RIVALS = {INFERENCE: "deep_gemm", TRAINING: "inductor"}
RECIPE = nn.Float8BlockScaling()
TOLERANCE = 1e-2
"""The largest `difference` from FP64. Rounding the operands of each matmul to E4M3 takes about a third of it."""


def gated(x: Tensor, probs: Tensor) -> Tensor:
    gate, value = x.to(torch.promote_types(x.dtype, torch.float32)).chunk(2, -1)
    return F.silu(gate) * value * probs[:, None]


def gated_in_fp8(x: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    """SwiGLU, quantised to E4M3. The scales have the layout that DeepGEMM reads, so that it need not copy them."""
    y = gated(x, probs).unflatten(1, (-1, BLOCK))
    scales = y.abs().amax(2).clamp(min=1e-4) / 448
    return (y / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales.T.contiguous().T


def in_bf16(x: Tensor, probs: Tensor, first: Tensor, second: Tensor, ends: Tensor) -> Tensor:
    inner = gated(torch._grouped_mm(x, first.mT, ends), probs).bfloat16()
    return torch._grouped_mm(inner, second.mT, ends)


@dataclass(frozen=True)
class Experts(races.Case):
    """An expert MLP, on tokens, their probabilities, two stacks of weights, and the result's gradient.

    In inference, each contender has quantised its tokens and weights beforehand. Training starts from BF16.
    """

    hidden: int
    inner: int
    groups: int = 8
    rows: int = 4096

    @property
    def name(self) -> str:
        return f"{self.suite} {self.groups} of {self.rows}x{self.hidden}x{self.inner}"

    @property
    def lengths(self) -> list[int]:
        """The rows of each expert, in multiples of 16, as the backward pass of `torch._grouped_mm` needs."""
        return [length // 16 * 16 for length in lengths_around(self.rows, self.groups)]

    @property
    def flops(self) -> int:
        return 6 * sum(self.lengths) * self.hidden * self.inner * (3 if self.suite == TRAINING else 1)

    def shrunk(self) -> "Experts":
        return replace(self, hidden=128, inner=128, groups=2, rows=100)

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        normal, rows = Maker(device, filled).normal, sum(self.lengths)
        first = normal(self.groups, 2 * self.inner, self.hidden, deviation=self.hidden**-0.5)
        second = normal(self.groups, self.hidden, self.inner, deviation=self.inner**-0.5)
        return [normal(rows, self.hidden), torch.rand(rows, device=device), first, second, normal(rows, self.hidden)]

    def rotated(self, arguments: list[Tensor]) -> list[list[Tensor]]:
        return [arguments]  # One call moves several times what L2 holds.

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        def forward(x: Tensor, probs: Tensor, first: Tensor, second: Tensor) -> Tensor:
            groups = zip(x.split(self.lengths), probs.split(self.lengths), first, second, strict=True)
            return torch.cat([gated(rows @ up.T, own) @ down.T for rows, own, up, down in groups])

        *inputs, dy = (x.double() for x in arguments)
        return races.with_gradients(forward, inputs, dy) if self.suite == TRAINING else [forward(*inputs)]

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        y, *gradients = results
        return [y if len(y) == sum(self.lengths) else y[self._padded_rows(y.device)], *gradients]

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        found = difference(sample, reference)
        return {"difference": found} | ({"error": f"differs from FP64 by {found:.2g}"} if found > TOLERANCE else {})

    def figures(self, run: timing.Run, arguments: list[Tensor]) -> Record:
        """Measures the peak memory that one call adds, results included."""
        if not arguments[0].is_cuda:
            return {}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(arguments)
        peak = (torch.cuda.max_memory_allocated() - before) / 1e9
        return {"peak_gb": peak, "note": f"peak {peak:.2f} GB"}

    def contender(self, name: str, backend: str | None) -> timing.Run | None:
        if name not in ("fusion", RIVALS[self.suite]):
            return None
        prepare = {"fusion": self._ours, "deep_gemm": self._deep_gemm, "inductor": self._inductor}[name]
        call: Callable[[], list[Tensor]] | None = None

        def run(arguments: list[Tensor]) -> list[Tensor]:
            nonlocal call
            with gemm.backend(backend):
                call = call or prepare(*arguments)
                return call()

        return run

    def explain(self, device: str, backend: str | None) -> Report:
        x, probs, first, second, _ = self.arguments(device, filled=False)
        with gemm.backend(backend), nn.autocast(recipe=RECIPE), torch.set_grad_enabled(self.suite == TRAINING):
            mlp, x, splits = self._module(x, first, second)
            (window,) = nn.explain(mlp, x.requires_grad_(), splits, probs.requires_grad_(), splits).windows
        passes = [each for each in (window.forward, window.backward) if each is not None]
        gemms = tuple(kernel for each in passes for kernel in each.kernels if kernel.scheduler == "matmul")
        return replace(window.forward, kernels=gemms, fallbacks=tuple(x for each in passes for x in each.fallbacks))

    def _module(self, x: Tensor, first: Tensor, second: Tensor) -> tuple[nn.Sequential, Tensor, Tensor]:
        def layer(weight: Tensor) -> nn.GroupedLinear:
            groups, outputs, inputs = weight.shape
            made = nn.GroupedLinear(groups, inputs, outputs, bias=False, device="meta", single_grouped_weight=True)
            made.weight = torch.nn.Parameter(weight)
            return made

        mlp = nn.Sequential(layer(first), nn.ScaledSwiGLU(), layer(second))
        if self.suite == INFERENCE:
            nn.quantize_weights(mlp, RECIPE)
            x = nn.Quantizer(RECIPE)(x)
        return mlp, x, torch.tensor(self.lengths, dtype=torch.int32, device=x.device)

    def _ours(self, x: Tensor, probs: Tensor, first: Tensor, second: Tensor, dy: Tensor) -> Callable[[], list[Tensor]]:
        mlp, x, splits = self._module(x, first, second)

        def forward(x: Tensor, probs: Tensor) -> Tensor:
            with nn.autocast(recipe=RECIPE):
                return mlp(x, splits, probs, splits)

        if self.suite == INFERENCE:
            return lambda: [forward(x, probs)]
        return functools.partial(races.with_gradients, forward, [x, probs], dy, *mlp.parameters())

    def _inductor(self, *arguments: Tensor) -> Callable[[], list[Tensor]]:
        *inputs, dy = arguments
        ends = torch.tensor(list(itertools.accumulate(self.lengths)), dtype=torch.int32, device=dy.device)
        compiled = functools.partial(torch.compile(in_bf16, dynamic=False, fullgraph=True), ends=ends)
        return functools.partial(races.with_gradients, compiled, inputs, dy)

    def _deep_gemm(self, x: Tensor, probs: Tensor, *weights: Tensor) -> Callable[[], list[Tensor]]:
        multiply = importlib.import_module("deep_gemm").m_grouped_fp8_gemm_nt_contiguous
        rows, total = self._padded_rows(x.device), sum(blocks(length) * BLOCK for length in self.lengths)

        def padded(real: Tensor, fill: int) -> Tensor:
            return real.new_full((total, *real.shape[1:]), fill).index_copy(0, rows, real)

        def quantised(stack: Tensor) -> tuple[Tensor, Tensor]:
            data, scales = gemm.utils.per_block_cast_to_fp8(stack.flatten(0, 1), use_ue8m0=False)
            return data.view(stack.shape), scales.unflatten(0, (self.groups, -1))

        groups = torch.arange(self.groups).repeat_interleave(torch.tensor(self.lengths))
        ids, own = padded(groups.to(x.device, torch.int32), -1), padded(probs, 0)
        data, scales = gemm.utils.per_token_cast_to_fp8(padded(x, 0), use_ue8m0=False)
        tokens, first, second = (data, scales.T.contiguous().T), *map(quantised, weights[:2])
        between = torch.compile(gated_in_fp8, dynamic=False, fullgraph=True)

        def call() -> list[Tensor]:
            multiply(tokens, first, wide := x.new_empty(total, 2 * self.inner), ids)
            inner = between(wide, own)
            del wide
            multiply(inner, second, y := x.new_empty(total, self.hidden), ids)
            return [y]

        return call

    def _padded_rows(self, device: torch.device) -> Tensor:
        """The positions of the real rows in DeepGEMM's padded layout."""
        starts = itertools.accumulate((blocks(length) * BLOCK for length in self.lengths), initial=0)
        return torch.cat(
            [torch.arange(start, start + size, device=device) for start, size in zip(starts, self.lengths)]
        )


def main() -> int:
    parser = races.argument_parser("experts", __doc__, SUITES)
    rivals = list(RIVALS.values())
    parser.add_argument("--rivals", nargs="*", choices=rivals, default=rivals, help="give none to time only fusion")
    parser.set_defaults(time_limit=180)
    options = parser.parse_args()
    cases = [Experts(suite, *sizes) for suite in SUITES for sizes in ((7168, 2048), (2048, 768))]
    cases, run = races.selected(cases, options), races.machine(options)
    print(f"{run['device']}, torch {run['torch']}, sizes as rows x hidden x FFN", flush=True)
    return int(not races.race_all(cases, run, options))


if __name__ == "__main__":
    sys.exit(main())
