"""Times contenders against each other: in turns, on memory that no cache holds, and without the host's overhead."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch

from fusion._forks import at_fork
from fusion.backends.torch_internals import is_out_of_memory, spin
from fusion.runtime.timing import Stopwatch
from fusion.scheduler.access import ceil_div

Name = TypeVar("Name")
Memory = TypeVar("Memory")

ROUNDS = 9
MARGIN = 1.02
"""The speedup that a challenger needs beyond the spread of the timings."""
SAMPLE_US = 500
"""One sample times as many calls as fit in this time, from 1 to `MOST_CALLS`."""
MOST_CALLS = 16
HEAD_STARTS = tuple(1 << bits for bits in range(20, 29, 2))
"""The clock cycles for which a GPU spins while the host queues a sample. The next is tried if it was not enough."""
CPU_CACHE_BYTES = 32 << 20

_racing = threading.Lock()


def _forget_race() -> None:
    """A forked child lacks the thread that was racing, which would never release the lock."""
    global _racing
    _racing = threading.Lock()


at_fork(after_in_child=_forget_race)


class Timing(NamedTuple):
    """The quartiles of a contender's samples, in microseconds for one call."""

    low: float
    median: float
    high: float

    def beats(self, other: Timing) -> bool:
        """Whether it is faster by more than the noise."""
        return self.high * MARGIN < other.low


class Unmeasurable(Exception):
    """Raised with the reason why nothing can be timed at present."""


def race(
    contenders: Mapping[Name, Callable[[Memory], object]],
    allocate: Callable[[], Memory],
    nbytes: int,
    device: torch.device,
) -> dict[Name, Timing | Exception]:
    """Times each contender on the memory that `allocate` gives, which takes `nbytes`. One that raises gets its error.

    The race has a thread of its own, which has none of the caller's modes, autocast, streams or memory pools.
    """

    def run() -> dict[Name, Timing | Exception]:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            copies = min(ceil_div(_flushing_bytes(device), max(nbytes, 1)), MOST_CALLS)
            try:
                return _race(contenders, [allocate() for _ in range(copies)], device)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        # The traceback holds the scratch memory, so it must not become this error's context.
        raise Unmeasurable(f"{device} has no memory to spare for scratch tensors")

    with _racing, ThreadPoolExecutor(1, "fusion-autotune") as thread:
        return thread.submit(run).result()


def _race(
    contenders: Mapping[Name, Callable[[Memory], object]], copies: Sequence[Memory], device: torch.device
) -> dict[Name, Timing | Exception]:
    outcomes: dict[Name, Timing | Exception] = {}
    timers = {}
    for name, contender in contenders.items():
        try:
            timers[name] = timer(name, [functools.partial(contender, each) for each in copies], device)
        except Exception as error:
            if isinstance(error, Unmeasurable) or is_out_of_memory(error):
                raise
            outcomes[name] = error.with_traceback(None)
    for name, samples in in_turns(timers, ROUNDS).items():
        outcomes[name] = Timing(*statistics.quantiles(samples, n=4, method="inclusive"))
    return outcomes


def in_turns(timers: Mapping[Name, Callable[[], float]], rounds: int) -> dict[Name, list[float]]:
    """The samples of each timer, over rounds in shuffled order, so that a drift in speed affects all alike."""
    names, order = list(timers), random.Random(0)
    samples: dict[Name, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in order.sample(names, len(names)):
            samples[name].append(timers[name]())
    return samples


def timer(name: object, calls: Sequence[Callable[[], object]], device: torch.device) -> Callable[[], float]:
    """Warms up a contender's `calls`, one on each copy of the memory, and gives the function that takes a sample."""
    for call in calls:
        call()
    turns, elapsed_us = itertools.cycle(calls), _gpu_us if device.type == "cuda" else _cpu_us
    count = min(max(int(SAMPLE_US / max(elapsed_us([next(turns)], device), 1)), 1), MOST_CALLS)
    return lambda: elapsed_us([next(turns) for _ in range(count)], device) / count


def _cpu_us(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) * 1e6


def _gpu_us(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """Queues all the calls before the GPU reaches the first, and after a read that pushes their memory out of L2."""
    filler = torch.empty(_flushing_bytes(device) // 4, dtype=torch.float32, device=device)
    for cycles in HEAD_STARTS:
        spin(cycles)
        filler.sum()
        watch = Stopwatch(device)
        with watch:
            for call in calls:
                call()
        if not watch.has_started:
            return watch.ms * 1e3
    raise Unmeasurable("each launch waits for the GPU, as it does under CUDA_LAUNCH_BLOCKING")


def _flushing_bytes(device: torch.device) -> int:
    """The bytes of other accesses after which the last-level cache holds nothing from before."""
    if device.type != "cuda":
        return 2 * CPU_CACHE_BYTES
    gpu: Any = torch.cuda.get_device_properties(device)
    return 2 * int(gpu.L2_cache_size)
