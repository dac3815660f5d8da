"""What a child process of `benchmarks.decoding` does: it compiles, checks, times and profiles one case."""

import importlib
import warnings
from pathlib import Path

import torch
from torch._dynamo import lookup_backend
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

from benchmarks.decoding_cases import BF16, Case
from benchmarks.floors import Limits, launches_of
from benchmarks.models import Contender, Result
from benchmarks.workloads.decoding import Decoding
from fusion.frontend.dynamo.reporting import watching

WALL_SECONDS = 0.02
MOST_STEPS = 24
"""The longest run of steps between two rewinds. It barely changes the live length."""
QUEUED_STEPS = 4
CYCLES_PER_SECOND = 2e9


class DecodingContender(Contender):
    """One back end on one case. Compile time is not measured, so it uses the ordinary caches and needs no warm-up."""

    def __init__(self, name: str, case: Case, device: str, matmul: str) -> None:
        self.name, self.case, self.device, self.matmul = name, case, device, matmul

    def load(self) -> None:
        """Imports the compiler, which needs no GPU memory, and so need not wait for any."""
        lookup_backend(self.name)
        if self.name == "inductor":
            importlib.import_module("torch._inductor.compile_fx")

    def prepare(self) -> Result:
        """Builds and compiles the model, records its CUDA graph, and checks the logits of a replay."""
        torch.manual_seed(0)
        warnings.filterwarnings("error", "fusion runs a graph without CUDA graphs")
        self.workload = Decoding(self.case, self.device)
        self.attended = self.workload.attended
        self.compiled = torch.compile(self.workload.function, backend=self.name, dynamic=False, options=self._options())
        with watching() as self.graphs:
            found = {"compile_s": self.seconds(1)}
            self.seconds(3)
        if counters["inductor"]["cudagraph_skips"]:
            raise RuntimeError("the step runs without CUDA graphs")
        found |= self.workload.errors(self.compiled)
        torch.cuda.empty_cache()
        return found

    def calibrate(self) -> None:
        self.workload.rewind()
        self.step_seconds = min(self.seconds(2) for _ in range(2))

    def wall_us(self) -> float:
        self.workload.rewind()
        return 1e6 * self.seconds(min(max(round(WALL_SECONDS / self.step_seconds), QUEUED_STEPS), MOST_STEPS))

    def device_us(self) -> float:
        """The time of one replay. The GPU spins while the host queues the steps, so it never waits for their guards."""
        if self.device != "cuda":
            return self.wall_us()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.workload.rewind()
        torch.cuda._sleep(int(1.5 * QUEUED_STEPS * self.step_seconds * CYCLES_PER_SECOND))
        self.workload.step(self.compiled)
        start.record()
        for _ in range(QUEUED_STEPS):
            self.workload.step(self.compiled)
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / QUEUED_STEPS

    def load_profiler(self) -> None:
        """A process's first profile takes seconds to start, for which it does not need the GPU to itself."""
        with profile(activities=[ProfilerActivity.CUDA]):
            self.seconds(1)

    def profile(self) -> None:
        self.workload.rewind()
        self.launches = launches_of(lambda: self.workload.step(self.compiled))

    def describe(self, limits: Limits, folder: Path) -> Result:
        """Writes a page with the profiled step's launches in order, and one with its kernels, plan and sources."""
        stem = f"{self.case.name}-{self.name}"
        (folder / f"{stem}-launches.txt").write_text("".join(f"{us:8.1f} us {name}\n" for name, us in self.launches))
        return self.kernels(limits, folder / f"{stem}.txt") | {"launches": len(self.launches)}

    def _options(self) -> dict[str, object]:
        case, on_gpu = self.case, self.device == "cuda"
        if self.name == "inductor":
            # With this tuning, it multiplies one row in a reduction that reads the codes, or only the chosen experts.
            tunes = on_gpu and (case.weights != BF16 or case.sizes.experts > 0)
            return {"triton.cudagraphs": on_gpu, "coordinate_descent_tuning": tunes}
        strict = on_gpu or not case.batch_invariant  # A CPU's matmuls are library calls, which are not invariant.
        return {"strict": strict, "cuda_graphs": on_gpu, "batch_invariant": case.batch_invariant, "matmul": self.matmul}
