import math

import pytest
import torch
import torch.nn.functional as F
from compiled_attention import Traced, heads, moved, on_gpu_kernels, outcome
from support import long

import fusion
from fusion.ir import DataType
from fusion.ir.attention import Attention, Scores
from fusion.ir.tensor import Full, Pointwise

pytestmark = on_gpu_kernels


def qkv(**sizes):
    return heads(**sizes), heads(**sizes), heads(**sizes)


def distances(scores):
    queries, keys = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
    return queries[:, None] - keys


def causal(q, k, v):
    scores = q @ k.transpose(-2, -1) * (1 / math.sqrt(k.size(-1)))
    return F.softmax(scores.masked_fill(distances(scores) < 0, -math.inf), dim=-1) @ v


def capped_in_fp32(q, k, v):
    scores = 2 * torch.tanh(torch.matmul(q.float(), k.mT.float()) / 8)
    hidden = torch.full(scores.shape[-2:], -math.inf, device=q.device).triu(1)
    return torch.matmul((scores + hidden).softmax(-1, dtype=torch.float32).to(v.dtype), v)


def alibi_in_place(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.transpose(1, 2), k.transpose(1, 2))
    slopes = 0.5 ** torch.arange(1, q.size(1) + 1, device=q.device)
    scores.masked_fill_(distances(scores).abs() > 6, torch.finfo(scores.dtype).min)
    scores /= 4
    scores -= (slopes[:, None, None] * distances(scores).abs()).type_as(scores)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(3), v.transpose(1, 2)).mul_(2)


def by_bmm(q, k, v):
    batch, count, length, _ = q.shape
    scores = torch.bmm(q.flatten(0, 1) / 4, k.flatten(0, 1).transpose(1, 2)).view(batch, count, length, length)
    real = torch.arange(length, device=q.device) < 9 * torch.arange(1, batch + 1, device=q.device)[:, None]
    scores = torch.where(real[:, None, None], scores, torch.tensor(-1e9)).view(-1, length, length)
    return torch.bmm(torch.softmax(scores - scores.amax(-1, keepdim=True).detach(), -1), v.flatten(0, 1))


@pytest.mark.parametrize("attend", [capped_in_fp32, alibi_in_place, by_bmm])
def test_each_spelling_is_one_node(gpu, attend):
    arguments = moved(qkv(length=40, batch=2, dim=8), gpu.device)
    traced = Traced(gpu, attend).check(*arguments)
    assert traced.largest_stored < 40 * 40 and not traced.fallbacks
    assert traced(*arguments).stride() == attend(*arguments).stride()


def test_causal_attention_needs_nothing_but_its_kernel_at_any_length(gpu):
    traced = Traced(gpu, lambda *x: causal(*x).transpose(1, 2).contiguous(), dynamic=True)
    for length in 24, 37:
        traced.check(*(x.detach() for x in qkv(count=3, length=length)))
    ((node,), (region,)) = traced.nodes(Attention), traced.regions
    scores, mask, summary, _ = node.formulas
    assert isinstance(scores, Scores) and mask.dtype is DataType.Bool and isinstance(summary, Full)
    assert not any(isinstance(x, Pointwise) and x.dtype.is_narrow for x in region.graph.nodes)


def test_sinks_and_a_shared_bias_have_gradients(gpu):
    def attend(q, k, v, sinks, table):
        bias = F.embedding(distances(q @ k[:, :1].mT).clamp(-4, 4) + 4, table).permute(2, 0, 1)[None]
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        scores = torch.cat([q @ k.mT * 0.25 + bias, sinks.view(1, -1, 1, 1).expand(2, -1, 24, -1)], -1)
        return (scores - scores.max(dim=-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    learned = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((4,), (9, 4)))
    traced = Traced(gpu, attend).check(heads(4), heads(2), heads(2), *learned)
    assert all(x.qkv[1].shape[1].value == 2 for x in traced.nodes())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_a_query_that_sees_no_key_gives_what_eager_does(gpu, dtype):
    def attend(q, k, v, hidden):
        lowest = torch.zeros_like(hidden, dtype=q.dtype).masked_fill(hidden, torch.finfo(q.dtype).min)
        scores = [(q @ k.mT / 8).masked_fill(hidden, -math.inf), q @ k.mT / 8 + lowest]
        return [each.softmax(-1) @ v for each in scores]

    hidden = torch.rand(24, 24) < 0.3
    hidden[5] = True
    arguments, traced = moved((*qkv(dtype=dtype), hidden), gpu.device), Traced(gpu, attend)
    actual = outcome(traced, arguments)
    torch.testing.assert_close(actual[:2], attend(*arguments), atol=0.02, rtol=0, equal_nan=True)
    assert actual[0][:, :, 5].isnan().all() and all(x.isfinite().all() for x in actual[1:])
    assert len(traced.nodes(Attention)) == 2


def test_dropout_keeps_its_share_of_the_weights(gpu):
    def attend(q, k, v):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.25) @ v

    q, k, v = moved((heads(length=32), heads(length=32), torch.eye(32).bfloat16().repeat(2, 2, 1, 1)), gpu.device)
    traced = Traced(gpu, attend)
    dropped = traced(q.detach(), k.detach(), v).float()
    assert 0.72 < (dropped != 0).float().mean() < 0.78 and traced.nodes()
    torch.testing.assert_close(dropped, (q @ k.mT / 4).softmax(-1) * (dropped != 0).float() / 0.75, atol=0.02, rtol=0)


