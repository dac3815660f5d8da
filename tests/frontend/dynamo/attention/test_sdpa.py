import math

import pytest
import torch
import torch.nn.functional as F
from compiled_attention import Traced, heads, moved, on_gpu_kernels, outcome
from support import long
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import fusion
from fusion.frontend.dynamo.attention import recording
from fusion.ir import DataType
from fusion.ir.attention import AttentionGradients, Scores
from fusion.ir.tensor import Copy, Full

pytestmark = on_gpu_kernels
LOWEST = torch.finfo(torch.bfloat16).min


def qkv(**sizes):
    return heads(**sizes), heads(**sizes), heads(**sizes)


def causal(queries, keys, device):
    return torch.arange(keys, device=device) <= torch.arange(queries, device=device)[:, None]


def repeat_kv(x, groups):
    batch, count, length, dim = x.shape
    return x[:, :, None, :, :].expand(batch, count, groups, length, dim).reshape(batch, count * groups, length, dim)


def has_summary(node):
    return not isinstance(node.formulas[2], Full)


def test_causal_attention_is_aligned_at_the_top_left_and_needs_no_summary(gpu):
    traced = Traced(gpu, lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.4))
    traced.check(heads(length=20), heads(length=33), heads(length=33, dim=8))
    assert not any(map(has_summary, traced.nodes())) and not traced.fallbacks
    assert all(isinstance(x.formulas[0], Scores) for x in traced.nodes())


def test_masks_of_any_shape_and_type(gpu):
    """The first mask hides a whole row, and the fourth adds the lowest number to a whole row."""
    hidden = torch.rand(2, 1, 24, 24) < 0.5
    hidden[0, 0, 3] = True
    added = torch.zeros(24, 24, dtype=torch.bfloat16)
    masks = [
        ~hidden,
        ~hidden[1, :, :1],
        added.masked_fill(hidden[0], -math.inf),
        added.masked_fill(hidden[0, 0], LOWEST),
    ]

    def attend(q, k, v, *masks):
        return [sdpa(q, k, v, mask) for mask in masks]

    def written_out(q, k, v, *masks):
        scores = q @ k.mT / 4
        scores = [scores + (x if x.is_floating_point() else torch.where(x, 0, -math.inf)) for x in masks]
        return [torch._safe_softmax(each, -1) @ v for each in scores]

    traced = Traced(gpu, attend).check(*qkv(), *masks, layers=4, reference=written_out)
    assert all(map(has_summary, traced.nodes()))


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_bias_gets_its_gradient_at_its_own_shape(gpu, monkeypatch, deterministic):
    monkeypatch.setattr(recording, "is_deterministic", lambda: deterministic)

    def attend(q, k, v, bias, real):
        return sdpa(q, k, v, torch.where(real[:, None, None], bias, LOWEST))

    bias, real = torch.randn(1, 2, 24, 24).bfloat16().requires_grad_(), torch.arange(24) < torch.tensor([[24], [9]])
    traced = Traced(gpu, attend).check(*qkv(), bias, real)
    (node,) = traced.nodes(AttentionGradients)
    assert node.deterministic == deterministic and has_summary(node)
    assert deterministic or all(x.numel.value < 2 * bias.numel() for region in traced.regions for x in region.results)


def test_repeated_heads_are_never_copied(gpu):
    def attend(q, k, v):
        return (
            sdpa(q, k, v, enable_gqa=True),
            sdpa(q, repeat_kv(k, 3), repeat_kv(v, 3)),
            sdpa(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, dim=-3)),
            sdpa(q, repeat_kv(k, 3), v.repeat(1, 3, 1, 1)),
        )

    traced = Traced(gpu, attend).check(heads(6), heads(2), heads(2), layers=4)
    assert sorted(x.qkv[1].shape[1].value for x in traced.nodes()) == [2] * 6 + [6] * 2


def test_operands_of_other_ranks_and_ones_that_broadcast(gpu):
    def attend(q, k, v, mask):
        five = [torch.unflatten(x, 1, (2, 2)) for x in (q, k, v)]
        return sdpa(q[0], k[0], v[0], mask[0]), sdpa(*five, mask[:, None]), sdpa(q, k[:1, :1], v[:1, :1])

    arguments = moved((*qkv(count=4), torch.rand(2, 1, 24, 24) < 0.7), gpu.device)
    traced = Traced(gpu, attend).check(*arguments, layers=3)
    assert [x.stride() for x in traced(*arguments)] == [x.stride() for x in attend(*arguments)]


def test_a_mask_of_positions_and_small_tensors_is_never_stored_and_has_one_summary(gpu):
    def attend(q, k, v, real):
        mask = (causal(64, 64, q.device) & real[:, None, None].bool()).expand(1, 1, 64, 64)
        for _ in range(3):
            q = sdpa(q, k, v, mask).transpose(1, 2).contiguous().transpose(1, 2)
        return q

    traced = Traced(gpu, attend).check(*qkv(batch=1, length=64), (torch.arange(64) > 5).long()[None], layers=3)
    assert traced.largest_stored < 64 * 64
    assert all(x.formulas[1].dtype is DataType.Bool for x in traced.nodes())
    assert sum(x.boundary for x in traced.nodes(Copy)) == 2


