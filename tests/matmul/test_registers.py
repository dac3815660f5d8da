"""The kernels that the cost model picks for training layers of real sizes neither spill nor serialise."""

import pytest
import torch
import torch.nn.functional as F

import fusion
from fusion.backends.cuda import nvrtc

TOKENS, HIDDEN, FFN = 2048, 768, 3072


def swiglu(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def geglu(x, gate, up, down):
    return x + F.linear(F.gelu(F.linear(x, gate), approximate="tanh") * F.linear(x, up), down)


def gelu_dropout(x, gate, up, down):
    return x + F.dropout(F.linear(F.gelu(F.linear(x, gate, up[:, 0])), down), 0.1)


@pytest.mark.parametrize("layer", [swiglu, geglu, gelu_dropout])
def test_forward_and_backward(layer):
    shapes = (TOKENS, HIDDEN), (FFN, HIDDEN), (FFN, HIDDEN), (HIDDEN, FFN)
    inputs = [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    kernels = [each for each in fusion.explain(layer, *inputs, backend="cuda").kernels if each.scheduler == "matmul"]
    assert len(kernels) >= 3
    for kernel in kernels:
        usage = nvrtc.resource_usage(kernel.source, "sm_90a")
        assert (usage.spill_bytes, usage.serializes_wgmma) == (0, False), kernel.schedule