def returns_weights(q, k, v):
    weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v, weights


def writes_a_key(q, k, v):
    k = k.clone()
    scores = q @ k.mT / 4
    k.zero_()
    return scores.softmax(-1) @ v + k


def has_no_gradient_for_scores(q, k, v):
    with torch.no_grad():
        scores = q @ k.mT / 4
    return scores.softmax(-1) @ v


@pytest.mark.parametrize("attend", [returns_weights, has_no_gradient_for_scores])
def test_what_only_resembles_attention_stays_as_it_is(gpu, attend):
    Traced(gpu, attend).check(*qkv(), layers=0)


def test_a_write_between_the_matmuls_is_not_seen(gpu):
    Traced(gpu, writes_a_key).check(*(x.detach() for x in qkv()), layers=0)


def test_explain_says_why_the_matmuls_stay(backend):
    report = fusion.explain(returns_weights, *moved((x.detach() for x in qkv()), backend.device), backend="cuda")
    assert "its weights are used for more than" in report.fallbacks[0].reason


def test_derivatives_that_torch_computes_in_place(gpu):
    def attend(q, k, v):
        scores = q @ k.mT / 4
        return torch.maximum(scores.clamp(-1, 1), scores / 3).softmax(-1) @ v

    Traced(gpu, attend).check(*qkv())


def test_a_row_that_a_second_mask_fills_forgets_the_first(gpu):
    def attend(q, k, v, is_padding):
        scores, lowest = q @ k.mT / 4, torch.finfo(torch.bfloat16).min
        scores = scores.masked_fill(distances(scores) < 0, lowest)
        return scores.masked_fill(is_padding, lowest).softmax(-1) @ v

    Traced(gpu, attend).check(*qkv(), torch.arange(24) < 5)


@pytest.mark.long
def test_one_query_head_broadcasts_to_repeated_heads(gpu):
    def attend(q, k, v):
        return (q @ k.repeat_interleave(2, 1).mT / 4).softmax(-1) @ v.repeat_interleave(2, 1)

    Traced(gpu, attend).check(heads(1), heads(), heads())


@pytest.mark.long
def test_a_masked_softmax_is_no_plain_one(gpu):
    def attend(q, k, v, mask):
        return torch.masked.softmax(q @ k.mT / 4, -1, mask=mask) @ v

    Traced(gpu, attend).check(*(x.detach() for x in qkv()), torch.rand(2, 2, 24, 24) < 0.7, layers=0)


@pytest.mark.long
def test_an_option_that_varies_with_sizes_is_left_to_the_matmuls(gpu):
    def attend(q, k, v):
        return torch.add(q @ k.mT / 4, k[:, :, None, :, 0], alpha=k.size(2) / 32).softmax(-1) @ v

    Traced(gpu, attend, dynamic=True, matmul="auto").check(*(x.detach() for x in qkv()), layers=0)


def hides_a_bias_that_is_nan(q, k, v, _):
    scores = q @ k.mT / 4
    scores = scores - distances(scores).log1p().type_as(scores)
    return scores.masked_fill(distances(scores) < 0, torch.finfo(torch.bfloat16).min).softmax(-1) @ v


def reads_its_mask_both_ways(q, k, v, visible):
    scores = q @ k.mT / 4
    bias = torch.where(visible, distances(scores) / 8, -math.inf).type_as(scores)
    return (torch.where(visible.T, scores, -scores) + bias).softmax(-1) @ v


def overwrites_its_own_mask(q, k, v, visible):
    visible = (visible & (torch.arange(24, device=q.device) > 4)[:, None]).expand(2, 2, -1, -1)
    scores = torch.where(visible, q @ k.mT / 4, -math.inf)
    return torch.where(visible, scores, torch.finfo(torch.bfloat16).min).softmax(-1) @ v


@pytest.mark.parametrize("attend", [hides_a_bias_that_is_nan, reads_its_mask_both_ways, long(overwrites_its_own_mask)])
def test_taking_the_mask_out_of_a_score_function_changes_no_value(gpu, attend):
    Traced(gpu, attend).check(*qkv(), torch.rand(24, 24) < 0.7)
