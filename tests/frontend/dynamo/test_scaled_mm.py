"""Torch's scaled and grouped matmuls under `torch.compile`. FP64 is the reference, as a CPU runs few of them."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import compiled, copies, on_kernel_backends
from scaled import ENDS, dequantized, fp8, grouped, grouped_operands, offsets, scales
from support import close

import fusion

M, N, K = 48, 128, 256
FP32, Kind = torch.float32, F.ScalingType


def schedulers(backend, function, arguments):
    report = fusion.explain(function, *arguments, backend=backend.name)
    assert not report.fallbacks, str(report)
    return [kernel.scheduler for kernel in report.kernels]


def check(backend, matmul, arguments, expected, copying_kernels=0):
    """With a ReLU after it, which must be in the matmul's kernel."""

    def function(*arguments):
        return matmul(*arguments).relu()

    given = copies(arguments, backend.device)
    *before, last = schedulers(backend, function, given)
    assert last == "matmul" and "matmul" not in before and len(before) <= copying_kernels
    result = compiled(backend, function)(*given)
    assert result.is_contiguous()
    close(result, expected.relu())


def mn_major(x):
    return x.T.contiguous().T


@on_kernel_backends
@pytest.mark.parametrize(("shapes", "fast"), [(((), ()), True), (((M, 1), (1, N)), False)], ids=["tensor", "row"])
def test_scales_for_all_of_k(backend, shapes, fast):
    def matmul(a, b, left, right, bias):
        return torch._scaled_mm(a, b, left, right, bias, out_dtype=torch.bfloat16, use_fast_accum=fast)

    a, b, left, right = fp8(M, K), fp8(N, K).T, *(scales(*shape) for shape in shapes)
    bias = torch.randn(N, dtype=torch.bfloat16)
    check(backend, matmul, [a, b, left, right, bias], a.double() @ b.double() * left * right + bias)


def test_fast_accumulation_skips_the_promotion_to_fp32():
    def schedule(fast):
        arguments = fp8(M, K), fp8(N, K).T, scales(1), scales(1)
        report = fusion.explain(lambda *x: torch._scaled_mm(*x, use_fast_accum=fast), *arguments, backend="cuda")
        return report.kernels[0].schedule

    assert "promoted" in schedule(False) and "promoted" not in schedule(True)


@on_kernel_backends
def test_block_scales(backend):
    a, b, left, right = fp8(M, 272), fp8(144, 272).T, mn_major(scales(M, 3)), mn_major(scales(3, 2))
    expected = dequantized(a, left, 1, 128) @ dequantized(b, right, 128, 128)
    check(backend, lambda *x: torch._scaled_mm(*x, out_dtype=FP32), [a, b, left, right], expected)


@on_kernel_backends
@pytest.mark.parametrize("kinds", [(Kind.RowWise,) * 2, (Kind.BlockWise128x128, Kind.BlockWise1x128)], ids=str)
def test_the_public_spelling(backend, kinds):
    def matmul(a, b, left, right):
        return F.scaled_mm(a, b, left, kinds[0], right, kinds[1], output_dtype=FP32)

    if torch.__version__ < "2.13":
        torch.compiler.allow_in_graph(torch._scaled_mm_v2)
    a, b = fp8(256, K), fp8(N, K).T
    if kinds[0] is Kind.RowWise:
        left, right = scales(256, 1), scales(1, N)
        expected = a.double() @ b.double() * left * right
    else:
        left, right = mn_major(scales(4, 2)), mn_major(scales(N, 2))
        expected = dequantized(a, left.T, 128, 128) @ dequantized(b, right.T, 128, 1)
    check(backend, matmul, [a, b, left, right], expected)


