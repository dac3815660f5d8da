"""Times attention under `torch.compile` beside FlashAttention-4, torch's SDPA and Inductor's FlexAttention."""

import argparse
import contextlib
import functools
import math
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from unittest import mock

import torch

import fusion
from benchmarks import accuracy, races, resident, timing
from benchmarks.attention_cases import (
    OURS,
    RIVALS,
    SUITES,
    Attention,
    Decoding,
    Variant,
    all_cases,
    compiled,
    sdpa,
    steering_of,
)
from benchmarks.contenders import contenders
from benchmarks.isolation import Failure
from benchmarks.memory_bound import save
from benchmarks.results import Record

# The suites, our contender, its rival, and the speed-ups that the geometric mean and the worst case should reach.
GOALS = (
    (("plain", "random"), "fusion", "fa4", 0.95, None),
    (("plain", "random"), "fusion", "fa2", 0.95, None),
    (("plain", "random"), "fusion", "torch", None, None),
    (("plain", "random"), "auto", "torch", None, 0.97),
    (("masks",), "fusion", "fa4", 0.85, None),
    (("masks",), "fusion", "torch", None, None),
    (("variants",), "fusion", "inductor", 1.25, 1.0),
    (("variants",), "written", "inductor", 1.25, 1.0),
    (("dropout",), "fusion", "torch", 1.0, None),
)
CEILING_SHARE_GOAL = 0.8
ERROR_RATIO_GOAL = 1.2
WARM_UP = Variant("cold", "alibi", 1, 256, 2, 1, 64)
"""A case unlike those that are timed cold. Compiling it pays for a contender's start-up."""


def parse_arguments() -> argparse.Namespace:
    parser = races.argument_parser("attention", __doc__, SUITES)
    add = parser.add_argument
    add("--rivals", nargs="*", choices=RIVALS, help="default: fa4 torch inductor, or with --arch fa2 inductor")
    add("--ours", nargs="*", choices=OURS, default=OURS, help="default: all")
    add("--seed", type=int, default=random.randrange(1_000_000), help="of the random suite; default: a new one")
    add("--count", type=int, default=3, help="shapes in the random suite (default: 3)")
    add("--workers", type=int, default=races.BUILDERS, help="processes that compile (default: one a core, up to 16)")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="skip the cases that would not end by then")
    parser.set_defaults(rounds=7, time_limit=90)
    options = parser.parse_args()
    if options.rivals is None:
        options.rivals = RIVALS[:3] if options.arch in (None, "sm_90") else ("fa2", "inductor")
    return options


def cold_seconds(case: Attention, name: str, options: argparse.Namespace) -> float:
    """The time of a first call with empty caches, in a process that has already started its compiler."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root,
        mock.patch.dict(os.environ, CUDA_CACHE_DISABLE="1"),
        contenders()[name].fresh_caches(root),
    ):
        for each in (WARM_UP, case):
            run, arguments = each.contender(name, options.backend), each.arguments(options.device)
            steering_of(each, arguments[0].device)
            timing.synchronize(options.device)
            start = time.perf_counter()
            run(arguments)
            timing.synchronize(options.device)
        seconds = time.perf_counter() - start
        torch.compiler.reset()
        return seconds


def compiles_for_a_new_length(options: argparse.Namespace) -> int:
    """The number of kernels that a second, nearby length compiles, forward and backward, with dynamic shapes."""
    function, counts = compiled(sdpa, "fusion", options.backend, dynamic=True), []
    with tempfile.TemporaryDirectory() as root, contenders()["fusion"].fresh_caches(root):
        for length in (140, 150) if options.small else (3200, 3300):
            q, k, v, dy = Attention("cold", "causal", 2, length, 4, 1, 64, backward=True).arguments(options.device)
            function(q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), True).backward(dy)
            counts.append(fusion.stats().compiled)
    torch.compiler.reset()
    return counts[1] - counts[0]


def build_order(cases: Sequence[Attention]) -> list[Attention]:
    """Slow builds come first. A case that can reuse another's kernels comes after all that cannot."""
    seen: Counter[object] = Counter()
    ranks = {}
    for case in cases:
        kernels = (case.suite == "variants" and case.kind, "padding" in case.kind, case.causal, case.group, case.dim)
        ranks[case] = (seen[kernels, case.backward], not case.backward, case.suite != "variants")
        seen[kernels, case.backward] += 1
    return sorted(cases, key=ranks.__getitem__)


