"""The `mode` and `options` of `torch.compile`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from fusion.backends.interface import CodegenBackend
from fusion.backends.registry import BACKENDS
from fusion.runtime import ALWAYS_GENERATED, arch_for, checked_backend, checked_matmul

_MODES: dict[str, dict[str, object]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True, "autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}
"""The options that each mode stands for."""


@dataclass(frozen=True)
class Options:
    """The settings of one `torch.compile`."""

    backend: str | None = None
    cuda_graphs: bool = False
    strict: bool = False
    """Whether a kernel that fails to build is an error. Otherwise ATen runs in its place, after a warning."""
    matmul: str = "auto"
    """Who runs the matmuls that a generated kernel could: "fusion", "aten", or with "auto" the faster one."""
    logits_bytes: int = 512 << 20
    """Larger logits are computed in chunks, if only a loss reads them."""
    batch_invariant: bool = False
    """Whether a sequence's results must have the same bits whatever else is in its batch."""
    autotune: bool = False
    """Whether candidates are timed, and the fastest runs. Otherwise estimates choose."""
    arch: str | None = None
    """The generation of GPUs whose kernels and limits are used, such as "sm_80". By default it is the GPU's own."""

    @staticmethod
    def parse(mode: str | None, options: Mapping[str, object] | None) -> Options:
        if (mode := mode or "default") not in _MODES:
            raise RuntimeError(f"there is no mode {mode!r}; the choices are {', '.join(_MODES)}")
        given = {**_MODES[mode], **(options or {})}
        known = [field.name for field in dataclasses.fields(Options)]
        for name, value in given.items():
            if name not in known:
                raise RuntimeError(f"there is no option {name!r}; the choices are {', '.join(known)}")
            if name == "logits_bytes":
                if type(value) is not int or value < 0:
                    raise TypeError(f"the option {name!r} must be a number of bytes, but is {value!r}")
            elif name not in ("backend", "matmul", "arch") and not isinstance(value, bool):
                raise TypeError(f"the option {name!r} must be True or False, but is {value!r}")
        parsed = Options(**given)  # type: ignore[arg-type]
        parsed = dataclasses.replace(parsed, arch=arch_for(checked_backend(parsed.backend), parsed.arch))
        checked_matmul(parsed.matmul)
        return parsed._with_own_matmuls() if parsed.batch_invariant else parsed

    def _with_own_matmuls(self) -> Options:
        """A library picks its order of summation by the batch's size, so it gets nothing that a kernel can run."""
        if self.matmul == "aten":
            raise RuntimeError('batch_invariant needs generated matmuls, but matmul="aten" was asked for')
        if self.backend and not isinstance(BACKENDS[self.backend], CodegenBackend):
            raise RuntimeError(f"batch_invariant needs a back end that generates kernels, not {self.backend}")
        return dataclasses.replace(self, matmul=ALWAYS_GENERATED) if self.matmul == "auto" else self
