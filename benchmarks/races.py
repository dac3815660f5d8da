"""The runner of the GEMM benchmarks. It compiles all cases in parallel, then checks and times each one's contenders."""

import argparse
import importlib
import os
import random
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.archs import add_arch_option
from benchmarks.isolation import Failure, Last, brief, isolated
from benchmarks.memory_bound import save
from benchmarks.results import Record
from fusion.backends.cuda.archs import DEFAULT
from fusion.runtime import Report

CORES = len(os.sched_getaffinity(0))
BUILDERS = min(CORES, 16)
# What the tensors of all builders may take together. Each one's CUDA context adds about 0.6 GB.
BUILDING_BYTES = 30 << 30
BUILD_LIMIT_S = 180.0
# The module of each rival that may not be installed.
OPTIONAL = {
    "deep_gemm": "deep_gemm",
    "fa4": "flash_attn.cute",
    "liger": "liger_kernel.transformers.functional",
    "triton": "triton",
    "quack": "quack.linear_cross_entropy",
}


class Refused(Exception):
    """A rival is known not to support this case."""


@dataclass(frozen=True)
class Case:
    """One problem that several contenders solve. A subclass gives its arguments, its reference and its contenders."""

    suite: str

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def flops(self) -> int:
        raise NotImplementedError

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can hold a call."""
        return True

    def timer(self, run: timing.Run, sets: list[list[Tensor]]) -> timing.Timer:
        return (timing.repeatable_timer if self.is_capturable else timing.uncaptured_timer)(run, sets)

    def shrunk(self) -> "Case":
        """The same case at a size that a CPU runs at once."""
        raise NotImplementedError

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        """New arguments for one call. Unless `filled`, only those that steer a kernel, such as offsets, hold values."""
        raise NotImplementedError

    def footprint(self) -> int:
        """The device memory that one call needs, in bytes."""
        return timing.nbytes(self.arguments("meta", filled=False))

    def rotated(self, arguments: list[Tensor]) -> list[list[Tensor]]:
        """Sets of arguments for timed calls to rotate over, so that no call finds its own in L2."""
        return timing.input_sets(arguments)

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The part of a contender's results that is compared with `reference`."""
        return list(results)

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        """Measures the accuracy of a sample. The record has an `error` if it is out of tolerance."""
        raise NotImplementedError

    def agreement(self, sample: Sequence[Tensor], ours: Sequence[Tensor]) -> Record:
        """Measures how far a rival's results are from ours."""
        return {}

    def contender(self, name: str, backend: str | None) -> timing.Run | None:
        """The named contender's function, or None if it takes no part. Raises `Refused` if it lacks this form."""
        raise NotImplementedError

    def note(self, name: str) -> str | None:
        """What this contender runs, if that is not the plain call."""
        return None

    def figures(self, run: timing.Run, arguments: list[Tensor]) -> Record:
        """Any measurements of a contender other than its time."""
        return {}

    def explain(self, device: str, backend: str | None) -> Report:
        """Our report on the case. Making it also compiles our kernels."""
        raise NotImplementedError


def with_gradients(
    forward: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor, *others: Tensor
) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = forward(*leaves)
    return [y.detach(), *torch.autograd.grad(y, [*leaves, *others], dy)]