def record_of(case: Attention, results: dict[str, Record], ceiling: float | None) -> Record:
    """Compares our contenders with the rivals. One whose result is wrong is left out."""
    right = {name: result for name, result in results.items() if "us" in result and "error" not in result}
    fused = right.get("torch") or right.get("fa2") or right.get("inductor") or {}
    for ours in (right[name] for name in OURS if name in right):
        ours["speedups"] = {name: right[name]["us"] / ours["us"] for name in RIVALS if name in right}
        if "rms_errors" in fused:
            ours["error_ratio"] = accuracy.error_ratio(ours["rms_errors"], fused["rms_errors"])
        if isinstance(case, Decoding) and ceiling:
            ours["share"] = case.live_bytes / ceiling / ours["us"]
    has_goal = not isinstance(case, Decoding) or case.batch >= 16 or min(case.lengths) >= 8192
    return {"name": case.name, "suite": case.suite, "backward": case.backward, "has_goal": has_goal, "results": results}


def row(record: Record, width: int) -> str:
    cells, ours = [record["name"].ljust(width)], record["results"].get("fusion", {})
    for name, result in record["results"].items():
        if "us" in result:
            cells.append(f"{name} {result['us']:.{1 if result['us'] < 100 else 0}f}")
        if name == "fusion" and "us" in result:
            cells.append(f"({result['share']:.0%})" if "share" in result else f"({result['tflops']:.0f} TF)")
        if name in ours.get("speedups", {}):
            cells.append(f"({ours['speedups'][name]:.2f}x)")
        if "error" in result:
            cells.append(f"{name.upper()} FAILED: {result['error'][:90]};")
    cells += [
        text.format(ours[key])
        for key, text in (("error_ratio", "err {:.2f}"), ("extra_mb", "{:.0f} MB"))
        if key in ours
    ]
    return " ".join(cells)


def _goal(value: float, goal: float | None, at_most: bool = False) -> str:
    if goal is None:
        return f"{value:.3f}"
    return f"{value:.3f} [{'meets' if (value <= goal if at_most else value >= goal) else 'MISSES'} {goal:g}]"


def _spread(values: dict[str, float], total: int, mean_goal: float | None, least_goal: float | None) -> str:
    mean, worst = statistics.geometric_mean(values.values()), min(values, key=values.__getitem__)
    return f"{_goal(mean, mean_goal)} over {len(values)} of {total}, least {_goal(values[worst], least_goal)} ({worst})"


