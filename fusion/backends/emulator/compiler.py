"""Compiles kernels, and the runtime that they share, with the host's C++ compiler."""

import functools
import math
import platform
import sys
from pathlib import Path

from fusion.backends import host
from fusion.backends.code import KernelCode
from fusion.backends.cuda.nvrtc import PRELUDE

INCLUDE = Path(__file__).parent / "include"
RUNTIME = Path(__file__).parent / "runtime"

COMMON_FLAGS = ("-fwrapv", "-fno-strict-aliasing")
RUNTIME_FLAGS = ("-O2",)
KERNEL_FLAGS = (
    "-Og",  # Compiles almost as fast as -O0, and runs twice as fast.
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    # The process has the C libraries loaded already, and reading them again is most of the linker's work.
    *(("-nostdlib",) if sys.platform == "linux" else ()),
)

SCALAR_TYPES = {"?": "bool", "i": "i32", "q": "i64", "Q": "u64", "f": "float", "d": "double"}


def compile_library(code: KernelCode) -> bytes:
    """A shared object that runs one thread of the kernel."""
    formats = code.parameters + "s" * code.maps
    arguments = ", ".join(_argument(position, kind) for position, kind in enumerate(formats))
    source = (
        f'#include "entry.h"\n#line 1 "{code.name}.cu"\n{code.source}\nEMULATOR_ENTRY(::{code.name}({arguments}))\n'
    )
    launch = (f"-DLAUNCH_THREADS={math.prod(code.block)}", f"-DLAUNCH_CLUSTER={code.cluster}")
    return host.build_library(f"kernel {code.name}", source, (*COMMON_FLAGS, *KERNEL_FLAGS, *launch), INCLUDE)


def compile_runtime() -> bytes:
    """A shared object that schedules and checks the threads of any kernel."""
    flags = (*COMMON_FLAGS, *RUNTIME_FLAGS, f"-I{RUNTIME}")
    return host.build_library("the emulator's runtime", '#include "launch.cpp"\n', flags, INCLUDE)


def toolchain() -> str:
    """Everything but the kernel that decides a binary."""
    return _describe(host.find_compiler())


@functools.cache
def _describe(compiler: tuple[str, ...]) -> str:
    version = host.run((*compiler, "--version"), "", "report its version").partition("\n")[0]
    digest = host.digest_of(PRELUDE, host.INCLUDE, INCLUDE, RUNTIME)
    flags = " ".join((*compiler[1:], *COMMON_FLAGS, *RUNTIME_FLAGS, *KERNEL_FLAGS))
    return f"{version} {sys.platform} {platform.machine()} {flags} sources {digest}"


def _argument(position: int, kind: str) -> str:
    if kind == "P":
        return f"arguments[{position}]"
    if kind == "s":
        return f"emulator::Opaque{{arguments[{position}]}}"
    if kind not in SCALAR_TYPES:
        raise ValueError(f"parameter {position} has the format {kind!r}, which is not one of P{''.join(SCALAR_TYPES)}")
    return f"emulator::Scalar<{SCALAR_TYPES[kind]}>{{arguments[{position}]}}"
