"""`python -m fusion`: reports on this environment and on what runs where, and shows or clears the kernel cache."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Callable, Sequence

import torch

from fusion._version import VERSION
from fusion.backends import host
from fusion.backends.cuda import nvrtc
from fusion.backends.cuda.archs import checked_arch, described_gpu
from fusion.backends.cuda.backend import CudaJit, gpu_of, why_unsupported
from fusion.backends.cuda.target import gpu_target
from fusion.backends.nvfuser.program import load_nvfuser
from fusion.backends.registry import BACKENDS
from fusion.runtime import disk
from fusion.scheduler.device import DESCRIBED_GPUS, Device
from fusion.scheduler.gemv.problem import MOST_ROWS
from fusion.scheduler.partition.dispatch import Dispatcher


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


def _targeted_gpus(arch: str | None) -> list[Device]:
    """Each kind of installed GPU that gets kernels. If there is none, `arch` stands for a described one."""
    installed = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    usable = (index for index in installed if why_unsupported(index) is None)
    found = [gpu_of(torch.device("cuda", index), arch) for index in usable]
    return list(dict.fromkeys(found)) or [described_gpu(arch)] * (arch is not None)


def _what_runs_where(gpu: Device) -> dict[str, str]:
    """What `matmul="auto"` does with each kind of work."""
    target = gpu_target(gpu)
    assert target.atoms is not None
    is_cautious, has_fp8_mma = Dispatcher(target).is_cautious, target.atoms.has_fp8_mma

    def against(library: str) -> str:
        if is_cautious:
            return f'{library}, unless tuning times ours to be faster, or matmul="fusion"'
        return f"ours or {library}, whichever should be faster"

    room = f"{gpu.shared_bytes >> 10} KB of shared memory a block"
    fp8 = "ours" if has_fp8_mma else "ours, converted to FP16 in registers"
    return {
        "Kernels for": f"{gpu.arch}, on {gpu.name.removesuffix(f' as {gpu.arch}')}, {gpu.sm_count} SMs, {room}",
        "Tensor cores": "wgmma and TMA" if target.atoms.has_tma else "mma.sync and cp.async, not timed on this GPU",
        "Memory-bound ops": "ours",
        "Dense matmuls": against("cuBLAS"),
        "Few-row matmuls": f"ours, up to {MOST_ROWS} rows that fit in shared memory",
        "Quantised weights": "ours",
        "Grouped matmuls": "ours",
        "FP8 matmuls": fp8 + ", but cuBLASLt with one scale for each operand" * (is_cautious and has_fp8_mma),
        "Plain attention": against("ATen's"),
        "Other attention": "ours: masks, FlexAttention and softmax that is written out",
        "Linear and loss": "ours, if the logits are never stored whole"
        if is_cautious
        else "ours, if the logits are large",
        "fusion.gemm, nn": "ours",
    }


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
    parser.add_argument("--arch", choices=DESCRIBED_GPUS, help="say what runs where with this generation's kernels")
    commands = parser.add_subparsers(dest="command")
    cache = commands.add_parser("cache", help="show only the cache")
    cache.add_argument("--clear", action="store_true", help="remove its kernels, plans and graphs first")
    options = parser.parse_args(arguments)
    try:
        if options.command is None:
            _show(_environment())
            for gpu in _targeted_gpus(checked_arch(options.arch)):
                _show(_what_runs_where(gpu))
        elif options.clear:
            _show({"Removed": _amount(disk.clear())})
        _show(_cache())
    except (OSError, RuntimeError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    _main()
