"""The settings that decide how a call runs, such as the back end, the limit on SMs, and the alignment of groups."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral

import torch

from fusion.backends import registry
from fusion.backends.cuda.archs import checked_arch, described_gpu
from fusion.backends.interface import CodegenBackend

BACKENDS = tuple(name for name, each in registry.BACKENDS.items() if each.runs_all_ops)
GROUP_ALIGNMENT = 128
"""The default alignment of groups, which is the tile_m of most grouped GEMMs."""


@dataclass(slots=True)
class _Limits:
    """The process-wide settings. For `num_sms` and `tc_util`, 0 means no limit."""

    num_sms: int = 0
    tc_util: int = 0
    mk_alignment: int = GROUP_ALIGNMENT
    pdl: bool = False
    ignores_compiled_dims: bool = False
    batch_invariant: bool = False

    def snapshot(self) -> list[int]:
        """The settings that can change what a call does, as integers that a traced op can carry."""
        return [self.num_sms, self.mk_alignment, int(self.ignores_compiled_dims), int(self.batch_invariant)]

    def restore(self, snapshot: Sequence[int]) -> None:
        self.num_sms, self.mk_alignment = snapshot[:2]
        self.ignores_compiled_dims, self.batch_invariant = map(bool, snapshot[2:])


LIMITS = _Limits()
BACKEND: ContextVar[str | None] = ContextVar("backend", default=None)


@contextmanager
def backend(name: str | None) -> Iterator[None]:
    """Runs this thread's calls on the named back end. `None`, the default, picks one by the tensors' device."""
    if name is not None and name not in BACKENDS:
        raise RuntimeError(f"fusion.gemm has no back end {name!r}; the choices are {', '.join(BACKENDS)}")
    token = BACKEND.set(name)
    try:
        yield
    finally:
        BACKEND.reset(token)


def has_kernels(device: torch.device) -> bool:
    """True if GEMMs on this device use generated kernels: on a GPU, on the emulator, or only for `explain`."""
    return registry.backend_for(BACKEND.get(), device).has_tensor_core_kernels(device)


def insists_on_kernels(device: torch.device) -> bool:
    """True if a call that no kernel can run raises, as in DeepGEMM. That is so on Hopper. Elsewhere ATen runs it."""
    chosen = registry.backend_for(BACKEND.get(), device, checked_arch(None))
    atoms = chosen.target(device).atoms if isinstance(chosen, CodegenBackend) else None
    return atoms is not None and atoms.has_tma


def set_num_sms(num_sms: int) -> None:
    """Limits the multiprocessors that a kernel occupies. 0 gives it all of them."""
    LIMITS.num_sms = _within("the number of SMs", num_sms, _sm_count())


def get_num_sms() -> int:
    return LIMITS.num_sms or _sm_count()


def set_tc_util(tc_util: int) -> None:
    """Records a percentage, with 0 for 100. It throttles no kernel."""
    LIMITS.tc_util = _within("the tensor cores' utilisation", tc_util, 100)


def get_tc_util() -> int:
    return LIMITS.tc_util or 100


def set_pdl(enabled: bool) -> None:
    """Records a wish for programmatic dependent launch. The compiler decides that for each kernel by itself."""
    LIMITS.pdl = _checked_flag(enabled)


def get_pdl() -> bool:
    return LIMITS.pdl


def set_ignore_compile_dims(enabled: bool) -> None:
    """Makes each GEMM treat its `compiled_dims` as empty, so that more sizes share a kernel."""
    LIMITS.ignores_compiled_dims = _checked_flag(enabled)


def use_deterministic_algorithms(enabled: bool) -> None:
    """Makes the bits of a row's result independent of the number of rows. So K is never split among CTAs."""
    LIMITS.batch_invariant = _checked_flag(enabled)


def get_deterministic_algorithms() -> bool:
    return LIMITS.batch_invariant


def set_block_size_multiple_of(value: int | Sequence[int]) -> None:
    """Checks a wish for the sizes of tiles along M and N. The cost model chooses them, and no result shows them."""
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2 or not all(map(_is_positive, sides)):
        raise RuntimeError(f"the multiple must be a positive integer, or a pair of them, but is {value!r}")


def set_mk_alignment_for_contiguous_layout(alignment: int) -> None:
    """Sets the number of rows that each group of a contiguous layout is padded to a multiple of."""
    if not _is_positive(alignment):
        raise RuntimeError(f"the alignment must be a positive integer, but is {alignment!r}")
    LIMITS.mk_alignment = int(alignment)


def get_mk_alignment_for_contiguous_layout() -> int:
    return LIMITS.mk_alignment


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The alignment to pad groups of about `expected_m` rows to. It is the same for any groups."""
    return GROUP_ALIGNMENT


def init(library_root_path: str, cuda_home_path: str, cutlass_include_path: str | None = None) -> None:
    """Does nothing: NVRTC compiles our kernels, with no toolkit and no headers to find."""


def _sm_count() -> int:
    if not torch.cuda.is_available():
        return described_gpu(checked_arch(None)).sm_count
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def _is_positive(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _checked_flag(value: object) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise RuntimeError(f"the setting must be True or False, but is {value!r}")
    return bool(value)


def _within(what: str, value: int, most: int) -> int:
    if not isinstance(value, int | Integral) or not 0 <= value <= most:
        raise RuntimeError(f"{what} must be an integer from 0 to {most}, but is {value!r}")
    return int(value)
