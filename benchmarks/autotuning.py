"""What measured tuning gains in a model's step, and how long it takes beside Inductor's `max-autotune`.

Each contender has a process of its own, with empty caches. All compile at once, and then take turns on the device.
One that is still compiling when the budget runs out is stopped, which leaves a lower bound on its time.
"""

import argparse
import contextlib
import functools
import importlib
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import timing
from benchmarks.isolation import Child, Failure, Last, finished

DEFAULT, TUNED, INDUCTOR = "default", "tuned", "inductor"
SETTINGS: dict[str, dict[str, Any]] = {
    DEFAULT: {"backend": "fusion", "options": {"strict": True}},
    TUNED: {"backend": "fusion", "options": {"strict": True, "autotune": True}},
    INDUCTOR: {"backend": "inductor", "mode": "max-autotune-no-cudagraphs"},
}
COMPILING_SHARE = 0.85
"""The share of the budget after which compiles are stopped. The rest is for checking and timing."""
ROUNDS = 7
ROUND_SECONDS = 0.1

Entry = tuple[str, str]
"""A workload and a contender."""


class Worker:
    """What a child process does for one contender on one workload. Each message names a method."""

    def __init__(self, entry: Entry, options: argparse.Namespace, folder: str) -> None:
        (self.workload, self.name), self.options, self.folder = entry, options, folder

    def __call__(self, message: tuple[Any, ...]) -> Any:
        return getattr(self, message[0])(*message[1:])

    def warm_up(self) -> None:
        """Pays for the process's start-up, without tuning. The imports may start CUDA, which a parent must not."""
        os.setpgrp()
        from benchmarks.models import Contender

        backend, options = SETTINGS[self.name]["backend"], self.options
        self.contender = Contender(backend, options.device, options.small, self.folder)
        self.contender.settings = SETTINGS[self.name]
        importlib.import_module("torch._inductor.select_algorithm").PRINT_AUTOTUNE = False

    def cold_seconds(self) -> float:
        return self.contender.start(self.workload)["cold_s"]

    def check(self) -> None:
        self.contender.check(self.workload)

    def step_ms(self, steps: int) -> float:
        return 1e3 * self.contender.seconds(steps)

    def verdicts(self) -> list[str]:
        """What `explain` says of each race."""
        from fusion.frontend.dynamo.reporting import report_graphs

        report = report_graphs(self.contender.graphs, None)
        given_back = (f"{each.op}: {each.reason}" for each in report.fallbacks if "was timed" in each.reason)
        return [*report.tuning, *dict.fromkeys(given_back)]


def _stop(child: Child) -> None:
    """Stops a child with the compilers that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.process.pid, signal.SIGKILL)
    child.stop()


def _ask(child: Child, deadline: float, *message: Any) -> Any:
    child.start(message, deadline - time.monotonic())
    while not (answers := finished([child])):
        pass
    if isinstance(answer := answers[0][1], Last):
        raise RuntimeError(f"{message[0]} failed: {answer.result.reason}")
    return answer


def _compile(children: dict[Entry, Child], deadline: float) -> Iterator[tuple[Entry, float | Failure, float]]:
    """Yields each entry as it ends, with the seconds of its first step or a failure, and how long it has compiled."""
    busy, started = {child: entry for entry, child in children.items()}, {}
    for child in busy:
        child.start(("warm_up",), deadline - time.monotonic())
    while busy:
        for child, answer in finished(busy):
            if answer is None:
                started[child] = time.monotonic()
                child.start(("cold_seconds",), deadline - time.monotonic())
                continue
            if isinstance(answer, Last):
                _stop(child)
            now = time.monotonic()
            yield busy.pop(child), answer.result if isinstance(answer, Last) else answer, now - started.get(child, now)


def _step_ms(children: dict[str, Child], deadline: float) -> dict[str, float]:
    """Checks each contender against eager, and then times them in turns."""
    for name in children.keys() - {INDUCTOR}:
        _ask(children[name], deadline, "check")
    fastest = min(_ask(child, deadline, "step_ms", 3) for child in children.values())
    steps = max(round(1e3 * ROUND_SECONDS / fastest), 3)
    timers = {name: functools.partial(_ask, child, deadline, "step_ms", steps) for name, child in children.items()}
    return timing.race(timers, ROUNDS)


def _summary(ms: dict[str, float], cold: dict[str, float]) -> str:
    parts = ["step " + ", ".join(f"{name} {each:.3f} ms" for name, each in ms.items())]
    if DEFAULT in ms and TUNED in ms:
        parts.append(
            f"tuning speeds it up {ms[DEFAULT] / ms[TUNED]:.3f}x, and adds {cold[TUNED] - cold[DEFAULT]:.1f} s"
        )
    if TUNED in ms and cold.get(INDUCTOR):
        bound = "under " * (INDUCTOR not in ms)
        parts.append(f"a tuned compile takes {bound}{cold[TUNED] / cold[INDUCTOR]:.2f} of Inductor's time")
    return "; ".join(parts)


def measure(children: dict[Entry, Child], options: argparse.Namespace) -> bool:
    """Prints each row as it comes. Returns True if all of fusion's contenders ran."""
    start, ready = time.monotonic(), set()
    cold: dict[str, dict[str, float]] = {workload: {} for workload in options.workloads}
    for (workload, name), answer, seconds in _compile(children, start + COMPILING_SHARE * options.budget):
        if isinstance(answer, Failure):
            print(f"{workload} {name}: no step after {seconds:.1f} s of compiling: {answer.reason}", flush=True)
            cold[workload][name] = seconds * answer.reason.startswith("stopped")
        else:
            print(f"{workload} {name}: the first step takes {answer:.1f} s", flush=True)
            cold[workload][name] = answer
            ready.add((workload, name))
    deadline = start + options.budget
    for workload in options.workloads:
        if own := {name: children[workload, name] for name in options.contenders if (workload, name) in ready}:
            print(f"{workload}: {_summary(_step_ms(own, deadline), cold[workload])}", flush=True)
    for workload in options.workloads if options.verdicts else ():
        for line in _ask(children[workload, TUNED], deadline, "verdicts") if (workload, TUNED) in ready else ():
            print(f"{workload} {line}", flush=True)
    return all(entry in ready for entry in children if entry[1] != INDUCTOR)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["whisper", "qwen"], help="of those of benchmarks.models")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--contenders", nargs="+", default=list(SETTINGS), choices=SETTINGS)
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark itself")
    parser.add_argument("--budget", type=float, default=600, help="the most seconds for the whole run")
    parser.add_argument("--verdicts", action="store_true", help="also print the result of each race")
    options = parser.parse_args(argv)
    with contextlib.ExitStack() as stack:
        children = {}
        for entry in ((workload, name) for workload in options.workloads for name in options.contenders):
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            children[entry] = Child(Worker(entry, options, folder))
            stack.callback(_stop, children[entry])
        if not measure(children, options):
            raise SystemExit(1)


if __name__ == "__main__":
    main()