@on_kernel_backends
@pytest.mark.parametrize("cut", "mnk")
def test_groups_with_scales(backend, cut):
    a, b, left, right = grouped_operands(cut)
    flat = [x.flatten() if matrix.dim() == 2 else x.flatten(1) for x, matrix in ((left, a), (right, b))]
    expected = grouped(a, b, offsets(), left, right)
    check(backend, torch._scaled_grouped_mm, [a, b, *flat, offsets()], expected, copying_kernels=4 * (cut == "k"))


@on_kernel_backends
def test_a_batch_with_scales(backend):
    a, b, left, right = fp8(3, M, 32), fp8(3, 16, 32).mT, scales(3, M), scales(3, 16)
    expected = a.double() @ b.double() * left[:, :, None] * right[:, None]
    check(backend, torch._scaled_grouped_mm, [a, b, left, right], expected)


@on_kernel_backends
@pytest.mark.parametrize("cut", ["m", "n", "k", None])
def test_groups_train(backend, cut):
    """The gradients of each cut are matmuls with the other two."""

    def function(a, b, ends):
        return F.grouped_mm(a, b, offs=ends).relu()

    def integers(*shape):
        return fp8(*shape, dtype=torch.bfloat16).clamp(-1, 1)

    a, b = grouped_operands(cut, integers)[:2] if cut else (integers(3, 24, 48), integers(3, 48, 32))
    ends, exact = offsets() if cut else None, [x.double().requires_grad_() for x in (a, b)]
    given = copies([a.requires_grad_(), b.requires_grad_(), ends], backend.device)
    assert schedulers(backend, function, given).count("matmul") == 3
    result = compiled(backend, function)(*given)
    expected = (grouped(*exact, ends) if cut else exact[0] @ exact[1]).relu()
    weights = integers(*result.shape)
    actual = result, *torch.autograd.grad(result, given[:2], weights.to(backend.device))
    for pair in zip(actual, (expected, *torch.autograd.grad(expected, exact, weights.double())), strict=True):
        close(*pair)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_explain_never_gives_torch_an_offset_that_it_would_assert_on(backend):
    """Not even if the report is that torch would run the matmul."""
    given = copies([*grouped_operands("n", lambda *shape: fp8(*shape).bfloat16())[:2], offsets()], backend.device)
    report = fusion.explain(lambda *x: torch._grouped_mm(*x), *given, matmul="aten")
    torch.cuda.synchronize()
    assert [each.op for each in report.fallbacks] == ["aten._grouped_mm.default"]


@on_kernel_backends
def test_gated_experts_with_a_dynamic_number_of_rows(backend):
    def experts(x, gate, up, ends):
        return torch._grouped_mm(x, gate, ends).relu() * torch._grouped_mm(x, up, ends)

    function = compiled(backend, experts)
    gate, up = (fp8(len(ENDS), 32, 16, dtype=torch.bfloat16) for _ in range(2))
    for rows in (96, 130):
        x, ends = fp8(rows, 32, dtype=torch.bfloat16), offsets((0, 7, 70, rows))
        given = copies([x, gate, up, ends], backend.device)
        torch._dynamo.mark_dynamic(given[0], 0)
        close(function(*given), grouped(x, gate, ends).relu() * grouped(x, up, ends))
    assert schedulers(backend, experts, given) == ["matmul"]


def to_fp8(*options):
    return lambda a, b, scale: torch._scaled_mm(a, b, scale, scale, **dict.fromkeys(options, scale))


@pytest.mark.parametrize(
    ("function", "settings", "reason"),
    [
        (to_fp8(), {"backend": "cpu"}, "only NVIDIA GPUs have generated GEMM kernels"),
        (to_fp8(), {"backend": "cuda", "matmul": "aten"}, 'matmul="aten" was asked for'),
        (to_fp8("scale_result"), {"backend": "cuda"}, "what scale_result does"),
    ],
)
def test_what_stays_in_aten_says_why(function, settings, reason):
    (fallback,) = fusion.explain(function, fp8(M, K), fp8(N, K).T, scales(1), **settings).fallbacks
    assert fallback.op == "aten._scaled_mm.default" and reason in fallback.reason
