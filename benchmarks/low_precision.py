"""Times `fusion.gemm` beside DeepGEMM, on FP8 GEMMs, grouped GEMMs and attention logits."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence

from benchmarks import races, timing
from benchmarks.isolation import Failure, Last, isolated
from benchmarks.low_precision_cases import CORE_SUITES, SUITES, all_cases
from benchmarks.matmul_cases import Plain
from benchmarks.memory_bound import save
from benchmarks.results import Record

GROUPS = {"dense and grouped": CORE_SUITES, "all": SUITES}
WARM_UP = Plain("", "warm-up", 192, 320, 448)
"""A GEMM unlike every case. Compiling it pays for a contender's start-up, and fills no cache that they read."""


def parse_arguments() -> argparse.Namespace:
    parser = races.argument_parser("low_precision", __doc__, SUITES)
    add = parser.add_argument
    add("--rivals", nargs="*", choices=["deep_gemm"], default=["deep_gemm"], help="give none to time only fusion")
    add("--cold", action="store_true", help="also time first calls with empty caches, on a case of up to four suites")
    return parser.parse_args()


def first_call_s(case: races.Case, name: str, options: argparse.Namespace) -> Last:
    """The seconds of a first call with empty caches. It must run in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FUSION_CACHE_DIR=folder, DG_JIT_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1")
        for each in (WARM_UP, case):
            run, arguments = each.contender(name, options.backend), each.arguments(options.device, filled=False)
            timing.synchronize(options.device)
            start = time.perf_counter()
            run(arguments)
            timing.synchronize(options.device)
        return Last(time.perf_counter() - start)


def cold_times(cases: Sequence[races.Case], names: Sequence[str], options: argparse.Namespace) -> Record:
    """First-call seconds, or the failure, by case and contender. Half the cores stay free for compilers' threads."""
    chosen = list({case.suite: case for case in cases}.values())[:4]
    jobs = [(case, name) for case in chosen for name in names]
    found = dict(isolated(lambda job: first_call_s(*job, options), jobs, races.BUILD_LIMIT_S, races.CORES // 2 or 1))
    times: Record = {}
    for case, name in jobs:
        result = found[case, name]
        times.setdefault(case.name, {})[name] = result.reason if isinstance(result, Failure) else round(result, 4)
    return times


def print_cold(times: Record) -> None:
    print("\nSeconds for a first call with empty caches")
    for case, each in times.items():
        print(f"{case}: {', '.join(f'{name} {seconds}' for name, seconds in each.items())}")
    pairs = [(each["fusion"], each.get("deep_gemm")) for each in times.values()]
    if ratios := [ours / theirs for ours, theirs in pairs if isinstance(ours, float) and isinstance(theirs, float)]:
        mean = statistics.geometric_mean(ratios)
        print(f"cold: {mean:.2f}x deep_gemm's time in geometric mean, most {max(ratios):.2f}")


def main() -> int:
    options = parse_arguments()
    cases, run = races.selected(all_cases(), options), races.machine(options)
    print(f"{run['device']}, torch {run['torch']}, {len(cases)} cases, sizes as MxNxK", flush=True)
    passed = races.race_all(cases, run, options, GROUPS)
    if options.cold:
        run["cold_s"] = cold_times(cases, run["contenders"], options)
        save(run, options.json)
        print_cold(run["cold_s"])
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
