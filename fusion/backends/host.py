"""The host's C++ compiler, which builds the kernels of the `cpu` back end and of the emulator."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fusion.backends.code import CompileError
from fusion.backends.cuda.nvrtc import PRELUDE

__all__ = ["INCLUDE", "PRELUDE", "build_library", "digest_of", "find_compiler", "load_library", "run"]

INCLUDE = Path(__file__).parent / "include"
FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden")


def find_compiler() -> tuple[str, ...]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]) is None:
            raise CompileError(f"CXX names {chosen[0]}, which was not found. Install it, or unset CXX.")
        return tuple(chosen)
    for name in ("g++", "clang++", "c++"):
        if shutil.which(name) is not None:
            return (name,)
    raise CompileError("No C++ compiler was found. Install g++ 11 or clang++ 9 or later, or name one in CXX.")


def build_library(subject: str, source: str, flags: Sequence[str], hardware: Path) -> bytes:
    """`hardware` is the folder whose hardware.cuh takes the place of the prelude's."""
    with tempfile.TemporaryDirectory(prefix="fusion-") as folder:
        library = Path(folder) / "library.so"
        paths = (f"-I{hardware}", f"-I{INCLUDE}", f"-I{PRELUDE}", "-o", str(library))
        run((*find_compiler(), *FLAGS, *flags, *paths, "-x", "c++", "-"), source, f"compile {subject}")
        return library.read_bytes()


def load_library(binary: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="fusion-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)


def run(command: Sequence[str], source: str, purpose: str) -> str:
    result = subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if result.returncode != 0:
        raise CompileError(f"{command[0]} could not {purpose}:\n{result.stderr}")
    return result.stdout


def digest_of(*folders: Path) -> str:
    files = [path.read_bytes() for folder in folders for path in sorted(folder.glob("*.*"))]
    return hashlib.sha256(b"\0".join(files)).hexdigest()[:16]
