"""Compiles kernels for this machine's vector unit."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import platform
import sys
from pathlib import Path

from fusion.backends.code import KernelCode
from fusion.backends.host import INCLUDE as SHARED_INCLUDE
from fusion.backends.host import PRELUDE, build_library, digest_of, find_compiler, run

INCLUDE = Path(__file__).parent / "include"

FLAGS = (
    "-O3",
    "-fopenmp-simd",
    "-ffp-contract=off",  # Kernels spell out each FMA, so that all copies of an expression have the same bits.
    # Neither changes a result. They let both sides of a `?:` be computed.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-Wno-unknown-pragmas",
)
_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")


def compile_library(code: KernelCode) -> bytes:
    return build_library(f"kernel {code.name}", code.source, _flags(find_compiler()), INCLUDE)


def toolchain() -> str:
    """Everything but the kernel that decides a binary."""
    return _describe(find_compiler())


@functools.cache
def _describe(compiler: tuple[str, ...]) -> str:
    """Identifies the toolchain. The predefined macros name the compiler's version and the CPU features it uses."""
    sources = digest_of(PRELUDE, SHARED_INCLUDE, INCLUDE)
    features = hashlib.sha256(_macros(compiler).encode()).hexdigest()[:16]
    return f"{' '.join((*compiler, *_flags(compiler)))} {sys.platform} target {features} sources {sources}"


@functools.cache
def _macros(compiler: tuple[str, ...]) -> str:
    listed = run((*compiler, *_target(compiler), "-dM", "-E", "-x", "c++", "-"), "", "describe this CPU")
    return "\n".join(sorted(listed.splitlines()))


def _target(compiler: tuple[str, ...]) -> tuple[str, ...]:
    """The flags that compile for this machine's CPU, unless `CXX` names an architecture itself."""
    if any(word.startswith(("-march", "-mcpu")) for word in compiler):
        return ()
    return ("-march=native",) if _ON_X86 else ("-mcpu=native",)


@functools.cache
def _flags(compiler: tuple[str, ...]) -> tuple[str, ...]:
    macros, flags = _macros(compiler), [*FLAGS, *_target(compiler)]
    is_clang = "__clang__" in macros
    flags += ["-Wno-pass-failed"] if is_clang else ["--param=max-completely-peeled-insns=400"]
    flags += ["-mprefer-vector-width=512"] * ("__AVX512F__" in macros)
    if not is_clang:  # Clang can call only the library's own forms, which round differently.
        flags.append(f"-DVECTOR_MATH={load_vector_math()}")
    return (*flags, *["-nostdlib"] * (sys.platform == "linux"))


@functools.cache
def load_vector_math() -> int:
    """Loads glibc's libmvec for kernels to call. Gives 0 without it, 1 if it has only a few functions, else 2."""
    try:
        library = ctypes.CDLL("libmvec.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return 0
    return sum(hasattr(library, f"_ZGVbN4v_{name}") for name in ("expf", "tanhf"))
