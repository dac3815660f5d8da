"""With the option `batch_invariant`, a sequence's results have the same bits whatever shares its batch."""

import math
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import VOCABULARY, llama
from support import close, long, target_gpu

import fusion
import fusion.gemm

on_kernels = pytest.mark.parametrize("backend", ["cpu", long("emulator"), "cuda"], indirect=True)
on_tensor_cores = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
static_and_dynamic = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
BATCHES = (1, 2, 5, 11)


def compiled(function, backend, *, dynamic=False, **options):
    options = {"backend": backend.name, "strict": True, "batch_invariant": True, **options}
    return torch.compile(function, backend="fusion", options=options, fullgraph=True, dynamic=dynamic)


def same_bits(a, b):
    return torch.equal(*(x.contiguous().view(torch.uint8) for x in (a, b)))


def assert_near(ours, reference):
    assert (ours.double() - reference).abs().mean() < 0.03 * reference.double().std()


def differing(run, *batched, sizes=BATCHES):
    """The sizes at which a batch of the last sequences gives other bits than the whole batch, and its results."""
    with torch.no_grad():
        whole = run(*batched)
        smaller = (n for n in sizes if n < len(whole))
        return [n for n in smaller if not same_bits(run(*(x[-n:].clone() for x in batched)), whole[-n:])], whole


def normalised(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True))


@pytest.mark.long
@on_tensor_cores
def test_a_norm_differs_only_without_the_option(backend):
    x = torch.randn(600, 4096, device=backend.device)
    ordinary = compiled(normalised, backend, batch_invariant=False)
    assert any(differing(ordinary, x.roll(8 * n, 0), sizes=[8])[0] for n in range(8))  # Two orders may agree by chance.
    wrong, whole = differing(compiled(normalised, backend), x, sizes=[1, 8])
    assert not wrong
    close(whole, normalised(x))


@on_kernels
@pytest.mark.parametrize(
    ("dtype", "length", "dynamic"),
    [
        (torch.float, 1000, False),
        long(torch.float, 70_000, False),
        long(torch.float, 70_000, True),
        long(torch.double, 1000, True),
    ],
)
def test_a_sum_is_accurate_and_the_same_in_any_order(backend, dtype, length, dynamic):
    x = (torch.randn(8, length, dtype=torch.double) * (4 * torch.randn(8, length)).exp()).to(dtype)
    x[1], x[2] = 0, torch.finfo(dtype).tiny
    x[3], x[3, 7] = 2.0**-34, 1
    x[4, 5], x[5, 6], x[6, :2], x[7, 9] = math.inf, -math.inf, torch.tensor([math.inf, -math.inf]), math.nan
    shuffled = x[:, torch.randperm(length)].T.contiguous()
    sums = compiled(lambda x, y: (x.sum(1), y.sum(0)), backend, dynamic=dynamic)
    along, down = (each.cpu() for each in sums(backend.move(x), backend.move(shuffled)))
    assert same_bits(along[:6], down[:6])
    exact = torch.tensor([math.fsum(row) for row in x[:4].tolist()], dtype=torch.double)
    assert ((along[:4] - exact).abs() <= torch.finfo(dtype).eps * x[:4].double().abs().sum(1)).all()
    assert along[4:6].tolist() == [math.inf, -math.inf]
    assert torch.stack([along, down])[:, 6:].isnan().all()


@pytest.mark.long
@on_kernels
@static_and_dynamic
def test_norms_and_activations_with_their_gradients(backend, dynamic):
    def layers(x):
        y = F.layer_norm(F.gelu(x) * x + x, x.shape[-1:])
        return (y * F.silu(y) + 1).log_softmax(-1) + F.group_norm(x, 2).softmax(1)

    x = torch.randn(11, 6, 333, device=backend.device).bfloat16()
    function = compiled(layers, backend, dynamic=dynamic)
    wrong, whole = differing(function, x, sizes=[1, 5])
    assert not wrong
    x, wide = x.requires_grad_(), x.detach().double().requires_grad_()
    trained, exact, seed = function(x), layers(wide), torch.randn_like(x)
    assert same_bits(trained.detach(), whole)
    assert_near(whole, exact)
    assert_near(*torch.autograd.grad(trained, x, seed), *torch.autograd.grad(exact, wide, seed.double()))


@pytest.mark.long
@on_tensor_cores
@pytest.mark.parametrize("features", [64, 67], ids=["aligned", "unaligned"])
def test_a_linear_layer_on_a_slice_that_is_contiguous_only_in_a_batch_of_one(backend, features):
    layer = torch.nn.Linear(features, 203).to(backend.device, torch.bfloat16).requires_grad_(features == 67)
    x = torch.randn(5, 9, features, device=backend.device).bfloat16()
    wrong, whole = differing(compiled(lambda x: layer(x[:, -2:]), backend), x)
    assert not wrong
    assert_near(whole, layer(x[:, -2:]))


