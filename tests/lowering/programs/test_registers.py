"""The kernels that the cost model picks for training layers of real sizes neither spill nor serialise."""

import pytest
import torch
import torch.nn.functional as F
from support import long, nvrtc_arch, unpoisoned

import fusion
from fusion import gemm
from fusion.backends.cuda import nvrtc

TOKENS, HIDDEN, FFN = 2048, 768, 3072


def swiglu(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def geglu(x, gate, up, down):
    return x + F.linear(F.gelu(F.linear(x, gate), approximate="tanh") * F.linear(x, up), down)


def gelu_dropout(x, gate, up, down):
    return x + F.dropout(F.linear(F.gelu(F.linear(x, gate, up[:, 0])), down), 0.1)


@pytest.mark.parametrize("layer", [swiglu, long(geglu), long(gelu_dropout)])
def test_forward_and_backward(layer):
    shapes = (TOKENS, HIDDEN), (FFN, HIDDEN), (FFN, HIDDEN), (HIDDEN, FFN)
    inputs = [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    kernels = [each for each in fusion.explain(layer, *inputs, backend="cuda").kernels if each.scheduler == "matmul"]
    assert len(kernels) >= 3
    for kernel in kernels:
        usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
        assert (usage.spill_bytes, usage.serializes_wgmma) == (0, False), kernel.schedule


def test_a_weight_gradient_with_a_scale_for_each_column():
    """Its promotion takes two slices in each k-tile, and leaves no register to spare."""
    side, ks = 4096, [1024, 1024]
    flat = torch.zeros(side * sum(ks), dtype=torch.float8_e4m3fn), torch.zeros(sum(ks) // 128, side).T
    with unpoisoned(), gemm.backend("cuda"):
        d, sizes = torch.empty(len(ks), side, side), torch.tensor(ks, dtype=torch.int32)
        kernel = gemm.explain(gemm.k_grouped_fp8_gemm_nt_contiguous, flat, flat, d, ks, sizes, d).kernels[-1]
    assert nvrtc.resource_usage(kernel.source, nvrtc_arch()).spill_bytes == 0, kernel.schedule
