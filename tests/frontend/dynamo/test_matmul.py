"""Matmuls under `torch.compile`: which leave ATen, with what epilogues, and that the results are right."""

import functools

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, copies, gradients, on_kernel_backends, strides
from support import SIBLINGS, long, nvrtc_arch, target_gpu
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fusion
from fusion.backends.cuda import nvrtc
from fusion.frontend.dynamo.compiled import CompiledGraph
from fusion.frontend.dynamo.failures import Failures
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.regions.cutting import Region, in_order
from fusion.frontend.dynamo.tracing.decompositions import decompositions

M, K, N = 24, 32, 48


def operands(*shapes, dtype=torch.bfloat16, trained=False):
    """Scaled so that the results of matmuls stay near 1."""
    return [(torch.randn(shape) / shape[-1] ** 0.25).to(dtype).requires_grad_(trained) for shape in shapes]


def compiled(backend, function, matmul="fusion", **settings):
    options = {"backend": backend.name, "strict": True, "matmul": matmul}
    return torch.compile(function, backend="fusion", options=options, fullgraph=True, **settings)


def swiglu(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def gelu_mlp(x, first, bias, second):
    return F.gelu(F.linear(x, first, bias)) @ second


LAYERS = {swiglu: [(2, M, K), (N, K), (N, K), (K, N)], gelu_mlp: [(2, M, K), (N, K), (N,), (N, K)]}


@on_kernel_backends
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_trains_as_accurately_as_in_eager(backend, layer):
    def results(function, arguments):
        output = function(*arguments)
        return output, *gradients([output], arguments)

    given = copies(operands(*LAYERS[layer], trained=True), backend.device)
    exact = results(layer, [x.detach().double().requires_grad_() for x in given])
    for ours, eager, wanted in zip(results(compiled(backend, layer), given), results(layer, given), exact, strict=True):
        assert (ours.dtype, strides(ours)) == (eager.dtype, strides(eager))
        assert (ours - wanted).norm() <= 1.5 * (eager - wanted).norm()
    assert not fusion.explain(layer, *given, backend=backend.name, matmul="fusion").fallbacks


@on_kernel_backends
def test_baddbmm_scales_and_adds_before_it_rounds(backend):
    """The products overflow FP16 unless they are scaled first. With a beta of 0, NaN in the addend is ignored."""

    def scores(bias, q, k):
        return bias.baddbmm(q, k.mT, alpha=2**-10, beta=3), (bias / 0 * 0).baddbmm(q, k.mT, alpha=2**-9, beta=0)

    bias, q, k = copies(operands((2, 1, N), (2, M, K), (2, N, K), dtype=torch.float16), backend.device)
    given = bias * 64, q * 512, k * 512
    assert not fusion.explain(scores, *given, backend=backend.name, matmul="fusion").fallbacks
    for ours, exact in zip(compiled(backend, scores)(*given), scores(*(x.double() for x in given)), strict=True):
        torch.testing.assert_close(ours, exact.half(), rtol=1e-3, atol=1e-3)


def seen_by_all(x, w):
    y = x @ w
    return y.t(), y.sort().values, y.relu()


def overwritten_afterwards(x, w):
    y = (x @ w).relu()
    x.mul_(2)
    return y


def overwritten_in_between(x, w):
    gate = x @ w
    torch.ops.matmul_tests.double(w)
    return gate * (x @ w)


@torch.library.custom_op("matmul_tests::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x *= 2


@on_kernel_backends
@pytest.mark.parametrize("function", [seen_by_all, overwritten_afterwards, overwritten_in_between])
def test_results_and_writes_are_eagers(backend, function):
    agree(backend, compiled(backend, function), function, *operands((M, K), (K, N)))


@on_kernel_backends
def test_batches_and_rows_may_vary(backend):
    def function(a, b):
        return torch.bmm(a, b).relu()

    ours = compiled(backend, function, dynamic=True)
    agree(backend, ours, function, *operands((3, M, K), (3, K, N)))
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(backend, ours, function, *operands((2, M - 7, K), (2, K, N)))


@on_kernel_backends
def test_autocast_casts_both_weights_of_a_gate_first(backend):
    def function(x, gate, up):
        with torch.autocast(backend.device.type, torch.bfloat16):
            return F.silu(x @ gate) * (x @ up)

    given = operands((M, K), (K, N), (K, N), dtype=torch.float32)
    agree(backend, compiled(backend, function), function, *given)
    report = fusion.explain(function, *copies(given, backend.device), backend=backend.name, matmul="fusion")
    assert [kernel.scheduler for kernel in report.kernels].count("matmul") == 1 and not report.fallbacks


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def projections(x, query, key, value, cos, sin):
    """All three matmuls come before either RoPE, as in Hugging Face's models."""
    q, k, v = (F.linear(x, weight).unflatten(-1, (-1, cos.size(-1))).transpose(1, 2) for weight in (query, key, value))
    return rotated(q, cos, sin), rotated(k, cos, sin), v


@on_kernel_backends
def test_rope_in_the_epilogue_is_right_at_any_length(backend):
    ours, weights = compiled(backend, projections, "auto"), operands(*[(64, K)] * 3)
    for length in (M, M + 5):
        x, cos, sin = operands((2, length, K), (length, 32), (length, 32))
        given = copies([x, *weights, cos, sin], backend.device)
        for x, dim in ((given[0], 1), (given[4], 0), (given[5], 0)):
            torch._dynamo.mark_dynamic(x, dim)
        exact = projections(*(x.double() for x in given))
        for result, eager, wanted in zip(ours(*given), projections(*given), exact, strict=True):
            assert strides(result) == strides(eager)
            assert (result - wanted).norm() <= 1.5 * (eager - wanted).norm()
    report = fusion.explain(projections, *given, backend=backend.name)
    if target_gpu().has_wgmma:  # Elsewhere V has no sibling's launch to join, and stays in cuBLAS.
        assert [(each.scheduler, each.jobs) for each in report.kernels] == [("matmul", 3)] and not report.fallbacks
    assert {each.scheduler for each in report.kernels} == {"matmul"}


@on_kernel_backends
def test_a_matmul_that_is_kept_may_wait_for_one_that_is_not(backend):
    def function(x, w, v):
        return (x @ w).tanh() * (x[:, 1:] @ v[1:])

    given = operands((M, K), (K, N), (K, N))
    agree(backend, compiled(backend, function, "auto"), function, *given)
    report = fusion.explain(function, *copies(given, backend.device), backend=backend.name)
    assert [kernel.scheduler for kernel in report.kernels] == ["matmul"]
    assert ["TMA cannot address" in each.reason for each in report.fallbacks] == [True]


def test_activations_their_gradients_and_rope_fuse_at_real_sizes():
    shapes = (4096, 2048), (8192, 2048), (8192, 2048), (2048, 8192)
    with torch._subclasses.FakeTensorMode():
        given = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
        attention = [
            torch.empty(x, dtype=torch.bfloat16) for x in [(2, 2048, 2048), *[(2048, 2048)] * 3, *[(2048, 64)] * 2]
        ]
        activation = torch.empty(4096, 8192, dtype=torch.bfloat16)

    def backward(gradient, down, gate, up):
        hidden, of_weight = gradient @ down, gradient.t() @ up
        return of_weight, hidden * up * gate.sigmoid(), hidden * F.silu(gate)

    def schedulers(graph):
        reports = (run.explain_example(graph.examples(x), graph.imported.device) for x, run in graph.regions.items())
        return [[kernel.scheduler for kernel in report.kernels] for report in reports]

    assert schedulers(planned(swiglu, *given)) == [["matmul"], ["matmul"]]
    assert schedulers(planned(projections, *attention)) == [["matmul"], ["matmul"]]
    assert schedulers(planned(backward, given[0], given[3], activation, activation.clone())) == [["matmul"]]


@SIBLINGS
@pytest.mark.parametrize(("rows", "launches"), [long(8, [3]), long(512, [3]), long(2048, [3]), (65536, [1, 1])])
def test_q_k_and_v_share_a_launch_only_where_that_pays(rows, launches):
    shapes = (1, rows, 2048), (2048, 2048), (512, 2048), (512, 2048), (rows, 64), (rows, 64)
    with torch._subclasses.FakeTensorMode():
        given = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    graph = planned(projections, *given)
    assert [len(region.matmuls) for region in graph.regions] == launches
    for region, run in graph.regions.items() if 3 in launches else ():
        (kernel,) = run.explain_example(graph.examples(region), graph.imported.device).kernels
        usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
        assert (kernel.jobs, usage.spill_bytes, usage.serializes_wgmma) == (3, 0, False), kernel.schedule


def planned(function, *arguments, matmul="auto"):
    graph = make_fx(function, decompositions(), tracing_mode="fake")(*arguments).graph
    return CompiledGraph(graph, Options("cuda", matmul=matmul), Failures(Options(strict=True)), {})


def outline(function, matmul="auto"):
    """Each call by its name, and each region by the number of matmuls that it starts with."""
    graph = planned(function, *operands(*[(K, K)] * 3), matmul=matmul)
    steps = in_order(graph.imported, graph.regions)
    return [len(step.matmuls) if isinstance(step, Region) else step.target._opname for step in steps]


def residual_after_a_call(x, w, v):
    y, other = x @ w, v.sort().values
    return other, x + y


def gate_of_its_own_result(x, w, v):
    gate = x @ w
    return gate * (x @ gate.tanh())


def two_residuals(x, w, v):
    x = x + x @ w
    return x + x.softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (lambda x, w, v: x @ w, ["mm"]),
        (lambda x, w, v: F.linear(x, w, v[0]), ["addmm"]),
        (lambda x, w, v: torch.baddbmm(v[0], x[None], w[None], alpha=0.5).softmax(1), [1]),
        (lambda x, w, v: torch.baddbmm(v * 2, x[None], w[None], beta=0), ["baddbmm"]),
        (lambda x, w, v: (x @ w * 2).softmax(0), ["mm", 0]),
        (lambda x, w, v: (x @ w * 2).softmax(-1), [1]),
        (lambda x, w, v: (x @ w).t().contiguous(), [1]),
        (lambda x, w, v: (x @ w).relu() @ v, [1, "mm"]),
        (lambda x, w, v: torch.mul(*(x @ w).chunk(2, -1)), [1]),
        (lambda x, w, v: (x.t() @ w).tanh() * (x.t() @ v), [2]),
        (lambda x, w, v: ((gate := (x @ w).tanh()), gate * (x @ v)), [2]),
        pytest.param(lambda x, w, v: ((x @ w).tanh(), (x @ v).exp()), [2], marks=SIBLINGS),
        (lambda x, w, v: ((x @ w).tanh(), (v @ v).exp()), [1, 1]),
        pytest.param(lambda x, w, v: ((x @ w).tanh(), x @ v), [2], marks=SIBLINGS),
        (lambda x, w, v: (x @ w, x @ v), ["mm", "mm"]),
        (lambda x, w, v: x @ w + v @ v, ["mm", 1]),
        (gate_of_its_own_result, [1, 1]),
        (residual_after_a_call, [1, "sort"]),
        (two_residuals, [1, 1]),
    ],
)
def test_a_matmul_joins_a_region_only_for_its_epilogue_or_a_sibling(function, steps):
    assert outline(function) == steps


