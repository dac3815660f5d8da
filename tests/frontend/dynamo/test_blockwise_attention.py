"""FlexAttention in plain torch ops, on the arguments that AOTAutograd's graphs hold, against dense FP64 code."""

import math

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops import flex_attention as torch_forward
from torch._higher_order_ops import flex_attention_backward as torch_backward
from torch._higher_order_ops.flex_attention import create_fw_bw_graph
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention, noop_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from fusion.frontend.dynamo.attention import blockwise_tiles
from fusion.frontend.dynamo.attention.blockwise import flex_backward, flex_forward

SCALE = 0.3
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", "cpu-grid", "cpu-grid-unread", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """Tiles are small. The CPU also walks them as a GPU does, after and before the mask's summary has arrived."""
    monkeypatch.setattr(blockwise_tiles, "CPU_TILE_SCORES", 1)
    monkeypatch.setattr(blockwise_tiles, "GPU_TILE_SCORES", 1)
    monkeypatch.setattr(blockwise_tiles, "MIN_TILE_SIDE", 24)
    if "grid" in request.param:
        monkeypatch.setattr(blockwise_tiles, "reads_lists_at_once", lambda device: False)
    if "unread" in request.param:
        monkeypatch.setattr(blockwise_tiles.Tiling, "_summarise", lambda self: None)
    return request.param.partition("-")[0]


def identity(score, b, h, m, n):
    return score


def causal(b, h, m, n):
    return m >= n


def inputs(device, batch=2, key_batch=2, heads=4, key_heads=2, queries=45, keys=53, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = (batch, queries, heads, 8), (key_batch, keys, key_heads, 8), (key_batch, keys, key_heads, 6)
    return [torch.randn(shape, dtype=dtype, device=device).transpose(1, 2) for shape in shapes]


class Call:
    """A call of both ops. The mods take their captured tensors as further arguments."""

    def __init__(self, qkv, score_mod=identity, captured=(), mask_mod=None, mask_captured=(), block=8, blocks=None):
        self.qkv, self.score_mod, self.captured = qkv, score_mod, tuple(captured)
        self.mask_mod, self.mask_captured = mask_mod or noop_mask, tuple(mask_captured)
        q, k, _ = qkv
        if blocks is None and mask_mod is None:
            one = torch.ones(1, 1, 1, dtype=torch.int32, device=q.device)
            blocks = BlockMask.from_kv_blocks(one, one[None] - 1, BLOCK_SIZE=1 << 30, seq_lengths=(1, 1))
        elif blocks is None:
            sizes = (*q.shape[:3], k.size(2))
            blocks = create_block_mask(lambda b, h, m, n: mask_mod(b, h, m, n, *mask_captured), *sizes, q.device, block)
        score, at = q.new_zeros((), requires_grad=True), [q.new_zeros((), dtype=torch.int32) for _ in range(4)]
        with TransformGetItemToIndex():
            self.graph = make_fx(score_mod)(score, *at, *captured)
            _, self.joint = create_fw_bw_graph(score_mod, (score, *at), self.captured)
            mask_graph = make_fx(self.mask_mod)(*at, *mask_captured)
        self.rest = ((*blocks.as_tuple()[:-1], mask_graph), SCALE, {}, self.captured, self.mask_captured)
        self.grad_out = torch.randn(*q.shape[:3], qkv[2].size(3), dtype=q.dtype, device=q.device)
        self.grad_lse = torch.randn(q.shape[:3], device=q.device)

    def run(self):
        out, lse, greatest = flex_forward(*self.qkv, self.graph, *self.rest)
        *grads, others = flex_backward(
            *self.qkv, out, lse, self.grad_out, self.grad_lse, self.graph, self.joint, *self.rest
        )
        assert [grad is not None for grad in others] == [x.requires_grad for x in self.captured]
        return [out, lse, greatest, *grads, *(grad for grad in others if grad is not None)]

    def dense(self, visible=None):
        leaves = q, k, v = [x.detach().double().requires_grad_() for x in self.qkv]
        captured = [x.detach().double().requires_grad_() if x.requires_grad else x for x in self.captured]
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        scores = q @ k.mT * SCALE
        at = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
        visible = self.mask_mod(*at, *self.mask_captured) if visible is None else visible
        scores = torch.where(visible, self.score_mod(scores, *at, *captured), -math.inf)
        sees = (scores > -math.inf).any(3, keepdim=True)
        safe = torch.where(sees, scores, 0)
        out, lse = (safe.softmax(3) * sees) @ v, torch.where(sees[..., 0], safe.logsumexp(3), -math.inf) / math.log(2)
        leaves = [*leaves, *(x for x in captured if x.requires_grad)]
        grads = torch.autograd.grad(
            [out, lse], leaves, [self.grad_out.double(), self.grad_lse.double()], materialize_grads=True
        )
        return [out, lse, scores.amax(3) / math.log(2), *grads]

    def check(self, expected=None):
        for result, wanted in zip(self.run(), expected or self.dense(), strict=True):
            tolerance = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 3e-2}[result.dtype]
            torch.testing.assert_close(result.double(), wanted, atol=tolerance, rtol=tolerance)


