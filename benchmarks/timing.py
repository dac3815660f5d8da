"""Device and host timers."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fusion.runtime.autotuning.racing import in_turns

Run = Callable[[list[Tensor]], Sequence[Tensor]]
Timer = Callable[[], float]

# Rotating over this many bytes of inputs means that no call finds its own in L2.
ROTATED_BYTES = 200 << 20
MAX_INPUT_SETS = 64
MIN_CALLS = 8
GRAPH_US = 1000
SETTLE_SECONDS = 0.06


def nbytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def device_answers(device: str) -> bool:
    try:
        synchronize(device)
    except (RuntimeError, AssertionError):
        return False
    return True


def twin(x: Tensor) -> Tensor:
    """A copy with the same strides. `clone` would close any gaps."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)


def copy_count(moved_bytes: int) -> int:
    return min(MAX_INPUT_SETS - 1, ROTATED_BYTES // moved_bytes)


def input_sets(first: list[Tensor]) -> list[list[Tensor]]:
    """`first`, and as many copies of it as it takes to keep the inputs out of L2."""
    return [first, *([tensor.clone() for tensor in first] for _ in range(copy_count(nbytes(first))))]


class Captured:
    """A CUDA graph of calls that rotate over the input sets."""

    def __init__(self, run: Run, sets: list[list[Tensor]], calls: int) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run(sets[0])
        torch.cuda.synchronize()
        self.graph, self.sets = torch.cuda.CUDAGraph(), sets
        with torch.cuda.graph(self.graph, stream=stream):
            # Outputs stay alive, so that each call writes to memory of its own.
            self.outputs = [run(sets[call % len(sets)]) for call in range(calls)]

    def call_us(self, replays: int) -> float:
        """The microseconds of one call. Replays are queued back to back, so the device never waits for the host."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            self.graph.replay()
            event.record()
        torch.cuda.synchronize()
        median_ms = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
        return median_ms * 1e3 / len(self.outputs)


def settle(timers: Collection[Timer]) -> None:
    """Runs the timers for a while first: the driver uses bandwidth to clear the memory that capturing freed."""
    settled = time.perf_counter() + SETTLE_SECONDS
    while time.perf_counter() < settled:
        for timer in timers:
            timer()


def device_us(run: Run, sets: list[list[Tensor]], replays: int = 9) -> float:
    """Median time of one call, from replays of a CUDA graph over all input sets. On a CPU, by the wall clock."""
    if not sets[0][0].is_cuda:
        return race({"": wall_timer(run, itertools.cycle(sets))}, rounds=3)[""]
    captured = Captured(run, sets, max(MIN_CALLS, len(sets)))
    settle([lambda: captured.call_us(1)])
    return captured.call_us(replays)


def repeatable_timer(run: Run, sets: list[list[Tensor]]) -> Timer:
    """A timer for `race`. It captures once, and each round then takes a few milliseconds, or two passes over `sets`."""
    if not sets[0][0].is_cuda:
        return wall_timer(run, itertools.cycle(sets))
    captured = Captured(run, sets, len(sets))
    pass_us = captured.call_us(1) * len(sets)
    if pass_us < GRAPH_US:  # The gap between two replays would count.
        captured = Captured(run, sets, len(sets) * math.ceil(GRAPH_US / pass_us))
    return functools.partial(captured.call_us, 3 if pass_us < 2 * GRAPH_US else 1)


def uncaptured_timer(run: Run, sets: list[list[Tensor]]) -> Timer:
    """A timer for a call that waits for the device, which no CUDA graph can hold. The host's time counts too."""
    turns = itertools.cycle(sets)
    return host_timer(lambda: run(next(turns)), sets[0][0].device.type, max(MIN_CALLS, len(sets)))


def host_timer(call: Callable[[], object], device: str, calls: int | None = None) -> Timer:
    """Times a batch of calls by the wall clock, and gives the microseconds of one."""
    count = calls or (1000 if device == "cuda" else 10)

    def timer() -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize(device)
        return (time.perf_counter() - start) * 1e6 / count

    return timer


def race(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """The median of each timer over rounds in shuffled order, so that a drift in speed affects all alike."""
    return {name: statistics.median(each) for name, each in in_turns(timers, rounds).items()}


def wall_timer(run: Run, turns: Iterator[list[Tensor]]) -> Timer:
    """Times one call on a CPU. The call before it leaves the allocator as this contender would find it."""

    def timer() -> float:
        run(next(turns))
        start = time.perf_counter()
        run(next(turns))
        return (time.perf_counter() - start) * 1e6

    return timer


def ceiling_bytes_per_us(device: str) -> float:
    """The bandwidth of a large `torch.neg`. `copy_` would become a memcpy inside a graph, which is no kernel."""
    x = torch.randn(1 << (29 if device == "cuda" else 25), dtype=torch.bfloat16, device=device)
    return 2 * x.nbytes / device_us(lambda inputs: [torch.neg(inputs[0])], [[x]])
