"""nvFuser's profiler: times each step of a call, and compares its bandwidth with the memory's peak."""

from __future__ import annotations

import contextvars
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion.runtime import Executor
from fusion.runtime.timing import Stopwatch, TimedStep, Timer, peak_bandwidth

_ACTIVE: contextvars.ContextVar[PythonProfiler | None] = contextvars.ContextVar("profiler", default=None)
active = _ACTIVE.get
_latest: FusionProfile | None = None


def _gigabytes_per_second(nbytes: int, milliseconds: float) -> float:
    return nbytes / milliseconds / 1e6 if milliseconds else 0.0


@dataclass(frozen=True)
class KernelProfile:
    """The profile of one kernel launch, or of one call of ATen. The scheduler of an ATen call is `expr_eval`."""

    name: str
    scheduler: str
    segment_id: int
    device: int
    """The index of the GPU, or -1 on a CPU."""
    stream: int
    """The `stream_id` of the stream in torch, or 0 on a CPU."""
    time_ms: float
    compile_time_ms: float
    """The time that this process took to compile the kernel or to read it from disk, even in an earlier call."""
    effective_bandwidth_gbs: float
    percentage_peak_bandwidth: float
    grid_str: str
    block_str: str
    shared_mem_bytes: int
    registers: int
    """The registers of one CUDA thread. It is 0 for a step that does not run on a GPU or the emulator."""
    input_bytes: int
    output_bytes: int


@dataclass(frozen=True)
class FusionProfile:
    """The profile of one call of a definition."""

    fusion_id: int
    kernel_profiles: list[KernelProfile]
    cuda_evt_time_ms: float
    """The time of the whole call, on the device's clock."""
    host_time_ms: float
    compile_time_ms: float
    input_bytes: int
    output_bytes: int
    peak_bandwidth_gbs: float
    """A GPU's peak by its memory clock and bus width, or what a large copy reaches on a CPU."""
    verbose: bool = False

    @property
    def segments(self) -> int:
        return len(self.kernel_profiles)

    @property
    def kernel_time_ms(self) -> float:
        return sum(kernel.time_ms for kernel in self.kernel_profiles)

    @property
    def effective_bandwidth_gbs(self) -> float:
        return _gigabytes_per_second(self.input_bytes + self.output_bytes, self.kernel_time_ms)

    @property
    def percentage_peak_bandwith(self) -> float:
        """The effective bandwidth as a percentage of the peak. The misspelling is nvFuser's."""
        return 100 * self.effective_bandwidth_gbs / self.peak_bandwidth_gbs

    def __str__(self) -> str:
        rows = [
            (x.name, x.time_ms, x.effective_bandwidth_gbs, x.percentage_peak_bandwidth) for x in self.kernel_profiles
        ]
        rows.append(("All", self.kernel_time_ms, self.effective_bandwidth_gbs, self.percentage_peak_bandwith))
        width = max(len("Kernel"), *(len(row[0]) for row in rows))
        lines = (f"{name:<{width}} {ms:10.4f} {rate:9.1f} {spec:7.1f}%" for name, ms, rate, spec in rows)
        return "\n".join([f"{'Kernel':<{width}} {'ms':>10} {'GB/s':>9} {'of peak':>8}", *lines])


class PythonProfiler:
    """Profiles this thread's calls of `execute` and `manual_execute` in its `with` block, and keeps the last."""

    def __init__(self, auto_scheduled: bool = True) -> None:
        self._profile: FusionProfile | None = None

    def __enter__(self) -> PythonProfiler:
        self._profile, self._token = None, _ACTIVE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _ACTIVE.reset(self._token)

    @property
    def profile(self) -> FusionProfile:
        return _expect_profile(self._profile)


def get_fusion_profile() -> FusionProfile:
    """The latest profile that any `PythonProfiler` made."""
    return _expect_profile(_latest)


def reset_profiler() -> None:
    global _latest
    _latest = None


def _expect_profile(profile: FusionProfile | None) -> FusionProfile:
    if profile is None:
        raise RuntimeError("there is no profile: nothing has run in the `with` block of a PythonProfiler")
    return profile


def run(
    executor: Executor, arguments: Sequence[Any], device: torch.device | None, fusion_id: int
) -> list[torch.Tensor]:
    """Runs one call with each step timed, and gives its profile to the active profiler."""
    global _latest
    profiler, where = active(), executor.device_for(arguments, device)
    assert profiler is not None
    steps: list[TimedStep] = []
    whole, planning = Stopwatch(where), time.perf_counter()
    launcher = executor.timed_launcher(arguments, device, Timer(steps, where))
    start = time.perf_counter()
    with whole:
        results = launcher(arguments)
    host_ms, peak = (time.perf_counter() - start) * 1e3, peak_bandwidth(where)
    kernels = [_kernel_profile(number, step, where, peak) for number, step in enumerate(steps)]
    given, returned = (sum(x.nbytes for x in each if isinstance(x, torch.Tensor)) for each in (arguments, results))
    profile = FusionProfile(fusion_id, kernels, whole.ms, host_ms, (start - planning) * 1e3, given, returned, peak)
    _latest = profiler._profile = profile
    return results


def _kernel_profile(number: int, step: TimedStep, device: torch.device, peak: float) -> KernelProfile:
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    rate = _gigabytes_per_second(step.bytes_read + step.bytes_written, step.watch.ms)
    return KernelProfile(
        step.name,
        "user" if step.scheduler == "manual" else step.scheduler,
        number,
        -1 if stream is None else stream.device_index,
        0 if stream is None else stream.stream_id,
        step.watch.ms,
        step.compile_ms,
        rate,
        100 * rate / peak,
        str(list(step.grid)),
        str(list(step.block)),
        step.shared_bytes,
        step.registers,
        step.bytes_read,
        step.bytes_written,
    )
