"""Times matrix products beside cuBLAS, and those with an epilogue beside Inductor."""

import argparse
import faulthandler
import importlib
import os
import random
import re
import statistics
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import accuracy, timing
from benchmarks.matmul_cases import SUITES, Case, Fused, Plain, all_cases
from benchmarks.memory_bound import save
from benchmarks.results import Record

RIVALS = ("cublas", "inductor", "eager", "deep_gemm")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matmul", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=SUITES, help="default: all")
    add("--only", type=re.compile, default="", metavar="REGEX", help="run the cases that match, such as 'wgrad.*fp32'")
    add("--rivals", nargs="*", choices=RIVALS, default=RIVALS[:2], help="default: cublas inductor")
    add("--seed", type=int, default=random.randrange(1_000_000), help="of the random suite; default: a new one")
    add("--count", type=int, default=12, help="cases in the random suite (default: 12)")
    add("--rounds", type=int, default=15, help="shuffled rounds for each case (default: 15)")
    add("--json", type=Path, metavar="PATH", help="write the results here after every case")
    add("--time-limit", type=float, default=60, metavar="SECONDS", help="end the run if a case hangs (default: 60)")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--backend", help="fusion's back end; default: the device's")
    add("--small", action="store_true", help="shrink every case, to try the benchmark itself")
    return parser.parse_args()


def available(rivals: Sequence[str]) -> list[str]:
    if "deep_gemm" in rivals:
        try:
            importlib.import_module("deep_gemm")
        except Exception as error:
            print(f"Skipping deep_gemm: {error!r}", flush=True)
            return [name for name in rivals if name != "deep_gemm"]
    return list(rivals)


def describe(case: Case, options: argparse.Namespace) -> Record:
    try:
        report = case.explain(options.device, options.backend)
    except Exception as error:
        return {"schedules": [], "fallbacks": [f"explain failed: {_brief(error)}"]}
    fallbacks = [f"{each.op} in ATen: {each.reason}" for each in report.fallbacks]
    return {"schedules": [kernel.schedule for kernel in report.kernels], "fallbacks": fallbacks}


def prebuild(cases: Sequence[Case], options: argparse.Namespace) -> dict[Case, Record]:
    """Builds the plain cases in threads, while this one traces the fused ones. Returns what each will run."""
    # Cases that differ only in M wait for each other, so they start far apart.
    plain = sorted((case for case in cases if isinstance(case, Plain)), key=lambda case: case.m)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        building = pool.map(lambda case: describe(case, options), plain)
        fused = {case: describe(case, options) for case in cases if isinstance(case, Fused)}
        return fused | dict(zip(plain, building))


def measure(case: Case, names: Sequence[str], options: argparse.Namespace) -> dict[str, Record]:
    """One result for each contender. One that is wrong is timed too, but counts for nothing."""
    arguments = case.arguments(options.device)
    reference, sets = case.reference(arguments), case.rotated(arguments)
    results: dict[str, Record] = {}
    timers = {}
    for name in names:
        try:
            if (run := case.contender(name, options.backend)) is not None:
                results[name] = _checked(run([x.clone() for x in arguments]), reference)
                timers[name] = timing.repeatable_timer(run, sets)
        except Exception as error:
            traceback.print_exc(limit=-4)
            results[name] = {"error": _brief(error)}
    del reference
    timing.settle(timers.values())
    for name, us in timing.race(timers, options.rounds).items():
        results[name] |= {"us": us, "tflops": case.flops / us / 1e6}
    return results


def _checked(results: Sequence[torch.Tensor], reference: torch.Tensor) -> Record:
    """Tensor cores truncate as they add, so a long sum misses FP32's tolerance. All are held to BF16's."""
    try:
        return {"rms_error": accuracy.rms_errors([x.bfloat16() for x in results], [reference])[0]}
    except accuracy.WrongResult as wrong:
        return {"error": str(wrong)}


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def speedups(results: dict[str, Record]) -> dict[str, float]:
    times = {name: result["us"] for name, result in results.items() if "error" not in result}
    ours = times.pop("fusion", None)
    return {name: us / ours for name, us in times.items()} if ours else {}


def row(record: Record) -> str:
    results = record["results"]
    cells = [f"{record['name']:<36}"]
    if "us" in results["fusion"]:
        cells.append("{us:7.1f} us {tflops:3.0f} TF".format(**results["fusion"]))
    cells += [f"{ratio:.3f}x {name}" for name, ratio in record["speedups"].items()]
    cells += [f"{name.upper()} FAILED: {result['error']}" for name, result in results.items() if "error" in result]
    return " ".join(cells) + " | " + "; ".join([*record["schedules"], *record["fallbacks"]])


def summary(records: Sequence[Record]) -> Iterator[str]:
    for suite in SUITES:
        cases = [record for record in records if record["suite"] == suite]
        for rival in RIVALS:
            ratios = {case["name"]: case["speedups"][rival] for case in cases if rival in case["speedups"]}
            if ratios:
                mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
                counted, least = f"{len(ratios)} of {len(cases)} cases", f"{ratios[worst]:.3f} ({worst})"
                yield f"{suite}: {mean:.3f}x {rival} in geometric mean over {counted}, least {least}"


def main() -> int:
    options, start = parse_arguments(), time.monotonic()
    cases = [case for case in all_cases(options.seed, options.count) if case.suite in options.suite]
    cases = [case.shrunk() if options.small else case for case in cases if options.only.search(case.name)]
    if not cases:
        sys.exit(f"No case of {', '.join(options.suite)} matches {options.only.pattern!r}")
    if any(isinstance(case, Fused) for case in cases):
        # Cases of one kind share a code object, and so would add up to the limit.
        importlib.import_module("torch._dynamo").config.recompile_limit = 4 * len(cases)
    names = ["fusion", *available(options.rivals)]
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    run = {"device": device, "torch": torch.__version__, "command": sys.argv[1:], "seed": options.seed, "cases": []}
    print(f"{device}, torch {torch.__version__}, random shapes from seed {options.seed}", flush=True)

    plans = prebuild(cases, options)
    print(
        f"Built in {time.monotonic() - start:.0f} s. Each row: MxNxK, our time, our speed-up, our schedule", flush=True
    )
    for case in cases:
        faulthandler.dump_traceback_later(options.time_limit, exit=True)
        results = measure(case, names, options)
        record = {"name": case.name, "suite": case.suite, "results": results, "speedups": speedups(results)}
        run["cases"].append(record | plans[case])
        save(run, options.json)
        print(row(run["cases"][-1]), flush=True)
    faulthandler.cancel_dump_traceback_later()
    print("", *summary(run["cases"]), f"{time.monotonic() - start:.0f} s in all", sep="\n")
    return int(any("error" in record["results"]["fusion"] for record in run["cases"]))


if __name__ == "__main__":
    sys.exit(main())
