"""Times single memory-bound ops under `torch.compile` beside Inductor, and checks them against eager."""

import argparse
import contextlib
import math
import os
import sys

from benchmarks import races, resident
from benchmarks.memory_bound import save
from benchmarks.op_cases import CASES, SUITES
from benchmarks.results import Record

RIVALS = ("inductor", "eager")


def parse_arguments() -> argparse.Namespace:
    parser = races.argument_parser("ops", __doc__, SUITES)
    add = parser.add_argument
    add("--rivals", nargs="*", choices=RIVALS, default=RIVALS[:1], help="default: inductor")
    add("--workers", type=int, default=races.BUILDERS, help="processes that compile (default: one a core, up to 16)")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="skip the cases that would not end by then")
    parser.set_defaults(rounds=7)
    return parser.parse_args()


def row(record: Record, width: int) -> str:
    cells = [record["name"].ljust(width)]
    for name, result in record["results"].items():
        if "us" in result:
            cells.append(f"{name} {result['us']:7.1f}")
        if name in record["speedups"]:
            cells.append(f"({record['speedups'][name]:.2f}x)")
        if "error" in result:
            cells.append(f"{name.upper()} FAILED: {result['error']};")
    return " ".join(cells)


def main() -> int:
    options = parse_arguments()
    # The workers already fill the cores, so Inductor needs no pool of its own in each.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    cases, run = races.selected(CASES, options), races.machine(options) | {"cases": []}
    print(f"{run['device']}, torch {run['torch']}", flush=True)
    with contextlib.closing(resident.Workers(run["contenders"], options)) as workers:
        workers.build(cases, {})
        print(f"Built in {workers.seconds:.0f} s. Times are in us, and bwd includes the forward pass.", flush=True)
        for case, results in workers.race(cases):
            record = {"name": case.name, "suite": case.suite, "results": results, "speedups": races.speedups(results)}
            run["cases"].append(record)
            save(run, options.json)
            print(row(record, max(len(case.name) for case in cases)), flush=True)
        print("", *races.summary(run["cases"], {"all": SUITES}), f"{workers.seconds:.0f} s in all", sep="\n")
    return int(any("error" in each["results"]["fusion"] for each in run["cases"]))


if __name__ == "__main__":
    sys.exit(main())
