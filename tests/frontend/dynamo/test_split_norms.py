"""RMS norms that are split between the GEMMs around them, and the gradient of a norm's weight in an epilogue."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import compiled, copies, gradients, on_kernel_backends, strides
from support import nvrtc_arch
from torch.fx.experimental.proxy_tensor import make_fx

import fusion
from fusion.backends.cuda import nvrtc
from fusion.frontend.dynamo.matmuls import regroup_matmuls
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.passes.cleanup import clean_up
from fusion.frontend.dynamo.reporting import report_graphs, watching
from fusion.frontend.dynamo.tracing.decompositions import decompositions
from fusion.ir.extern.matmuls import row_scaled_mm

M, K, HIDDEN, N = 75, 80, 192, 96


@pytest.fixture
def at_any_gain(monkeypatch):
    monkeypatch.setattr("fusion.frontend.dynamo.matmuls.norms.LEAST_GAIN", 0)


def llama_norm(h, weight):
    x = h.to(torch.promote_types(h.dtype, torch.float32))
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)


def torch_norm(h, weight):
    return F.rms_norm(h, h.shape[-1:], weight, 1e-6)


def gemma_norm(h, weight):
    x = h.to(torch.promote_types(h.dtype, torch.float32))
    return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight.to(x.dtype))).type_as(h)


def dividing_norm(h, _):
    x = h.to(torch.promote_types(h.dtype, torch.float32))
    return (x / ((x * x).sum(-1, keepdim=True) + 1e-6).sqrt() * 8).to(h.dtype)


def gated(y, gate, up):
    return F.silu(F.linear(y, gate)) * F.linear(y, up)


def with_bias(y, gate, up):
    return F.linear(y, gate, up[:, 0].contiguous())


def block(norm=llama_norm, readers=gated):
    def function(x, residual, down, weight, gate, up):
        h = residual + F.linear(x, down)
        return h, readers(norm(h, weight), gate, up)

    return function


def operands(rows=(2, M), k=K, hidden=HIDDEN, n=N, dtype=torch.bfloat16, make=torch.randn):
    x, residual, weight = make(*rows, k), make(*rows, hidden), make(hidden)
    down, gate, up = (make(shape) / shape[1] ** 0.5 for shape in ((hidden, k), (n, hidden), (n, hidden)))
    return [each.to(dtype) for each in (x, residual, down, weight, gate, up)]


def assert_as_accurate_as_eager(ours, function, given, slack=1.0):
    exact = function(*(x.double() for x in given))
    for actual, eager, wanted in zip(ours(*given), function(*given), exact, strict=True):
        assert (actual.dtype, strides(actual)) == (eager.dtype, strides(eager))
        assert (actual - wanted).norm() <= slack * (eager - wanted).norm()


def count_split(graph):
    """The number of matmuls that apply a norm's factor."""
    return len(graph.find_nodes(op="call_function", target=row_scaled_mm))


@on_kernel_backends
@pytest.mark.usefixtures("at_any_gain")
def test_no_kernel_passes_over_the_input_of_a_split_norm(backend):
    given, ours = copies(operands(), backend.device), compiled(backend, block(), matmul="fusion")
    given[1] *= torch.logspace(-12, 12, M, device=backend.device)[:, None]
    with watching() as graphs:
        assert_as_accurate_as_eager(lambda *x: ours(*x)[1:], lambda *x: block()(*x)[1:], given)
    first, finish, last = report_graphs(graphs, backend.name).kernels
    assert first.scheduler == last.scheduler == "matmul" and finish.bytes_moved < given[1].nbytes / 16


@pytest.mark.long
@on_kernel_backends
@pytest.mark.usefixtures("at_any_gain")
@pytest.mark.parametrize(
    ("norm", "readers", "hidden"), [(torch_norm, gated, 576), (gemma_norm, with_bias, 96), (dividing_norm, gated, 72)]
)
def test_split_norms_under_dynamic_shapes(backend, norm, readers, hidden):
    function = block(norm, readers)
    ours = compiled(backend, function, matmul="fusion")
    with watching() as graphs:
        for rows in ((3, 67), (2, 300), (5, 7)):
            given = copies(operands(rows, hidden=hidden), backend.device)
            for each in given[:2]:
                torch._dynamo.mark_dynamic(each, (0, 1))
            # These norms round once, as a split one does, so the two errors differ only by chance.
            assert_as_accurate_as_eager(ours, function, given, slack=1.05)
    ((_, graph),) = graphs
    assert count_split(graph.imported.graph)