@pytest.mark.long
@on_tensor_cores
def test_torchs_encoder_layer(backend):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 96, dropout=0.0, batch_first=True)
    layer, x = layer.to(backend.device, torch.bfloat16), torch.randn(3, 20, 64, device=backend.device).bfloat16()
    wrong, whole = differing(compiled(layer, backend), x, sizes=[1])
    assert not wrong
    assert_near(whole, layer(x))


@pytest.mark.long
@on_tensor_cores
def test_attention_ignores_the_other_queries_and_the_keys_that_it_does_not_see(backend):
    q, k, v = torch.randn(3, 2, 2, 200, 128, device=backend.device).bfloat16()
    mask = torch.ones(200, 200, dtype=torch.bool, device=backend.device).tril()
    attend = compiled(lambda *operands: F.scaled_dot_product_attention(*operands), backend)
    whole = attend(q, k, v, mask)
    for first, end in ((0, 100), (150, 190), (189, 190)):
        part = attend(q[:1, :, first:end], k[:1, :, :end], v[:1, :, :end], mask[first:end, :end])
        assert same_bits(part, whole[:1, :, first:end]), (first, end)
    assert_near(whole, F.scaled_dot_product_attention(q, k, v, mask))
    is_huge = torch.arange(200, device=backend.device) % 16 == 0  # A warp with such a row takes another path.
    beside_huge = attend(torch.where(is_huge[:, None], q * 1e4, q), k, v, mask)
    assert same_bits(beside_huge[:, :, ~is_huge], whole[:, :, ~is_huge])


@pytest.mark.long
@on_tensor_cores
def test_a_deep_matmul_differs_only_without_the_option(backend):
    x, weight = (torch.randn(n, 4096, device=backend.device).bfloat16() for n in (1200, 256))

    def layer(x):
        return F.linear(x, weight)

    if target_gpu().has_wgmma:  # Its cost model splits K differently for these two numbers of rows.
        assert differing(compiled(layer, backend, batch_invariant=False, matmul="fusion"), x, sizes=[32])[0] == [32]
    assert not differing(compiled(layer, backend), x, sizes=[1, 32])[0]


def prepared(model, backend, attention="sdpa"):
    model.set_attn_implementation(attention)
    for parameter in model.parameters():  # The default weights are so small that attention would be a plain mean.
        parameter.data.normal_(float(parameter.dim() == 1), 0.15)
    return model.to(backend.device, torch.bfloat16).eval()


def mixtral():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_hidden_layers=1, vocab_size=VOCABULARY, num_local_experts=4, **sizes)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.long
@on_tensor_cores
@static_and_dynamic
@pytest.mark.parametrize("kind", ["sdpa", "eager", "experts"])
def test_prefill(backend, kind, dynamic):
    model = prepared(mixtral(), backend) if kind == "experts" else prepared(llama()[0], backend, kind)
    tokens = torch.randint(3, VOCABULARY, (11, 70), device=backend.device)
    mask = (torch.arange(70) >= torch.randint(0, 30, (11, 1))).to(backend.device)

    def logits(tokens, mask):
        return model(tokens, attention_mask=mask, use_cache=False).logits

    wrong, whole = differing(compiled(logits, backend, dynamic=dynamic), tokens, mask)
    assert not wrong
    assert_near(whole[mask], logits(tokens, mask)[mask])


@pytest.mark.long
@on_tensor_cores
@static_and_dynamic
def test_decoding_with_a_static_cache(backend, dynamic):
    model = prepared(llama(layers=1)[0], backend)
    tokens = torch.randint(3, VOCABULARY, (11, 3), device=backend.device)
    keys, values = torch.randn(2, 11, 2, 1000, 16, device=backend.device).bfloat16()

    def decoding(step):
        def run(tokens, keys, values):
            cache = transformers.StaticCache(model.config, 1024)
            cache.update(keys, values, 0)
            return torch.cat([step(x.clone(), past_key_values=cache).logits for x in tokens.split(1, 1)], 1)

        return run

    wrong, whole = differing(decoding(compiled(model, backend, dynamic=dynamic)), tokens, keys, values)
    assert not wrong
    with torch.no_grad():
        assert_near(whole, decoding(model)(tokens, keys, values))


@pytest.mark.long
@on_tensor_cores
def test_padding_on_the_right_changes_nothing(backend):
    model = prepared(llama(layers=1)[0], backend)
    tokens = torch.randint(3, VOCABULARY, (2, 150), device=backend.device)
    mask = (torch.arange(150) < torch.tensor([[50], [150]])).to(backend.device)
    run = compiled(lambda tokens, mask: model(tokens, attention_mask=mask, use_cache=False).logits, backend)
    with torch.no_grad():
        assert same_bits(run(tokens[:1, :50].clone(), mask[:1, :50].clone()), run(tokens, mask)[:1, :50])


