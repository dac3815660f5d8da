"""The host's C++ compiler, which builds the kernels of the `cpu` back end and of the emulator."""

from __future__ import annotations

import ctypes
import gc
import hashlib
import itertools
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fusion.backends.code import CompileError
from fusion.backends.cuda.nvrtc import PRELUDE

__all__ = ["INCLUDE", "PRELUDE", "build_library", "digest_of", "find_compiler", "load_library", "run"]

INCLUDE = Path(__file__).parent / "include"
FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden")
LOADS_BETWEEN_SEARCHES = 1024
_loads = itertools.count(1)


def find_compiler() -> tuple[str, ...]:
    """The command that `CXX` names, or else the first C++ compiler on the path."""
    if os.name != "posix":
        raise CompileError("CPU kernels need a POSIX system, such as Linux.")
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]) is None:
            raise CompileError(f"CXX names {chosen[0]}, which was not found. Install it, or unset CXX.")
        return tuple(chosen)
    for name in ("g++", "clang++", "c++"):
        if shutil.which(name) is not None:
            return (name,)
    raise CompileError("No C++ compiler was found. Install g++ 11 or clang++ 9 or later, or name one in CXX.")


def build_library(subject: str, source: str, flags: Sequence[str], hardware: Path) -> bytes:
    """Compiles a shared object. `hardware` is the folder whose hardware.cuh takes the place of the prelude's."""
    with _temporary_library(f"compile {subject}") as library:
        paths = (f"-I{hardware}", f"-I{INCLUDE}", f"-I{PRELUDE}", "-o", str(library))
        run((*find_compiler(), *FLAGS, *flags, *paths, "-x", "c++", "-"), source, f"compile {subject}")
        return library.read_bytes()


def load_library(binary: bytes) -> ctypes.CDLL:
    """Loads a shared object, which is unloaded once nothing refers to it or its functions.

    A process can map only a limited number of libraries. Only a full garbage collection finds the unused ones, and a
    process with many objects may go hours without one, so this forces one now and then.
    """
    if next(_loads) % LOADS_BETWEEN_SEARCHES == 0:
        gc.collect()
    with _temporary_library("load a kernel") as path:
        path.write_bytes(binary)
        library = ctypes.CDLL(str(path))
    weakref.finalize(library, ctypes.CDLL(None).dlclose, ctypes.c_void_p(library._handle)).atexit = False
    return library


@contextmanager
def _temporary_library(purpose: str) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="fusion-") as folder:
            yield Path(folder) / "library.so"
    except OSError as error:
        advice = "That takes a temporary folder with room, in which programs may run. TMPDIR names another."
        raise CompileError(f"fusion could not {purpose} ({error}). {advice}") from error


def run(command: Sequence[str], source: str, purpose: str) -> str:
    """Runs a compiler with `source` as its input, and gives its output. `purpose` completes the error message."""
    try:
        done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise CompileError(f"{command[0]} could not be started to {purpose}: {error.strerror}") from error
    if done.returncode != 0:
        ending = f" ({signal.strsignal(-done.returncode)})" if done.returncode < 0 else ""
        raise CompileError(f"{command[0]} could not {purpose}{ending}:\n{done.stderr}")
    return done.stdout


def digest_of(*folders: Path) -> str:
    files = [path.read_bytes() for folder in folders for path in sorted(folder.glob("*.*"))]
    return hashlib.sha256(b"\0".join(files)).hexdigest()[:16]
