"""Races whose contenders are timed in the process that compiled them, for when tracing again would take too long.

Workers compile and check all cases in parallel. Then they take turns to time them, with the device otherwise idle.
A contender that kills its worker is left out, and the worker's other cases are built again.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import races, timing
from benchmarks.isolation import Child, Failure, Last, finished, stop_all
from benchmarks.results import Record

Job = Callable[[], Any]
"""A call that can be pickled."""

# No new case is built after this share of the time budget, which leaves the rest for timing.
BUILDING_SHARE = 0.65
# A slow case gets fewer rounds, but never fewer than the minimum.
RACE_SECONDS = 0.3
MIN_ROUNDS = 3

# What a worker keeps between its jobs.
_runs: dict[tuple[races.Case, str], timing.Run] = {}
_references: dict[races.Case, list[Tensor]] = {}


def _arguments(case: races.Case, device: str) -> list[Tensor]:
    torch.manual_seed(0)
    return case.arguments(device)


def _serve(device: str, job: Job) -> Any:
    torch.set_num_threads(1)
    result = job()
    if not timing.device_answers(device):
        return result if isinstance(result, Last) else Last(result)
    torch.cuda.empty_cache()
    return result


def _build(case: races.Case, name: str, options: argparse.Namespace) -> Record | Last | None:
    """Compiles, checks and captures one contender. Returns None if it takes no part in this case."""
    try:
        if (run := case.contender(name, options.backend)) is None:
            return None
        arguments = _arguments(case, options.device)
        if case not in _references:
            _references.clear()
            _references[case] = case.reference(arguments)
        record = case.check(case.sample(run(arguments)), _references[case]) | case.figures(run, arguments)
    except races.Refused as refusal:
        return {"refused": str(refusal)}
    except Exception as error:
        return races.failed(error)
    if options.device == "cuda" and case.is_capturable:
        try:
            timing.Captured(run, [arguments], 1).call_us(1)
        except Exception as error:
            # A capture that fails leaves the stream and the random generator in capture mode.
            return Last(record | races.failed(error))
    _runs[case, name] = run
    return record | {"runs": True}


def _time(case: races.Case, names: Sequence[str], options: argparse.Namespace) -> dict[str, float]:
    sets = case.rotated(_arguments(case, options.device))
    timers = {name: case.timer(_runs[case, name], sets) for name in names}
    start = time.perf_counter()
    for timer in timers.values():
        timer()
    rounds = min(options.rounds, max(MIN_ROUNDS, int(RACE_SECONDS / (time.perf_counter() - start))))
    timing.settle(timers.values())
    return timing.race(timers, rounds)


class Workers:
    """A pool of workers, and the results of each case by contender. Close it to end the processes."""

    def __init__(self, names: Sequence[str], options: argparse.Namespace) -> None:
        self.names, self.options, self.start = names, options, time.monotonic()
        self.children: list[Child] = []
        self.homes: dict[races.Case, Child] = {}
        """The worker that holds each built case."""
        self.results: dict[races.Case, dict[str, Record]] = {}

    def close(self) -> None:
        stop_all(self.children)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    def build(self, cases: Sequence[races.Case], errands: Mapping[Any, Job]) -> dict[Any, Any]:
        """Runs the errands and builds the cases, in this order and in parallel. Returns each errand's result."""
        answers: dict[Any, Any] = {}
        waiting: list[Any] = [*errands, *cases]
        # Each busy worker's errand, or its case with the contenders that are still to build.
        busy: dict[Child, tuple[Any, list[str]]] = {}

        def build_next(child: Child, case: races.Case, names: list[str]) -> None:
            if names:
                busy[child] = case, names
                child.start(functools.partial(_build, case, names[0], self.options), self.options.time_limit)
            else:
                self.homes[case] = child

        while True:
            while waiting and len(busy) < self.options.workers and self._may_build():
                child, task = self._idle(busy), waiting.pop(0)
                if task in errands:
                    busy[child] = task, []
                    child.start(errands[task], self.options.time_limit)
                else:
                    known = self.results.setdefault(task, {})
                    build_next(child, task, [name for name in self.names if known.get(name, {"runs": 1}).get("runs")])
            if not busy:
                return answers
            for child, answer in finished(busy):
                task, names = busy.pop(child)
                result = answer.result if isinstance(answer, Last) else answer
                if isinstance(answer, Last):
                    waiting += [*self._retire(child), *([task] if names else [])]
                if not names:
                    answers[task] = result
                    continue
                if result is not None:
                    record = {"error": result.reason} if isinstance(result, Failure) else result
                    self.results[task][names[0]] = record | {"runs": "runs" in record and answer is result}
                if not isinstance(answer, Last):
                    build_next(child, task, names[1:])

    def race(self, cases: Sequence[races.Case]) -> Iterator[tuple[races.Case, dict[str, Record]]]:
        """Times the built cases, and yields every case with its results."""
        waiting = list(cases)
        while waiting and self.seconds < self.options.budget:
            if (case := next((case for case in waiting if case in self.homes), None)) is None:
                if not self._may_build():
                    break
                self.build(waiting, {})
            elif self._timed(case):
                waiting.remove(case)
                yield case, self.results[case]
        for case in waiting:
            yield case, {"fusion": {"error": "the time budget ran out"}}

    def alone(self, job: Job, child: Child | None = None) -> Any:
        """Runs a job while all other workers are idle."""
        child = child or self._idle({})
        child.start(job, self.options.time_limit)
        ((_, answer),) = finished([child])
        if not isinstance(answer, Last):
            return answer
        self._retire(child)
        return answer.result

    def _timed(self, case: races.Case) -> bool:
        """Times a case. If the race fails, each contender runs alone until one fails, and the case is built again."""
        results = self.results[case]
        if not (names := [name for name, result in results.items() if result["runs"]]):
            return True
        times = self.alone(functools.partial(_time, case, names, self.options), self.homes[case])
        if not isinstance(times, Failure):
            for name, us in times.items():
                results[name] |= {"us": us, "tflops": case.flops / us / 1e6}
            return True
        self.build([case], {})
        for name in names if case in self.homes else ():
            if not results[name]["runs"]:
                return False
            found = self.alone(functools.partial(_time, case, [name], self.options), self.homes[case])
            if isinstance(found, Failure):
                results[name] |= {"runs": False, "error": found.reason}
                return False
            results[name] |= {"us": found[name], "tflops": case.flops / found[name] / 1e6}
        return case in self.homes

    def _may_build(self) -> bool:
        return self.seconds < BUILDING_SHARE * self.options.budget

    def _idle(self, busy: Mapping[Child, Any]) -> Child:
        if all(child in busy for child in self.children):
            self.children.append(Child(functools.partial(_serve, self.options.device)))
        return next(child for child in self.children if child not in busy)

    def _retire(self, child: Child) -> list[races.Case]:
        """Ends a worker, and returns the built cases that are lost with it."""
        child.stop()
        self.children.remove(child)
        lost = [case for case, home in self.homes.items() if home is child]
        for case in lost:
            del self.homes[case]
        return lost
