"""Times memory-bound fusions beside eager PyTorch, Inductor, nvFuser and Liger, against the bandwidth ceiling."""

import argparse
import json
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import console, results
from benchmarks.cases import HOST_CASE, SUITES, Case, select
from benchmarks.contenders import contenders
from benchmarks.measure import LOADING, Settings
from benchmarks.results import Record
from benchmarks.worker import Worker, precompile

DEFAULT_CONTENDERS = ("fusion", *results.PEERS)
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory_bound", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", action="extend", choices=SUITES, help="default: core, or all with --only")
    add("--only", default="", metavar="REGEX", help="run the cases whose names match, such as 'softmax .*x50257'")
    add("--contenders", nargs="+", choices=list(contenders()), default=DEFAULT_CONTENDERS)
    add("--seed", type=int, help="of the random suite; default: a new one, which is printed")
    add("--count", type=int, default=20, help="cases in the random suite (default: 20)")
    add("--json", type=Path, metavar="PATH", help="write the results here after every case")
    add("--cold", action="store_true", help="make each first call with fresh caches, and report its time")
    add("--host", action="store_true", help="also time the host side of a cached call; alone, only that")
    add("--precompile", action="store_true", help="fill Inductor's cache in parallel first; it gets no cold times")
    add("--time-limit", type=float, default=60, metavar="SECONDS", help="for a first call (default: 60)")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--backend", help="fusion's back end; default: the device's")
    add("--scale", type=int, default=1, metavar="N", help="divide the rows of every case by N, as for a CPU")
    add("--dtype", nargs="+", choices=DTYPES, default=["bf16"], help="run every case in each of these")
    add("--small", action="store_true", help="shrink every case, to try the benchmark itself")
    arguments = parser.parse_args()
    try:
        re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only {arguments.only!r} is no regular expression: {error}")
    if arguments.suite is None:
        arguments.suite = SUITES if arguments.only else [] if arguments.host else ["core"]
    if "random" not in arguments.suite:
        arguments.seed = None
    elif arguments.seed is None:
        arguments.seed = random.randrange(1_000_000)
    return arguments


def prepare_caches(arguments: argparse.Namespace, root: str) -> Settings:
    """Points the caches at `root` where the run needs them empty. Children inherit the environment."""
    folders = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"] if arguments.cold or arguments.precompile else []
    cold = set()
    if arguments.cold:
        folders.append("FUSION_CACHE_DIR")
        # NVRTC has a cache of its own.
        os.environ["CUDA_CACHE_DISABLE"] = "1"
        cold = {name for name, contender in contenders(arguments.backend).items() if contender.has_cold_time}
    if arguments.precompile:
        cold.discard("inductor")
    os.environ.update({variable: tempfile.mkdtemp(dir=root) for variable in folders})
    return Settings(arguments.device, arguments.backend, frozenset(cold), root)


def measure(worker: Worker, run: Record, case: Case, names: Sequence[str]) -> dict[str, Record]:
    """One result a contender. A contender that does not load is skipped from then on."""
    found = {}
    for name in names:
        if name in run["skipped"]:
            continue
        result = worker.measure(case, name)
        if result.get("activity") == LOADING:
            run["skipped"][name] = result["error"]
            print(f"Skipping {name}: {result['error']}", flush=True)
            continue
        if "version" in result:
            run["versions"][name] = result.pop("version")
        if name == "fusion" and "traceback" in result:
            print(result["traceback"], flush=True)
        for problem in results.problems_of(result):
            print(f"{name}, {case.name}: {problem}", flush=True)
        found[name] = result
    if case is HOST_CASE or worker.settings.device == "cpu":
        raced = worker.race(case)
        for name, result in found.items():
            if name in raced:
                result["us"] = raced[name]
            elif "us" in result:
                result["note"] = f"not timed in turns: {raced.get('error', 'a later contender ended the process')}"
                print(f"{name}, {case.name}: {result['note']}", flush=True)
    return found


def save(run: Record, path: Path | None) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A run that is killed while writing keeps the file of the case before.
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(run, indent=1) + "\n")
        partial.replace(path)


def benchmark(worker: Worker, cases: Sequence[Case], arguments: argparse.Namespace) -> Record:
    start = time.monotonic()
    machine = worker.machine()
    if "error" in machine:
        sys.exit(f"Cannot measure the ceiling: {machine['error']}")
    names = list(dict.fromkeys(arguments.contenders))
    run = {"machine": machine, "command": sys.argv[1:], "seed": arguments.seed, "contenders": names}
    run |= {"versions": {}, "skipped": {}, "host": {}, "cases": []}
    save(run, arguments.json)
    if arguments.precompile and "inductor" in names:
        missed = precompile(cases, arguments.device, 2 * arguments.time_limit)
        print(f"[{time.monotonic() - start:4.0f} s] precompiled; missed: {', '.join(missed) or 'none'}", flush=True)
    if arguments.host:
        run["host"] = measure(worker, run, HOST_CASE, [name for name in names if name != "liger"])
        save(run, arguments.json)
    for case in cases:
        found = measure(worker, run, case, [name for name in names if contenders()[name].has(case)])
        record = {"name": case.name, "suites": case.suites, "in_means": case.in_means, "results": found}
        results.add_ratios(record, machine["ceiling_bytes_per_us"])
        run["cases"].append(record)
        save(run, arguments.json)
        times = ", ".join(f"{name} {results.time_cell(result)}" for name, result in found.items())
        floor = results.cell(record, "floor_us", ".1f")
        print(f"[{time.monotonic() - start:4.0f} s] {case.name}: floor {floor}, {times}", flush=True)
    return run


def fusion_failed(run: Record) -> bool:
    found = [run["host"], *(case["results"] for case in run["cases"])]
    ours = [by_name["fusion"] for by_name in found if "fusion" in by_name]
    return "fusion" in run["skipped"] or not all(map(results.is_valid, ours))


def main() -> int:
    arguments = parse_arguments()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler measures memory on a CPU, and logs each start.
    if arguments.seed is not None:
        print(f"Random shapes from seed {arguments.seed}", flush=True)
    cases = select(arguments.suite, arguments.only, arguments.seed, arguments.count)
    if arguments.suite and not cases:
        sys.exit(f"No case of {', '.join(arguments.suite)} matches {arguments.only!r}")
    cases = [replace(case.scaled(arguments.scale), dtype=DTYPES[name]) for name in arguments.dtype for case in cases]
    if arguments.small:
        cases = [case.shrunk() for case in cases]
    with tempfile.TemporaryDirectory(prefix="fusion-bench-", ignore_cleanup_errors=True) as root:
        worker = Worker(prepare_caches(arguments, root), cases, arguments.time_limit)
        try:
            run = benchmark(worker, cases, arguments)
        finally:
            worker.stop()
        print(f"\n{console.summary(run)}", flush=True)
    return int(fusion_failed(run))


if __name__ == "__main__":
    sys.exit(main())
