import math

import pytest
import torch
from support import target_gpu

import fusion.gemm as deep_gemm
from fusion.gemm import paged_mqa

op_by_op = pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)

E4M3, FP32 = torch.float8_e4m3fn, torch.float32
MQA, PAGED, METADATA = deep_gemm.fp8_mqa_logits, deep_gemm.fp8_paged_mqa_logits, deep_gemm.get_paged_mqa_logits_metadata


def cases(names, emulated, *others):
    """Each case on aten and on a GPU, and only a few on the emulator."""
    given = [*((name, *case) for name in ("aten", "cuda") for case in (*emulated, *others))]
    return pytest.mark.parametrize(
        f"backend,{names}", given + [("emulator", *x) for x in emulated], indirect=["backend"]
    )


def fp8(place, *shape):
    return place.scaled(*shape)[0][0]


def reference(q, weights, keys, scales):
    by_head = torch.einsum("shd,td->sht", q.double(), keys.double()).relu()
    return torch.einsum("sht,sh->st", by_head, weights.double()) * scales


def expect_logits(place, actual, expected, is_seen, cleans):
    assert actual.dtype is FP32 and actual.stride(0) % 256 == 0
    place.expect_sum(actual[is_seen], expected[is_seen], 1e6)
    assert not cleans or (actual[~is_seen] == -math.inf).all()


def expect_no_stored_scores(place, function, *args):
    if place.has_kernels:
        assert not any("allocate float32" in line for line in deep_gemm.explain(function, *args).plan)


def prefill(place, queries, heads, size, length):
    """Ranges that move along the keys, from before the first to beyond the last. The second is empty."""
    q, weights = fp8(place, queries, heads, size), place.operand(queries, heads + 4, dtype=FP32)[:, :heads]
    starts = torch.linspace(-2, length - 30, queries).int()
    ends = starts + torch.randint(20, 50, (queries,), dtype=torch.int32)
    ends[1:2] = starts[1:2]
    kv = fp8(place, length, size), place.operand(length, dtype=FP32)
    return q, kv, weights, starts.to(place.device), ends.to(place.device)


@cases("queries,heads,size,cleans", [(256, 8, 32, False), (5, 64, 128, True)], (256, 32, 64, True), (1, 16, 64, False))
def test_logits_in_ranges(place, queries, heads, size, cleans):
    q, kv, weights, starts, ends = arguments = prefill(place, queries, heads, size, 150)
    logits, keys = place.call(MQA, *arguments, cleans), torch.arange(150, device=place.device)
    is_seen = (starts[:, None] <= keys) & (keys < ends[:, None])
    expect_logits(place, logits, reference(q, weights, *kv), is_seen, cleans)
    assert MQA(*arguments, cleans)[is_seen].equal(logits[is_seen])
    expect_no_stored_scores(place, MQA, *arguments, cleans)


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize("cleans", [True, False])
def test_a_share_of_tiles_may_start_and_end_inside_a_column(place, cleans):
    deep_gemm.set_num_sms(3)
    q, kv, weights, starts, ends = prefill(place, 20, 32, 32, 4200)
    starts, ends = starts // 4 + 1400, starts // 4 + 1700
    logits, keys = place.call(MQA, q, kv, weights, starts, ends, cleans), torch.arange(4200, device=place.device)
    is_seen = (starts[:, None] <= keys) & (keys < ends[:, None])
    expect_logits(place, logits, reference(q, weights, *kv), is_seen, cleans)
    if place.has_kernels and target_gpu().has_wgmma:
        assert "even shares" in deep_gemm.explain(MQA, q, kv, weights, starts, ends, cleans).kernels[-1].schedule


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_a_range_may_start_its_row(place):
    q, kv, weights, starts, ends = prefill(place, 7, 16, 32, 150)
    logits = place.call(MQA, q, kv, weights, starts.clamp_(min=0), ends, clean_logits=False, max_seqlen_k=50)
    keys = starts[:, None] + torch.arange(50, device=place.device)
    expected = reference(q, weights, *kv).gather(1, keys.clamp(max=149))
    expect_logits(place, logits, expected, keys < ends[:, None].clamp(max=150), cleans=False)


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize(("queries", "length"), [(0, 40), (3, 0)])
def test_no_queries_or_no_keys(place, queries, length):
    assert MQA(*prefill(place, queries, 8, 32, length)).shape == (queries, length)


