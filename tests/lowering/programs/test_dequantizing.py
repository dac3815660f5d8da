"""GEMMs that dequantise their weight in registers, on ragged sizes and against FP64."""

import pytest
import torch
import torch.nn.functional as F
from lowering.programs.matmuls import BF16, Case, define, force, matrix, narrow, working_kernels
from lowering.programs.quantized_weights import FORMATS, check_every_code, codes, linear, padded, scales
from support import close, long, nvrtc_arch

import fusion
from fusion import ops
from fusion.backends.cuda import nvrtc
from fusion.frontend.dynamo.reporting import report_graphs, watching
from fusion.scheduler.gemm.config import GemmConfig

on_both = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
pytestmark = pytest.mark.usefixtures("without_gemv")


@pytest.fixture
def run(backend):
    """Compiles a function, checks its kernels, and gives its result. GEMMs must neither spill nor serialise."""

    def call(function, *inputs, kernels=("matmul",)):
        torch.compiler.reset()
        moved = backend.move_all(inputs)
        report = fusion.explain(function, *moved, backend=backend.name, matmul="fusion")
        assert (tuple(each.scheduler for each in working_kernels(report)), report.fallbacks) == (kernels, ()), str(
            report
        )
        for kernel in (each for each in report.kernels if each.scheduler == "matmul"):
            usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
            assert (usage.spill_bytes, usage.serializes_wgmma) == (0, False), kernel.schedule
        options = {"backend": backend.name, "matmul": "fusion", "strict": True}
        return torch.compile(function, backend="fusion", options=options, fullgraph=True, dynamic=False)(*moved)

    return call


def check_format(run, name, m, n, k, dtype=BF16, transposed=False):
    x, weight = matrix(m, k, dtype=dtype, transposed=transposed), FORMATS[name].tensors(n, k)
    close(run(linear(name), x, *weight), linear(name)(x.double(), *weight))


@on_both
@pytest.mark.parametrize("name", [name if name == "int4" else long(name) for name in FORMATS])
def test_formats(run, name):
    check_format(run, name, 5, 139, 288)


@on_both
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "m", "n", "k", "dtype"),
    [
        ("int8", 1, 1, 2, BF16),
        ("int8", 1, 200, 1024, torch.float16),
        ("int8", 300, 70, 275, BF16),
        ("e4m3", 17, 67, 131, torch.float16),
        ("int4", 1, 64, 32, torch.float16),
        ("int4 words", 130, 1, 256, BF16),
    ],
)
def test_sizes_and_types(run, name, m, n, k, dtype):
    check_format(run, name, m, n, k, dtype)


@on_both
@pytest.mark.long
@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize(
    ("config", "transposed"),
    [
        (GemmConfig(8, warpgroups=1, swap_ab=True), False),
        (GemmConfig(16, swap_ab=True, split_k=3), False),
        (GemmConfig(16, swap_ab=True, split_k=4), False),
        (GemmConfig(32, mma_tiles=2, swap_ab=True, cluster_n=2), False),
        (GemmConfig(128, swap_ab=True, cluster_m=2), False),
        (GemmConfig(64, swap_ab=True, cluster_m=2), True),
    ],
    ids=str,
)
def test_configs(run, monkeypatch, name, config, transposed):
    force(monkeypatch, config)
    check_format(run, name, 41, 530 if config.split_k == 1 else 130, 416, transposed=transposed)


@on_both
def test_the_builder_with_a_scale_after_the_product(check):
    case = Case(
        None,
        lambda x, w, scale: [narrow(ops.mul(ops.linear(x, narrow(w)), scale))],
        lambda x, w, scale: [(x @ w.double().T).to(BF16) * scale],
    )
    check(case, [matrix(3, 150), codes(70, 150, torch.int8), scales(70)])


@on_both
@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_code_has_its_value(run, dtype):
    check_every_code(run, dtype)


@on_both
@pytest.mark.long
def test_the_padding_of_k_adds_nothing_even_if_a_zero_code_is_infinite(run):
    x, w = matrix(3, 40), padded(2 ** torch.randint(4, (9, 40), dtype=torch.int8))
    close(run(lambda x, w: F.linear(x, 1 / w.to(BF16)), x, w), x.double() @ (1 / w.double()).T)


@on_both
@pytest.mark.long
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_gated_mlp_takes_two_kernels(run, name):
    def mlp(x, bias, *tensors):
        gate, up, down = (FORMATS[name].dequantize(x.dtype, *tensors[n::3]) for n in range(3))
        hidden = F.relu(F.linear(x, gate)).clamp(max=1) * F.linear(x, up).sign()
        return F.linear((hidden * 8).floor() / 8, down, bias) + x

    weights = [FORMATS[name].tensors(*shape) for shape in [(160, 96), (160, 96), (96, 160)]]
    inputs = matrix(3, 96, batch=(2,)), matrix(1, 96)[0], *(x for each in zip(*weights) for x in each)
    exact = mlp(inputs[0].double(), inputs[1].double(), *inputs[2:])
    ours, eager = run(mlp, *inputs, kernels=("matmul", "matmul")).cpu(), mlp(*inputs)
    assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()


