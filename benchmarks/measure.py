"""Checks and times one contender on one case."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import accuracy, timing
from benchmarks.cases import HOST_CASE, Case
from benchmarks.contenders import Contender, contenders
from benchmarks.families.base import EPS, Builder, Family, Handle, randn, wide

LOADING, PREPARING, FIRST_CALL, CHECKING, TIMING = "loading", "preparing", "first call", "checking", "timing"

Result = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    device: str
    backend: str | None
    # The contenders whose first calls are timed cold, each in a new folder under `cache_root`.
    cold: frozenset[str]
    cache_root: str


@dataclass(frozen=True)
class Workload:
    """The inputs and references that all the contenders on a case share."""

    case: Case
    inputs: list[Tensor]
    references: list[Tensor]
    eager_results: list[Tensor]
    eager_errors: list[float]

    @staticmethod
    def of(case: Case, device: str) -> "Workload":
        family, inputs = case.family, case.inputs(device)
        references = family.reference(inputs)
        scratch = _copies(inputs)
        eager = family.results(scratch, family.formula(*scratch))
        return Workload(case, inputs, references, eager, family.errors(eager, references))


class WarmUp(Family):
    """A program unlike every case. Compiling it pays for a contender's start-up, and fills no cache that they read."""

    def formula(self, x: Tensor) -> list[Tensor]:
        return [torch.sin(wide(x)).amin(1), torch.cos(wide(x))]

    def define(self, b: Builder, x: Handle) -> list[Handle]:
        return [b.ops.min(b.ops.sin(b.wide(x)), [1]), b.ops.cos(b.wide(x))]


class Bench:
    """Measures in this process. It announces each activity, so that a crash or a hang can be attributed."""

    def __init__(self, settings: Settings, announce: Callable[[str], None]) -> None:
        self.settings = settings
        self.device = settings.device
        self.announce = announce
        self.contenders = contenders(settings.backend)
        self.versions: dict[str, str] = {}
        self.workload: Workload | None = None
        self.runs: dict[str, timing.Run] = {}
        self.host_timers: dict[str, timing.Timer] = {}

    def measure(self, case: Case, name: str, result: Result) -> None:
        """Fills `result` step by step, so that it keeps what was learnt before an exception."""
        contender = self._load(name)
        result["version"] = self.versions[name]
        if case is HOST_CASE:
            timer = self._host_timer(name)
            self.announce(TIMING)
            result["us"] = timer()
            self.host_timers[name] = timer
            return
        self.announce(PREPARING)
        work = self._workload(case)
        family, inputs = case.family, _copies(work.inputs)
        result["floor_bytes"] = family.floor_bytes(inputs, work.eager_results)

        cold = name in self.settings.cold
        with contender.fresh_caches(self.settings.cache_root) if cold else contextlib.nullcontext():
            self.announce(FIRST_CALL)
            compiles = contender.compiles()
            self._reseed()
            start = time.perf_counter()
            program = contender.program(family, inputs)
            results = family.results(inputs, program.run(inputs))
            timing.synchronize(self.device)
            result["first_call_s"] = time.perf_counter() - start
            # A kernel that an earlier case left in memory would flatter the cold time.
            if cold and (compiles is None or contender.compiles() != compiles):
                result["cold_s"] = result["first_call_s"]

        self.announce(CHECKING)
        result.update(self._check(work, results))
        result.update(self._repeat(work, program.run, results))
        try:
            result.update(contender.describe(program, inputs))
        except Exception as error:
            result["note"] = f"explain failed: {error!r}"
        del results

        self.announce(TIMING)
        result["us"] = timing.device_us(program.run, timing.input_sets(inputs))
        self.runs[name] = program.run

    def race(self, case: Case) -> dict[str, float]:
        """Times the contenders that have run the case again, in turns, as the load on a shared CPU comes and goes."""
        if case is HOST_CASE:
            self.announce(TIMING)
            return timing.race(self.host_timers, rounds=41)
        turns = itertools.cycle(timing.input_sets(_copies(self._workload(case).inputs)))
        self.announce(TIMING)
        return timing.race({name: timing.wall_timer(run, turns) for name, run in self.runs.items()}, rounds=11)

    def _load(self, name: str) -> Contender:
        contender = self.contenders[name]
        if name not in self.versions:
            self.announce(LOADING)
            self.versions[name] = contender.load()
            if name in self.settings.cold:
                self.announce(PREPARING)
                inputs = [randn(300, 200).to(self.device)]
                contender.program(WarmUp(), inputs).run(inputs)
        return contender

    def _workload(self, case: Case) -> Workload:
        if self.workload is None or self.workload.case is not case:
            # Two cases' FP64 references need not fit the device together.
            self.workload, self.runs = None, {}
            self.workload = Workload.of(case, self.device)
        return self.workload

    def _reseed(self) -> None:
        torch.manual_seed(1)
        timing.synchronize(self.device)

    def _check(self, work: Workload, results: list[Tensor]) -> Result:
        try:
            accuracy.check_layouts(results, work.eager_results)
            errors = work.case.family.errors(results, work.references)
        except accuracy.WrongResult as wrong:
            return {"wrong": str(wrong)}
        return {"rms_error": max(errors), "error_vs_eager": accuracy.error_ratio(errors, work.eager_errors)}

    def _repeat(self, work: Workload, run: timing.Run, first: list[Tensor]) -> Result:
        """Makes a second call, to see whether it gives the same bits, and what it allocates beyond its outputs."""
        inputs = _copies(work.inputs)
        self._reseed()
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            outputs = run(inputs)
            peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
        else:
            with torch.autograd.profiler.profile(profile_memory=True) as profile:
                outputs = run(inputs)
            events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
            peak = max(itertools.accumulate((x.nbytes() for x in events if x.name() == "[memory]"), initial=0))
        repeatable = accuracy.bitwise_equal(first, work.case.family.results(inputs, outputs))
        return {"extra_bytes": peak - timing.nbytes(outputs), "repeatable": repeatable}

    def _host_timer(self, name: str) -> timing.Timer:
        self.announce(FIRST_CALL)
        inputs = x, weight = HOST_CASE.inputs(self.device)
        if name == "eager":
            call = functools.partial(F.rms_norm, x, weight.shape, weight, EPS)
        else:
            call = functools.partial(self.contenders[name].program(HOST_CASE.family, inputs).run, inputs)
        first = call()
        accuracy.rms_errors([first] if name == "eager" else first, HOST_CASE.family.reference(inputs))
        return timing.host_timer(call, self.device)


def _copies(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in inputs]