@pytest.mark.long
@on_kernel_backends
@pytest.mark.usefixtures("at_any_gain")
@pytest.mark.parametrize(("k", "hidden"), [(8192, 192), (64, 2048)])
def test_a_split_norm_of_few_rows_beside_a_gemm_that_splits_k(backend, k, hidden):
    given = copies(operands((19,), k, hidden), backend.device)
    with watching() as graphs:
        ours = compiled(backend, block(), matmul="fusion")
        assert_as_accurate_as_eager(lambda *x: ours(*x)[1:], lambda *x: block()(*x)[1:], given)
    assert any("split-K" in each.schedule for each in report_graphs(graphs, backend.name).kernels)
    assert count_split(graphs[0][1].imported.graph) == 2


@pytest.mark.long
@on_kernel_backends
@pytest.mark.usefixtures("at_any_gain")
def test_a_later_call_may_bring_weights_that_tma_cannot_address(backend):
    given, ours = copies(operands(), backend.device), compiled(backend, block(), matmul="fusion")
    expected = ours(*given)
    shifted = [F.pad(x.flatten(), (1, 0))[1:].view(x.shape) for x in given]
    torch.testing.assert_close(ours(*shifted), expected, rtol=0.05, atol=0.05)


@pytest.mark.long
@on_kernel_backends
@pytest.mark.usefixtures("at_any_gain")
def test_zeros_and_nans_stay_in_their_rows_and_no_row_depends_on_the_batch(backend):
    given, ours = copies(operands((M,)), backend.device), compiled(backend, block(), matmul="fusion", dynamic=False)
    x, residual, *weights = given
    x[0], residual[0], residual[1, 5], residual[2, 70], residual[3] = 0, 0, torch.inf, torch.nan, 1e25
    result = ours(*given)[1]
    torch.testing.assert_close(result, block()(*given)[1], rtol=0.05, atol=0.05, equal_nan=True)
    assert result[40:61].equal(ours(x[40:61], residual[40:61], *weights)[1])  # Fewer rows would stream.


@pytest.mark.long
@on_kernel_backends
@pytest.mark.usefixtures("at_any_gain")
@pytest.mark.parametrize(("family", "dynamic"), [("Llama", True), ("Qwen3", False)])
def test_the_norms_between_the_layers_of_an_unchanged_model_are_split(backend, family, dynamic):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 192, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(**sizes, head_dim=64, num_hidden_layers=2, vocab_size=96)
    model = getattr(transformers, f"{family}Model")(config).to(backend.device, torch.bfloat16).eval()
    tokens = torch.randint(96, (2, 37), device=backend.device)

    def states(tokens):
        return model(tokens, use_cache=False).last_hidden_state

    with torch.no_grad(), watching() as graphs:
        actual, eager = compiled(backend, states, matmul="fusion", dynamic=dynamic)(tokens), states(tokens)
        model.double()
        exact = states(tokens)
    assert (actual - exact).norm() <= (eager - exact).norm()
    assert count_split(graphs[0][1].imported.graph) == 2 + 3 + 2


def split_readers(function, given, matmul="fusion"):
    """`count_split` after regrouping. Small graphs are also run, in ATen."""
    module = make_fx(function, decompositions(), tracing_mode="fake")(*given)
    clean_up(module.graph)
    regroup_matmuls(module.graph, Options("cuda", matmul=matmul), is_inference=True)
    module.graph.lint()
    module.recompile()
    if matmul == "fusion":
        ours, eager = copies(given, "cpu"), copies(given, "cpu")
        torch.testing.assert_close(module(*ours), function(*eager), rtol=0.05, atol=0.1)
    return count_split(module.graph)


def overwritten_weight(h, weight):
    y = llama_norm(h, weight)
    weight.zero_()
    return y


