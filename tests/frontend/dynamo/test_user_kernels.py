"""A user's kernel costs its own launch and nothing more: what it writes is neither filled nor copied first."""

import pytest
import torch
from frontend.dynamo.against_eager import agree, check, compiled, explained, trained
from support import long

on_own_kernels = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)


@torch.library.custom_op("user_kernel_tests::halves", mutates_args=["low", "high"])
def halves(x: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> None:
    torch.clamp(x, max=0, out=low)
    torch.clamp(x, min=0, out=high)


def split(x):
    shifted = 2 * x + 1
    low, high = torch.empty_like(shifted), torch.empty_like(shifted)
    halves(shifted, low, high)
    return low.sin() * 3 + high


def aten_calls(function, *arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    return {event.name for event in profile.events()}


@on_own_kernels
@pytest.mark.parametrize("dynamic", [False, long(True)])
def test_a_custom_ops_results_are_only_allocated(backend, dynamic):
    ours, x = compiled(backend, split, dynamic=dynamic), torch.randn(40, 24).t()
    agree(backend, ours, split, x)
    assert not {"aten::clone", "aten::copy_"} & aten_calls(ours, x.to(backend.device))
    assert sum(kernel.bytes_moved for kernel in explained(backend, split, x).kernels) == 5 * x.nbytes


class Clamped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        both = x.new_empty(2, *x.shape)
        halves(x, both[0], both[1])
        ctx.save_for_backward(both)
        return both[1] * 2

    @staticmethod
    def backward(ctx, gradient):
        low, high = torch.empty_like(gradient), torch.empty_like(gradient)
        halves(gradient * (ctx.saved_tensors[0][1] > 0), low, high)
        return 2 * (low + high)


@on_own_kernels
def test_views_of_an_empty_tensor_in_both_passes(backend):
    check(backend, lambda x: Clamped.apply(x), trained(6, 10))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_triton_kernels_result_is_only_allocated(backend, dynamic):
    pytest.importorskip("triton")
    from benchmarks.workloads.user_kernel import between_elementwise_ops

    ours, x = compiled(backend, between_elementwise_ops, dynamic=dynamic), torch.randn(300, 100)
    agree(backend, ours, between_elementwise_ops, x)
    assert not {"aten::clone", "aten::copy_"} & aten_calls(ours, x.to(backend.device))
    assert sum(kernel.bytes_moved for kernel in explained(backend, between_elementwise_ops, x).kernels) == 4 * x.nbytes