@on_both
@pytest.mark.long
@pytest.mark.hopper_only("GEMMs that share a launch")
def test_siblings_share_a_launch(run):
    def project(x, *weights):
        return [F.linear(x, w.to(x.dtype)) for w in weights]

    x, weights = matrix(4, 256), [codes(n, 256, torch.int8) for n in (256, 64, 64)]
    for ours, exact in zip(run(project, x, *weights), project(x.double(), *weights), strict=True):
        close(ours, exact)


TORCHAO = {
    "int8": lambda ao: ao.Int8WeightOnlyConfig(set_inductor_config=False),
    "int8 groups": lambda ao: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32), set_inductor_config=False),
    "float8": lambda ao: ao.Float8WeightOnlyConfig(set_inductor_config=False),
    "int4 groups": lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
}


@on_both
@pytest.mark.long
@pytest.mark.parametrize("name", TORCHAO)
def test_torchao(run, backend, name):
    ao = pytest.importorskip("torchao.quantization")
    layer, x = torch.nn.Linear(160, 100, dtype=BF16, device=backend.device), torch.randn(2, 3, 160).to(BF16)
    ao.quantize_(layer, TORCHAO[name](ao))
    with torch.no_grad():
        ours, eager = run(torch.nn.Sequential(layer), x), layer(x := x.to(backend.device))
        exact = F.linear(x.double(), layer.weight.dequantize().double(), layer.bias.double())
    assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()


@on_both
@pytest.mark.long
def test_a_batch_of_weights(run):
    def experts(x, w, scale):
        return x @ (w.to(x.dtype) * scale.to(x.dtype)).mT

    x, w, scale = matrix(5, 144, batch=(3,)), codes(3 * 70, 144, torch.int8).view(3, 70, 144), scales(3, 70, 1)
    close(run(experts, x, w, scale), experts(x.double(), w, scale))


@on_both
@pytest.mark.long
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_one_graph_serves_any_number_of_rows(backend, name):
    torch.compiler.reset()
    options = {"backend": backend.name, "matmul": "fusion", "strict": True}
    function, weight = torch.compile(linear(name), backend="fusion", options=options), FORMATS[name].tensors(70, 160)
    with watching() as graphs:
        for rows in (3, 8, 77):
            x, *moved = backend.move_all([matrix(rows, 160), *weight])
            torch._dynamo.mark_dynamic(x, 0)
            close(function(x, *moved), linear(name)(x.cpu().double(), *weight))
    assert [each.scheduler for each in report_graphs(graphs, backend.name).kernels] == ["matmul"]


def _used_twice(x, w, scale):
    weight = w.to(x.dtype) * scale.to(x.dtype)
    return [F.linear(x, weight), F.linear(x.flip(0).contiguous(), weight)]


def _also_returned(x, w, scale):
    weight = w.to(x.dtype) * scale.to(x.dtype)
    return [F.linear(x, weight), weight]


def _scales_also_returned(x, w, scale):
    doubled = (scale * 2).to(x.dtype)
    return [F.linear(x, w.to(x.dtype) * doubled) * doubled.T, doubled]


def _one_scale(x, w, scale):
    return [F.linear(x, w.to(x.dtype) * scale[3, 0].to(x.dtype))]


def _halves_of_one_weight(x, w, scale):
    gate, up = F.linear(x, w.to(x.dtype) * scale.to(x.dtype)).chunk(2, 1)
    return [torch.maximum(gate, up)]


def _slice_of_the_weight(x, w, scale):
    return [F.linear(x[:, 16:], (w.to(x.dtype) * scale.to(x.dtype))[5:, 16:])]


def _reduced(x, w, scale):
    return [F.linear(x, w.to(x.dtype) * scale.to(x.dtype)).view(3, -1, 16).amax(2)]


def _beside_a_plain_weight(x, w, scale):
    return [torch.maximum(F.linear(x, w.to(x.dtype)), F.linear(x, x.repeat(32, 1)))]


def _input_overwritten(x, w, scale):
    return [x.copy_(F.linear(x, w[:64].to(x.dtype)))]


@on_both
@pytest.mark.long
@pytest.mark.parametrize(
    "function",
    [
        _used_twice,
        _also_returned,
        _scales_also_returned,
        _one_scale,
        _halves_of_one_weight,
        _slice_of_the_weight,
        _reduced,
        _beside_a_plain_weight,
        _input_overwritten,
    ],
)
def test_other_work_around_the_weight(backend, function):
    torch.compiler.reset()
    x, weight = matrix(3, 64), FORMATS["int8"].tensors(96, 64)
    exact, options = function(x.double(), *weight), {"backend": backend.name, "matmul": "fusion", "strict": True}
    ours = torch.compile(function, backend="fusion", options=options, fullgraph=True)(*backend.move_all([x, *weight]))
    for actual, expected in zip(ours, exact, strict=True):
        close(actual, expected)


