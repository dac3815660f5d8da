"""`torch._int_mm` in a generated GEMM, which accumulates exactly in int32."""

import pytest
import torch
from frontend.dynamo.against_eager import compiled, on_kernel_backends
from lowering.programs.matmuls import any_config
from support import long, nvrtc_arch
from torch._higher_order_ops.out_dtype import out_dtype

import fusion
from fusion.backends.cuda import nvrtc


def codes(backend, *shape, low=-128):
    return torch.randint(low, 128, shape, dtype=torch.int8).to(backend.device)


def exact(a, b):
    return (a.double() @ b.double()).int()


def int_mm(a, b):
    return torch._int_mm(a, b)


def schedulers(backend, function, *arguments, matmul="fusion"):
    report = fusion.explain(function, *arguments, backend=backend.name, matmul=matmul)
    assert not report.fallbacks
    return [kernel.scheduler for kernel in report.kernels]


@on_kernel_backends
@pytest.mark.parametrize(
    ("m", "n", "k", "transposed", "is_copied"),
    [
        (72, 40, 176, "b", False),
        (19, 27, 45, "a", True),
        long(33, 48, 32, "", True),
        long(48, 24, 160, "ab", True),
        long(1, 200, 16, "b", False),
        long(520, 392, 400, "b", False),
    ],
)
def test_the_result_is_exact_in_any_layout(backend, m, n, k, transposed, is_copied):
    a = codes(backend, k, m).T if "a" in transposed else codes(backend, m, k)
    b = codes(backend, n, k).T if "b" in transposed else codes(backend, k, n)
    result = compiled(backend, int_mm, matmul="fusion", dynamic=False)(a, b)
    assert result.dtype == torch.int32 and torch.equal(result, exact(a, b))
    kernels = schedulers(backend, int_mm, a.cpu(), b.cpu())  # `explain` calls ATen, and cuBLAS refuses these sizes.
    assert kernels[-1] == "matmul" and kernels.count("matmul") == 1 and (len(kernels) > 1) == is_copied


@on_kernel_backends
def test_split_k_keeps_sums_that_fp32_cannot_hold(backend):
    a, b = codes(backend, 24, 8192, low=100), codes(backend, 16, 8192, low=100).T
    expected = exact(a, b)
    assert not torch.equal(expected.float().int(), expected)
    assert torch.equal(compiled(backend, int_mm, matmul="fusion", dynamic=False)(a, b), expected)
    assert "split-K" in fusion.explain(int_mm, a, b, backend=backend.name, matmul="fusion").kernels[-1].schedule


def scaled(a, weight, row_scales, column_scales, bias):
    """The matmul is written as torchao writes it for a GPU."""
    products = out_dtype(torch.ops.aten.mm.default, torch.int32, a, weight.T)
    return (products * row_scales * column_scales + bias).bfloat16()


def scaled_arguments(backend, m, n, k):
    scales = (torch.rand(shape, device=backend.device) / 128 for shape in ((m, 1), (n,)))
    return codes(backend, m, k), codes(backend, n, k), *scales, torch.randn(n, device=backend.device)


@on_kernel_backends
def test_scales_and_a_bias_are_the_epilogue_at_any_number_of_rows(backend):
    ours = compiled(backend, scaled, matmul="fusion", dynamic=True)
    for rows in (40, 21):
        a, weight, row_scales, column_scales, bias = given = scaled_arguments(backend, rows, 56, 144)
        expected = exact(a, weight.T).double() * row_scales * column_scales + bias
        torch.testing.assert_close(ours(*given).double(), expected, rtol=2**-8, atol=1e-5)
    assert schedulers(backend, scaled, *given) == ["matmul"]


@on_kernel_backends
def test_by_default_only_a_matmul_with_an_epilogue_leaves_the_library(backend):
    given = a, weight, *_ = scaled_arguments(backend, 128, 256, 128)
    assert schedulers(backend, scaled, *given, matmul="auto") == ["matmul"]
    [call] = fusion.explain(int_mm, a, weight.T, backend=backend.name).fallbacks
    assert "_int_mm" in call.op and "nothing fuses" in call.reason
    assert torch.equal(compiled(backend, int_mm, dynamic=False)(a, weight.T), exact(a, weight.T))


def gated(a, gate, up, scales):
    return (torch._int_mm(a, gate.T) * scales).relu() * torch._int_mm(a, up.T)


@on_kernel_backends
@pytest.mark.long
@pytest.mark.parametrize("rank", [*range(0, 60, 5), 101, 211, 307, -1])
def test_every_configuration_gives_the_same_bits(backend, rank):
    torch.compiler.reset()
    a, gate, up = (codes(backend, rows, 1040) for rows in (200, 136, 136))
    scales = 2.0 ** -torch.randint(8, (136,), device=backend.device)
    with any_config(rank, clusters=2) as taken:
        alone = compiled(backend, int_mm, matmul="fusion", dynamic=False)(a, gate.T)
        both = compiled(backend, gated, matmul="fusion", dynamic=False)(a, gate, up, scales)
    assert len(taken) >= 2 and torch.equal(alone, exact(a, gate.T))
    assert torch.equal(both, (alone * scales).relu() * exact(a, up.T))


@pytest.mark.parametrize("rows", [1024, *map(long, (24, 200))])
def test_the_gpu_kernel_compiles_without_spills(rows):
    a, weight = torch.ones(rows, 256, dtype=torch.int8), torch.ones(2048, 256, dtype=torch.int8)
    vectors = torch.ones(rows, 1), torch.ones(2048), torch.ones(2048)
    [kernel] = fusion.explain(scaled, a, weight, *vectors, backend="cuda", matmul="fusion").kernels
    usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
    assert (kernel.scheduler, usage.spill_bytes, usage.serializes_wgmma) == ("matmul", 0, False), kernel.schedule


@on_kernel_backends
@pytest.mark.long
def test_torchaos_dynamic_int8_layer_is_one_gemm_after_its_quantisation(backend, monkeypatch):
    quantization = pytest.importorskip("torchao.quantization")
    # On some CPUs it shifts the activations into uint8, which it never does on a GPU.
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: False, raising=False)
    layer = torch.nn.Linear(256, 136).to(backend.device, torch.bfloat16)
    quantization.quantize_(layer, quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    x = torch.randn(40, 256, dtype=torch.bfloat16, device=backend.device)
    with torch.no_grad():
        ours, eager = compiled(backend, layer, dynamic=False)(x), layer(x)
        assert schedulers(backend, layer, x, matmul="auto")[-1] == "matmul"
    assert (ours - eager).norm() < 0.01 * eager.norm()
