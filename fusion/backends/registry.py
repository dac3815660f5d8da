"""The table of back ends. A name is looked up here, and all other code asks the back end for its properties."""

from __future__ import annotations

import functools
import warnings

import torch

from fusion.backends.aten import ATEN
from fusion.backends.cpu.backend import CPU
from fusion.backends.cuda.archs import checked_arch
from fusion.backends.cuda.backend import CUDA, cuda_backend, why_unsupported
from fusion.backends.emulator.backend import EMULATOR, emulator_backend
from fusion.backends.interface import Backend
from fusion.backends.nvfuser import NVFUSER

BACKENDS = {each.name: each for each in (CUDA, CPU, EMULATOR, NVFUSER, ATEN)}
_FOR_ARCH = {CUDA.name: cuda_backend, EMULATOR.name: emulator_backend}


def checked_backend(name: str | None) -> str | None:
    """Gives back the name, or raises if no back end has it. None leaves the choice to the tensors' device."""
    if name is not None and name not in tuple(BACKENDS):
        raise RuntimeError(f"there is no back end {name!r}; the choices are {', '.join(BACKENDS)}")
    return name


def arch_for(name: str | None, arch: str | None) -> str | None:
    """The generation that was asked for, or else the process's default. Raises if the named back end can have none."""
    if arch is not None and name is not None and name not in _FOR_ARCH:
        raise RuntimeError(f"arch needs the {' or the '.join(_FOR_ARCH)} back end, not {name}")
    return checked_arch(arch) if name is None or name in _FOR_ARCH else None


def backend_for(name: str | None, device: torch.device, arch: str | None = None) -> Backend:
    """The back end with this name, or else the default one for tensors on `device`. `arch` has been checked."""
    name = name or (ATEN if why_left_to_aten(device) else CUDA if device.type == "cuda" else CPU).name
    return _FOR_ARCH[name](arch) if name in _FOR_ARCH else BACKENDS[name]


def why_left_to_aten(device: torch.device) -> str | None:
    """For a GPU that no kernel can be generated for, the reason, which is given once as a warning. Otherwise None."""
    if device.type != "cuda":
        return None
    if reason := why_unsupported(device.index):
        _warn_once(reason)
    return reason


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"fusion runs this GPU's tensors in ATen, op by op: {reason}", RuntimeWarning, stacklevel=1)


def needs_gpu(name: str | None) -> bool:
    """True if the name is that of a back end which runs only CUDA tensors."""
    return name is not None and BACKENDS[name].needs_gpu
