"""Times a decoding step under CUDA graphs, with fusion and with Inductor, against the time to read its bytes once.

Each contender of each case has a process of its own. They compile at once, and a case is timed as soon as its
contenders are ready. The 8B and expert cases have 8 layers and a head of only 1024 words, so they time the layers.
"""

import argparse
import functools
import gc
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import timing
from benchmarks.archs import add_arch_option
from benchmarks.decoding_cases import CASES, Case
from benchmarks.floors import Limits
from benchmarks.isolation import Child, stop_all
from benchmarks.sharing import ChildFailed, Memory, Turns, ask

CONTENDERS = ("fusion", "inductor")
ROUNDS = 5
TIMING_LIMIT_S = 15
HEADER = (
    "| Case | Floor, µs | Replay, µs | Wall, µs | Share of the floor | Speed-up on Inductor | On our plain BF16 "
    "| Error against FP64 | Eager's error | Compile, s |\n" + "|---" * 10 + "|"
)

Result = dict[str, Any]


def start_child(name: str, case: Case, options: argparse.Namespace) -> Child:
    """Forks a process whose messages each name a method of its contender, with the arguments."""

    @functools.cache
    def contender() -> object:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        from benchmarks.decoding_contender import DecodingContender  # Its imports may start CUDA, so no fork follows.

        return DecodingContender(name, case, options.device, options.matmul)

    return Child(lambda message: getattr(contender(), message[0])(*message[1:]))


class Run:
    """Measures the cases, each from a thread of its own."""

    def __init__(self, cases: list[Case], options: argparse.Namespace) -> None:
        self.cases, self.options, self.started = cases, options, time.monotonic()
        self.children = {
            case.name: {name: start_child(name, case, options) for name in options.contenders if _runs(name, case)}
            for case in cases
        }
        self.everyone = [child for children in self.children.values() for child in children.values()]
        self.results = {case: {name: {} for name in children} for case, children in self.children.items()}
        self.turns, self.jobs, self.writing = Turns(self.everyone), threading.Semaphore(options.jobs), threading.Lock()

    def measure(self) -> None:
        with ThreadPoolExecutor(len(self.cases) + 1) as pool:
            try:
                self.machine = pool.submit(self._measure_machine)
                list(pool.map(self._measure_case, self.cases))
            finally:
                stop_all(self.everyone)

    def _measure_machine(self) -> None:
        if self.options.device == "cuda":
            self.card, self.limits = torch.cuda.get_device_name(), Limits.measure()
            gc.collect()
            torch.cuda.empty_cache()
            self.bytes_per_us, free_bytes = self.limits.bytes_per_us, 0.95 * torch.cuda.mem_get_info()[0]
        else:
            self.card, self.limits = "a CPU", None
            self.bytes_per_us = timing.ceiling_bytes_per_us("cpu")
            free_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
        needs = {case.name: case.memory_bytes * len(self.children[case.name]) for case in self.cases}
        self.memory = Memory(free_bytes, needs)
        self.card += f" as {self.options.arch}" if self.options.arch else ""
        print(f"{self.card}, torch {torch.__version__}, floors at {self.bytes_per_us / 1e6:.2f} TB/s.")
        print(f"A cell with two figures is fusion / Inductor.\n\n{HEADER}", flush=True)

    def _measure_case(self, case: Case) -> None:
        children = self.children[case.name]
        with ThreadPoolExecutor(len(children)) as pool:

            def each(action: Callable[[Case, str], object]) -> None:
                list(pool.map(functools.partial(action, case), children))

            each(self._load)
            self.machine.result()
            with self.memory.reserved(case.name):
                each(self._prepare)
                with self.turns.alone(children.values()):
                    self._time(case)
                self._write(self.row(case))
                if self.options.details and self.limits:
                    each(self._profile)
                    self._write()
                stop_all(children.values())

    def _ask(self, case: Case, name: str, *message: object, limit_s: float | None = None) -> Any:
        """Calls a method of a contender. After a failure, which is recorded, that contender answers None."""
        result = self.results[case.name][name]
        try:
            if "failure" not in result:
                return ask(self.children[case.name][name], message, limit_s or self.options.time_limit)
        except ChildFailed as error:
            self._update(case, name, {"failure": f"{message[0]}: {error}"})
            print(f"{case.name} failed with {name} in {result['failure']}", file=sys.stderr, flush=True)
        return None

    def _update(self, case: Case, name: str, found: Result | None) -> None:
        with self.writing:
            self.results[case.name][name].update(found or {})

    def _load(self, case: Case, name: str) -> None:
        self._ask(case, name, "load")

    def _prepare(self, case: Case, name: str) -> None:
        with self.jobs:
            self._update(case, name, self._ask(case, name, "prepare"))

    def _time(self, case: Case) -> None:
        call = functools.partial(self._ask, case, limit_s=TIMING_LIMIT_S)
        results = self.results[case.name]
        for name in results:
            call(name, "calibrate")
        for key in ("device_us", "wall_us"):
            timers = {name: lambda name=name, key=key: call(name, key) or 0.0 for name in results}
            for name, us in timing.race(timers, ROUNDS).items():
                self._update(case, name, None if "failure" in results[name] else {key: us})

    def _profile(self, case: Case, name: str) -> None:
        """A profile comes last, as the profiler slows all later launches."""
        self._ask(case, name, "load_profiler")
        with self.turns.alone([self.children[case.name][name]]):
            self._ask(case, name, "profile", limit_s=TIMING_LIMIT_S)
        self._update(case, name, self._ask(case, name, "describe", self.limits, self.options.details))

    def _write(self, *lines: str) -> None:
        """Prints the lines, and saves all results so far, so that a run which is cut short keeps them."""
        with self.writing:
            for line in lines:
                print(line, flush=True)
            if self.options.json:
                machine = {"card": self.card, "torch": str(torch.__version__), "bytes_per_us": self.bytes_per_us}
                floors = {case.name: case.floor_bytes / self.bytes_per_us for case in self.cases}
                self.options.json.write_text(json.dumps(machine | {"floors_us": floors, "results": self.results}))

    def row(self, case: Case) -> str:
        result, floor_us = self.results[case.name], case.floor_bytes / self.bytes_per_us

        def cell(key: str, form: str) -> str:
            return " / ".join(format(each[key], form) if key in each else "-" for each in result.values())

        def over_ours(us: float | None, form: str) -> str:
            ours = _device_us(result, "fusion")
            return format(us / ours, form) if us and ours else "-"

        cells = (
            case.name,
            f"{floor_us:.0f}",
            cell("device_us", ".0f"),
            cell("wall_us", ".0f"),
            over_ours(floor_us, ".1%"),
            over_ours(_device_us(result, "inductor"), ".2f"),
            over_ours(_device_us(self.results.get(case.baseline, {}), "fusion"), ".2f"),
            cell("error", ".2e"),
            cell("eager_error", ".2e"),
            cell("compile_s", ".0f"),
        )
        return f"| {' | '.join(cells)} |"

    def problems(self) -> Iterator[str]:
        for case, results in self.results.items():
            for name, result in results.items():
                if "failure" in result:
                    yield f"{case} failed with {name} in {result['failure']}"
                if "error" in result and not is_accurate(result):
                    figures = ", ".join(f"{key} {result[key]:.3g}" for key in ("error", "eager_error", "difference"))
                    yield f"{case} has wrong logits with {name}: {figures}"


