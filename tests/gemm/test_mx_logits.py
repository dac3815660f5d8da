"""`fp8_fp4_mqa_logits` and its paged form: MX operands, BF16 weights and logits, and both of DeepGEMM's signatures."""

import math

import pytest
import torch
from gemm.test_logits import Cache, prefill, reference
from support import close

import fusion.gemm as deep_gemm
from fusion.gemm import mqa

BF16, E4M3, FP32, FP4 = torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.int8
MQA, PAGED = deep_gemm.fp8_fp4_mqa_logits, deep_gemm.fp8_fp4_paged_mqa_logits

op_by_op = pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)
everywhere = pytest.mark.parametrize(
    "backend", ["aten", pytest.param("emulator", marks=pytest.mark.long), "cuda"], indirect=True
)


def mx(place, dtype, *shape):
    """Vectors with an int32 of UE8M0 scales each, whose unused bytes are NaN, and the values that they stand for."""
    (data, words), values = place.scaled(math.prod(shape[:-1]), shape[-1], block=(1, 32), dtype=dtype, packed=True)
    return (data.view(*shape[:-1], -1), words.view(shape[:-1])), values.view(shape)


def expect_logits(actual, expected, is_seen, dtype, cleans):
    assert actual.dtype is dtype and actual.stride(0) * dtype.itemsize % 1024 == 0
    close(actual[is_seen], expected[is_seen], scale=expected[is_seen].abs().max().item())
    assert not cleans or (actual[~is_seen] == -math.inf).all()


def call(place, function, *args, **kwargs):
    """Where there are kernels, one GEMM must also sum the heads."""
    if place.has_kernels:
        with deep_gemm.backend("cuda"):
            report = deep_gemm.explain(function, *args, **kwargs)
        assert not report.fallbacks and [kernel.scheduler for kernel in report.kernels].count("matmul") == 1, report
        assert not any("allocate float32" in line for line in report.plan), report
    return function(*args, **kwargs)


@everywhere
@pytest.mark.parametrize(
    ("operands", "queries", "heads", "size", "weights_dtype", "logits_dtype", "cleans"),
    [
        (None, 5, 32, 128, FP32, BF16, True),
        (None, 256, 8, 32, BF16, None, False),
        (FP4, 5, 64, 128, FP32, None, True),
        (FP4, 256, 8, 64, BF16, BF16, False),
        (E4M3, 7, 16, 32, BF16, FP32, True),
    ],
)
def test_logits_in_ranges(place, operands, queries, heads, size, weights_dtype, logits_dtype, cleans):
    q, kv, weights, starts, ends = prefill(place, queries, heads, size, 150)
    weights, keys = weights.to(weights_dtype), torch.arange(150, device=place.device)
    if operands is None:
        q, expected = (q, None), reference(q, weights, *kv)
    else:
        (q, exact_q), (kv, exact_keys) = mx(place, operands, queries, heads, size), mx(place, operands, 150, size)
        expected = reference(exact_q, weights, exact_keys, 1)
    logits = call(place, MQA, q, kv, weights, starts, ends, cleans, logits_dtype=logits_dtype)
    is_seen = (starts[:, None] <= keys) & (keys < ends[:, None])
    expect_logits(logits, expected, is_seen, logits_dtype or weights_dtype, cleans)


@everywhere
@pytest.mark.parametrize(("operands", "dtype"), [(None, FP32), (FP4, BF16)])
def test_each_signature_gives_rows_that_start_at_their_range(place, operands, dtype):
    q, kv, weights, starts, ends = prefill(place, 7, 16, 64, 150)
    if operands is None:
        q, expected = (q, None), reference(q, weights, *kv)
    else:
        (q, exact_q), (kv, exact_keys) = mx(place, operands, 7, 16, 64), mx(place, operands, 150, 64)
        expected = reference(exact_q, weights, exact_keys, 1)
    keys = starts.clamp_(min=0)[:, None] + torch.arange(50, device=place.device)
    expected, is_seen = expected.gather(1, keys.clamp(max=149)), keys < ends[:, None].clamp(max=150)
    for args, kwargs in (((50,), {}), ((False, 50), {}), ((), {"max_seqlen_k": 50})):
        logits = MQA(q, kv, weights, starts, ends, *args, **kwargs, logits_dtype=dtype)
        expect_logits(logits, expected, is_seen, dtype, cleans=False)


