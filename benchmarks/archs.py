"""The `--arch` option of the benchmarks."""

import argparse
import os

from fusion.backends.cuda import archs
from fusion.scheduler.device import DESCRIBED_GPUS


def add_arch_option(parser: argparse.ArgumentParser) -> None:
    """Parsing the option makes its generation the default of this process, and of every process that it starts."""

    def as_default(arch: str) -> str:
        os.environ[archs.ARCH_VARIABLE] = archs.DEFAULT.arch = arch
        return arch

    explanation = "time the kernels of this generation; default: the GPU's own"
    parser.add_argument("--arch", type=as_default, choices=DESCRIBED_GPUS, default=archs.DEFAULT.arch, help=explanation)
