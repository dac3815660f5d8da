"""Times plain GEMMs beside cuBLAS, and GEMMs with an epilogue beside Inductor.

The rival `triton` is a plain GEMM without wgmma, which so uses the instructions of the generations other than Hopper.
"""

import argparse
import random
import sys

from benchmarks import races
from benchmarks.matmul_cases import SUITES, all_cases

RIVALS = ("cublas", "inductor", "eager", "deep_gemm", "triton")


def parse_arguments() -> argparse.Namespace:
    parser = races.argument_parser("matmul", __doc__, SUITES)
    add = parser.add_argument
    add("--rivals", nargs="*", choices=RIVALS, help="default: cublas inductor, and with --arch also triton")
    add("--seed", type=int, default=random.randrange(1_000_000), help="of the random suite; default: a new one")
    add("--count", type=int, default=12, help="cases in the random suite (default: 12)")
    options = parser.parse_args()
    if options.rivals is None:
        options.rivals = [*RIVALS[:2], *["triton"] * (options.arch not in (None, "sm_90"))]
    return options


def main() -> int:
    options = parse_arguments()
    cases = races.selected(all_cases(options.seed, options.count), options)
    run = races.machine(options) | {"seed": options.seed}
    print(f"{run['device']}, torch {run['torch']}, sizes as MxNxK, random ones from seed {options.seed}", flush=True)
    return int(not races.race_all(cases, run, options))


if __name__ == "__main__":
    sys.exit(main())
