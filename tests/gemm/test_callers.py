"""The names that vLLM 0.36, SGLang 1.0 and transformers use on Hopper, and their ways of calling them."""

import importlib
import sys

import numpy as np
import pytest
import torch
from gemm.test_logits import Cache, prefill, reference

import fusion

BF16, FP32 = torch.bfloat16, torch.float32

everywhere = pytest.mark.parametrize(
    "backend", ["aten", pytest.param("emulator", marks=pytest.mark.long), "cuda"], indirect=True
)

NAMES = {
    "deep_gemm": """__version__ bf16_gemm_nn bf16_gemm_nt bf16_m_grouped_gemm_nt_masked ceil_to_ue8m0 fp8_einsum
        fp8_fp4_gemm_nt fp8_fp4_mqa_logits fp8_fp4_paged_mqa_logits fp8_gemm_nt fp8_m_grouped_gemm_nt_masked
        fp8_mqa_logits fp8_paged_mqa_logits get_deterministic_algorithms get_k_alignment_for_contiguous_layout
        get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor get_m_alignment_for_contiguous_layout
        get_mk_alignment_for_contiguous_layout get_num_sms get_paged_mqa_logits_metadata get_pdl
        get_theoretical_mk_alignment_for_contiguous_layout m_grouped_bf16_gemm_nn_contiguous
        m_grouped_bf16_gemm_nt_contiguous m_grouped_bf16_gemm_nt_masked m_grouped_fp8_fp4_gemm_nn_contiguous
        m_grouped_fp8_fp4_gemm_nt_contiguous m_grouped_fp8_gemm_nt_contiguous m_grouped_fp8_gemm_nt_masked
        per_block_cast_to_fp8 per_custom_dims_cast_to_fp8 per_token_cast_to_fp4 per_token_cast_to_fp8
        set_block_size_multiple_of set_ignore_compile_dims set_mk_alignment_for_contiguous_layout set_num_sms set_pdl
        tf32_hc_prenorm_gemm transform_sf_into_required_layout use_deterministic_algorithms""",
    "deep_gemm.mega": "SymmBuffer",
    "deep_gemm.testing": "bench bench_kineto calc_diff count_bytes",
    "deep_gemm.testing.bench": "bench_kineto",
    "deep_gemm.testing.numeric": "calc_diff",
    "deep_gemm.utils": "align get_tma_aligned_size layout math per_token_cast_to_fp8",
    "deep_gemm.utils.layout": "get_mn_major_tma_aligned_packed_ue8m0_tensor get_mn_major_tma_aligned_tensor",
    "deep_gemm.utils.math": "pack_ue8m0_to_int transpose_packed_fp4 unpack_ue8m0_from_int",
}
PROBED = "fp8_fp4_sparse_mqa_logits fp8_mega_moe get_bf16_mega_gate_config get_compile_mode localize mega_mhc"
"""Callers take another path if these are missing, so a stand-in that raises would break them."""


@pytest.fixture
def deep_gemm():
    def taken_out():
        return {key: sys.modules.pop(key) for key in [*sys.modules] if key.partition(".")[0] == "deep_gemm"}

    real = taken_out()
    fusion.alias("deep_gemm")
    yield importlib.import_module("deep_gemm")
    taken_out()
    sys.modules.update(real)


def test_each_name_resolves(deep_gemm):
    for module, names in NAMES.items():
        assert [name for name in names.split() if not hasattr(importlib.import_module(module), name)] == []
    assert [name for name in PROBED.split() if hasattr(deep_gemm, name)] == []
    assert deep_gemm.testing.bench is sys.modules["deep_gemm.testing.bench"].bench


def test_mega_moe_exists_and_says_why_it_raises(deep_gemm):
    assert {"fp8_fp4_mega_moe", "get_symm_buffer_for_mega_moe", "transform_weights_for_mega_moe"} < {
        *deep_gemm.mega.__all__
    }
    for name in deep_gemm.mega.__all__:
        with pytest.raises(NotImplementedError, match=f"does not provide {name}.*several GPUs"):
            getattr(deep_gemm, name)(None, hidden=128)


