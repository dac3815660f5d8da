"""Times the steps of a plan as they run."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusion.runtime.kernels import Compiled
from fusion.runtime.plan import Launch

_BEYOND_THE_CACHES = 256 << 20


class Stopwatch:
    """Times its `with` block: by events in a GPU's current stream, or else by the host's clock."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _now(self) -> Any:
        on_gpu = self._device.type == "cuda"
        return torch.cuda.current_stream(self._device).record_event(_event()) if on_gpu else time.perf_counter()

    def __enter__(self) -> None:
        self._start = self._now()

    def __exit__(self, *_: object) -> None:
        self._end = self._now()

    @property
    def has_started(self) -> bool:
        """Whether the device has reached the start of the block."""
        return isinstance(self._start, float) or bool(self._start.query())

    @property
    def ms(self) -> float:
        if isinstance(self._end, float):
            return float(self._end - self._start) * 1e3
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end))


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class TimedStep:
    """The timing of one launch or ATen call, with what the profiler shows beside it."""

    name: str
    scheduler: str
    watch: Stopwatch
    bytes_read: int
    bytes_written: int
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    shared_bytes: int = 0
    registers: int = 0
    compile_ms: float = 0.0


@dataclass(frozen=True)
class Timer:
    """Wraps the launches and ATen calls of a launcher, so that each run of one appends a `TimedStep` to `steps`."""

    steps: list[TimedStep]
    device: torch.device

    def kernel(self, launch: Callable[..., None], step: Launch, compiled: Compiled) -> Callable[..., None]:
        code, registers = step.code, compiled.jit.registers(step.code)
        traffic = step.bytes_moved - step.bytes_written, step.bytes_written

        def timed(*arguments: Any) -> None:
            watch = Stopwatch(self.device)
            with watch:
                launch(*arguments)
            plain = TimedStep(code.name, step.kernel.scheduler, watch, *traffic, step.grid, code.block)
            self.steps.append(
                replace(plain, shared_bytes=code.shared_bytes, registers=registers, compile_ms=compiled.build_ms)
            )

        return timed

    def library(self, call: Callable[..., Any], name: str) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            watch = Stopwatch(self.device)
            with watch:
                results = call(*arguments)
            self.steps.append(TimedStep(name, "expr_eval", watch, _nbytes(arguments), _nbytes(results)))
            return results

        return timed


def _nbytes(values: Any) -> int:
    return sum(map(_nbytes, values)) if isinstance(values, list | tuple) else getattr(values, "nbytes", 0)


@functools.cache
def peak_bandwidth(device: torch.device) -> float:
    """The device's memory bandwidth in GB/s. A CPU does not report one, so there a large copy is timed."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return float(2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8 / 1e9)
    source, target = torch.zeros(2, _BEYOND_THE_CACHES // 2, dtype=torch.uint8, device=device)
    watches = [Stopwatch(device) for _ in range(3)]
    for watch in watches:
        with watch:
            target.copy_(source)
    return _BEYOND_THE_CACHES / min(watch.ms for watch in watches) / 1e6
