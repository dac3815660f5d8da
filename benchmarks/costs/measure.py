"""Compiles, checks and times the candidates of random problems, until a budget of seconds is spent.

Each worker compiles the candidates of one problem without running anything, and then waits for its turn on the device.
So the device times one problem while the cores compile the next ones.
"""

import argparse
import contextlib
import fcntl
import functools
import itertools
import math
import random
import signal
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from benchmarks import races, timing
from benchmarks.costs.candidates import Forced, Search
from benchmarks.costs.problems import Problem, draw
from benchmarks.costs.records import record_of
from benchmarks.isolation import Failure, Last, isolated
from benchmarks.memory_bound import save
from benchmarks.results import Record
from fusion.scheduler.gemm.config import GemmConfig


@dataclass(frozen=True, eq=False)
class _Bench:
    """What the workers share."""

    options: argparse.Namespace
    deadline: float
    lock_path: str

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    @contextlib.contextmanager
    def turn(self, mode: int) -> Iterator[None]:
        """Holds the device. If a kernel hangs, the alarm ends the process, and the lock is released with it."""
        with open(self.lock_path, "r+b") as file:
            fcntl.flock(file, mode)
            signal.alarm(self.options.time_limit)
            try:
                yield
            finally:
                signal.alarm(0)


@functools.cache
def _start_worker(bench: _Bench) -> None:
    """Makes the CUDA context and loads cuBLAS. Workers may do that together, but not while one of them is timing."""
    torch.set_num_threads(1)
    with bench.turn(fcntl.LOCK_SH):
        x = torch.randn(256, 256, dtype=torch.bfloat16, device=bench.options.device).double()
        (x @ x).norm().item()


def _measure(problem: Problem, bench: _Bench) -> Record | Last | None:
    """The record of a problem, or None if the budget ends before its turn."""
    if bench.is_late:
        return None
    _start_worker(bench)
    options, case = bench.options, problem.case
    blanks = [_blank(x, options.device) for x in case.arguments("cpu", filled=False)]
    search = Search.of(problem, blanks, options.backend)
    configs = search.worth_timing(options.best, options.others, random.Random(f"{options.seed} {problem.name}"))
    outcomes: dict[GemmConfig, Record] = {config: {} for config in configs}
    runs = {}
    for config in configs:
        if bench.is_late:
            return None
        try:
            run = Forced(case, blanks, options.backend, lambda *_, config=config: config)
            run.compile(blanks)
            runs[config] = run
        except Exception as error:
            outcomes[config] = races.failed(error)
    del blanks
    with bench.turn(fcntl.LOCK_EX):
        if bench.is_late:
            return None
        outcomes |= _race(problem, runs, options)
        if not timing.device_answers(options.device):
            return Last(record_of(search, outcomes))
        torch.cuda.empty_cache()  # The driver clears memory that is freed, which must not slow another worker's turn.
    return record_of(search, outcomes)


def _blank(x: Tensor, device: str) -> Tensor:
    """A tensor with the layout of `x`. Making it launches nothing, so it does not disturb the worker that is timing."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _race(problem: Problem, runs: dict[GemmConfig, Forced], options: argparse.Namespace) -> dict[GemmConfig, Record]:
    """Checks each candidate, and times those that are right in shuffled rounds."""
    torch.manual_seed(options.seed)
    case = problem.case
    arguments = case.arguments(options.device)
    reference, outcomes = case.reference(arguments), {}
    for config, run in runs.items():
        try:
            results = run([timing.twin(x) for x in arguments])
            outcomes[config] = case.check(case.sample(results), reference)
            for x in results:
                x.fill_(math.nan)  # The next candidate may be given this memory for its own result.
        except Exception as error:
            outcomes[config] = races.failed(error)
            if not timing.device_answers(options.device):
                return outcomes
    del reference

    copies = 0 if options.small else timing.copy_count(problem.least_bytes)
    sets = [arguments, *([timing.twin(x) for x in arguments] for _ in range(copies))]
    timers = {config: _timer(run, sets) for config, run in runs.items() if "error" not in outcomes[config]}
    timing.settle(timers.values())
    for config, us in timing.race(timers, options.rounds).items():
        outcomes[config] |= {"us": us}
    return outcomes


def _timer(run: Forced, sets: list[list[Tensor]]) -> timing.Timer:
    """Results live for one pass over the sets. If all those of a CUDA graph lived, the candidates might fill DRAM."""
    recent: deque[list[Tensor]] = deque(maxlen=len(sets))

    def call(arguments: list[Tensor]) -> list[Tensor]:
        recent.append(run(arguments))
        return []

    return timing.repeatable_timer(call, sets)


def _regret(record: Record) -> float | None:
    """The time of the scheduler's choice over that of the fastest candidate, if its choice was timed."""
    times = [each.get("us") for each in record.get("candidates", ())]
    return times[0] / min(filter(None, times)) if times and times[0] else None


def _errors(record: Record) -> list[str]:
    failed = [f"{GemmConfig(**x['config'])}: {x['error']}" for x in record.get("candidates", ()) if "error" in x]
    return [record["error"]] if "error" in record else failed


def _row(problem: Problem, record: Record) -> str:
    cells = [f"{problem.family:13}{problem.name:42}"]
    if regret := _regret(record):
        cells.append(f"{record['candidates'][0]['us']:8.1f} us, {regret:.3f}x the best candidate's time")
    return " ".join([*cells, *(f"FAILED: {each}" for each in _errors(record))])


def measure(options: argparse.Namespace) -> bool:
    """Writes the JSON after each problem. Returns True if something was timed, and no candidate failed."""
    start, records = time.monotonic(), []
    problems = itertools.islice(draw(options.seed, options.family), options.count)
    problems = list(dict.fromkeys(each.shrunk() if options.small else each for each in problems))
    machine = races.machine(argparse.Namespace(device=options.device, rivals=()))
    run = {key: machine[key] for key in ("device", "torch", "command")} | {"seed": options.seed, "problems": records}
    print(f"{run['device']}, torch {run['torch']}, seed {options.seed}. Rows show the scheduler's pick", flush=True)
    with tempfile.NamedTemporaryFile() as lock:
        job = functools.partial(_measure, bench=_Bench(options, start + options.budget, lock.name))
        for problem, found in isolated(job, problems, races.BUILD_LIMIT_S, options.workers):
            if found is not None:
                is_lost = isinstance(found, Failure)
                records.append({"problem": asdict(problem), "error": found.reason} if is_lost else found)
                save(run, options.json)
                print(_row(problem, records[-1]), flush=True)
    timed = sum("us" in each for record in records for each in record.get("candidates", ()))
    failures, seconds = sum(len(_errors(record)) for record in records), time.monotonic() - start
    print(f"Seed {options.seed}: {timed} candidates of {len(records)} problems in {seconds:.0f} s, {failures} failed")
    if regrets := [*filter(None, map(_regret, records))]:
        print(f"The scheduler's regret is {statistics.geometric_mean(regrets) - 1:.1%} in geometric mean")
    return bool(timed) and not failures