def argument_parser(name: str, description: str, suites: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    add = parser.add_argument
    add("--suite", nargs="+", choices=suites, default=suites, help="default: all")
    add("--only", type=re.compile, default="", metavar="REGEX", help="run the cases that match, such as 'wgrad.*fp32'")
    add("--rounds", type=int, default=15, help="shuffled rounds for each case (default: 15)")
    add("--json", type=Path, metavar="PATH", help="write the results here after every case")
    add("--time-limit", type=float, default=60, metavar="SECONDS", help="give up a case that hangs (default: 60)")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--backend", help="fusion's back end; default: the device's")
    add_arch_option(parser)
    add("--small", action="store_true", help="shrink every case, to try the benchmark itself")
    return parser


def selected(cases: Sequence[Case], options: argparse.Namespace) -> list[Case]:
    chosen = [case for suite in options.suite for case in cases if case.suite == suite]
    chosen = [case.shrunk() if options.small else case for case in chosen if options.only.search(case.name)]
    if not chosen:
        sys.exit(f"No case of {', '.join(options.suite)} matches {options.only.pattern!r}")
    return list(dict.fromkeys(chosen))


def machine(options: argparse.Namespace) -> Record:
    """Starts the record of a run, with the device's name and the contenders that can be imported."""

    def look(name: str) -> str:
        if name in OPTIONAL:
            return importlib.import_module(OPTIONAL[name]).__name__
        return torch.cuda.get_device_name() if options.device == "cuda" else "CPU"

    questions = ["device", *(name for name in options.rivals if name in OPTIONAL)]
    found = dict(isolated(look, questions, BUILD_LIMIT_S, len(questions)))
    if isinstance(device := found.pop("device"), Failure):
        sys.exit(f"No GPU answers ({device.reason}); `--device cpu --small` tries the benchmark without one")
    skipped = {name: each.reason for name, each in found.items() if isinstance(each, Failure)}
    for name, reason in skipped.items():
        print(f"Skipping {name}: {reason}", flush=True)
    contenders = ["fusion", *(name for name in options.rivals if name not in skipped)]
    device += f" as {DEFAULT.arch}" if DEFAULT.arch else ""
    return {"device": device, "torch": torch.__version__, "command": sys.argv[1:], "contenders": contenders}


def prebuild(cases: Sequence[Case], names: Sequence[str], options: argparse.Namespace) -> dict[Case, Record]:
    """Fills our disk cache and those of rivals, from parallel processes. Returns what we will run for each case."""

    def build(job: tuple[Case, str]) -> Record | Last:
        case, name = job
        plan = _plan(case, options) if name == "fusion" else _call_once(case, name, options)
        if not timing.device_answers(options.device):
            return Last(plan)
        torch.cuda.empty_cache()
        return plan

    jobs = [(case, name) for name in ("deep_gemm", "triton", "fusion") if name in names for case in cases]
    # Neighbours often share a kernel, which only the first to come should compile.
    random.Random(0).shuffle(jobs)
    # Even meta tensors import parts of torch that may ask for a GPU, and this process must not.
    shares = dict(isolated(lambda case: case.footprint() / BUILDING_BYTES, cases, BUILD_LIMIT_S))
    shares = {case: 1.0 if isinstance(share, Failure) else share for case, share in shares.items()}
    built = isolated(build, jobs, BUILD_LIMIT_S, BUILDERS, lambda job: shares[job[0]])
    return {
        case: _no_plan(plan.reason) if isinstance(plan, Failure) else plan
        for (case, name), plan in built
        if name == "fusion"
    }


def _plan(case: Case, options: argparse.Namespace) -> Record:
    try:
        report = case.explain(options.device, options.backend)
    except Exception as error:
        return _no_plan(brief(error))
    fallbacks = [*dict.fromkeys(f"{each.op} in ATen: {each.reason}" for each in report.fallbacks)]
    return {"schedules": [kernel.schedule for kernel in report.kernels], "fallbacks": fallbacks}


def _no_plan(reason: str) -> Record:
    return {"schedules": [], "fallbacks": [f"explain failed: {reason}"]}


def _call_once(case: Case, name: str, options: argparse.Namespace) -> Record:
    try:
        if (run := case.contender(name, options.backend)) is not None:
            run(case.arguments(options.device, filled=False))
    except Exception as error:
        return {"error": brief(error)}  # The race meets it again, and records it.
    return {}


def measure(case: Case, names: Sequence[str], options: argparse.Namespace) -> dict[str, Record] | Last:
    """Checks and times each contender. One whose result is wrong is timed too, but left out of the speed-ups."""
    torch.manual_seed(0)
    arguments = case.arguments(options.device)
    reference, samples, runs = case.reference(arguments), {}, {}
    results: dict[str, Record] = {}
    for name in names:
        try:
            if (run := case.contender(name, options.backend)) is not None:
                samples[name] = case.sample(run([timing.twin(x) for x in arguments]))
                results[name], runs[name] = case.check(samples[name], reference), run
                results[name] |= case.figures(run, arguments)
                if name != "fusion" and "fusion" in runs:
                    results[name] |= case.agreement(samples[name], samples["fusion"])
                if (note := case.note(name)) is not None:
                    results[name]["note"] = note
        except Refused as refusal:
            results[name] = {"refused": str(refusal)}
        except Exception as error:
            results[name] = failed(error)
            if not timing.device_answers(options.device):
                return Last(results)
    del reference, samples

    sets, timers = case.rotated(arguments), {}
    for name, run in runs.items():
        try:
            timers[name] = case.timer(run, sets)
        except Exception as error:
            results[name] |= failed(error)
    if timing.device_answers(options.device):
        timing.settle(timers.values())
        for name, us in timing.race(timers, options.rounds).items():
            results[name] |= {"us": us, "tflops": case.flops / us / 1e6}
    # A graph capture that fails leaves the stream and the random generator in capture mode.
    return results if len(timers) == len(runs) else Last(results)


def failed(error: Exception) -> Record:
    traceback.print_exc(limit=-4)
    return {"error": brief(error)}


def speedups(results: dict[str, Record]) -> dict[str, float]:
    times = {name: result["us"] for name, result in results.items() if "us" in result and "error" not in result}
    ours = times.pop("fusion", None)
    return {name: us / ours for name, us in times.items()} if ours else {}


def row(record: Record, width: int) -> str:
    cells = [record["name"].ljust(width)]
    for name, result in record["results"].items():
        if name in record["speedups"]:
            cells.append(f"{record['speedups'][name]:.3f}x {name}")
        elif "us" in result:
            cells.append("{us:7.1f} us {tflops:4.0f} TF".format(**result) + f" for {name}" * (name != "fusion"))
        for key, text in (("error", f"{name.upper()} FAILED: {{}}"), ("refused", f"{name} {{}}"), ("note", "({})")):
            if key in result:
                cells.append(text.format(result[key]))
    return " ".join(cells) + " | " + "; ".join([*record["schedules"], *record["fallbacks"]])


def summary(records: Sequence[Record], groups: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """A line for each rival in each suite, and in each named group of suites."""
    for title, suites in ({record["suite"]: [record["suite"]] for record in records} | dict(groups)).items():
        cases = [record for record in records if record["suite"] in suites]
        for rival in dict.fromkeys(rival for case in cases for rival in case["speedups"]):
            ratios = [(case["speedups"][rival], case["name"]) for case in cases if rival in case["speedups"]]
            mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
            counted, least = f"{len(ratios)} of {len(cases)} cases", "{:.3f} ({})".format(*min(ratios))
            yield f"{title}: {mean:.3f}x {rival} in geometric mean over {counted}, least {least}"


def race_all(
    cases: Sequence[Case], run: Record, options: argparse.Namespace, groups: Mapping[str, Sequence[str]] | None = None
) -> bool:
    """Runs the cases, and adds their records to `run`. Returns True if fusion ran them all, and was right."""
    start, names, width = time.monotonic(), run["contenders"], max(len(case.name) for case in cases)
    plans, records = prebuild(cases, names, options), run.setdefault("cases", [])
    print(f"Built in {time.monotonic() - start:.0f} s. Each row: our time, our speed-up, our schedule", flush=True)
    for case, found in isolated(lambda case: measure(case, names, options), cases, options.time_limit):
        results = {"fusion": {"error": f"the race ended: {found.reason}"}} if isinstance(found, Failure) else found
        record = {"name": case.name, "suite": case.suite, "results": results, "speedups": speedups(results)}
        records.append(record | plans[case])
        save(run, options.json)
        print(row(records[-1], width), flush=True)
    print("", *summary(records, groups or {}), f"{time.monotonic() - start:.0f} s in all", sep="\n", flush=True)
    return not any("error" in record["results"]["fusion"] for record in records)
