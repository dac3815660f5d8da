"""A linear layer with its loss: whole, in chunks, and with the softmax's sums in the GEMM's epilogue."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import copies, on_kernel_backends
from support import long

import fusion
from fusion.frontend.dynamo.compiled import CompiledGraph
from fusion.frontend.dynamo.nodes import fence
from fusion.frontend.dynamo.reporting import watching

BF16 = torch.bfloat16
WHOLE, CHUNKED = 1 << 40, 6000
"""Values of the option `logits_bytes`."""
in_aten = pytest.mark.parametrize("backend", ["aten"], indirect=True)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def causal_lm(x, weight, bias, labels):
    """As Hugging Face writes it."""
    logits = F.linear(x, weight, bias)
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(wide(logits).view(-1, len(weight)), shifted.view(-1)), logits


def mean(x, weight, bias, labels):
    return causal_lm(x, weight, bias, labels)[0]


def sliced_sum(x, weight, bias, labels):
    logits = F.linear(x, weight, bias)[..., :-1, :].contiguous()
    loss = F.cross_entropy(logits.view(-1, logits.size(-1)), labels[..., 1:].reshape(-1), reduction="sum")
    return loss / (labels >= 0).sum()


def by_token(x, weight, bias, labels):
    return F.cross_entropy(wide(x @ weight.T).transpose(1, 2), labels, reduction="none")


def smoothed(x, weight, bias, labels):
    logits, classes = wide(F.linear(x, weight, bias) / 2), torch.arange(len(weight), device=x.device)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), (classes % 5).to(logits.dtype), label_smoothing=0.2)


def capped(x, weight, bias, labels, smoothing=0.0):
    logits = torch.tanh(F.linear(x, weight, bias) / 3.0) * 3.0
    return F.cross_entropy(wide(logits).flatten(0, 1), labels.flatten(), label_smoothing=smoothing), logits


def capped_and_smoothed(*arguments):
    return capped(*arguments, smoothing=0.1)[0]


def z_loss(x, weight, bias, labels):
    logits = wide(F.linear(x, weight, bias))
    penalty = logits.logsumexp(-1).square().mean()
    loss = F.nll_loss(logits.log_softmax(-1).flatten(0, 1), labels.flatten())
    loss += 0.1 * penalty
    return loss, penalty.detach()


def clipped_policy(x, weight, bias, labels):
    chosen = wide(F.linear(x, weight, bias)).log_softmax(-1).gather(-1, labels.abs().unsqueeze(-1) % 64).squeeze(-1)
    ratio, mask = (chosen / 8 - chosen.detach() / 9).exp(), labels >= 0
    return -(torch.min(ratio, ratio.clamp(max=2.0)) * mask).sum() / mask.sum()


def preference(x, weight, bias, labels):
    logits = wide(F.linear(x, weight, bias))
    chosen = logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0] - logits.logsumexp(-1)
    preferred, rejected = chosen.view(2, 2, -1).mean(-1).unbind()
    return -F.logsigmoid((preferred - rejected) / 8).mean()


def with_accuracy(x, weight, bias, labels):
    logits = F.linear(x, weight, bias)
    highest = logits.detach().amax(-1)
    return F.cross_entropy(wide(logits).flatten(0, 1), labels.flatten().clone()), highest


LOSSES = [causal_lm, mean, sliced_sum, by_token, smoothed, capped, capped_and_smoothed, z_loss, clipped_policy]
LOSSES += [preference, with_accuracy]


def layer(dtype=BF16, *, length=20, features=16, classes=256, spread=2.0, has_bias=True):
    x, weight = torch.randn(2, length, features), torch.randn(classes, features) * spread / features**0.5
    labels = torch.randint(classes, (2, length))
    labels[0, : length * 2 // 3] = -100  # A whole chunk is ignored.
    bias = torch.randn(classes).to(dtype).requires_grad_() if has_bias else None
    return x.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), bias, labels


def compiled(backend, function, logits_bytes, **settings):
    options = {"backend": backend.name, "strict": True, "matmul": "fusion", "logits_bytes": logits_bytes}
    return torch.compile(function, backend="fusion", options=options, fullgraph=True, **settings)


def step(function, arguments, *, through_all=False):
    """The results, and the gradients from the first or from all of them, each with a weight that is not 1."""
    results = function(*arguments)
    results = list(results) if isinstance(results, tuple) else [results]
    leaves = [x for x in arguments if x is not None and x.requires_grad]
    ends = [x for x in (results if through_all else results[:1]) if x.requires_grad]
    weights = [(torch.arange(x.numel()).view(x.shape) % 3 + 3).to(x) / (8 * x.numel()) ** 0.5 for x in ends]
    weights = [x.to(BF16).to(x.dtype) for x in weights]
    return [*results, *(torch.autograd.grad(ends, leaves, weights, allow_unused=True) if ends else ())]


def check(backend, ours, function, arguments, **how):
    """Holds each result's error against FP64 to eager's own, or to a few roundings where eager is nearly exact."""
    given = copies(arguments, backend.device)
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) if x is not None and x.is_floating_point() else x
        for x in given
    ]
    for got, eager, wanted in zip(
        *(step(*each, **how) for each in ((ours, given), (function, given), (function, exact)))
    ):
        assert (got is None) == (eager is None)
        if got is not None:
            assert (got.dtype, got.shape, got.requires_grad) == (eager.dtype, eager.shape, eager.requires_grad)
            unit = max(torch.finfo(given[0].dtype).eps / 2, 1e-6)
            assert (got - wanted).norm() <= 1.25 * (eager - wanted).norm() + unit * wanted.norm()


def largest_tensor(graphs):
    """The most elements of any tensor that a call or a region of these graphs gives."""
    sizes = [0]
    for _, graph in graphs:
        typical, calls = graph.imported.sizes.typical, graph.imported.calls
        sizes += (typical(x.numel) for region in graph.regions for x in region.results)
        sizes += (graph.imported.sizes.hint(x.numel()) for node in calls if torch.is_tensor(x := node.meta.get("val")))
    return max(sizes)


def matmuls(graphs):
    return sum("mm" in str(node.target) for _, graph in graphs for node in graph.imported.calls)


@in_aten
@pytest.mark.parametrize(
    "loss",
    [z_loss, *map(long, [preference, mean, sliced_sum, by_token, smoothed, capped_and_smoothed, clipped_policy])],
)
def test_large_logits_never_exist_whole(backend, loss):
    arguments = layer(torch.float32)
    with watching() as graphs:
        check(backend, compiled(backend, loss, CHUNKED), loss, arguments)
    assert largest_tensor(graphs) < 40 * 256 / 2
    assert matmuls(graphs) == 4 * (4 if loss in (by_token, preference) else 3)


@on_kernel_backends
@pytest.mark.parametrize("loss", [causal_lm, *map(long, LOSSES[1:])])
@pytest.mark.parametrize("logits_bytes", [WHOLE, long(CHUNKED)])
def test_sums_in_the_epilogue(backend, loss, logits_bytes):
    ours, (x, weight, _, labels) = compiled(backend, loss, logits_bytes), layer(has_bias=False)
    check(backend, ours, loss, (x, weight, None, labels))
    # Some rows' logits are hundreds above their targets', and others have their target far ahead.
    x = x.detach() * torch.tensor([1, 1, 1, 64, 1, 16, 1, 1, 1, 1] * 2, dtype=BF16)[:, None]
    labels[1, 6] = (weight @ x[1, 5]).argmax()
    check(backend, ours, loss, (x.requires_grad_(), weight, None, labels))


@on_kernel_backends
@pytest.mark.parametrize("dtype", [long(BF16), long(torch.half)])
@pytest.mark.parametrize(
    ("loss", "logits_bytes"), [(causal_lm, WHOLE), (mean, WHOLE), (mean, CHUNKED), (by_token, CHUNKED)]
)
def test_an_odd_vocabulary_with_a_bias(backend, dtype, loss, logits_bytes):
    x, weight, bias, labels = layer(dtype, classes=203)
    with torch.no_grad():
        bias -= 50  # The zeros of the padding would outweigh all these logits.
    check(backend, compiled(backend, loss, logits_bytes), loss, (x, weight, bias, labels))


@pytest.mark.long
def test_no_other_kernel_reads_the_logits():
    def model(x, hidden, weight, labels):
        x = x + x @ hidden
        return causal_lm(F.rms_norm(x, x.shape[-1:]), weight, None, labels)

    x, weight, _, labels = layer(length=64, classes=2048)
    report = fusion.explain(model, x, torch.eye(16, dtype=BF16), weight, labels, backend="cuda", matmul="fusion")
    others = (each for each in report.kernels if each.scheduler not in ("matmul", "gemv"))
    assert all(each.bytes_moved < labels.numel() * len(weight) for each in others)


@on_kernel_backends
def test_the_caller_may_use_the_logits_and_run_backward_twice(backend):
    ours, arguments = compiled(backend, causal_lm, WHOLE), layer(has_bias=False)
    check(backend, ours, causal_lm, arguments, through_all=True)
    given = copies(arguments, backend.device)
    loss, logits = ours(*given)
    first = torch.autograd.grad(loss, given[:2], retain_graph=True)
    logits.detach().zero_()
    torch.autograd.grad(loss + logits.sum(), given[:2], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, given[:2]), first, rtol=0, atol=0)


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize(("loss", "logits_bytes"), [(z_loss, WHOLE), (z_loss, CHUNKED), (by_token, CHUNKED)])
def test_two_backward_passes_with_different_gradients(backend, loss, logits_bytes):
    given = copies(layer(has_bias=False), backend.device)
    result = compiled(backend, loss, logits_bytes)(*given)
    total = (result[0] if loss is z_loss else result).sum()
    first, second = (torch.autograd.grad(n * total, given[:2], retain_graph=True) for n in (1, 4))
    torch.testing.assert_close(second, tuple(4 * each for each in first), rtol=0, atol=0)


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize(("loss", "logits_bytes"), [(causal_lm, WHOLE), (sliced_sum, CHUNKED), (z_loss, CHUNKED)])
def test_dynamic_shapes(backend, loss, logits_bytes):
    ours = compiled(backend, loss, logits_bytes, dynamic=True)
    with watching() as graphs:
        for length in (20, 27):
            check(backend, ours, loss, layer(length=length, classes=192))
    assert [kind for kind, _ in graphs] == ["forward", "backward"]


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize("logits_bytes", [WHOLE, CHUNKED])
@pytest.mark.parametrize("trained", [(0,), (1,), (2,), ()], ids=["input", "weight", "bias", "nothing"])
def test_frozen_operands(backend, logits_bytes, trained):
    *operands, labels = layer()
    operands = [x.detach().requires_grad_(place in trained) for place, x in enumerate(operands)]
    with watching() as graphs:
        check(backend, compiled(backend, mean, logits_bytes), mean, (*operands, labels))
    assert trained or largest_tensor(graphs) < 40 * 256


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize("logits_bytes", [WHOLE, CHUNKED])
def test_autocast_with_a_tied_transposed_weight(backend, logits_bytes):
    def loss(table, labels):
        with torch.autocast(table.device.type, BF16):
            logits = table.T[labels.abs() % 7].tanh() @ table
        return F.cross_entropy(wide(logits).flatten(0, 1), labels.flatten())

    _, weight, _, labels = layer(torch.float32, length=80)
    table = weight.detach().T.contiguous().requires_grad_()
    check(backend, compiled(backend, loss, logits_bytes), loss, (table, labels))


@pytest.mark.long
@pytest.mark.parametrize("backend", ["cpu", "emulator"], indirect=True)
def test_labels_that_are_all_ignored_or_out_of_range(backend):
    ours, (*operands, labels) = compiled(backend, mean, CHUNKED), layer(has_bias=False)
    loss, *gradients = step(ours, (*operands, torch.full_like(labels, -100)))
    assert loss.isnan() and not any(each.any() for each in gradients)
    for label in (256, -1):
        labels[1, 3] = label
        with pytest.raises((RuntimeError, IndexError), match="out of"):
            ours(*operands, labels)


def distilled(logits, labels):
    return F.cross_entropy(logits, labels) + logits.square().mean()


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (distilled, "also get a gradient from another op"),
        (lambda logits, _: F.cross_entropy(logits, logits.argmax(-1)), "its labels depend on its logits"),
    ],
)
def test_explain_says_why_a_loss_is_not_fused(loss, reason):
    x, weight, _, labels = layer()
    arguments = x[0].detach(), weight, labels[0]
    report = fusion.explain(lambda x, w, labels: loss(F.linear(x, w), labels), *arguments, backend="aten")
    assert any(reason in each.reason for each in report.fallbacks)


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM"])
def test_hugging_face_models(backend, name):
    model_class = getattr(pytest.importorskip("transformers"), name)
    sizes = {
        "vocab_size": 203 if "Bert" in name else 192,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 0,
    }
    model = model_class(model_class.config_class(**sizes, use_cache=False)).to(backend.device, BF16).eval()
    if "GPT2" in name:
        model.loss_type = "ForCausalLM"  # Otherwise it logs a warning, which breaks the graph before the loss.
    tokens = torch.randint(192, (2, 12), device=backend.device)
    extra = {"num_items_in_batch": torch.tensor(30, device=backend.device)} if "Bert" not in name else {}

    def loss_and_gradients(forward):
        outputs = forward(input_ids=tokens, labels=tokens, **extra)
        gradients = torch.autograd.grad(outputs.loss, list(model.parameters()), allow_unused=True)
        return outputs.loss, outputs.logits, gradients

    with watching() as graphs:
        got = loss_and_gradients(compiled(backend, model, WHOLE))
    torch.testing.assert_close(got, loss_and_gradients(model), rtol=2e-2, atol=1e-2)
    assert any(node.target is fence for _, graph in graphs for node in graph.imported.graph.nodes)


@in_aten
def test_a_loss_that_is_not_fused_adds_no_guards(backend):
    def loss(x, weight, labels, temperature):
        return F.cross_entropy(F.linear(x, weight) / temperature, labels)

    ours = compiled(backend, loss, WHOLE, dynamic=True)
    with watching() as graphs:
        for classes in (5, 7):
            ours(torch.randn(3, 4), torch.randn(classes, 4), torch.tensor([0, 1, 2]), classes + 10)
    assert len(graphs) == 1


@pytest.mark.long
@on_kernel_backends
def test_aten_can_run_the_graphs_that_write_in_place(backend, monkeypatch):
    def fail(_):
        raise ValueError("no launcher")

    monkeypatch.setattr(CompiledGraph, "wrapper", property(fail))
    options = {"backend": backend.name, "matmul": "fusion", "logits_bytes": CHUNKED}
    with pytest.warns(RuntimeWarning, match="no launcher"):
        check(backend, torch.compile(mean, backend="fusion", options=options), mean, layer(length=80, spread=40))


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize("logits_bytes", [WHOLE, CHUNKED])
@pytest.mark.parametrize("start", [8, 1], ids=["aligned", "misaligned"])
def test_operands_that_are_views(backend, logits_bytes, start):
    x, weight, bias, labels = layer(length=40, features=32, classes=512)
    views = (
        x.transpose(0, 1).contiguous().transpose(0, 1)[:, ::2, start:][..., :16],
        weight[::2, start:][:, :16],
        bias[::2],
    )
    arguments = *(each.detach().requires_grad_() for each in views), (labels % 256)[:, ::2]
    check(backend, compiled(backend, z_loss, logits_bytes), z_loss, arguments)


@pytest.mark.long
@on_kernel_backends
def test_two_heads_with_checkpointed_features(backend):
    def loss(x, weight, bias, labels):
        x = torch.utils.checkpoint.checkpoint(torch.tanh, x, use_reentrant=False)
        return mean(x, weight, bias, labels) + 0.5 * sliced_sum(x * 2, weight, None, labels)

    with watching() as graphs:
        check(backend, compiled(backend, loss, CHUNKED), loss, layer())
    assert largest_tensor(graphs) < 40 * 256 / 2


@pytest.mark.long
@in_aten
@pytest.mark.parametrize("bounds", [{}, {"min": 2, "max": 100}], ids=str)
def test_a_marked_length_may_shrink(backend, bounds):
    ours, arguments = compiled(backend, by_token, CHUNKED), layer(torch.float32)
    for x in (arguments[0], arguments[3]):
        torch._dynamo.mark_dynamic(x, 1, **bounds)
    ours(*arguments)
    for length in (19, 2):
        check(backend, ours, by_token, layer(torch.float32, length=length))


@pytest.mark.long
@on_kernel_backends
def test_only_the_logits_get_a_gradient(backend):
    """As when a model is given labels, and its caller trains on a loss of its own."""
    ours = compiled(backend, causal_lm, WHOLE)
    check(backend, lambda *given: ours(*given)[1], lambda *given: causal_lm(*given)[1], layer(has_bias=False))


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize("loss", [mean, by_token])
def test_many_chunks_sum_the_weights_gradient_in_fp32(backend, loss):
    with watching() as graphs:
        check(backend, compiled(backend, loss, 2000), loss, layer(length=68, has_bias=False))
    assert largest_tensor(graphs) <= 136 * 256 / 8


def updates_its_bias(x, weight, bias, labels):
    bias = bias.clone()
    losses = F.cross_entropy(F.linear(x, weight, bias).mT, labels, reduction="none")
    bias.mul_(-2)
    return losses


def reuses_its_input(x, weight, bias, labels):
    hidden = x.clone()
    logits = F.linear(hidden, weight.detach())
    hidden.data.mul_(2)
    return F.cross_entropy(logits.mT, labels.clone())


def scales_without_gradients(*arguments):
    losses = by_token(*arguments)
    with torch.no_grad():
        losses *= 2
    return losses.sum()


def has_transposed_labels(x, weight, bias, labels):
    return by_token(x, weight, bias, labels.T.contiguous().T).view(-1)


@in_aten
@pytest.mark.parametrize(
    "loss", [updates_its_bias, reuses_its_input, long(scales_without_gradients), long(has_transposed_labels)]
)
def test_writes_and_layouts_around_a_loss(backend, loss):
    check(backend, compiled(backend, loss, CHUNKED), loss, layer(torch.float32))


@pytest.mark.long
@in_aten
def test_a_token_that_is_sliced_off_may_hold_a_nan(backend):
    x, weight, bias, labels = layer(torch.float32)
    x.detach()[1, -1] = torch.nan
    check(backend, compiled(backend, sliced_sum, CHUNKED), sliced_sum, (x, weight.detach(), bias, labels))


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize("logits_bytes", [WHOLE, CHUNKED])
def test_a_bias_may_mask_classes(backend, logits_bytes):
    """Two whole blocks are masked, and with them the class that stands in for an ignored label."""
    x, weight, bias, labels = layer()
    bias.detach()[:130] = -torch.inf
    labels = labels.where(labels < 0, 130 + labels % 100)
    check(backend, compiled(backend, z_loss, logits_bytes), z_loss, (x, weight, bias, labels))


@in_aten
@pytest.mark.parametrize("dynamic", [None, long(True)])
def test_a_weight_that_is_marked_dynamic_stays_so(backend, dynamic):
    def contrastive(queries, passages):
        return F.cross_entropy(queries @ passages.T, torch.arange(len(queries)))

    ours = compiled(backend, contrastive, CHUNKED, dynamic=dynamic)
    with watching() as graphs:
        for batch in (64, 72):
            arguments = torch.randn(batch, 16), torch.randn(batch, 16)
            for each in arguments:
                torch._dynamo.mark_dynamic(each, 0)
            torch.testing.assert_close(ours(*arguments), contrastive(*arguments))
    assert len(graphs) == 1


@pytest.mark.long
@in_aten
def test_a_temperature_may_change_at_each_step(backend):
    def loss(x, weight, labels, temperature):
        return F.cross_entropy((F.linear(x, weight) / temperature).mT, labels)

    ours, (x, weight, _, labels) = compiled(backend, loss, CHUNKED), layer(torch.float32)
    with watching() as graphs, torch.no_grad():
        for temperature in (2.0, 1.5, 1.25, 1.125):
            torch.testing.assert_close(ours(x, weight, labels, temperature), loss(x, weight, labels, temperature))
    assert len(graphs) == 2


@pytest.mark.long
@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")
@in_aten
def test_torchs_linear_cross_entropy_is_fused(backend):
    def loss(x, weight, bias, labels):
        return F.linear_cross_entropy(x.flatten(0, 1), weight, labels.flatten(), linear_bias=bias)

    with watching() as graphs:
        check(backend, compiled(backend, loss, CHUNKED), loss, layer(torch.float32))
    assert largest_tensor(graphs) < 40 * 256 / 2
