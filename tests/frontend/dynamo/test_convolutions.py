"""Convolutions run in ATen. On a GPU, their bias and its gradient are ours."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import check, compiled, trained
from support import long

import fusion

on_gpus = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def grouped(x, weight, bias):
    return F.conv2d(x, weight, bias, padding=1, groups=2).tanh()


def transposed(x, weight, bias):
    return F.conv_transpose2d(x, weight, bias, stride=2, groups=2).tanh()


def only_bias_trains(x, weight, bias):
    return grouped(x.detach(), weight.detach(), bias)


def unbatched(x, weight, bias):
    return F.conv1d(x[0, :2, 0], weight[:, :, 0], bias)


@on_gpus
@pytest.mark.parametrize("function", [grouped, long(transposed), long(only_bias_trains), long(unbatched)])
def test_results_and_gradients_are_eagers(backend, function):
    x = torch.randn(2, 4, 5, 6).to(memory_format=torch.channels_last).requires_grad_()
    check(backend, function, x, trained(4, 2, 3, 3), trained(4))


@pytest.mark.parametrize(("target", "sums"), [("cuda", 1), ("cpu", 0)])
def test_only_a_gpu_sums_the_gradient_of_the_bias_in_a_kernel(target, sums):
    report = fusion.explain(grouped, trained(2, 4, 5, 6), trained(4, 2, 3, 3), trained(4), backend=target)
    assert sum("sum" in kernel.name for kernel in report.kernels) == sums


@on_gpus
def test_a_bias_of_the_wrong_length_is_refused(backend):
    arguments = backend.move_all([torch.randn(2, 4, 5, 6), torch.randn(4, 2, 3, 3), torch.randn(1)])
    with pytest.raises(RuntimeError, match="bias"):
        compiled(backend, grouped)(*arguments)
