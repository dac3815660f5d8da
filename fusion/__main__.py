"""`python -m fusion`: reports what this environment has and lacks, and shows or clears the kernel cache."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Callable, Sequence

import torch

from fusion._version import VERSION
from fusion.backends import host
from fusion.backends.cuda import nvrtc
from fusion.backends.cuda.backend import CudaJit
from fusion.backends.nvfuser.program import load_nvfuser
from fusion.backends.registry import BACKENDS
from fusion.runtime import disk


def _compiler() -> str:
    return host.run((*host.find_compiler(), "--version"), "", "tell its version").partition("\n")[0]


def _gpus() -> str:
    if not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU" if torch.version.cuda else "this build of torch has no CUDA")
    devices = (CudaJit.on(torch.device("cuda", index)).device for index in range(torch.cuda.device_count()))
    return ", ".join(f"{device.name} ({device.arch})" for device in devices)


_PARTS: dict[str, Callable[[], str]] = {
    "C++ compiler": _compiler,
    "NVRTC": lambda: "{}.{}".format(*nvrtc.version()),
    "GPU": _gpus,
    "nvFuser": lambda: str(load_nvfuser().version()),
}


def _environment() -> dict[str, str]:
    rows, missing = {"fusion": VERSION, "Python": platform.python_version(), "torch": str(torch.__version__)}, set()
    for part, describe in _PARTS.items():
        try:
            rows[part] = describe()
        except RuntimeError as error:
            rows[part] = f"missing: {error}"
            missing.add(part)
    for name, backend in BACKENDS.items():
        lacking = [part for part in backend.requires if part in missing]
        rows[f"Back end {name}"] = f"needs: {', '.join(lacking)}" if lacking else "ready"
    return rows


def _cache() -> dict[str, str]:
    limit = f"{disk.size_limit() >> 20} MB"
    return {"Cache folder": str(disk.cache_folder()), "Cache holds": _amount(disk.entries()), "Cache limit": limit}


def _amount(entries: Sequence[disk.Entry]) -> str:
    return f"{len(entries)} file{'s' * (len(entries) != 1)}, {sum(each.nbytes for each in entries) / 2**20:.1f} MB"


def _show(rows: dict[str, str]) -> None:
    for name, text in rows.items():
        print(f"{name:<19}{text}")


def _main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m fusion", description="Reports on the environment and the kernel cache.")
    commands = parser.add_subparsers(dest="command")
    cache = commands.add_parser("cache", help="show only the cache")
    cache.add_argument("--clear", action="store_true", help="remove its kernels, plans and graphs first")
    options = parser.parse_args(arguments)
    try:
        if options.command is None:
            _show(_environment())
        elif options.clear:
            _show({"Removed": _amount(disk.clear())})
        _show(_cache())
    except (OSError, RuntimeError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    _main()