def orders_of_summation(report):
    """What decides the order of each sum in a plan. Its sums of doubles are exact, and so need no order."""
    schedules = "\n".join(kernel.schedule for kernel in report.kernels)
    return {
        "libraries": {each.op for each in report.fallbacks},
        "splits": set(re.findall(r"split-K \d+|keys split", schedules)),
        "key tiles": set(re.findall(r"queries x (\d+) keys", schedules)),
        "sums": set(re.findall(r"(Float|Double)\[.*\] = sum\(", report.graph)),
    }


@pytest.mark.long
def test_a_layer_of_real_width_sums_in_the_same_order_at_any_batch():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=128256, **sizes)

    def orders(batch, **options):
        with torch._subclasses.FakeTensorMode(), torch.no_grad():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            cache = transformers.StaticCache(config, 4096)
            cache.update(*torch.zeros(2, batch, 8, 5, 128, dtype=torch.bfloat16), 0)
            tokens = torch.zeros(batch, 1, dtype=torch.long)
            return orders_of_summation(fusion.explain(model, tokens, past_key_values=cache, backend="cuda", **options))

    assert orders(1, matmul="fusion")["splits"] != orders(64, matmul="fusion")["splits"]
    fixed = {"libraries": set(), "splits": set(), "key tiles": {"64"}, "sums": {"Double"}}
    for batch in (1, 2, 5, 24, 64):
        assert orders(batch, batch_invariant=True) == fixed


def test_work_that_may_depend_on_the_batch_is_named():
    def function(x, weight, rows):
        y = (x @ weight).cumsum(-1) + x[:, :1] @ weight[:1] + x.sort().values
        return F.dropout(y).index_add(0, rows, x).prod(-1)

    arguments = torch.randn(4, 8), torch.randn(8, 8), torch.tensor([0, 0, 1, 2])
    with pytest.warns(RuntimeWarning, match="cannot promise batch invariance") as caught:
        fusion.explain(function, *arguments, backend="emulator", batch_invariant=True)
    (_, *reasons, _) = str(caught.pop(RuntimeWarning).message).splitlines()
    starts = "aten.mm.default runs in a library: tensor cores", "a scan", "a random", "a scatter", "a product"
    assert sorted(start for line in reasons for start in starts if line.startswith(f"- {start}")) == sorted(starts)
    assert len(reasons) == len(starts)


@pytest.mark.long
def test_a_library_matmul_inside_one_of_our_own_ops_is_named():
    a, b, out = torch.randn(3, 64, 64).bfloat16().unbind()
    with pytest.warns(RuntimeWarning, match="a matmul runs in a library: only NVIDIA GPUs"):
        fusion.explain(fusion.gemm.bf16_gemm_nt, a, b, out.clone(), backend="cpu", batch_invariant=True)


def test_strict_refuses_a_library_call():
    x = torch.randn(4, 8)
    options = {"batch_invariant": True, "strict": True}
    with pytest.raises(Exception, match=r"aten\.mm\.default runs in a library: only NVIDIA GPUs"):
        torch.compile(lambda x: x @ x.T, backend="fusion", options=options)(x)


@pytest.mark.long
@torch._functorch.config.patch(enable_autograd_cache=True)
def test_a_cached_graph_serves_neither_another_setting_nor_hides_a_warning():
    x = torch.randn(4, 8)
    for is_invariant in (False, True, True, False):
        torch.compiler.reset()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.compile(lambda x: x @ x.T, backend="fusion", options={"batch_invariant": is_invariant})(x)
        assert any("batch invariance" in str(each.message) for each in caught) == is_invariant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matmul": "aten"}, "needs generated matmuls"),
        ({"backend": "aten"}, "needs a back end that generates kernels"),
        ({"batch_invariant": 1}, "must be True or False"),
    ],
)
def test_settings_that_contradict_it(options, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        fusion.explain(torch.relu, torch.ones(2), **{"batch_invariant": True, **options})


@pytest.mark.long
@on_tensor_cores
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("matmul", ["auto", "fusion"])
def test_quantised_weights(backend, matmul, bits):
    codes = torch.randint(0, 256, (256, 1024 * bits // 8), dtype=torch.uint8, device=backend.device)
    scales = torch.rand(256, 8, 1, device=backend.device).bfloat16()

    def layer(x):
        unpacked = codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1)
        return F.linear(x, ((unpacked.view(256, 8, 128).bfloat16() - 2 ** (bits - 1)) * scales).flatten(1))

    x = torch.randn(700, 1024, device=backend.device).bfloat16()
    report = fusion.explain(layer, x, backend=backend.name, matmul=matmul, batch_invariant=True)
    assert len(report.kernels) == 1
    wrong, whole = differing(compiled(layer, backend, matmul=matmul), x, sizes=[1, 24, 130])
    assert not wrong
    assert_near(whole, layer(x))
