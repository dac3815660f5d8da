"""The table of back ends. A name is looked up here, and all other code asks the back end for its properties."""

from __future__ import annotations

import torch

from fusion.backends.aten import ATEN
from fusion.backends.cpu.backend import CPU
from fusion.backends.cuda.backend import CUDA
from fusion.backends.emulator.backend import EMULATOR
from fusion.backends.interface import Backend
from fusion.backends.nvfuser import NVFUSER

BACKENDS = {each.name: each for each in (CUDA, CPU, EMULATOR, NVFUSER, ATEN)}


def checked_backend(name: str | None) -> str | None:
    """Gives back the name, or raises if no back end has it. None leaves the choice to the tensors' device."""
    if name is not None and name not in tuple(BACKENDS):
        raise RuntimeError(f"there is no back end {name!r}; the choices are {', '.join(BACKENDS)}")
    return name


def backend_for(name: str | None, device: torch.device) -> Backend:
    """The back end with this name, or else the default one for tensors on `device`."""
    return BACKENDS[name] if name else CUDA if device.type == "cuda" else CPU


def needs_gpu(name: str | None) -> bool:
    """True if the name is that of a back end which runs only CUDA tensors."""
    return name is not None and BACKENDS[name].needs_gpu
