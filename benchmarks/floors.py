"""Profiles a step, and sets the time of each generated kernel against its floor.

A kernel's floor is the longer of two times: that of moving its tensors once at the bandwidth ceiling, and that of its
tensor-core operations at the rate of a large cuBLAS GEMM.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks.timing import ceiling_bytes_per_us, device_us
from fusion.runtime.report import KernelReport

PROFILED_STEPS = 3
HEATING_STEPS = 6
"""The steps before those, which bring the clocks down to what the GPU's power limit sustains."""
LEAST_US = 0.01
"""The time of a launch that ran wholly beside another."""


@dataclass(frozen=True)
class Limits:
    bytes_per_us: float
    flops_per_us: float
    """For 16-bit operands."""

    @staticmethod
    def measure() -> "Limits":
        side = 8192
        x = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
        gemm_us = device_us(lambda inputs: [inputs[0] @ inputs[0].T], [[x]], replays=3)
        return Limits(ceiling_bytes_per_us("cuda"), 2 * side**3 / gemm_us)

    def floor_us(self, kernel: KernelReport, attended: float) -> float:
        """`attended` is the share of attention's scores that the mask leaves."""
        flops = kernel.flops * (attended if kernel.scheduler == "attention" else 1)
        if flops:
            schedule = kernel._lowered.schedule
            flops *= (schedule.problem if kernel.scheduler == "matmul" else schedule.operands[0]).dtype.itemsize / 2
        return max(kernel.bytes_moved / self.bytes_per_us, flops / self.flops_per_us)


@dataclass(frozen=True)
class Kernel:
    """All the launches of one kernel in a step."""

    name: str
    launches: int
    us: float
    floor_us: float | None = None
    """None for a library's kernel, and for one that no report describes."""
    report: KernelReport | None = None


def launches_of(step: Callable[[], object]) -> list[tuple[str, float]]:
    """The name and the microseconds of each launch of a step, in order. Each time is the median of a few steps.

    A dependent launch starts before the previous kernel ends, and then waits. That wait does not count.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(HEATING_STEPS + PROFILED_STEPS):
            step()
        torch.cuda.synchronize()
    events = (each for each in profiler.events() if each.device_type == DeviceType.CUDA)
    events = sorted((each for each in events if not each.is_user_annotation), key=lambda each: each.time_range.start)
    busy_until = itertools.accumulate((each.time_range.end for each in events), max, initial=0)
    launches = [
        (each.name, max(each.time_range.end - max(each.time_range.start, earlier), LEAST_US))
        for each, earlier in zip(events, busy_until)
    ]
    count = round(len(launches) / (HEATING_STEPS + PROFILED_STEPS))
    steps = [launches[len(launches) - (number + 1) * count :][:count] for number in range(PROFILED_STEPS)]
    return [(same[0][0], statistics.median(us for _, us in same)) for same in zip(*steps)]


def kernels_of(
    launches: Sequence[tuple[str, float]],
    graphs: Sequence[Sequence[KernelReport]],
    floor_us: Callable[[KernelReport], float],
) -> list[Kernel]:
    """The kernels of a step, longest first. `graphs` has the generated kernels of each compiled graph, in order."""
    reports = _matched([name for name, _ in launches if name.startswith("fusion_")], graphs)
    times: dict[tuple[str, KernelReport | None], list[float]] = defaultdict(list)
    for name, us in launches:
        times[name, next(reports) if name.startswith("fusion_") else None].append(us)
    kernels = (
        Kernel(name, len(each), sum(each), report and len(each) * floor_us(report), report)
        for (name, report), each in times.items()
    )
    return sorted(kernels, key=lambda kernel: -kernel.us)


def _matched(names: list[str], graphs: Sequence[Sequence[KernelReport]]) -> Iterator[KernelReport | None]:
    """The report of each launch. Kernels may share a name, so the launches are matched a whole graph at a time."""
    longest_first = sorted(filter(None, graphs), key=len, reverse=True)
    while names:
        fitting = (graph for graph in longest_first if [each.name for each in graph] == names[: len(graph)])
        graph = next(fitting, [None])
        yield from graph
        names = names[len(graph) :]
