"""Times the candidates of random GEMMs, and refits the cost model's constants to those times."""

import argparse
import random
import sys
from pathlib import Path

from benchmarks import races
from benchmarks.archs import add_arch_option
from benchmarks.costs.fit import fit
from benchmarks.costs.measure import measure
from benchmarks.costs.problems import FAMILIES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    add_arch_option(measuring := commands.add_parser("measure", help="time candidates on a GPU"))
    add = measuring.add_argument
    add("--json", type=Path, required=True, metavar="PATH", help="write the times here after every problem")
    add("--budget", type=float, default=220, metavar="SECONDS", help="start nothing after this time (default: 220)")
    add("--seed", type=int, default=random.randrange(1_000_000), help="of the problems; default: a new one")
    add("--family", nargs="+", choices=FAMILIES, default=[*FAMILIES], help="default: all")
    add("--count", type=int, default=1000, help="the most problems (default: 1000)")
    add("--best", type=int, default=4, help="time this many of the model's first choices (default: 4)")
    add("--others", type=int, default=6, help="and this many candidates of other kinds (default: 6)")
    add("--rounds", type=int, default=5, help="shuffled rounds for each problem (default: 5)")
    add("--workers", type=int, default=races.BUILDERS, help="processes that compile (default: up to 16)")
    add("--time-limit", type=int, default=30, metavar="SECONDS", help="give up a turn on the device (default: 30)")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--backend", choices=("cuda", "emulator"), help="default: cuda on a GPU, and the emulator on a CPU")
    add("--small", action="store_true", help="shrink every problem, to try the benchmark itself")

    add = commands.add_parser("fit", help="refit the constants, with no GPU").add_argument
    add("runs", type=Path, nargs="+", metavar="JSON", help="what `measure` wrote")
    add("--worst", type=int, default=4, help="the number of worst cases to show (default: 4)")

    options = parser.parse_args()
    if options.command == "measure":
        options.backend = options.backend or {"cuda": "cuda", "cpu": "emulator"}[options.device]
    return options


def main() -> int:
    options = parse_arguments()
    if options.command == "measure":
        return int(not measure(options))
    fit(options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
