"""Whole models under `torch.compile`, with fusion and with Inductor.

Each contender has a process of its own, so that neither warms the other's caches or adds to its peak memory. The two
then take turns on the GPU, so that both meet the same clocks.
"""

import argparse
import functools
import gc
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks import model_report
from benchmarks.floors import Limits, kernels_of, launches_of
from benchmarks.workloads import DEFAULTS, WORKLOADS
from benchmarks.workloads.language import WarmUp
from fusion.frontend.dynamo.reporting import report_graphs, watching

CONTENDERS = ("fusion", "inductor")
SPAWN = multiprocessing.get_context("spawn")
"""Children cannot be forked, as importing torchao starts CUDA."""
ROUNDS = 7
ROUND_SECONDS = 0.15

Result = dict[str, Any]
Children = dict[str, ProcessPoolExecutor]


class Contender:
    """One back end on one workload. It lives in a child process."""

    current: "Contender"

    def __init__(self, name: str, device: str, small: bool, folder: str) -> None:
        caches = {variable: f"{folder}/{variable}" for variable in ("FUSION", "TORCHINDUCTOR", "TRITON")}
        os.environ.update({f"{variable}_CACHE_DIR": path for variable, path in caches.items()}, CUDA_CACHE_DISABLE="1")
        self.name, self.device, self.small = name, device, small
        self.settings = {"backend": name, "options": {"strict": True} if name == "fusion" else None}
        warm_up = WarmUp(device, small)
        warm_up.step(self._compile(warm_up))
        torch.compiler.reset()  # The models of `transformers` share the code of their wrappers.
        Contender.current = self

    def _compile(self, workload):
        return workload.compile(functools.partial(torch.compile, dynamic=workload.dynamic, **self.settings))

    def start(self, workload: str) -> Result:
        """Takes the first steps."""
        torch.manual_seed(0)
        self.workload = WORKLOADS[workload](self.device, self.small)
        self.compiled = self._compile(self.workload)
        with watching() as self.graphs:
            found = {"cold_s": self.seconds(1)}
            self.seconds(3)
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.seconds(1)
            found["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        torch.cuda.empty_cache()
        return found

    def check(self, _: str) -> Result:
        error = self.workload.check(self.compiled)
        torch.cuda.empty_cache()
        return {"error": error}

    def seconds(self, steps: int) -> float:
        """The wall time of one step."""
        synchronize = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.workload.step(self.compiled)
        synchronize()
        return (time.perf_counter() - start) / steps

    def finish(self, profiles: bool) -> None:
        """Frees the workload. A profile comes last, as the profiler slows all later launches."""
        if profiles:
            self.launches = launches_of(lambda: self.workload.profiled_step(self.compiled))
        self.attended = self.workload.attended
        del self.workload, self.compiled
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    def kernels(self, limits: Limits, page: Path | None) -> Result:
        """Describes the profiled step. `page` gets what `explain` says of it, with the longest kernels' sources."""
        reports = [report_graphs([graph], None) for graph in self.graphs]
        floor_us = functools.partial(limits.floor_us, attended=self.attended)
        kernels = kernels_of(self.launches, [each.kernels for each in reports], floor_us)
        if page:
            page.write_text(model_report.details(kernels, reports))
        rows = [{key: getattr(each, key) for key in ("name", "launches", "us", "floor_us")} for each in kernels]
        return {"kernels_ms": sum(each.us for each in kernels) / 1e3, "kernels": rows}


def _call(method: str, *arguments):
    return getattr(Contender.current, method)(*arguments)


def _stop(children: list[ProcessPoolExecutor]) -> None:
    """Each takes seconds to leave, so they all leave at once."""
    with ThreadPoolExecutor(len(children)) as pool:
        pool.map(ProcessPoolExecutor.shutdown, children)


def start_children(stack: ExitStack, arguments: argparse.Namespace) -> dict[str, Children]:
    """Starts a process for each contender. They all start up at once, and then wait idle for their turn."""

    def child(name: str) -> ProcessPoolExecutor:
        setting = name, arguments.device, arguments.small, stack.enter_context(tempfile.TemporaryDirectory())
        return stack.enter_context(ProcessPoolExecutor(1, SPAWN, Contender, setting))

    children = {workload: {name: child(name) for name in arguments.contenders} for workload in arguments.workloads}
    stack.callback(_stop, everyone := [each for pair in children.values() for each in pair.values()])
    for ready in [each.submit(os.getpid) for each in everyone]:
        ready.result()
    return children


def in_parallel(method: str, children: dict[str, Children], results: dict[str, Result], jobs: int) -> None:
    """Calls a method of each contender that has not failed, `jobs` at a time, and adds what it finds to the results."""

    def call(workload: str, name: str) -> None:
        result = results[workload][name]
        try:
            if "failure" not in result:
                result.update(children[workload][name].submit(_call, method, workload).result())
        except Exception as error:
            result["failure"] = str(error.__cause__ or error)
            children[workload][name].shutdown()  # Its memory would make the others fail too.

    with ThreadPoolExecutor(jobs) as pool:
        for workload, pair in children.items():
            for name in pair:
                pool.submit(call, workload, name)


def time_in_turns(children: Children) -> Iterator[tuple[str, float]]:
    """The milliseconds of each contender's step."""

    def seconds(name: str, steps: int) -> float:
        return children[name].submit(_call, "seconds", steps).result()

    steps = max(round(ROUND_SECONDS / min(seconds(name, 2) for name in [*children] * 2)), 3)
    times: dict[str, list[float]] = {name: [] for name in children}
    for turn in range(ROUNDS):
        for name in list(children)[:: 1 if turn % 2 else -1]:
            times[name].append(seconds(name, steps))
    return ((name, 1e3 * statistics.median(each)) for name, each in times.items())


def measure(children: dict[str, Children], jobs: int, *, profiles: bool) -> dict[str, Result]:
    """Compiles some workloads together, and then times them one by one. Their memory is free afterwards."""
    results: dict[str, Result] = {workload: {name: {} for name in pair} for workload, pair in children.items()}
    in_parallel("start", children, results, jobs)
    in_parallel("check", children, results, jobs=1)  # A check in FP32 takes several times a step's memory.
    for workload, result in results.items():
        working = {name: child for name, child in children[workload].items() if "failure" not in result[name]}
        for name, ms in time_in_turns(working) if working else ():
            result[name]["ms"] = ms
        for child in working.values():
            child.submit(_call, "finish", profiles).result()
        print(model_report.row(workload, result), flush=True)
    return results


def add_kernels(results: dict[str, Result], children: dict[str, Children], limits: Limits, pages: Path | None) -> None:
    pending = [
        (result, children[workload][name].submit(_call, "kernels", limits, pages and pages / f"{workload}-{name}.txt"))
        for workload, pair in results.items()
        for name, result in pair.items()
        if "failure" not in result
    ]
    for result, kernels in pending:
        result.update(kernels.result())


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ", ".join(WORKLOADS)
    parser.add_argument("workloads", nargs="*", help=f"of {choices}; by default, those that suit the device")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark itself")
    parser.add_argument("--jobs", type=int, default=1, help="how many contenders compile at once, sharing the CPUs")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--details", type=Path, help="a folder for each step's kernels, plan and sources")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}; the choices are {choices}")
    arguments.workloads = arguments.workloads or DEFAULTS[arguments.device]
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    if arguments.details:
        arguments.details.mkdir(parents=True, exist_ok=True)
    card, limits = (torch.cuda.get_device_name(), Limits.measure()) if arguments.device == "cuda" else ("a CPU", None)
    torch.cuda.empty_cache()
    print(f"{card}, torch {torch.__version__}. Each cell is {' / '.join(arguments.contenders)}.\n")
    print(model_report.HEADER, flush=True)
    with ExitStack() as stack:
        children, results = start_children(stack, arguments), {}
        together = max(arguments.jobs // len(arguments.contenders), 1)
        for first in range(0, len(children), together):
            wave = dict(list(children.items())[first : first + together])
            results |= measure(wave, arguments.jobs, profiles=limits is not None)
        if limits:
            add_kernels(results, children, limits, arguments.details)
    run = {"card": card, "torch": str(torch.__version__), "limits": limits and vars(limits), "results": results}
    print(model_report.summary(run))
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(run))
    if any("failure" in each for result in results.values() for each in result.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
