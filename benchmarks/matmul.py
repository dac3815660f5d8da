"""Times plain GEMMs beside cuBLAS, and GEMMs with an epilogue beside Inductor."""

import argparse
import random
import sys

from benchmarks import races
from benchmarks.matmul_cases import SUITES, all_cases

RIVALS = ("cublas", "inductor", "eager", "deep_gemm")


def parse_arguments() -> argparse.Namespace:
    parser = races.argument_parser("matmul", __doc__, SUITES)
    add = parser.add_argument
    add("--rivals", nargs="*", choices=RIVALS, default=RIVALS[:2], help="default: cublas inductor")
    add("--seed", type=int, default=random.randrange(1_000_000), help="of the random suite; default: a new one")
    add("--count", type=int, default=12, help="cases in the random suite (default: 12)")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    cases = races.selected(all_cases(options.seed, options.count), options)
    run = races.machine(options) | {"seed": options.seed}
    print(f"{run['device']}, torch {run['torch']}, sizes as MxNxK, random ones from seed {options.seed}", flush=True)
    return int(not races.race_all(cases, run, options))


if __name__ == "__main__":
    sys.exit(main())