def is_accurate(result: Result) -> bool:
    """Whether the logits are about as near FP64 as eager's, and those of the whole batch are near eager's."""
    return result["error"] <= 1.5 * result["eager_error"] and result["difference"] <= 3 * result["eager_error"]


def _runs(name: str, case: Case) -> bool:
    return name == "fusion" or not case.batch_invariant


def _device_us(results: dict[str, Result], name: str) -> float | None:
    return results.get(name, {}).get("device_us")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default, all")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--matmul", default="auto", choices=("auto", "fusion"), help="fusion's option of that name")
    add_arch_option(parser)
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark itself")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many contenders compile at once")
    parser.add_argument("--time-limit", type=float, default=120, help="the seconds that a contender has to compile")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--details", type=Path, help="a folder for each step's launches, kernels, plan and sources")
    options = parser.parse_args(argv)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}; the choices are {', '.join(CASES)}")
    chosen = (CASES[name] for name in dict.fromkeys(options.cases or CASES))
    options.cases = [case for case in chosen if any(_runs(name, case) for name in options.contenders)]
    options.contenders = [name for name in CONTENDERS if name in options.contenders]
    return options


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    for folder in filter(None, (options.details, options.json and options.json.parent)):
        folder.mkdir(parents=True, exist_ok=True)
    run = Run([case.shrunk() if options.small else case for case in options.cases], options)
    run.measure()
    print(f"\nAll cases, after {time.monotonic() - run.started:.0f} s:\n\n{HEADER}")
    problems = list(run.problems())
    print(*map(run.row, run.cases), "", *problems, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
