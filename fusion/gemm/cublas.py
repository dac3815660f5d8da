"""GEMMs through torch: cuBLAS on a GPU, and FP32 arithmetic on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from fusion.gemm.calls import InTorch, Runner
from fusion.gemm.checks import misalignment
from fusion.gemm.problems import Addend, empty_gemm
from fusion.runtime import Fallback

Arrange: TypeAlias = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
"""Views of `a`, `b` and `d` as `[..., M, K]`, `[..., K, N]` and `[..., M, N]`."""

FP8_CAPABILITY = (8, 9)
FP8_MULTIPLE = 16
"""An FP8 GEMM in cuBLASLt needs N, K and every base address to be multiples of this."""
SCALED_BLOCK = 128
"""The length along K that a scale covers in cuBLASLt's block-scaled FP8 GEMM for Hopper."""
SCALED_CAPABILITY, SCALED_CUDA = (9, 0), (12, 9)
"""The one GPU generation that has this GEMM, and the first CUDA release that has it."""
SCALED_ROWS = 4
"""That GEMM needs M to be a multiple of this, so that each column of the scales starts at a multiple of 16 bytes."""

_ASKED_FOR = (Fallback("matmul", "the call asks for cuBLASLt"),)
_ones: dict[torch.device, Tensor] = {}


def in_cublas(arrange: Arrange, addend: Addend, a: Tensor, b: Tensor, d: Tensor) -> Runner:
    if not (a.numel() and b.numel()):
        return empty_gemm(addend, d)
    gemm = _choose(arrange(a, b, d)[1])

    def run(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
        a, b, d = arrange(a, b, d)
        gemm(a, b, d, d if addend is Addend.D else c)

    return InTorch(run, _ASKED_FOR)


def has_block_scaled_kernel(a: Tensor, b: Tensor) -> bool:
    """True if `scaled_in_cublas` takes E4M3 `[M, K]` and `[N, K]`. CPU tensors stand for those of a Hopper GPU.

    Torch would take the scales of a single block along K for those of whole rows, and run another kernel.
    """
    (m, k), n = a.shape, b.size(0)
    if k <= SCALED_BLOCK or k % SCALED_BLOCK or m % SCALED_ROWS or n % FP8_MULTIPLE or not (m and n):
        return False
    if not a.is_cuda:
        return True
    release = tuple(int(part) for part in (torch.version.cuda or "0").split("."))
    return torch.cuda.get_device_capability(a.device) == SCALED_CAPABILITY and release >= SCALED_CUDA


def scaled_in_cublas(addend: Addend) -> Runner:
    """Runs `d = c + a @ b.T` for contiguous E4M3 operands, with M-major or N-major scales for 1 by 128 blocks."""

    def run(a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor, d: Tensor, c: Tensor | None = None) -> None:
        c = d if addend is Addend.D else c
        if a.is_cuda:
            _scaled_mm(a, b.mT, sfa, sfb.mT, d, c)
        else:
            a, b = (x.float() * scales.repeat_interleave(SCALED_BLOCK, 1) for x, scales in ((a, sfa), (b, sfb)))
            _in_fp32(a, b.mT, d, c)

    return InTorch(run, _ASKED_FOR)


def _choose(b: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], None]:
    if not b.is_cuda:
        return _in_fp32
    fits = all(size % FP8_MULTIPLE == 0 for size in b.shape)
    if b.dtype is torch.float8_e4m3fn and fits and torch.cuda.get_device_capability(b.device) >= FP8_CAPABILITY:
        return _in_fp8
    return _in_bf16


def _in_fp32(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    result = torch.matmul(a.float(), b.float(), out=d.new_empty(d.shape, dtype=torch.float32))
    _store(result, d, c)


def _in_bf16(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    """The GEMM in BF16. That holds every E4M3 value, so it also serves where cuBLASLt has no FP8 kernel."""
    a, b = a.bfloat16(), b.bfloat16()
    out_dtype = () if d.dtype is torch.bfloat16 else (d.dtype,)
    if c is not None:
        torch.addmm(c, a, b, *out_dtype, out=d)
    elif d.dim() == 2:
        torch.mm(a, b, *out_dtype, out=d)
    else:
        torch.bmm(a, b, *out_dtype, out=d)


def _in_fp8(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    one = _one(a.device)
    _scaled_mm(a, b, one, one, d, c)


def _scaled_mm(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, d: Tensor, c: Tensor | None) -> None:
    """The GEMM through `torch._scaled_mm`, which takes only K-major operands, and has no addend."""
    a, b = _packed(a), _packed(b.mT).mT
    if c is None and _is_packed(d):
        torch._scaled_mm(a, b, sfa, sfb, out_dtype=d.dtype, out=d)
    else:
        _store(torch._scaled_mm(a, b, sfa, sfb, out_dtype=torch.float32), d, c)


def _store(result: Tensor, d: Tensor, c: Tensor | None) -> None:
    if c is None:
        d.copy_(result)
    else:
        torch.add(result, c, out=d)


def _is_packed(x: Tensor) -> bool:
    return x.stride() == (x.size(1), 1) and not misalignment(x)


def _packed(x: Tensor) -> Tensor:
    return x if _is_packed(x) else x.new_empty(x.shape).copy_(x)


def _one(device: torch.device) -> Tensor:
    """A scale of 1 on the device, which is allocated only once."""
    if device not in _ones:
        if torch.cuda.is_current_stream_capturing():  # It would hold nothing until the graph is replayed.
            return torch.ones((), dtype=torch.float32, device=device)
        _ones[device] = torch.tensor(1, dtype=torch.float32, device=device)
    return _ones[device]