def test_the_option_overrules_that():
    def function(x, w, v):
        return (x @ w).relu() @ v

    assert outline(function, "fusion") == [1, 1]
    assert outline(function, "aten") == ["mm", 0, "mm"]
    with pytest.raises(RuntimeError, match="matmul cannot be 'cublas'"):
        fusion.explain(function, matmul="cublas")


def test_equal_layers_share_their_regions():
    def function(x, w):
        for _ in range(4):
            x = (x @ w).relu()
        return x

    graph = planned(function, *operands((M, K), (K, K)))
    _, *later = graph.regions.values()  # The weight of the first is not steady.
    assert len(later) == 3 and len(set(later)) == 1


@pytest.mark.parametrize(
    ("function", "dtype", "settings", "reason"),
    [
        (lambda x: x @ x, torch.bfloat16, {}, "nothing fuses into it"),
        (lambda x: x @ x, torch.float64, {}, "no GEMM kernel is generated for Double"),
        (lambda x: x @ x, torch.float32, {}, "torch does not allow TF32"),
        (lambda x: x @ x, torch.float16, {"matmul": "aten"}, 'matmul="aten" was asked for'),
        (lambda x: x @ x, torch.bfloat16, {"backend": "cpu", "matmul": "fusion"}, "only NVIDIA GPUs"),
        (lambda x: x @ x, torch.bfloat16, {"backend": "nvfuser"}, "the nvfuser back end"),
        (lambda x: torch.addmm(x, x, x, alpha=0), torch.bfloat16, {}, "its alpha is 0"),
    ],
)
def test_explain_says_why_aten_runs_a_matmul(function, dtype, settings, reason):
    (fallback,) = fusion.explain(function, *operands((K, K), dtype=dtype), **{"backend": "cuda", **settings}).fallbacks
    assert reason in fallback.reason