def test_a_compiled_caller_breaks_no_graph(deep_gemm):
    def quantize(x):
        import deep_gemm.utils.layout

        q, s = deep_gemm.per_custom_dims_cast_to_fp8(x, (0, 1), False)
        return q.float(), deep_gemm.utils.layout.get_mn_major_tma_aligned_packed_ue8m0_tensor(s)

    x = torch.randn(3, 4, 16)
    compiled = torch.compile(quantize, backend="fusion", fullgraph=True, options={"backend": "aten"})
    with fusion.gemm.backend("aten"):
        assert all(actual.equal(expected) for actual, expected in zip(compiled(x), quantize(x), strict=True))


def weights_of(place, deep_gemm, groups, n, k):
    """Parameters with scales for blocks of 128 by 128, prepared as vLLM does, and their values."""
    (data, scales), values = place.scaled(groups, n, k, block=(128, 128))
    scales = deep_gemm.transform_sf_into_required_layout(
        sf=scales, mn=n, k=k, recipe=(1, 128, 128), num_groups=groups, is_sfa=False, disable_ue8m0_cast=True
    )
    return tuple(torch.nn.Parameter(x, requires_grad=False) for x in (data, scales)), values


def activations(place, deep_gemm, *shape):
    (data, scales), values = place.scaled(*shape)
    return (data, deep_gemm.utils.layout.get_mn_major_tma_aligned_tensor(scales)), values


@everywhere
def test_a_linear_layer(place, deep_gemm):
    """`disable_ue8m0_cast` changes no bit, even where the scales are no powers of two."""
    (b, exact_b), (a, exact_a) = weights_of(place, deep_gemm, 1, 192, 256), activations(place, deep_gemm, 7, 256)
    results = [place.output(5, 192, dtype=BF16, margin=0) for _ in range(2)]
    with torch.inference_mode():
        for d, flag in zip(results, (False, True)):
            place.call(deep_gemm.fp8_gemm_nt, (a[0][:5], a[1][:5]), (b[0][0], b[1][0]), d, disable_ue8m0_cast=flag)
    place.expect_sum(results[0], exact_a[:5] @ exact_b[0].T, 256)
    assert results[0].equal(results[1])


@everywhere
@pytest.mark.parametrize(
    ("block", "packed", "options"),
    [((32, 32), False, {"recipe": (1, 32, 32)}), ((1, 32), True, {"recipe_a": (1, 32), "recipe_b": (1, 32)})],
)
def test_a_linear_layer_with_small_blocks(place, deep_gemm, block, packed, options):
    a, exact_a = place.scaled(5, 128, block=(1, 32), packed=packed)
    (b, exact_b), d = place.scaled(64, 128, block=block, packed=packed), place.output(5, 64, dtype=BF16)
    place.call(deep_gemm.fp8_fp4_gemm_nt, a, b, d, **options)
    place.expect_sum(d, exact_a @ exact_b.T, 128)


@everywhere
@pytest.mark.parametrize("holds_ends", [False, True])
def test_contiguous_experts(place, deep_gemm, holds_ends):
    """The rows are a worst-case bound, as in transformers: no multiple of the alignment, and unused at the end."""
    alignment = deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(133, 3)
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    assert alignment == deep_gemm.get_m_alignment_for_contiguous_layout() == 128
    ids = place.indices([0] * 3 + [-1] * 125 + [2] * 130 + [-1] * 256)
    (b, exact_b), (a, exact_a) = weights_of(place, deep_gemm, 3, 128, 128), activations(place, deep_gemm, 514, 128)
    a[1][ids < 0] = torch.nan
    layout, d = place.indices([3, 128, 258]) if holds_ends else ids, place.output(514, 128, dtype=BF16, margin=0)
    options = {"use_psum_layout": holds_ends, "disable_ue8m0_cast": True}
    place.call(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, a, b, d, layout, **options)
    for group in (0, 2):
        place.expect_sum(d[ids == group], exact_a[ids == group] @ exact_b[group].T, 128)