@on_both
@pytest.mark.long
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_dynamic_k_leaves_the_matmul_to_the_library(backend, name):
    torch.compiler.reset()
    options = {"backend": backend.name, "matmul": "fusion", "strict": True}
    function = torch.compile(linear(name), backend="fusion", options=options, fullgraph=True, dynamic=True)
    for m, n, k in [(3, 70, 160), (40, 130, 288)]:
        x, weight = matrix(m, k), FORMATS[name].tensors(n, k)
        close(function(*backend.move_all([x, *weight])), linear(name)(x.double(), *weight))


@on_both
@pytest.mark.long
def test_codes_that_are_overwritten_are_read_first(backend):
    def step(x, w):
        weight = w.to(x.dtype)
        w.zero_()
        return F.linear(x, weight)

    x, w = matrix(3, 32), codes(16, 32, torch.int8)
    expected, moved = x.double() @ w.double().T, backend.move_all([x, w])
    close(
        torch.compile(step, backend="fusion", options={"backend": backend.name, "matmul": "fusion"})(*moved), expected
    )
    assert not moved[1].any()


@on_both
@pytest.mark.long
def test_the_gradient_of_the_input(backend):
    x, weight = matrix(5, 64).clone(), FORMATS["int8"].tensors(48, 64)
    moved, seed = backend.move_all([x, *weight]), matrix(5, 48)
    function = torch.compile(linear("int8"), backend="fusion", options={"backend": backend.name, "matmul": "fusion"})
    result = function(moved[0].requires_grad_(), *moved[1:])
    close(result, linear("int8")(x.detach().double(), *weight))
    result.backward(seed.to(backend.device))
    close(moved[0].grad, seed.double() @ FORMATS["int8"].dequantize(torch.float64, *weight))


UNFIT = {
    "not contiguous along K": lambda x, w: x @ w.to(x.dtype),
    "not one tensor of codes": lambda x, w: F.linear(x, torch.cat([w[:, :32] & 15, w[:, :32] >> 4], 1).to(x.dtype)),
    "TMA cannot address its codes": lambda x, w: F.linear(x[:, :32], w[:, 1:33].to(x.dtype)),
}


@on_both
@pytest.mark.long
@pytest.mark.parametrize("reason", UNFIT)
def test_other_layouts_are_expanded_with_a_reason(run, backend, reason):
    x, w = matrix(3, 64), codes(64, 64, torch.int8)
    close(run(UNFIT[reason], x, w, kernels=("pointwise", "matmul")), UNFIT[reason](x.double(), w))
    assert reason in str(fusion.explain(UNFIT[reason], x, w, backend="cuda", matmul="fusion").cuts)


def test_by_default_the_weight_is_not_expanded():
    inputs = [matrix(24, 64), codes(64, 64, torch.int8)]
    built = define(lambda x, w: [ops.linear(x, narrow(w))], inputs, matmul="auto").explain(inputs)
    for report in built, fusion.explain(lambda x, w: F.linear(x, w.to(BF16)), *inputs, backend="cuda"):
        assert [each.scheduler for each in report.kernels] == ["matmul"]


@pytest.mark.long
def test_batch_invariance_dequantises_in_registers_too():
    inputs = [matrix(3, 64), codes(64, 64, torch.int8)]
    built = define(lambda x, w: [ops.linear(x, narrow(w))], inputs, matmul="auto", batch_invariant=True)
    traced = fusion.explain(lambda x, w: F.linear(x, w.to(BF16)), *inputs, backend="cuda", batch_invariant=True)
    for report in built.explain(inputs), traced:
        assert [each.scheduler for each in report.kernels] == ["matmul"]


@on_both
@pytest.mark.long
def test_a_row_has_the_same_bits_in_any_batch(backend):
    torch.compiler.reset()
    options = {"backend": backend.name, "matmul": "fusion", "batch_invariant": True, "strict": True}
    function = torch.compile(linear("int4"), backend="fusion", options=options, dynamic=False)
    x, *weight = backend.move_all([torch.randn(70, 1056).to(BF16), *FORMATS["int4"].tensors(72, 1056)])
    assert function(x[:1], *weight).equal(function(x, *weight)[:1])


@pytest.mark.long
@pytest.mark.parametrize("rows", [1, 64, 2048])
@pytest.mark.parametrize("name", ["int8", "int8 groups", "e4m3", "int4", "mxfp4"])
def test_real_sizes_neither_spill_nor_serialise(name, rows):
    def gated(x, *tensors):
        gate, up = (linear(name)(x, *tensors[n::2]) for n in range(2))
        return F.silu(gate) * up

    torch.compiler.reset()
    with torch._subclasses.FakeTensorMode():
        weights = [x for each in zip(*(FORMATS[name].tensors(14336, 4096) for _ in range(2))) for x in each]
        x = torch.empty(rows, 4096, dtype=BF16)
    report = fusion.explain(gated, x, *weights, backend="cuda", matmul="fusion")
    for kernel in working_kernels(report):
        usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
        assert (kernel.scheduler, usage.spill_bytes, usage.serializes_wgmma) == ("matmul", 0, False), kernel.schedule
    assert report.kernels
