"""Compiles CUDA source with NVRTC, which needs neither a driver nor a GPU."""

import functools
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusion.backends.code import CompileError

PRELUDE = Path(__file__).parent / "prelude"
OPTIONS = ("--std=c++17", "--minimal", "--fmad=false")
"""Kernels spell out each FMA. Left to itself, NVRTC would contract one copy of an expression and not another."""


@dataclass(frozen=True)
class ResourceUsage:
    """What one thread of a kernel needs, as ptxas reports it."""

    registers: int
    spill_bytes: int
    stack_bytes: int
    serializes_wgmma: bool
    """True if ptxas made each `wgmma` wait for the one before, which loses their overlap."""


def compile_image(source: str, arch: str) -> bytes:
    """What the driver loads on a GPU of this architecture.

    That is machine code, unless the GPU is newer than NVRTC. Then it is PTX for the nearest architecture that NVRTC
    knows, which the driver compiles further.
    """
    nearest = nearest_arch(arch)
    return compile_cubin(source, arch) if nearest == arch else compile_ptx(source, nearest).encode() + b"\0"


def nearest_arch(arch: str) -> str:
    """`arch` if NVRTC knows it, or else the newest one before it that NVRTC knows."""
    wanted = int(arch.removeprefix("sm_").removesuffix("a"))
    nearest = max((known for known in _known_archs() if known <= wanted), default=wanted)
    return arch if nearest == wanted else f"sm_{nearest}"


def compile_cubin(source: str, arch: str) -> bytes:
    """Machine code for `arch`, which is a name such as "sm_90"."""
    with _compiled(source, arch) as program:
        return _read(program, "CUBIN")


def compile_ptx(source: str, arch: str) -> str:
    with _compiled(source, arch.replace("sm_", "compute_")) as program:
        return _read_text(program, "PTX")


def resource_usage(source: str, arch: str) -> ResourceUsage:
    # Where there is a driver, NVRTC may answer from its cache, and then ptxas reports nothing.
    uncached = ("--no-cache",) if version() >= (12, 9) else ()
    with _compiled(source, arch, "--ptxas-options=-v", *uncached) as program:
        log = _read_text(program, "ProgramLog")

    def largest(pattern: str) -> int:
        counts = re.findall(pattern, log)
        if not counts:
            raise CompileError(f"ptxas reported on no kernel:\n{log}")
        return max(map(int, counts))

    return ResourceUsage(
        registers=largest(r"Used (\d+) registers"),
        spill_bytes=largest(r"(\d+) bytes spill stores"),
        stack_bytes=largest(r"(\d+) bytes stack frame"),
        serializes_wgmma="instructions are serialized" in log,
    )


@functools.cache
def toolchain() -> str:
    """Everything but the source and the target that decides a binary."""
    major, minor = version()
    digest = hashlib.sha256(repr(_headers()).encode()).hexdigest()[:16]
    return f"nvrtc {major}.{minor} {' '.join(OPTIONS)} prelude {digest}"


def prelude_text() -> str:
    return "\n".join(f"// {name.decode()}\n{text.decode()}" for name, text in _headers().items())


@contextmanager
def _compiled(source: str, arch: str, *extra_options: str) -> Iterator[Any]:
    nvrtc, headers = _nvrtc(), _headers()
    options = [option.encode() for option in (f"--gpu-architecture={arch}", *OPTIONS, *extra_options)]
    (program,) = _call("CreateProgram", source.encode(), b"kernel.cu", len(headers), [*headers.values()], [*headers])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _read_text(program, "ProgramLog")
            raise CompileError(f"NVRTC could not compile the kernel for {arch} ({status.name}):\n{log}")
        yield program
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, output: str) -> bytes:
    (size,) = _call(f"Get{output}Size", program)
    buffer = bytearray(size)
    _call(f"Get{output}", program, buffer)
    return bytes(buffer)


def _read_text(program: Any, output: str) -> str:
    return _read(program, output).rstrip(b"\0").decode(errors="replace")


def _call(function: str, *arguments: Any) -> list[Any]:
    nvrtc = _nvrtc()
    status, *results = getattr(nvrtc, f"nvrtc{function}")(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"nvrtc{function} failed with {status.name}")
    return list(results)


def version() -> tuple[int, int]:
    major, minor = _call("Version")
    return major, minor


@functools.cache
def _known_archs() -> tuple[int, ...]:
    (archs,) = _call("GetSupportedArchs")
    return tuple(archs)


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(PRELUDE.glob("*.cuh"))}


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The first call loads the library.
    except (ImportError, OSError, RuntimeError) as error:
        raise CompileError(
            f"NVRTC could not be loaded. Install a CUDA build of torch, or the extra fusion-jit[nvrtc]. ({error})"
        ) from error
    return nvrtc
