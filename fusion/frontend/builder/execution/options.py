"""Checks the arguments of `execute`: its device, nvFuser's options, and the list of inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from fusion.frontend.builder.literals import as_list, is_int, wrong_type

# These switch parts of nvFuser on and off. Those that `chosen_variant` does not read steer only nvFuser's own compiler.
_ENABLE_OPTIONS = (
    "cutlass_scheduler",
    "fast_math",
    "fuse_matmul",
    "fuse_multiple_matmuls",
    "host_ir_jit",
    "host_ir_lowering",
    "id_model",
    "id_model_extra_validation",
    "kernel_debug",
    "kernel_lineinfo",
    "kernel_profile",
    "memory_promotion",
    "reuse_zeroed_memory",
    "warn_register_spill",
)
_DISABLE_OPTIONS = (
    "compile_to_sass",
    "contig_indexing",
    "expr_simplify",
    "fma",
    "index_hoist",
    "infer_contiguity",
    "kernel_reuse",
    "magic_zero",
    "matmul_expr_eval",
    "nvtx",
    "parallel_compile",
    "predicate_elimination",
    "resize_scheduler",
    "welford_vectorization",
)


class Variant(NamedTuple):
    """What a call's options change in how a program is compiled."""

    matmul: str
    uses_fma: bool = True


def chosen_variant(enabled: Sequence[str], disabled: Sequence[str], matmul: str) -> Variant:
    """Checks nvFuser's option names, and returns what they ask of a program with this `matmul` setting."""
    for argument, names, known in (
        ("_enable_options", enabled, _ENABLE_OPTIONS),
        ("_disable_options", disabled, _DISABLE_OPTIONS),
    ):
        for name in as_list(names, argument):
            if name not in known:
                raise RuntimeError(f"{argument} has the unknown name {name!r}; it takes {', '.join(known)}")
    wants_kernels = "fuse_matmul" in enabled or "fuse_multiple_matmuls" in enabled or "matmul_expr_eval" in disabled
    return Variant("fusion" if wants_kernels and matmul == "auto" else matmul, "fma" not in disabled)


def as_device(device: int | str | torch.device | None) -> torch.device | None:
    if device is None:
        return None
    if is_int(device):
        return torch.device("cuda", int(device))  # type: ignore[arg-type]
    if not isinstance(device, str | torch.device):
        raise wrong_type("device", "an int, a str or a torch.device", device)
    return torch.device(device)


def flatten(inputs: Iterable[Any]) -> list[Any]:
    """Flattens the inputs by one level. A nested list carries the values of a `define_vector`."""
    if isinstance(inputs, torch.Tensor) or not isinstance(inputs, Iterable):
        raise TypeError(f"inputs must be a list of tensors and numbers, but got a {type(inputs).__name__}")
    return [value for entry in inputs for value in (entry if isinstance(entry, list | tuple) else (entry,))]
