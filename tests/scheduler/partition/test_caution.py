"""What "auto" takes on a generation whose kernels have not been timed, and what it leaves to a library."""

import pytest
import torch
import torch.nn.functional as F
from lowering.programs.quantized_weights import FORMATS, linear
from support import close, long
from tuning import scripted

import fusion
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.survey import explain_call
from fusion.runtime.autotuning import autotuner, contests, verdicts
from fusion.runtime.autotuning.verdicts import LIBRARY

pytestmark = pytest.mark.cautious


def half(*shape):
    return torch.randn(shape).bfloat16()


def planned(function, *inputs, arch="sm_80", **options):
    """The schedulers of a call's kernels, and the reasons for its library calls in one text."""
    report = fusion.explain(function, *inputs, arch=arch, **options)
    return [each.scheduler for each in report.kernels], " ".join(each.reason for each in report.fallbacks)


def with_relu(x, weight):
    return F.linear(x, weight).relu()


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_a_dense_matmul_stays_in_cublas_whatever_would_fuse():
    kernels, reasons = planned(with_relu, half(2048, 256), half(1024, 256))
    assert kernels == ["pointwise"] and "has not been timed against cuBLAS on sm_80" in reasons


def test_a_matmul_streams_if_its_rows_fit_the_shared_memory():
    x, weight = half(12, 4096), half(256, 4096)
    assert planned(with_relu, x, weight) == (["gemv"], "")
    assert planned(with_relu, x, weight, arch="sm_86")[0] == ["pointwise"]


def test_plain_attention_stays_in_aten():
    kernels, reasons = planned(causal, *[half(1, 2, 128, 64)] * 3, arch="sm_120")
    assert not kernels and "has not been timed against ATen's attention on sm_120" in reasons


@pytest.mark.long
def test_attention_with_a_mask_is_ours():
    kernels, reasons = planned(F.scaled_dot_product_attention, *[half(1, 2, 128, 64)] * 3, half(128, 128) > 0)
    assert "attention" in kernels and not reasons


@pytest.mark.long
def test_a_quantised_weight_is_never_expanded():

    assert planned(linear("int8"), half(200, 256), *FORMATS["int8"].tensors(128, 256)) == (["matmul"], "")


@pytest.mark.parametrize(("arch", "is_ours"), [("sm_89", False), long("sm_80", True)])
def test_fp8_with_two_scales_stays_in_cublaslt_where_that_has_it(arch, is_ours):
    def scaled(a, b, scale):
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)

    a = half(64, 128).to(torch.float8_e4m3fn)
    kernels, reasons = planned(scaled, a, a.clone(), torch.tensor(0.5), arch=arch)
    assert (kernels == ["matmul"], "cuBLASLt" in reasons) == (is_ours, not is_ours)


@pytest.mark.long
@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_loss_is_ours_only_if_its_logits_are_never_whole(is_chunked):
    def loss(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight).float(), labels)

    inputs = half(2048, 64).requires_grad_(), half(8192, 64).requires_grad_(), torch.randint(8192, (2048,))
    options = Options.parse(None, {"backend": "cuda", "arch": "sm_80", "logits_bytes": 1 << (20 if is_chunked else 30)})
    report = explain_call(loss, inputs, {}, options)
    assert ("matmul" in [each.scheduler for each in report.kernels]) == is_chunked


@pytest.mark.long
@pytest.mark.parametrize(("library_us", "is_ours"), [(20.0, True), (5.0, False)])
@pytest.mark.parametrize(
    ("function", "shapes", "scheduler"),
    [(F.linear, [(256, 256), (192, 256)], "matmul"), (causal, [(1, 2, 128, 64)] * 3, "attention")],
)
def test_a_race_overrules_caution(request, monkeypatch, function, shapes, scheduler, library_us, is_ours):
    monkeypatch.setattr(contests, "MOST_CANDIDATES", 1)
    monkeypatch.setattr(verdicts, "environment", lambda: request.node.nodeid)  # No verdict comes from disk.
    autotuner._contest_at.cache_clear()
    inputs, options = [half(*shape) / 4 for shape in shapes], {"backend": "emulator", "arch": "sm_80", "autotune": True}
    with scripted(lambda name: [library_us if name == LIBRARY else 10.0]):
        assert (scheduler in planned(function, *inputs, **options)[0]) == is_ours
        torch.compiler.reset()
        result = torch.compile(function, backend="fusion", options=options)(*inputs)
    close(result, function(*(x.double() for x in inputs)), scale=2**10)