def test_autocast_rounds_the_operands(gpu):
    def attend(q, k, v, mask):
        with torch.autocast(q.device.type, torch.bfloat16):
            return sdpa(q, k, v, mask)

    arguments = *qkv(dtype=torch.float32), torch.randn(24, 24)
    traced = Traced(gpu, attend).check(*arguments)
    assert traced(*moved(arguments, gpu.device)).dtype is torch.bfloat16


def test_the_output_may_be_written(gpu):
    Traced(gpu, lambda q, k, v: sdpa(q[0], k[0], v[0]).mul_(2)).check(*qkv())


@pytest.mark.parametrize("is_causal", [False, True])
def test_multi_head_attention(gpu, is_causal):
    def attend(x, weight, padding):
        masks = (
            {"attn_mask": ~causal(24, 24, x.device), "is_causal": True} if is_causal else {"key_padding_mask": padding}
        )
        unused = None, None, None, False, 0.0
        return F.multi_head_attention_forward(
            x, x, x, 32, 2, weight, *unused, weight[:32], None, need_weights=False, **masks
        )[0]

    x, weight = torch.randn(24, 2, 32).bfloat16().requires_grad_(), torch.randn(96, 32).bfloat16() / 6
    Traced(gpu, attend, matmul="auto").check(x, weight, torch.rand(2, 24) < 0.3)


def test_one_graph_serves_all_lengths(gpu):
    def attend(q, k, v, real):
        return sdpa(q, k, v, causal(q.size(2), k.size(2), q.device) & real[:, None, None])

    traced = Traced(gpu, attend, dynamic=True)
    for queries, keys in (19, 27), (30, 21):
        traced.check(heads(3, queries), heads(3, keys), heads(3, keys), torch.rand(2, keys) < 0.8)


def test_dropout_draws_alike_with_and_without_gradients_and_checkpoints(gpu):
    def attend(q, k, v):
        return sdpa(q, k, v, dropout_p=0.25)

    def seeded(function, arguments):
        torch.manual_seed(3)
        return outcome(Traced(gpu, function), arguments)

    q, k, v = moved((heads(length=32), heads(length=32), torch.eye(32).bfloat16().repeat(2, 2, 1, 1)), gpu.device)
    trained = seeded(attend, (q, k, v))
    assert seeded(attend, (q.detach(), k.detach(), v))[0].equal(trained[0])
    recomputed = seeded(lambda *x: checkpoint(attend, *x, use_reentrant=False), (q, k, v))
    torch.testing.assert_close(recomputed, trained)
    kept = trained[0] != 0
    assert 0.72 < kept.float().mean() < 0.78
    exact = outcome(lambda q, k, v: (q @ k.mT / 4).softmax(-1) * kept / 0.75 @ v, moved((q, k, v), wide=True))
    torch.testing.assert_close([x.double() for x in trained], exact, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("dtype", "dim", "matmul", "reason"),
    [(torch.float32, 16, "auto", "and not Float"), (torch.bfloat16, 16, "aten", 'matmul="aten"')],
)
def test_explain_says_why_aten_runs_attention(backend, dtype, dim, matmul, reason):
    arguments = moved(qkv(dim=dim, dtype=dtype), backend.device)
    report = fusion.explain(lambda *x: sdpa(*x), *arguments, backend="cuda", matmul=matmul)
    assert len(report.fallbacks) == 2 and all(reason in each.reason for each in report.fallbacks)


@pytest.mark.parametrize("fault", ["type", "head dim", "length", "heads", "mask"])
def test_mismatched_operands_raise_before_anything_runs(gpu, fault):
    def attend(log, q, k, v, mask):
        return sdpa(q, k, v, mask) + log.add_(1)

    key = heads(
        **{"type": {"dtype": torch.half}, "head dim": {"dim": 8}, "length": {"length": 9}, "heads": {"count": 3}}.get(
            fault, {}
        )
    )
    value = key if fault == "heads" else heads()
    mask = torch.ones(5, 24, dtype=torch.bool) if fault == "mask" else None
    arguments = moved((torch.zeros(()), heads(), key, value, mask), gpu.device)
    with pytest.raises(RuntimeError):
        Traced(gpu, attend)(*arguments)
    assert arguments[0] == 0


@pytest.mark.parametrize("form", ["region", long("cond")])
def test_attention_in_a_body_is_rewritten_as_outside(gpu, form):
    def attend(q, k, v):
        return sdpa(q, k, v, is_causal=True).contiguous() * 2

    region = torch.compiler.nested_compile_region(attend)

    def function(q, k, v):
        if form == "cond":
            return torch.cond(q.abs().sum() > 0, attend, lambda q, k, v: attend(k, q, v), (q, k, v))
        return region(q, k, v) + region(k, q, v)

    traced = Traced(gpu, function).check(*qkv(), layers=None)
    assert len(traced.nodes(AttentionGradients)) == 1 + (form == "cond") and not traced.fallbacks
