"""Fusions that would save bytes, but leave a kernel far below its limit, are avoided, and results stay right.

The choices depend on sizes. These tests lower the thresholds, so that small tensors are treated as large ones.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from compiled import check
from support import close, long

import fusion
from fusion.scheduler.gpu import mixed_layouts, outer
from fusion.scheduler.partition import instructions, segmenter

on_gpus = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
E4M3 = torch.float8_e4m3fn


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(instructions, "LAUNCH_INSTRUCTIONS", 0)
    monkeypatch.setattr(segmenter, "LARGE_BYTES", 0)
    monkeypatch.setattr(mixed_layouts, "LEAST_ELEMENTS", 0)


def run(backend, function, *arguments):
    options = {"backend": backend.name, "strict": True}
    return torch.compile(function, backend="fusion", options=options)(*backend.move_all(arguments))


def quantized(x, dim):
    """FP8 with a power of two as the scale of each row or column, as in torchao. Also gives the scale's reciprocal."""
    scale = (448 / x.abs().amax(dim, keepdim=True).double().clamp(min=1e-12)).float().log2().floor().exp2()
    return (x.float() * scale).clamp(-448, 448).to(E4M3), scale.reciprocal()


def both_ways(x):
    by_columns, scales = quantized(x, 0)
    return *quantized(x, 1), by_columns.T.contiguous(), scales


@on_gpus
def test_quantising_both_ways_reads_twice_and_computes_each_scale_once(backend, as_if_large):
    x = (torch.randn(80, 96) * torch.rand(80, 1) * torch.rand(96)).bfloat16()
    maxima, _, casts = fusion.explain(both_ways, x, backend="cuda").kernels
    assert (maxima.scheduler, casts.scheduler) == ("inner_outer", "transpose") and "log2" not in casts.source
    for got, wanted in zip(run(backend, both_ways, x), both_ways(x), strict=True):
        assert got.cpu().float().equal(wanted.float())


def test_scales_are_not_computed_in_a_gemm(as_if_large):
    def linear(x, w):
        (a, left), (b, right), one = quantized(x, 1), quantized(w, 1), x.new_ones((), dtype=torch.float32)
        return torch._scaled_mm(a, b.T, one, one, out_dtype=x.dtype) * (left * right.T)

    *_, gemm = fusion.explain(linear, *torch.randn(2, 64, 128).bfloat16(), backend="cuda").kernels
    assert gemm.name == "fusion_matmul_mul"


class BothMaxima(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x / x.abs().amax(-1, keepdim=True)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].flatten(0, 1).abs().amax(0).sqrt()


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_the_forward_pass_takes_the_reductions_of_both(backend):
    x = torch.randn(2, 16, 32, device=backend.device, requires_grad=True)
    report = fusion.explain(lambda x: BothMaxima.apply(x), x, backend="cuda")
    assert [each.scheduler for each in report.kernels] == ["inner_outer", "outer", "pointwise"]
    gradient = torch.randn_like(x)
    run(backend, lambda x: BothMaxima.apply(x), x).backward(gradient)
    close(x.grad, gradient.double() * x.double().abs().amax((0, 1)).sqrt())


@on_gpus
def test_a_transposed_operand_of_a_row_kernel_is_staged(backend, as_if_large):
    def norm(x, y):
        return F.layer_norm(x + y.mT, x.shape[-1:])

    x, y = torch.randn(2, 20, 48), torch.randn(2, 48, 20)
    assert [each.scheduler for each in fusion.explain(norm, x, y, backend="cuda").kernels] == ["transpose", "inner"]
    close(run(backend, norm, x, y), norm(x.double(), y.double()))


@on_gpus
def test_a_transposed_result_of_a_row_kernel_is_staged(backend, as_if_large):
    def norm(x, y, z):
        return F.layer_norm(x + y + z.T, x.shape[-1:]).T.contiguous()

    x, y, z = torch.randn(20, 48), torch.randn(20, 48), torch.randn(48, 20)
    kernels = fusion.explain(norm, x, y, z, backend="cuda").kernels
    assert kernels[0].scheduler == kernels[-1].scheduler == "transpose"
    close(run(backend, norm, x, y, z), norm(x.double(), y.double(), z.double()))


