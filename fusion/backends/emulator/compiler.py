"""Compiles kernels, and the runtime that they share, with the host's C++ compiler."""

import functools
import hashlib
import math
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fusion.backends.code import CompileError, KernelCode
from fusion.backends.cuda.nvrtc import PRELUDE

INCLUDE = Path(__file__).parent / "include"
RUNTIME = Path(__file__).parent / "runtime"

COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fwrapv", "-fno-strict-aliasing")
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
    arguments = ", ".join(_argument(position, kind) for position, kind in enumerate(code.parameters))
    source = (
        f'#include "entry.h"\n#line 1 "{code.name}.cu"\n{code.source}\nEMULATOR_ENTRY(::{code.name}({arguments}))\n'
    )
    launch = (f"-DLAUNCH_THREADS={math.prod(code.block)}", f"-DLAUNCH_CLUSTER={code.cluster}")
    return _compile(f"kernel {code.name}", source, (*KERNEL_FLAGS, *launch))


def compile_runtime() -> bytes:
    """A shared object that schedules and checks the threads of any kernel."""
    return _compile("the emulator's runtime", '#include "launch.cpp"\n', (*RUNTIME_FLAGS, f"-I{RUNTIME}"))


def toolchain() -> str:
    """Everything but the kernel that decides a binary."""
    return _describe(_find_compiler())


@functools.cache
def _describe(compiler: tuple[str, ...]) -> str:
    version = _run((*compiler, "--version"), "", "report its version").partition("\n")[0]
    files = [path.read_bytes() for folder in (PRELUDE, INCLUDE, RUNTIME) for path in sorted(folder.glob("*.*"))]
    digest = hashlib.sha256(b"\0".join(files)).hexdigest()[:16]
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


def _compile(subject: str, source: str, flags: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="fusion-") as folder:
        library = Path(folder) / "library.so"
        # Our hardware.cuh must be found before the prelude's.
        paths = (f"-I{INCLUDE}", f"-I{PRELUDE}", "-o", str(library))
        _run((*_find_compiler(), *COMMON_FLAGS, *flags, *paths, "-x", "c++", "-"), source, f"compile {subject}")
        return library.read_bytes()


def _run(command: Sequence[str], source: str, purpose: str) -> str:
    result = subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if result.returncode != 0:
        raise CompileError(f"{command[0]} could not {purpose}:\n{result.stderr}")
    return result.stdout


def _find_compiler() -> tuple[str, ...]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]) is None:
            raise CompileError(f"CXX names {chosen[0]}, which was not found. Install it, or unset CXX.")
        return tuple(chosen)
    for name in ("g++", "clang++", "c++"):
        if shutil.which(name) is not None:
            return (name,)
    raise CompileError("The emulator needs a C++ compiler. Install g++ 11 or clang++ 9 or later, or name one in CXX.")