def test_fp32_matmuls_are_taken_while_torch_allows_tf32(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    given = operands((M, K), (N, K), dtype=torch.float32)
    (kernel,) = fusion.explain(F.linear, *given, backend="cuda", matmul="fusion").kernels
    assert kernel.scheduler == "matmul"


def normed_and_rotated(x, w, scale, cos, sin):
    q = F.linear(x, w).unflatten(-1, (-1, 32))
    q = scale * (q.float() * q.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()).to(q.dtype)
    q = q.transpose(1, 2)
    return q * cos + torch.cat([-q[..., 16:], q[..., :16]], -1) * sin


@on_kernel_backends
def test_a_heads_norm_and_its_rotation_are_one_epilogue(backend):
    given = copies(operands((2, 40, K), (96, K), (32,), (40, 32), (40, 32)), backend.device)
    exact = normed_and_rotated(*(x.double() for x in given))
    ours, eager = compiled(backend, normed_and_rotated)(*given), normed_and_rotated(*given)
    assert (ours - exact).norm() <= 1.1 * (eager - exact).norm()
    kernels = fusion.explain(normed_and_rotated, *given, backend=backend.name, matmul="fusion").kernels
    assert [each.scheduler for each in kernels] == ["matmul"]


@pytest.mark.parametrize(
    ("function", "schedulers"),
    [
        (lambda x, w: (y := (x @ w).tanh(), y.sum((0, 1))), ["matmul", "outer"]),
        (lambda x, w: (y := (x @ w).tanh()) - y.sum((0, 1)), ["matmul", "outer"]),
        (lambda x, w: ((y := x @ w).softmax(-1), y.sum((0, 1))), ["matmul", "inner_outer", "outer"]),
    ],
    ids=["sum", "used again", "beside a row kernel"],
)
def test_only_a_sum_that_nothing_else_would_read_joins_the_epilogue(function, schedulers, request):
    kernels = fusion.explain(function, *operands((2, M, K), (K, 320)), backend="cuda", matmul="fusion").kernels
    assert [each.scheduler for each in kernels] == schedulers
    assert ("_of_warps" in kernels[0].source) == (request.node.callspec.id == "sum")


def test_a_checkpoints_last_matmul_is_not_run_again_for_the_work_after_it():
    def model(x, w, v):
        return checkpoint(lambda x: (x @ w).sin() @ v + x, x, use_reentrant=False).square()

    report = fusion.explain(model, *operands(*[(K, K)] * 3, trained=True), backend="cpu")
    assert len(report.fallbacks) == 2 + 1 + 4