@on_gpus
@pytest.mark.parametrize("returned", [False, True])
def test_a_split_reduction_stores_what_is_costly_to_read_again(backend, monkeypatch, returned):
    def centered(a, b, c, d):
        total = a + b + c + d
        return [total - total.sum(0), total][: 1 + returned]

    monkeypatch.setattr(outer, "choose", splitting(outer.choose))
    terms = [torch.randn(70, 24) for _ in range(4)]
    *_, last = fusion.explain(centered, *terms, backend="cuda").kernels
    assert last.bytes_moved < 3 * terms[0].nbytes
    for got, wanted in zip(run(backend, centered, *terms), centered(*(x.double() for x in terms)), strict=True):
        close(got, wanted, scale=20)


def splitting(choose):
    def split(formulas, *rest):
        is_first = formulas.row_reductions and not formulas.combines_partials
        return outer.Params(4, 8, 4, 2, splits=3) if is_first else choose(formulas, *rest)

    return split


POOLS = [
    "F.max_pool2d(last, 3, 2, 1)",
    "F.max_pool2d(x, (2, 3), (1, 2), (1, 0), (2, 1), ceil_mode=True)",
    "F.max_pool2d(x[0], 2, 3)",
    "F.max_pool3d(x, (2, 3, 2), (1, 2, 2), (0, 1, 1))",
]


@pytest.mark.parametrize("backend", ["aten", long("cpu"), long("emulator"), "cuda"], indirect=True)
def test_max_pooling_routes_gradients_as_eager_does(backend):
    x = torch.randint(-2, 2, (2, 8, 7, 10)).float()  # It is full of ties.
    x[0, 1, 2, 3:5] = math.nan
    check(backend, POOLS, {"x": x, "last": x.contiguous(memory_format=torch.channels_last)}, backward=True)


def test_max_pooling_saves_a_byte_for_each_window_and_its_gradient_has_a_kernel(as_if_large):
    def stem(x):
        return F.max_pool2d(x - x.mean((0, 2, 3), keepdim=True), 3, 2, 1)

    x = torch.randn(2, 8, 12, 12).contiguous(memory_format=torch.channels_last).requires_grad_()
    report = fusion.explain(stem, x, backend="cuda")
    assert "uint8[2, 8, 6, 6]" in str(report) and "int64" not in str(report)
    assert [each.scheduler for each in report.kernels[-2:]] == ["pointwise", "outer"]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes), lambda x: x):
        torch.compile(stem, backend="fusion", options={"backend": "aten"})(x)
    assert sum(saved) == 2 * 8 * 6 * 6


@on_gpus
def test_a_choice_that_all_lanes_share_is_made_once(backend):
    def weighted(x, kept, weights):
        return x * torch.where(kept, weights, 0)

    arguments = torch.randn(6, 16), torch.rand(6, 1) < 0.5, torch.randn(6, 1)
    (kernel,) = fusion.explain(weighted, *arguments, backend="cuda").kernels
    assert "?" not in kernel.source.rpartition("for (")[2]
    assert run(backend, weighted, *arguments).cpu().equal(weighted(*arguments))


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_the_maximum_of_a_norm_is_taken_in_its_kernel(backend):
    def largest(x):
        return F.rms_norm(x, x.shape[-1:]).abs().max()

    x = torch.randn(3, 7, 64)
    by_rows, total = fusion.explain(largest, x, backend="cuda").kernels
    assert by_rows.bytes_moved + total.bytes_moved < 1.1 * x.nbytes
    close(run(backend, largest, x), largest(x.double()))


@on_gpus
def test_a_rounded_value_is_computed_once_for_its_row_and_its_column(backend):
    def maxima(gate, up):
        hidden = (F.silu(gate.float()) * up).to(gate.dtype)
        return hidden / hidden.amax(1, keepdim=True), hidden.amax(0)

    gate, up = torch.rand(2, 21, 72).bfloat16()
    kernel, _ = fusion.explain(maxima, gate, up, backend="cuda").kernels
    assert kernel.source.count("sigmoid(") == 1
    for got, wanted in zip(run(backend, maxima, gate, up), maxima(gate, up), strict=True):
        torch.testing.assert_close(got.cpu(), wanted)


@pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)
def test_average_pooling_divides_by_a_constant_unless_a_window_is_cut(backend):
    cases = ["F.avg_pool2d(x, 3, 2, 1)", "F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)", "F.avg_pool2d(x, 3, 2, 0, True)"]
    check(backend, cases, {"x": torch.randn(2, 3, 8, 6)})
    (kernel,) = fusion.explain(lambda x: F.avg_pool2d(x, 3, 2, 1), torch.randn(2, 3, 8, 6), backend="cuda").kernels
    assert "minimum" not in kernel.source