MASKS = {
    "causal": (causal, 8),
    "window in oblong blocks": (lambda b, h, m, n: (m - n).abs() < 9, (5, 7)),
    "one block": (causal, 128),
    "blocks larger than tiles": (causal, 30),
    "scattered keys": (lambda b, h, m, n: (n // 2 % 3 == 0) | (n == 7), (4, 2)),
    "by batch and head, with rows that see no key": (lambda b, h, m, n: (n <= m - 9 * b) & (n >= 7 * h), 8),
    "no key at all": (lambda b, h, m, n: n < 0, 8),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(device, name):
    mask_mod, block = MASKS[name]
    Call(inputs(device), mask_mod=mask_mod, block=block).check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [{"key_batch": 1}, {"queries": 1, "key_heads": 1}, {"keys": 1, "key_heads": 4}])
def test_shapes_and_dtypes_with_no_block_mask(device, sizes, dtype):
    Call(inputs(device, dtype=dtype, **sizes)).check()


SCORES = {
    "soft cap": (lambda s, b, h, m, n: 2 * torch.tanh(s / 2), []),
    "slopes": (lambda s, b, h, m, n, slopes: s * slopes[h], [(4,)]),
    "whole bias": (lambda s, b, h, m, n, bias: s + bias[b, h, m, n], [(2, 4, 45, 53)]),
    "table read twice": (lambda s, b, h, m, n, x: s + x[m - n] * x[n], [(60,)]),
    "indexed in two steps": (lambda s, b, h, m, n, x: s + (x[h, n] if s.dim() else x[h][n]), [(4, 53)]),
    "indexed after an op": (lambda s, b, h, m, n, x: s + x.sin()[n], [(53,)]),
    "scalar": (lambda s, b, h, m, n, temperature: s * temperature, [()]),
    "score unused": (lambda s, b, h, m, n, x: x[n], [(53,)]),
    "hides rows": (lambda s, b, h, m, n: torch.where((m % 5 > 0) & (n > 26), s, -math.inf), []),
}


@pytest.mark.parametrize("name", SCORES)
def test_score_mods_and_the_gradients_of_their_captures(device, name):
    score_mod, shapes = SCORES[name]
    qkv = inputs(device, key_batch=1)
    captured = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    Call(qkv, score_mod, captured, causal).check()


def test_a_score_mod_that_is_nan_only_where_it_is_hidden(device):
    def score_mod(s, b, h, m, n, slopes, root):
        return s + slopes[h] * root[m - n]

    slopes, root = torch.ones(4, dtype=torch.float64, device=device), torch.arange(100.0, device=device).sqrt()
    call = Call(inputs(device), score_mod, [slopes.requires_grad_(), root], causal)
    expected = call.dense()
    root[45:] = math.nan
    call.check(expected)


def test_nan_beyond_the_live_length_is_not_read(device):
    def live(b, h, m, n, lengths):
        return (m < lengths[b]) & (n < lengths[b])

    lengths = torch.tensor([13, 40], device=device)
    call = Call(inputs(device), SCORES["soft cap"][0], mask_mod=live, mask_captured=[lengths])
    expected = call.dense()
    for x in call.qkv:
        x[0, :, 13:] = x[1, :, 40:] = math.nan
    call.check(expected)


def test_the_lists_decide_and_mask_mod_applies_only_to_partial_blocks(device):
    def ints(values):
        return torch.tensor([[values]], dtype=torch.int32, device=device)

    lists = ints([1, 0]), ints([[2, 1, 1], [0, 0, 0]]), ints([1, 2]), ints([[0, 1, 1], [2, 1, 0]])
    blocks = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=(30, 20), seq_lengths=(45, 53))
    visible = torch.zeros(45, 53, dtype=torch.bool, device=device)
    visible[:30, 40::2] = visible[:30, :20] = visible[30:, 20:] = True
    call = Call(inputs(device), mask_mod=lambda b, h, m, n: n % 2 == 0, blocks=blocks)
    call.check(call.dense(visible))


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_of_huge_negative_scores_is_a_mean(fill):
    call = Call(inputs("cpu", dtype=torch.float32), lambda s, b, h, m, n: torch.where(m == 3, fill, s))
    out, _, _, *grads = call.run()
    torch.testing.assert_close(out, call.dense()[0].float())
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("absent", ["grad_out", "grad_lse"])
def test_an_absent_gradient_counts_as_zeros(absent):
    call = Call(inputs("cpu"))
    getattr(call, absent).zero_()
    expected = call.dense()
    setattr(call, absent, None)
    call.check(expected)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
@pytest.mark.parametrize("sizes", [{}, {"key_batch": 1, "key_heads": 1, "dtype": torch.bfloat16}])
def test_layouts_are_those_that_torch_traces(order, sizes):
    qkv = [torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x) for x in inputs("cpu", **sizes)]
    call = Call(qkv)
    with FakeTensorMode() as mode, torch.no_grad():
        qkv, rest, grads = tree_map_only(
            torch.Tensor, mode.from_tensor, (qkv, call.rest, (call.grad_out, call.grad_lse))
        )
        traced = [*torch_forward(*qkv, call.graph, *rest)]
        traced += torch_backward(*qkv, *traced[:2], *grads, call.graph, call.joint, *rest)[:3]
    assert [(x.shape, x.stride(), x.dtype) for x in call.run()] == [(x.shape, x.stride(), x.dtype) for x in traced]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_they_replace_the_ops_in_aot_autograds_graphs(dynamic, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    replacements = {torch_forward: flex_forward, torch_backward: flex_backward}

    def replace(module, examples):
        for node in module.graph.nodes:
            node.target = replacements.pop(node.target, node.target)
        return make_boxed_func(torch.fx.Interpreter(module).run)

    def attend(q, k, v, table):
        bias = 2 * table
        return flex_attention(q, k, v, lambda s, b, h, m, n: s.tanh() + bias[h, m - n], blocks, SCALE, enable_gqa=True)

    qkv, table = inputs("cpu"), torch.randn(4, 60, dtype=torch.float64, requires_grad=True)
    blocks = create_block_mask(causal, None, None, 45, 53, "cpu", 16)
    call = Call(qkv, lambda s, b, h, m, n, table: s.tanh() + 2 * table[h, m - n], [table], causal)
    call.grad_lse.zero_()
    expected, _, _, *expected_grads = call.dense()
    leaves = [x.requires_grad_() for x in (*qkv, table)]
    out = torch.compile(attend, backend=aot_autograd(fw_compiler=replace), dynamic=dynamic, fullgraph=True)(*leaves)
    torch.testing.assert_close([out, *torch.autograd.grad(out, leaves, call.grad_out)], [expected, *expected_grads])
    assert not replacements


def test_batches_that_do_not_broadcast_raise():
    with pytest.raises(ValueError, match="cannot broadcast"):
        Call(inputs("cpu", batch=3)).run()


@pytest.mark.parametrize("device", ["cpu", "cpu-grid"], indirect=True)
def test_empty_blocks_cost_nothing(device):
    def flops(mask_mod):
        call = Call(inputs(device, queries=96, keys=96, dtype=torch.float32), mask_mod=mask_mod)
        with FlopCounterMode(display=False) as counter:
            call.run()
        return counter.get_total_flops()

    assert 4 * flops(lambda b, h, m, n: m // 24 == n // 24) == flops(lambda b, h, m, n: n >= 0) > 0


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
        self.nbytes = max([self.nbytes, *sizes])
        return results


def test_the_largest_tensor_does_not_grow_with_the_score_matrix():
    def largest(length):
        call = Call(inputs("cpu", 1, 1, 2, 1, length, length, torch.float32))
        with Largest() as mode:
            call.run()
        return mode.nbytes

    assert largest(2048) == largest(3072) < 2048 * 2048 * 4


@needs_gpu
def test_the_host_does_not_wait_and_a_graph_follows_its_mask():
    def live(b, h, m, n, length):
        return n < length

    slopes = torch.randn(4, dtype=torch.float64, device="cuda", requires_grad=True)
    call, longer = (
        Call(inputs("cuda"), SCORES["slopes"][0], [slopes], live, [torch.tensor(length, device="cuda")])
        for length in (9, 42)
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        call.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run()
    for old, new in zip(tree_leaves(call.rest), tree_leaves(longer.rest)):
        if isinstance(old, torch.Tensor):
            old.detach().copy_(new.detach())
    graph.replay()
    for result, wanted in zip(results, call.dense(), strict=True):
        torch.testing.assert_close(result, wanted.to(result.dtype))
