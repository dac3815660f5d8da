"""Timers for work on a GPU. Each returns seconds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.profiler import ProfilerActivity, profile

from fusion.gemm.checks import expect_positive

__all__ = ["bench", "bench_kineto"]

FLUSHED_BYTES = 256 << 20
"""Writing this many bytes evicts all else from the L2 cache."""
DELAY_CYCLES = 20_000_000
"""The GPU idles for about 10 ms in this many cycles, in which the host can queue the calls that are timed."""
OUR_PREFIX = "fusion_"
DEEPGEMM_WORDS = ("gemm", "mqa_logits")
"""The name of each of DeepGEMM's GEMM kernels has one of these words."""


def bench(fn: Callable[[], object], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False) -> float:
    """The mean time of consecutive calls. `high_precision` queues them behind a delay, to leave out the host's time."""
    _expect_gpu("bench", num_tests)
    _flush_l2()
    for _ in range(num_warmups):
        fn()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    if high_precision:
        torch.cuda._sleep(DELAY_CYCLES)  # type: ignore[no-untyped-call]
    start.record()
    for _ in range(num_tests):
        fn()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / num_tests


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """For each of `kernel_names`, the mean time of the kernel whose name contains it, or 0 if there is none.

    A name for one of DeepGEMM's kernels stands for all of fusion's kernels that a call launches. This function prints
    nothing, so `suppress_kineto_output` has nothing to suppress.
    """
    _expect_gpu("bench_kineto", num_tests)
    fn()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(num_tests):
            if flush_l2:
                _flush_l2()
            if barrier is not None:
                torch.cuda._sleep(DELAY_CYCLES)  # type: ignore[no-untyped-call]
                barrier()
            fn()
        torch.cuda.synchronize()
    if trace_path is not None:
        profiler.export_chrome_trace(trace_path)
    launches: dict[str, list[float]] = {}
    for event in profiler.events():
        if event.device_type.name == "CUDA":
            launches.setdefault(event.name, []).append(event.time_range.elapsed_us() / 1e6)
    if isinstance(kernel_names, str):
        return mean_time(launches, kernel_names, num_tests, with_multiple_kernels)
    return tuple(mean_time(launches, name, num_tests, with_multiple_kernels) for name in kernel_names)


def mean_time(launches: Mapping[str, Sequence[float]], name: str, calls: int, may_match_several: bool) -> float:
    """The time that `bench_kineto` gives for one name. `launches` has the times of each kernel, over so many calls."""
    matches = [kernel for kernel in launches if name in kernel]
    if len(matches) > 1 and not may_match_several:
        raise RuntimeError(f"{name!r} is in the names of {', '.join(matches)}, so with_multiple_kernels must be True")
    if times := [time for kernel in matches for time in launches[kernel]]:
        return sum(times) / len(times)
    if any(word in name for word in DEEPGEMM_WORDS):
        return sum(sum(each) for kernel, each in launches.items() if kernel.startswith(OUR_PREFIX)) / calls
    return 0.0


def _expect_gpu(function: str, num_tests: int) -> None:
    expect_positive("num_tests", num_tests)
    if not torch.cuda.is_available():
        raise RuntimeError(f"{function} times work on a GPU, but there is none")


def _flush_l2() -> None:
    torch.zeros(FLUSHED_BYTES, dtype=torch.uint8, device="cuda")