class Cache:
    """Requests in shuffled, padded pages. Unused slots hold NaN, and unused entries of the table name no page."""

    def __init__(self, place, lengths, queries=2, heads=32, size=128, page=64):
        self.place, self.page, self.width = place, page, 200
        self.q = fp8(place, len(lengths), queries, heads, size)
        self.weights = place.operand(len(lengths) * queries, heads, dtype=FP32)
        self.table = place.indices([[0] * (256 // page)] * len(lengths))
        self.memory = torch.empty(self.table.numel(), page * (size + 4) + 16, dtype=torch.uint8, device=place.device)
        self.cache = self.memory[:, :-16].view(-1, page, 1, size + 4)
        self.lengths = place.indices([[0] * queries] * len(lengths))
        self.fill(lengths)

    def fill(self, lengths):
        place, page, (_, queries, _, size) = self.place, self.page, self.q.shape
        self.lengths.copy_(torch.tensor(lengths)[:, None] - torch.arange(queries).flip(0))
        self.table.copy_(torch.randperm(len(self.memory)).view_as(self.table))
        keys, scales = self.memory.fill_(0xFF)[:, :-16].split([page * size, page * 4], 1)
        expected = []
        for q, weights, length, pages in zip(self.q, self.weights.split(queries), lengths, self.table):
            kv, tokens = (fp8(place, 256, size), place.operand(256, dtype=FP32)), torch.arange(length)
            slots = pages[tokens // page], tokens % page
            keys.view(-1, page, size)[slots], scales.view(FP32)[slots] = (
                kv[0].view(torch.uint8)[:length],
                kv[1][:length],
            )
            pages[-(-length // page) :] = 2**30
            expected.append(reference(q, weights, *kv)[:, : self.width])
        self.expected = torch.cat(expected)

    def arguments(self, flat=False):
        lengths = self.lengths[:, -1].contiguous() if flat else self.lengths
        with deep_gemm.backend(None if lengths.is_cuda else "aten"):
            metadata = METADATA(lengths, self.page, deep_gemm.get_num_sms())
        return self.q, self.cache, self.weights, lengths, self.table, metadata, self.width

    def check(self, logits, cleans=False):
        is_seen = torch.arange(self.width, device=logits.device) < self.lengths.view(-1, 1)
        expect_logits(self.place, logits, self.expected, is_seen, cleans)


@cases(
    "shape,flat,cleans",
    [((2, 32, 128, 64), False, False)],
    ((1, 64, 128, 64), True, True),
    ((3, 8, 32, 32), True, False),
    ((4, 16, 64, 32), False, True),
)
def test_paged_logits(place, shape, flat, cleans):
    """Five and six requests are in one class of size, and so get the same tiles."""
    for lengths in ((130, 0, 64, 200, 1), (4, 199, 65, 77, 128, 0)):
        cache = Cache(place, lengths, *shape)
        arguments = cache.arguments(flat)
        before = place.builds()  # The metadata sums over the batch, so it has kernels for each class of size.
        cache.check(place.call(PAGED, *arguments, cleans), cleans)
    assert place.builds() == before
    expect_no_stored_scores(place, PAGED, *cache.arguments(flat), cleans)


@op_by_op
def test_many_requests_are_taken_a_few_at_a_time(place, monkeypatch):
    monkeypatch.setattr(paged_mqa, "MOST_WORKSPACE_BYTES", 3 * 200 * 128)
    cache = Cache(place, range(20, 200, 27), queries=1)
    cache.check(place.call(PAGED, *cache.arguments(), indices=place.indices(range(7))))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_cuda_graph_replays_with_other_lengths(place):
    cache = Cache(place, (130, 2, 64))
    replay = place.replays(PAGED, *cache.arguments())
    cache.fill((9, 200, 0))
    cache.check(replay())


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_the_metadata_deals_out_segments_evenly(place):
    deep_gemm.set_num_sms(4)
    metadata = METADATA(place.indices([[1, 600], [0, 0], [255, 256], [9, 1400]]), 64, 4)
    assert metadata.dtype is torch.int32 and metadata.tolist() == [[0, 0], [0, 2], [3, 0], [3, 3], [4, 0]]
    place.refuses(r"num_sms is 5, but it must be get_num_sms\(\), 4", METADATA, place.indices([1]), 64, 5)
    place.refuses("block_kv is 0", METADATA, place.indices([1]), 0, 4)


@op_by_op
def test_bad_calls(place):
    def refuses(message, function, good, position, bad, **options):
        place.refuses(message, function, *good[:position], bad, *good[position + 1 :], **options)

    q, (keys, scales), weights, starts, _ = good = prefill(place, 4, 16, 64, 40)
    refuses("q has dtype torch.bfloat16", MQA, good, 0, q.bfloat16())
    refuses("kv is of type Tensor, but it must be a pair", MQA, good, 1, keys)
    refuses(r"sfkv has shape \[39\], .* kv has T = 40", MQA, good, 1, (keys, scales[1:]))
    refuses("weights has dtype torch.float64", MQA, good, 2, weights.double())
    refuses("cu_seq_len_k_start has dtype torch.int64", MQA, good, 3, starts.long())
    place.refuses("clean_logits must be False", MQA, *good, max_seqlen_k=8)
    place.refuses("max_seqlen_k is -1", MQA, *good, False, -1)
    place.refuses("q has H = 12 and D = 64, but H must be in", MQA, *prefill(place, 4, 12, 64, 40))

    _, cache, weights, lengths, table, metadata, _ = good = Cache(place, (5, 70)).arguments()
    refuses(r"kv_cache has shape .* must be \[pages, p, 1, 132\]", PAGED, good, 1, cache[..., :128])
    refuses("each page must be contiguous", PAGED, good, 1, cache[:, ::2])
    refuses("weights has 3 rows, but it must have one for each of 4 queries", PAGED, good, 2, weights[1:])
    refuses("context_lens has shape .* q has N = 2", PAGED, good, 3, lengths[:, :1].contiguous())
    refuses("block_table has dtype torch.int64", PAGED, good, 4, table.long())
    refuses("schedule_meta has shape", PAGED, good, 5, metadata[1:])
    refuses("max_context_len is 0", PAGED, good, 6, 0)
    place.refuses("with indices it must have 1", PAGED, *good, indices=place.indices([0, 1]))