def summary(run: Record) -> Iterator[str]:
    def figures(records: Sequence[Record], name: str, key: str) -> Record:
        return {each["name"]: each["results"][name][key] for each in records if key in each["results"].get(name, {})}

    for suites, ours, rival, *goals in GOALS:
        for backward in (False, True):
            records = [each for each in run["cases"] if each["suite"] in suites and each["backward"] == backward]
            if ratios := {name: x[rival] for name, x in figures(records, ours, "speedups").items() if rival in x}:
                title = f"{suites[0]} {'bwd' if backward else 'fwd'}, {ours} on {rival}"
                yield f"{title}: {_spread(ratios, len(records), *goals)}"
    records = [each for each in run["cases"] if each["suite"] == "decoding" and each["has_goal"]]
    if shares := figures(records, "fusion", "share"):
        title = f"decoding at batch 16 or 8k keys and more, share of {run['ceiling_bytes_per_us'] / 1e6:.2f} TB/s"
        yield f"{title}: {_spread(shares, len(records), CEILING_SHARE_GOAL, None)}"
    for name in OURS:
        if ratios := figures(run["cases"], name, "error_ratio"):
            worst = max(ratios, key=ratios.__getitem__)
            yield f"error of {name} over torch's: most {_goal(ratios[worst], ERROR_RATIO_GOAL, True)} ({worst})"
    for record in (each for each in run["cases"] if each["suite"] == "long"):
        if extras := [f"{name} {x['extra_mb']:.0f}" for name, x in record["results"].items() if "extra_mb" in x]:
            yield f"extra MB of {record['name']}: {', '.join(extras)}"
    for case, each in run["cold"].items():
        cells = [
            f"{name} {value:.3g}" if not isinstance(value, str) else f"{name} FAILED: {value}"
            for name, value in each.items()
        ]
        if all(isinstance(each.get(name), float) for name in ("fusion", "inductor")):
            cells.append(f"ratio {_goal(each['fusion'] / each['inductor'], 1.0, True)}")
        yield f"{case}: {', '.join(cells)}"
    if failed := Counter(
        name for each in run["cases"] for name, result in each["results"].items() if "error" in result
    ):
        yield "failed cases: " + ", ".join(f"{name} {count}" for name, count in failed.items())


def main() -> int:
    options = parse_arguments()
    # FlashAttention-4 then keeps its kernels on disk, where all workers find them.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    start, chosen = time.monotonic(), races.selected(all_cases(options.seed, options.count), options)
    if options.device == "cpu":  # torch refuses FlexAttention's backward pass on a CPU.
        chosen = list(dict.fromkeys(replace(x, backward=False) if isinstance(x, Variant) else x for x in chosen))
    run = races.machine(options) | {"seed": options.seed, "cases": [], "cold": {}}
    names = run["contenders"] = [*options.ours, *run["contenders"][1:]]
    print(f"{run['device']}, torch {run['torch']}, random shapes from seed {options.seed}", flush=True)

    cases, errands = [case for case in chosen if case.suite != "cold"], {}
    for case in (case for case in chosen if case.suite == "cold"):
        for name in (name for name in names if name in ("fusion", "inductor")):
            errands[f"cold seconds of {case.name}", name] = functools.partial(cold_seconds, case, name, options)
    if errands and "fusion" in names:
        errands["kernels compiled for a new length", "fusion"] = functools.partial(compiles_for_a_new_length, options)

    with contextlib.closing(resident.Workers(names, options)) as workers:
        answers = workers.build(build_order(cases), errands)
        for title, name in errands:
            answer = answers.get((title, name), Failure("the time budget ran out"))
            run["cold"].setdefault(title, {})[name] = answer.reason if isinstance(answer, Failure) else answer
        print(f"Built in {time.monotonic() - start:.0f} s. Sizes are batch x length x heads/key heads x dim.")
        print(
            "Times are in us, and bwd includes the forward pass. After a rival's time is fusion's speed-up.", flush=True
        )
        ceiling = None
        if any(case.suite == "decoding" for case in cases):
            found = workers.alone(functools.partial(timing.ceiling_bytes_per_us, options.device))
            ceiling = run["ceiling_bytes_per_us"] = None if isinstance(found, Failure) else found
        for case, results in workers.race(cases):
            run["cases"].append(record_of(case, results, ceiling))
            save(run, options.json)
            print(row(run["cases"][-1], max(len(case.name) for case in cases)), flush=True)
        save(run, options.json)
        print("", *summary(run), f"{time.monotonic() - start:.0f} s in all", sep="\n", flush=True)
    is_wrong = any("error" in each["results"].get(name, {}) for each in run["cases"] for name in OURS)
    return int(is_wrong or any(isinstance(each.get("fusion"), str) for each in run["cold"].values()))


if __name__ == "__main__":
    sys.exit(main())