@op_by_op
def test_many_keys_bound_the_workspace_of_short_rows(place, monkeypatch):
    q, kv, weights, starts, ends = prefill(place, 11, 8, 32, 151)
    monkeypatch.setattr(mqa, "MOST_WORKSPACE_BYTES", 5 * 151 * 4)
    keys = starts.clamp_(min=0)[:, None] + torch.arange(50, device=place.device)
    expected = reference(q, weights, *kv).gather(1, keys.clamp(max=150))
    logits = MQA((q, None), kv, weights, starts, ends, 50)
    expect_logits(logits, expected, keys < ends[:, None].clamp(max=151), FP32, cleans=False)
    with deep_gemm.backend("cuda"):
        plan = deep_gemm.explain(MQA, (q, None), kv, weights, starts, ends, 50).plan
    assert ["float32[1, 151, 4]" in line for line in plan if "allocate float32" in line] == [True]


@everywhere
@pytest.mark.parametrize("cleans", [False, True])
def test_paged_fp8_logits_in_bf16(place, cleans):
    cache = Cache(place, (130, 0, 64, 200, 1))
    q, *rest = cache.arguments()
    logits = call(place, PAGED, (q, None), *rest, cleans, logits_dtype=BF16)
    expect_logits(logits, cache.expected, torch.arange(200, device=q.device) < cache.lengths.view(-1, 1), BF16, cleans)


@everywhere
@pytest.mark.parametrize(
    ("operands", "queries", "size", "page", "dtype", "cleans"),
    [(FP4, 2, 128, 64, FP32, False), (FP4, 1, 64, 32, BF16, True), (E4M3, 1, 128, 64, BF16, False)],
)
def test_paged_mx_logits(place, operands, queries, size, page, dtype, cleans):
    lengths = place.indices([130, 2, 64])[:, None] - torch.arange(queries, dtype=torch.int32).flip(0).to(place.device)
    (q, exact_q), ((keys, words), exact_keys) = (mx(place, operands, 3, *x) for x in ((queries, 32, size), (192, size)))
    table = torch.randperm(3 * 192 // page, dtype=torch.int32, device=place.device).view(3, -1)
    pages = torch.cat([x.view(table.numel(), -1).view(torch.uint8) for x in (keys, words)], 1)
    cache = pages[table.flatten().argsort()].view(table.numel(), page, 1, -1)
    table[1, 1:] = 2**30
    weights = place.operand(3 * queries, 32, dtype=dtype)
    metadata = lengths.new_zeros(deep_gemm.get_num_sms() + 1, 2)
    logits = call(place, PAGED, q, cache, weights, lengths, table, metadata, 150, cleans)
    expected = torch.cat([reference(*each, 1) for each in zip(exact_q, weights.split(queries), exact_keys)])
    expect_logits(
        logits, expected[:, :150], torch.arange(150, device=place.device) < lengths.view(-1, 1), dtype, cleans
    )


@op_by_op
def test_a_call_breaks_no_graph(place):
    def both(prefilling, decoding, width):
        return MQA(*prefilling, width, logits_dtype=BF16), PAGED(*decoding, True, logits_dtype=BF16)

    (_, _, *ranges), (q, *paged) = prefill(place, 7, 16, 64, 150), Cache(place, (5, 70)).arguments()
    given = (mx(place, FP4, 7, 16, 64)[0], mx(place, FP4, 150, 64)[0], *ranges), ((q, None), *paged), 60
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)
    for actual, expected in zip(compiled(*given), both(*given), strict=True):
        assert actual.dtype is BF16 and actual.stride() == expected.stride() and actual.equal(expected)


@op_by_op
def test_bad_calls(place):
    q, kv, *rest = prefill(place, 4, 16, 64, 40)
    (fp4, words), fp4_kv = mx(place, FP4, 4, 16, 64)[0], mx(place, FP4, 40, 64)[0]
    place.refuses("q holds FP4 pairs, so it must come with scales", MQA, (fp4, None), fp4_kv, *rest)
    place.refuses("q has 3 items", MQA, (fp4, words, words), fp4_kv, *rest)
    place.refuses("sfq has dtype torch.float32", MQA, (fp4, words.float()), fp4_kv, *rest)
    place.refuses(r"sfq has shape \[4, 15\]", MQA, (fp4, words[:, 1:]), fp4_kv, *rest)
    place.refuses("sfkv has dtype torch.float32", MQA, (q, words), kv, *rest)
    place.refuses("kv has dtype torch.int8", MQA, (q[..., :32].contiguous(), words), fp4_kv, *rest)
    place.refuses("logits_dtype is torch.float16", MQA, (q, None), kv, *rest, logits_dtype=torch.float16)
    place.refuses("clean_logits must be False", MQA, (q, None), kv, *rest, True, 8)
    q, *rest = Cache(place, (5, 70)).arguments()
    place.refuses("clean_logits is of type dtype", PAGED, (q, None), *rest, BF16)
    place.refuses(r"must be \[pages, p, 1, 68\]", PAGED, mx(place, FP4, 2, 2, 32, 128)[0], *rest)
