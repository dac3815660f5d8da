"""Each candidate of a scheduler computes what its choice does, as any of them may win a race."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tuning import determinism

from fusion.scheduler import gemm, gemv
from fusion.scheduler.attention import scheduler as attention
from fusion.scheduler.cpu import inner as cpu_inner
from fusion.scheduler.cpu import outer as cpu_outer
from fusion.scheduler.cpu import pointwise as cpu_pointwise
from fusion.scheduler.cpu import transpose as cpu_transpose
from fusion.scheduler.gpu import inner, inner_outer, outer, pointwise, transpose

BF16 = torch.bfloat16


def check_candidates(scheduler, backend, function, arguments, *, trains=False, tolerance=1e-5):
    """Runs the function with the first candidates of all its kernels, then with the second ones, and so on."""
    candidates, choose, counts = scheduler.candidates, scheduler.choose, [1]

    def results(function, arguments):
        arguments = [x.detach().requires_grad_(trains) for x in arguments]
        output = function(*arguments)
        return [output, *(torch.autograd.grad(output, arguments, output.detach()) if trains else ())]

    def nth(*given):
        with mock.patch.object(scheduler, "choose", choose):
            listed = list(dict.fromkeys(itertools.islice(candidates(*given), 6)))
        assert listed[0] == choose(*given)
        counts.append(len(listed))
        return listed[number % len(listed)]

    expected, number = results(function, [x.double() for x in arguments]), 0
    options = {"backend": backend.name, "strict": True, "matmul": "fusion"}
    while number < max(counts):
        torch.compiler.reset()
        with mock.patch.object(scheduler, "choose", nth), determinism(False):
            found = results(torch.compile(function, backend="fusion", options=options), backend.move_all(arguments))
        for actual, reference in zip(found, expected, strict=True):
            assert (actual.cpu() - reference).norm() < tolerance * reference.norm(), number
        number += 1
    assert number > 1


@pytest.mark.long
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("scheduler", "function"),
    [
        (cpu_inner, lambda x: x.softmax(1)),
        (cpu_inner, lambda x: (x * x.sum(1, keepdim=True)).sum(0)),
        (cpu_outer, lambda x: x.softmax(0)),
        (cpu_pointwise, torch.sin),
        (cpu_transpose, lambda x: x.T.contiguous().sin()),
    ],
)
def test_cpu_candidates(backend, scheduler, function):
    check_candidates(scheduler, backend, function, [torch.randn(333, 1201)])


@pytest.mark.long
@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("scheduler", "function", "shape"),
    [
        (inner, lambda x: x.softmax(1), (37, 1201)),
        (inner, lambda x: x.var(1), (3, 40001)),
        (inner_outer, lambda x: (x * x.sum(1, keepdim=True)).sum(0), (333, 1201)),
        (outer, lambda x: x.var(0), (20001, 37)),
        (pointwise, lambda x: x * x[:, :1] + x[0], (333, 13)),
        (transpose, lambda x: x.T.contiguous().sin(), (169, 136)),
    ],
    ids=["cached rows", "streamed rows", "rows and columns", "columns", "wrapping vectors", "transpose"],
)
def test_gpu_candidates(backend, scheduler, function, shape):
    check_candidates(scheduler, backend, function, [torch.randn(shape)])


@pytest.mark.long
@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize(("scheduler", "rows", "columns"), [(gemv, 1, 2120), (gemv, 13, 520), (gemm, 200, 264)])
def test_matmul_candidates(backend, scheduler, rows, columns):
    def function(x, weight):
        return F.linear(x, weight).relu()

    arguments = [torch.randn(rows, 1024).to(BF16), torch.randn(columns, 1024).to(BF16)]
    check_candidates(scheduler, backend, function, arguments, tolerance=0.01)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("queries", "keys", "dim", "is_causal", "trains"),
    [(400, 400, 64, True, True), (200, 330, 128, False, True), (2, 1500, 128, False, False)],
)
def test_attention_candidates(backend, queries, keys, dim, is_causal, trains):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    arguments = [torch.randn(1, heads, length, dim).to(BF16) for heads, length in ((4, queries), (1, keys), (1, keys))]
    check_candidates(attention, backend, function, arguments, trains=trains, tolerance=0.02)
