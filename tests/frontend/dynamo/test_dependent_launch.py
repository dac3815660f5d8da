"""Kernels start before the previous one has ended, and load by then only the weights that nothing can be writing."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import compiled, on_kernel_backends
from support import long

import fusion
from fusion.backends.cuda import nvrtc


def operands(rows=8, width=128, device="cpu"):
    x, w, v = torch.randn(rows, width), torch.randn(width, width) / width**0.5, torch.randn(width, width) / width**0.5
    return [each.to(device, torch.bfloat16) for each in (x, w, v)]


def layer(x, w):
    return F.linear(x, w).relu()


@torch.library.custom_op("dependent_launch::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def chain(x, w, v):
    return layer(layer(x, w), v)


def updating(x, w, v):
    y = chain(x, w, v).sort().values
    v.mul_(y[0, 0])
    return y


def updating_a_view(x, w, v):
    v[:8].zero_()
    return chain(x, w, v)


def computing(x, w, v):
    return layer(layer(x, w), v.sort().values)


def after_a_bare_matmul(x, w, v):
    return layer(F.linear(x, w), v)


def after_a_custom_op(x, w, v):
    return layer(opaque(layer(x, w)), v)


def steady_counts(function, *arguments):
    """The number of steady tensors that each matmul's kernel has."""
    kernels = fusion.explain(function, *arguments, backend="cuda", matmul="fusion").kernels
    matmuls = (each for each in kernels if each.scheduler in ("matmul", "gemv"))
    return [sum(x.steady for x in each._lowered.signature.tensors) for each in matmuls]


def test_a_weight_is_steady_once_a_kernel_of_the_same_call_has_been_launched():
    assert steady_counts(chain, *operands()) == [0, 1]


@pytest.mark.parametrize("function", [updating, computing, after_a_bare_matmul, after_a_custom_op])
def test_a_weight_is_not_steady_if_a_running_kernel_may_write_it(function):
    assert steady_counts(function, *operands()) == [0, 0]


def test_a_write_to_a_view_of_a_weight_counts():
    assert steady_counts(updating_a_view, *operands())[-1] == 0


def test_work_on_an_empty_tensor_does_not_count_as_a_launch():
    def function(empty, x, w):
        return empty.exp().sort().values, layer(x, w)

    assert steady_counts(function, torch.zeros(0), *operands()[:2]) == [0]


def test_the_wait_is_in_a_loop_that_comes_before_every_load():
    (kernel,) = fusion.explain(lambda x, y: x * y, torch.randn(4096), torch.randn(1), arch="sm_90").kernels
    before, _, after = nvrtc.compile_ptx(kernel.source, "sm_90").partition("griddepcontrol.wait")
    label = before[before.rindex("$L__") :].partition(":")[0]
    assert "ld.global" not in before
    assert after.index(f"bra \t{label};") < after.index("ld.global.nc")
    assert "griddepcontrol" not in nvrtc.compile_ptx(kernel.source, "sm_80")


def test_equal_layers_after_the_first_share_a_kernel():
    x, w, v = operands()
    report = fusion.explain(
        lambda x, *ws: chain(chain(x, *ws[:2]), *ws[2:]), x, w, v, w + 1, v + 1, backend="cuda", matmul="fusion"
    )
    _, *later = (each.source for each in report.kernels)
    assert len(later) == 3 and len(set(later)) == 1


@pytest.mark.hopper_only("GEMMs that load before the wait")
@on_kernel_backends
@pytest.mark.parametrize(
    ("n", "k"), [(64, 13000), long(40000, 32)], ids=["more k-tiles than stages", "more tiles than SMs"]
)
def test_a_gemm_that_loads_its_weight_before_the_wait_agrees_with_eager(backend, n, k):
    def function(x, w, bias):
        return F.linear(x.softmax(-1), w, bias).tanh()

    given = [
        each.to(backend.device, torch.bfloat16) for each in (5 * torch.randn(24, k), torch.randn(n, k), torch.randn(n))
    ]
    gemm = fusion.explain(function, *given, backend=backend.name, matmul="fusion").kernels[-1]
    assert "weight loaded before the wait" in gemm.schedule
    assert gemm.source.index("tma_load(") < gemm.source.rindex("griddepcontrol_wait(")
    actual = compiled(backend, function, matmul="fusion")(*given)
    torch.testing.assert_close(actual, function(*given), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("in_cuda_graph", [True, False])
@pytest.mark.parametrize("rows", [1, 24])
def test_no_call_reads_a_weight_from_before_its_update(backend, rows, in_cuda_graph):
    """Each step negates the weights, by a compiled kernel and by ATen in turn. Nothing waits for the GPU meanwhile."""

    def model(x, w, v):
        for weight in (w, v, w):
            x = F.linear(F.rms_norm(x, x.shape[-1:]), weight).sigmoid()
        return x

    def negate(w, v):
        w.neg_()
        v.neg_()

    x, w, v = operands(rows, 2048, device=backend.device)
    run, update = compiled(backend, model, matmul="fusion"), compiled(backend, negate)
    expected = []
    for _ in range(2):
        update(w, v)
        torch.cuda.synchronize()
        expected.append(run(x, w, v))
        torch.testing.assert_close(expected[-1], model(x, w, v), atol=2e-2, rtol=2e-2)
    assert not torch.equal(*expected)
    wrong = torch.zeros((), dtype=torch.int64, device=backend.device)

    def step():
        results = []
        for change in (update, negate):
            change(w, v)
            results.append(run(x, w, v))
        wrong.add_(sum((got != wanted).sum() for got, wanted in zip(results, expected, strict=True)))

    step()
    if in_cuda_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    for _ in range(10_000):
        graph.replay() if in_cuda_graph else step()
    assert wrong.item() == 0


@pytest.mark.parametrize(("backend", "replays"), [long("emulator", 4), ("cuda", 10_000)], indirect=["backend"])
def test_no_decoding_step_reads_an_old_length_or_weight(backend, replays):
    """Between two steps, the cache's length and the sign of a weight change. Nothing waits for the GPU meanwhile."""
    transformers = pytest.importorskip("transformers")
    width = 1024 if backend.device.type == "cuda" else 128
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": width // 64, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_key_value_heads=1)
    model = transformers.LlamaForCausalLM(config).to(backend.device, torch.bfloat16).requires_grad_(False)
    cache, token = transformers.StaticCache(config, max_cache_len=1024), torch.tensor([[3]], device=backend.device)
    model(torch.randint(64, (1, 900), device=backend.device), past_key_values=cache)
    decode = compiled(backend, lambda token: model(token, past_key_values=cache).logits, dynamic=False)
    filled = [(x, x.clone()) for layer in cache.layers for x in (layer.keys, layer.values)]

    def step(length):
        for tensor, old in filled:
            tensor.copy_(old)
        for layer in cache.layers:
            layer.cumulative_length.fill_(length)
        model.model.layers[0].self_attn.q_proj.weight.neg_()
        return decode(token)

    expected = {length: step(length).cpu().to(backend.device) for length in (5, 700)}
    assert not torch.equal(*expected.values())
    wrong = torch.zeros((), dtype=torch.int64, device=backend.device)

    def both():
        results = [step(length) for length in expected]
        wrong.add_(sum((got != wanted).sum() for got, wanted in zip(results, expected.values(), strict=True)))

    if backend.device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            both()
        both = graph.replay
    for _ in range(replays):
        both()
    assert wrong.item() == 0
