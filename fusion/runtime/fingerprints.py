"""Describes the software and the hardware that stored graphs and plans are valid for. Nothing here runs a compiler."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import sys
from pathlib import Path

import torch

from fusion._version import VERSION

PACKAGE = Path(__file__).parent.parent
_SOURCES = (".py", ".cuh", ".h", ".cpp")
_CPU_INFO = Path("/proc/cpuinfo")


def digest(*parts: str | bytes) -> str:
    """A short name for a sequence of texts."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part if isinstance(part, bytes) else part.encode(errors="surrogatepass")).digest())
    return hashed.hexdigest()[:40]


@functools.cache
def software() -> str:
    """The versions of fusion, torch and Python. An edit to any of fusion's source files changes it."""
    paths = sorted(path for path in PACKAGE.rglob("*") if path.suffix in _SOURCES)
    sources = digest(*(part for path in paths for part in (path.relative_to(PACKAGE).as_posix(), path.read_bytes())))
    torch_version = f"{torch.__version__} ({torch.version.git_version[:12]})"
    return f"fusion {VERSION} ({sources[:12]}), torch {torch_version}, {sys.implementation.cache_tag}"


def environment() -> str:
    """The software, and the settings of the host that decide which kernels are built, and how."""
    return f"{software()}, CXX={os.environ.get('CXX', '')}, {os.cpu_count()} cores"


@functools.cache
def hardware(device: torch.device) -> str:
    """What two devices must have in common for a plan and its binaries to run on both."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name} sm_{gpu.major}{gpu.minor} with {gpu.multi_processor_count} SMs"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{device.type} {sys.platform} {platform.machine()} {platform.libc_ver()} {capability} {_cpu_features()}"


def _cpu_features() -> str:
    """The instruction set extensions, any of which a kernel that is built for the native CPU may use."""
    if not _CPU_INFO.exists():
        return f"{platform.processor()} of {platform.node()}"
    with _CPU_INFO.open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features", "isa"))), platform.node())
