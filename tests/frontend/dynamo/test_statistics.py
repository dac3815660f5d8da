"""Elements that are all equal have exactly that mean, so a norm gives zeros for them."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import check, compiled

from fusion import nn

on_generating_backends = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)


@on_generating_backends
@pytest.mark.parametrize(
    ("dtype", "length"), [(torch.float32, 1190), (torch.float64, 77), (torch.bfloat16, 770), (torch.float16, 33_001)]
)
def test_constant_rows(backend, dtype, length):
    def statistics(x):
        return F.layer_norm(x, [length]), *torch.var_mean(x.T.contiguous(), 0)

    values = (torch.randn(6, 1, dtype=torch.float64, device=backend.device) * 1000).to(dtype)
    normal, variance, mean = compiled(backend, statistics)(values.expand(6, length).contiguous())
    assert not normal.any() and not variance.any() and mean.equal(values[:, 0])


@on_generating_backends
def test_constant_channels(backend):
    x = (torch.randn(1, 4, 1, 1, device=backend.device) * 1000).expand(7, 4, 31, 33).contiguous()
    norms = compiled(backend, lambda x: (F.batch_norm(x, None, None, training=True), F.group_norm(x, 4)))
    assert not any(y.any() for y in norms(x))


@on_generating_backends
def test_narrow_running_statistics_are_rounded_once(backend):
    norm = torch.nn.BatchNorm1d(64, device=backend.device, dtype=torch.bfloat16)
    x = torch.randn(40, 64, device=backend.device).bfloat16()
    old = norm.running_mean.normal_().double()
    compiled(backend, norm)(x)
    assert norm.running_mean.equal((0.9 * old + 0.1 * x.double().mean(0)).bfloat16())
    assert norm.running_var.equal((0.9 + 0.1 * x.double().var(0)).bfloat16())


@on_generating_backends
def test_rows_that_are_huge_or_not_finite(backend):
    x = torch.tensor([[3e38] * 5, [torch.inf] * 5, [1, 1, torch.nan, 1, 1]])
    check(backend, lambda x: x.var(1), x)


def test_constant_rows_in_a_fusible_operation():
    x = (torch.randn(8, 1) * 1000).expand(8, 419).contiguous()
    assert not nn.LayerNorm(419, device="cpu")(x).any()