@pytest.mark.usefixtures("at_any_gain")
@pytest.mark.parametrize(
    ("norm", "readers", "expected"),
    [
        (gemma_norm, with_bias, 1),
        (dividing_norm, gated, 2),
        (llama_norm, lambda y, gate, _: (F.linear(y, gate), y), 0),
        (llama_norm, lambda y, gate, _: F.linear(y, gate).argmax(-1), 0),
        (llama_norm, lambda y, gate, _: y.flatten(0, 1).t() @ y.flatten(0, 1), 0),
        (llama_norm, lambda y, gate, _: F.linear(y.view(-1, HIDDEN // 2), gate[:, : HIDDEN // 2]), 0),
        (lambda h, weight: llama_norm(h, weight) + weight, gated, 0),
        (lambda h, weight: llama_norm(h, weight).half().bfloat16(), gated, 0),
        (lambda h, weight: llama_norm(h.sort().values, weight), gated, 0),
        (overwritten_weight, gated, 0),
    ],
)
def test_which_norms_are_split(norm, readers, expected):
    assert split_readers(block(norm, readers), operands()) == expected


@pytest.mark.usefixtures("at_any_gain")
def test_fp16_lacks_the_range_for_a_split_norm():
    assert split_readers(block(), operands(dtype=torch.float16)) == 0


@pytest.mark.parametrize(
    ("rows", "hidden", "n", "readers", "expected"),
    [
        (32768, 256, 768, gated, 2),
        (8192, 1024, 2816, gated, 0),
        (16, 256, 768, gated, 0),
        pytest.param(32768, 256, 256, with_bias, 0, marks=pytest.mark.long, id="read by cuBLAS"),
    ],
)
def test_a_norm_is_split_only_where_that_pays(rows, hidden, n, readers, expected):
    with torch._subclasses.FakeTensorMode():
        given = operands((rows,), hidden, hidden, n)
    assert split_readers(block(readers=readers), given, matmul="auto") == expected


@pytest.mark.long
@pytest.mark.parametrize(("rows", "hidden", "n"), [(32768, 256, 768), (4593, 576, 1536), (8192, 1024, 2816)])
def test_the_kernels_of_real_sizes_neither_spill_nor_serialise(monkeypatch, rows, hidden, n):
    monkeypatch.setattr("fusion.frontend.dynamo.matmuls.norms.LEAST_GAIN", 1)
    given = operands((rows,), hidden, hidden, n, make=torch.zeros)
    first, finish, last = fusion.explain(block(), *given, backend="cuda").kernels
    assert finish.bytes_moved < given[1].nbytes / 16
    for kernel in (first, last):
        usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
        assert (usage.spill_bytes, usage.serializes_wgmma) == (0, False), kernel.schedule


@pytest.mark.long
@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@pytest.mark.usefixtures("at_any_gain")
def test_training_keeps_its_norms_whole(backend):
    x, *frozen = operands()
    with watching() as graphs:
        compiled(backend, block(), matmul="fusion")(x.requires_grad_(), *frozen)
    assert count_split(graphs[0][1].imported.graph) == 0


@on_kernel_backends
def test_the_gradient_of_a_norms_weight_is_summed_in_an_epilogue(backend):
    """The norm's input needs no gradient, so no memory-bound kernel reads the gradient of its result."""

    def function(h, weight, w):
        return F.linear(llama_norm(h, weight), w)

    def weight_gradient(function, h, weight, w):
        weight = weight.detach().requires_grad_()
        return gradients([function(h, weight, w)], [weight])[0]

    _, h, _, weight, w, _ = copies(operands(), backend.device)
    with watching() as graphs:
        actual = weight_gradient(compiled(backend, function, matmul="fusion"), h, weight, w)
    eager, exact = (
        weight_gradient(function, h, weight, w),
        weight_gradient(function, h.double(), weight.double(), w.double()),
    )
    assert (actual - exact).norm() <= 1.25 * (eager - exact).norm()
    gemm, finish = report_graphs(graphs[1:], backend.name).kernels
    assert gemm.scheduler == "matmul" and finish.bytes_moved < h.nbytes / 2
