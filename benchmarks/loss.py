"""Times a linear layer with its cross-entropy, forward and backward, beside Inductor, Liger and QuACK."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import races, timing
from benchmarks.results import Record
from fusion.frontend.dynamo.reporting import report_graphs, watching
from fusion.runtime import Report

SUITES = MEAN, RETURNED, FORMS = "mean", "returned", "forms"
RIVALS = "inductor", "liger", "quack"
IGNORED = -100
TOLERANCE = 2e-2
"""The largest relative RMS error against FP64. Rounding the logits to BF16 takes about a third of it."""
REFERENCE_ROWS = 1024
SAMPLED_ROWS = 16384
"""About this many rows of the weight's gradient are checked."""


def mean(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels)


def smoothed(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, label_smoothing=0.1)


def capped(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(30 * torch.tanh(logits / 30), labels)


def z_loss(logits: Tensor, labels: Tensor) -> Tensor:
    counted = labels != IGNORED
    return F.cross_entropy(logits, labels) + 1e-4 * (logits.logsumexp(-1).square() * counted).sum() / counted.sum()


def by_token(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


LIGER_OPTIONS = {
    mean: {},
    smoothed: {"label_smoothing": 0.1},
    capped: {"softcap": 30.0},
    z_loss: {"lse_square_scale": 1e-4},
}


@dataclass(frozen=True)
class Loss(races.Case):
    """A loss on BF16 tokens, a weight and labels, a tenth of which are ignored. The logits spread over a few nats.

    In the suite `returned` the function also returns its logits, as a Hugging Face model does.
    """

    tokens: int
    classes: int
    hidden: int
    form: Callable[[Tensor, Tensor], Tensor] = mean

    @property
    def name(self) -> str:
        title = self.form.__name__ if self.suite == FORMS else self.suite
        return f"{title} {self.tokens}x{self.classes}x{self.hidden}"

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.classes * self.hidden

    def timer(self, run: timing.Run, sets: list[list[Tensor]]) -> timing.Timer:
        return timing.host_timer(functools.partial(run, sets[0]), sets[0][0].device.type, calls=3)

    def shrunk(self) -> "Loss":
        return replace(self, tokens=32, classes=256, hidden=16)

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        x = torch.randn(self.tokens, self.hidden, dtype=torch.bfloat16, device=device)
        weight = torch.randn(self.classes, self.hidden, dtype=torch.bfloat16, device=device) * (2 / self.hidden**0.5)
        labels = torch.randint(self.classes, (self.tokens,), device=device)
        return [x, weight, labels.masked_fill(torch.rand(self.tokens, device=device) < 0.1, IGNORED)]

    def footprint(self) -> int:
        return super().footprint() * 3 + 4 * self.tokens * self.classes

    def rotated(self, arguments: list[Tensor]) -> list[list[Tensor]]:
        return [arguments]  # One call moves many times what L2 holds.

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        """In FP64, a few rows at a time. Each form is a mean over the labels that count."""
        x, weight = (each.double().requires_grad_() for each in arguments[:2])
        labels, total = arguments[2], 0
        form = mean if self.form is by_token else self.form
        for start in range(0, self.tokens, REFERENCE_ROWS):
            rows, own = (each[start : start + REFERENCE_ROWS] for each in (x, labels))
            part = form(rows @ weight.T, own) * (own != IGNORED).sum() / (labels != IGNORED).sum()
            part.backward()
            total += part.detach()
        return self.sample([total, x.grad, weight.grad])

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        loss, d_x, d_weight = results
        return [loss, d_x, d_weight[:: max(self.classes // SAMPLED_ROWS, 1)].clone()]

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        errors = [float((got - wanted).norm() / wanted.norm()) for got, wanted in zip(sample, reference, strict=True)]
        is_right = all(each <= TOLERANCE for each in errors)
        return {"errors": errors} | ({} if is_right else {"error": f"differs from FP64 by {errors}"})

    def figures(self, run: timing.Run, arguments: list[Tensor]) -> Record:
        """Measures the peak memory that one call adds, gradients included."""
        if not arguments[0].is_cuda:
            return {}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(arguments)
        peak = (torch.cuda.max_memory_allocated() - before) / 1e9
        return {"peak_gb": peak, "note": f"peak {peak:.2f} GB"}

    def contender(self, name: str, backend: str | None) -> timing.Run | None:
        if name in ("fusion", "inductor"):
            options = {"backend": backend, "strict": True} if name == "fusion" else None
            loss = torch.compile(self._plain, backend=name, options=options, dynamic=False, fullgraph=True)
        elif name == "liger" and self.suite != RETURNED and self.form in LIGER_OPTIONS:
            fused = importlib.import_module(races.OPTIONAL[name]).liger_fused_linear_cross_entropy
            loss = functools.partial(fused, **LIGER_OPTIONS[self.form])
        elif name == "quack" and self.suite == MEAN:
            loss = importlib.import_module(races.OPTIONAL[name]).chunked_linear_cross_entropy
        else:
            return None

        def forward(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
            result = loss(x, weight, labels)
            if self.form is by_token:
                return result.sum() / (labels != IGNORED).sum()
            return result[0] if self.suite == RETURNED else result

        return lambda given: races.with_gradients(functools.partial(forward, labels=given[2]), given[:2], None)

    def explain(self, device: str, backend: str | None) -> Report:
        with watching() as graphs:
            self.contender("fusion", backend)(self.arguments(device))
        report = report_graphs(graphs, backend)
        gemms = {kernel.schedule: kernel for kernel in report.kernels if kernel.scheduler == "matmul"}
        return replace(report, kernels=tuple(gemms.values()), fallbacks=())

    def _plain(self, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        logits = F.linear(x, weight)
        loss = self.form(logits.float(), labels)
        return (loss, logits) if self.suite == RETURNED else loss


QUICK = Loss(MEAN, 8192, 151936, 1024), Loss(MEAN, 16384, 128256, 2048), Loss(MEAN, 8192, 128256, 4096)
CASES = (
    *QUICK,
    *(Loss(MEAN, *sizes) for sizes in ((32768, 128256, 1024), (16384, 262144, 1152), (8192, 256000, 2304))),
    *(Loss(MEAN, *sizes) for sizes in ((16384, 201088, 2880), (32768, 151936, 4096))),
    *(Loss(RETURNED, *sizes) for sizes in ((8192, 151936, 1024), (8192, 128256, 2048), (16384, 50257, 768))),
    *(Loss(FORMS, 16384, 128256, 2048, form) for form in (smoothed, capped, z_loss, by_token)),
)


def memory_summary(records: Sequence[Record]) -> str:
    peaks = [[record["results"].get(name, {}).get("peak_gb") for name in ("fusion", "inductor")] for record in records]
    ratios = (f"{record['name']}: {each[0] / each[1]:.2f}" for record, each in zip(records, peaks) if all(each))
    return "\n".join(["Extra memory over Inductor's:", *ratios])


def main() -> int:
    parser = races.argument_parser("loss", __doc__, SUITES)
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=RIVALS, help="give none to time only fusion")
    parser.add_argument("--quick", action="store_true", help="run only three of the smaller cases")
    parser.set_defaults(time_limit=240, rounds=5)
    options = parser.parse_args()
    cases, run = races.selected(QUICK if options.quick else CASES, options), races.machine(options)
    print(f"{run['device']}, torch {run['torch']}, sizes as tokens x classes x hidden", flush=True)
    is_right = races.race_all(cases, run, options)
    print(memory_summary(run["cases"]))
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