@everywhere
@pytest.mark.parametrize("is_fp8", [True, False])
def test_masked_experts(place, deep_gemm, is_fp8):
    if is_fp8:
        (b, exact_b), (a, exact_a) = (
            weights_of(place, deep_gemm, 3, 128, 128),
            activations(place, deep_gemm, 3, 30, 128),
        )
    else:
        exact_a, exact_b = (a := place.operand(3, 30, 128)).double(), (b := place.operand(3, 128, 128)).double()
    function = deep_gemm.fp8_m_grouped_gemm_nt_masked if is_fp8 else deep_gemm.bf16_m_grouped_gemm_nt_masked
    counts, d = [30, 0, 7], place.output(3, 30, 128, dtype=BF16, margin=0)
    assert function(a, b, d, masked_m=place.indices([0, 0, 0]), expected_m=16) is None and d.isnan().all()
    place.call(function, a, b, d, place.indices(counts), 16)
    for group, count in enumerate(counts):
        place.expect_sum(d[group, :count], exact_a[group, :count] @ exact_b[group].T, 128)
    if is_fp8:
        overlap = {"enable_overlap": True, "max_block_n": 256, "signal": place.indices([0])}
        place.refuses("do not signal finished tiles", function, a, b, d, place.indices(counts), 16, **overlap)


@everywhere
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_projection_for_each_head(place, deep_gemm, tokens):
    """The activations are stored head by head, with MN-major scales, and passed as transposed views."""
    b, exact_b = weights_of(place, deep_gemm, 2, 128, 256)
    a, exact_a = activations(place, deep_gemm, 2, tokens, 256)
    d = place.output(tokens, 2, 128, dtype=BF16, margin=0)
    arguments = deep_gemm.fp8_einsum, "bhr,hdr->bhd", tuple(x.transpose(0, 1) for x in a), b, d
    place.refuses("does not quantise d", *arguments, use_128x4_sfd_layout=True)
    place.call(*arguments, recipe=(1, 128, 128), use_128x4_sfd_layout=False)
    place.expect_sum(d, torch.einsum("hbr,hdr->bhd", exact_a, exact_b), 256)


@everywhere
def test_an_indexer_in_a_prefill(place, deep_gemm):
    q, kv, weights, starts, ends = prefill(place, 6, 32, 128, 150)
    expected, columns = reference(q, weights, *kv), torch.arange(150, device=place.device)
    keys = starts.clamp_(min=0)[:, None] + columns[:64]
    is_seen = keys < ends[:, None].clamp(max=150)
    for logits in (
        deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, starts, ends, 64, logits_dtype=FP32),
        deep_gemm.fp8_mqa_logits(q, kv, weights, starts, ends, clean_logits=False, max_seqlen_k=64),
        deep_gemm.fp8_mqa_logits(q, kv, weights, starts, ends, clean_logits=False).gather(1, keys.clamp(max=149)),
    ):
        place.expect_sum(logits[is_seen], expected.gather(1, keys.clamp(max=149))[is_seen], 1e6)


@everywhere
@pytest.mark.parametrize("queries", [1, 4])
def test_an_indexer_in_decoding(place, deep_gemm, queries):
    """For four queries a request, vLLM asks for a schedule of half as many SMs."""
    cache = Cache(place, (130, 4, 200), queries)
    metadata = deep_gemm.get_paged_mqa_logits_metadata(cache.lengths, 64, deep_gemm.get_num_sms() // (queries // 4 + 1))
    rest = cache.cache, cache.weights, cache.lengths, cache.table, metadata, cache.width
    cache.check(place.call(deep_gemm.fp8_fp4_paged_mqa_logits, (cache.q, None), *rest, logits_dtype=FP32))
    cache.check(deep_gemm.fp8_paged_mqa_logits(cache.q, *rest[:4], torch.full_like(metadata, -7), 200, False))


@pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)
def test_sizes_and_settings_may_be_numpy_integers(place):
    (a, x), (b, y) = place.scaled(2, 48, 128), place.scaled(2, 24, 128)
    d, counts = place.output(2, 48, 24, dtype=torch.bfloat16), place.indices([48, 48])
    fusion.gemm.set_num_sms(np.int64(8))
    fusion.gemm.set_mk_alignment_for_contiguous_layout(np.int32(64))
    assert {type(fusion.gemm.get_num_sms()), type(fusion.gemm.get_mk_alignment_for_contiguous_layout())} == {int}
    fusion.gemm.fp8_m_grouped_gemm_nt_masked(a, b, d, counts, np.int64(47), recipe=[*np.array([1, 1, 128])])
    place.expect_sum(d, x @ y.mT, 128)
