import math

import pytest
import torch
from compiled_attention import Traced, heads, moved, on_gpu_kernels, outcome
from support import long
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import fusion
from fusion.frontend.dynamo.attention import recording
from fusion.ir.graph import topological
from fusion.ir.tensor import Full, Pointwise, Scatter


@pytest.fixture(autouse=True)
def cpu_tensors_stand_for_a_gpus(monkeypatch):
    """Torch refuses gradients on a CPU before a back end sees the call, as Inductor has no kernel."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def dense(q, k, v, score_mod=None, visible=None):
    """The output and the log-sum-exp, with `score_mod` applied to grids of positions."""
    k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.size(-1))
    grids = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
    scores = score_mod(scores, *grids) if score_mod else scores
    scores = scores.where(visible(*grids), -math.inf) if visible else scores
    return torch._safe_softmax(scores, -1) @ v, scores.logsumexp(-1)


def window(b, h, q, k):
    return (k <= q) & (q - k < 100)


@on_gpu_kernels
def test_captured_tensors_and_the_log_sum_exp_have_gradients(gpu):
    def mod(table, slopes, gain, shift):
        def score_mod(s, b, h, q, k):
            bucket = (q - k).abs() // shift
            return (s / 3).tanh() * gain + (table[h, bucket] if h.dim() else table[h][bucket]) * slopes[h] + table[0, k]

        return score_mod

    def attend(q, k, v, *captured):
        out, aux = flex_attention(q, k, v, mod(*captured), enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out, aux.lse

    captured = [x.requires_grad_() for x in (torch.randn(4, 24), torch.randn(4), torch.tensor(2.5))]
    traced = Traced(gpu, attend)
    traced.check(heads(4), heads(2), heads(2), *captured, 3, reference=lambda q, k, v, *x: dense(q, k, v, mod(*x)))
    assert all(isinstance(x.formulas[2], Full) for x in traced.nodes()) and not traced.fallbacks


@on_gpu_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, long(torch.float32)])
def test_a_mod_rounds_neither_scores_nor_their_gradients(gpu, dtype):
    """Scores near 100 would be rounded to halves in BF16."""

    def mod(bias):
        return lambda s, b, h, q, k: (400 * torch.tanh((s + 100) / 400) + bias[q, k]).to(s.dtype)

    traced = Traced(gpu, lambda q, k, v, bias: flex_attention(q, k, v, mod(bias)))
    arguments = heads(), heads(), heads(), torch.randn(24, 24, dtype=dtype, requires_grad=True)
    traced.check(*arguments, reference=lambda q, k, v, bias: dense(q, k, v, mod(bias))[0], tolerance=1)
    formulas = topological([x for node in traced.nodes() for x in node.formulas if x is not None])
    assert not any(isinstance(x, Pointwise) and x.dtype.is_narrow for x in formulas)


@on_gpu_kernels
@pytest.mark.parametrize("block", [128, (48, 160)])
def test_blocks_that_are_not_listed_stay_hidden_and_full_ones_ignore_the_mask_mod(gpu, block):
    (height, width), length = (block, block) if isinstance(block, int) else block, 300
    kinds = torch.randint(3, (2, 1, -(-length // height), -(-length // width)), device=gpu.device)
    kinds[..., 0] = 2
    lists = [((kinds == kind).sum(-1).int(), (kinds != kind).int().argsort(stable=True).int()) for kind in (1, 2)]
    mask = BlockMask.from_kv_blocks(*lists[0], *lists[1], block, window, seq_lengths=(length, length))

    def visible(b, h, q, k):
        kind = kinds[b, 0, q // height, k // width]
        return (kind == 2) | ((kind == 1) & window(b, h, q, k))

    def attend(q, k, v):
        return flex_attention(flex_attention(q, k, v, block_mask=mask), k, v, block_mask=mask)

    def reference(q, k, v):
        return dense(dense(q, k, v, None, visible)[0], k, v, None, visible)[0]

    arguments = heads(1, length), heads(1, length, batch=1), heads(1, length, batch=1)
    traced = Traced(gpu, attend).check(*arguments, reference=reference, layers=2)
    assert len(traced.nodes(Scatter)) == 2 and traced.largest_stored < length**2


@on_gpu_kernels
def test_one_graph_serves_documents_of_all_lengths(gpu):
    traced = Traced(gpu, lambda q, k, v, mask: flex_attention(q, k, v, block_mask=mask), dynamic=True)
    for length in 140, 200:
        ids = (torch.rand(length, device=gpu.device) < 0.03).cumsum(0)

        def visible(b, h, q, k, ids=ids):
            return ids[q] == ids[k]

        mask = create_block_mask(visible, None, None, length, length, gpu.device)
        arguments = (heads(3, length).detach() for _ in range(3))
        traced.check(*arguments, mask, reference=lambda q, k, v, _, visible=visible: dense(q, k, v, None, visible)[0])


@on_gpu_kernels
@pytest.mark.parametrize("reason", ["and not Float", "more than one element", "deterministic"])
def test_what_gets_no_kernel_runs_block_by_block(gpu, monkeypatch, reason):
    monkeypatch.setattr(recording, "is_deterministic", lambda: reason == "deterministic")

    def mod(table):
        return lambda s, b, h, q, k: s + (table[k].sum(-1) if "element" in reason else table[k, h])

    arguments = [heads(dtype=torch.float32 if "Float" in reason else torch.bfloat16) for _ in range(3)]
    traced = Traced(gpu, lambda q, k, v, table: flex_attention(q, k, v, mod(table)))
    table = torch.randn(24, 2, requires_grad=True)
    traced.check(*arguments, table, reference=lambda q, k, v, table: dense(q, k, v, mod(table))[0], layers=None)
    assert "block by block" in (why := traced.fallbacks["flex_attention_backward"]) and reason in why


def test_a_cpu_runs_it_block_by_block(monkeypatch):
    monkeypatch.undo()
    mask = create_block_mask(window, None, None, 150, 150, "cpu")
    arguments = [heads(1, 150, dtype=torch.float32).detach() for _ in range(3)]

    result = torch.compile(flex_attention, backend="fusion", options={"strict": True})(*arguments, block_mask=mask)
    torch.testing.assert_close(result.double(), dense(*moved(arguments, wide=True), None, window)[0], rtol=0, atol=1e-5)
    (fallback,) = fusion.explain(flex_attention, *arguments, block_mask=mask).fallbacks
    assert fallback.reason == "it runs block by block, as only NVIDIA GPUs have generated attention kernels"


@on_gpu_kernels
@pytest.mark.long
def test_a_row_of_the_lowest_scores_adds_nothing_to_the_gradients(gpu):
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, q, k: s.where(q > k, torch.finfo(torch.bfloat16).min))

    arguments = moved((heads(), heads(), heads()), gpu.device)
    exact = outcome(lambda *x: dense(*x, None, lambda b, h, q, k: q > k)[0], moved(arguments, wide=True))
    actual = outcome(Traced(gpu, attend), arguments)
    torch.testing.assert_close([x.double() for x in actual[1:]], exact[1:], rtol=0.02, atol=0.02)
