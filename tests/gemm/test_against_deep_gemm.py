"""The same arguments go to both libraries, in the forms that DeepGEMM runs on Hopper."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fusion.gemm as ours
from fusion.gemm.utils import align, calc_diff, per_block_cast_to_fp8, per_token_cast_to_fp8

if not torch.cuda.is_available():
    pytest.skip("DeepGEMM needs a GPU", allow_module_level=True)
theirs = pytest.importorskip("deep_gemm", exc_type=ImportError)

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
M, N, K = 300, 512, 1024
COUNTS = (200, 0, 128, 7)
LIMIT = 1e-5
"""One rounding to BF16 makes a difference of 1.4e-6."""


def normal(*shape, dtype=BF16):
    return torch.randn(shape, device="cuda").to(dtype)


def indices(values):
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


def quantized(x, cast=per_token_cast_to_fp8):
    if x.dim() == 2:
        return cast(x, False)
    return tuple(torch.stack(parts) for parts in zip(*(cast(each, False) for each in x)))


def weights(*shape):
    return quantized(normal(*shape), per_block_cast_to_fp8)


def function_of(library, name):
    if not hasattr(library, name):
        pytest.skip(f"this DeepGEMM has no {name}")
    return getattr(library, name)


def expect_agreement(name, *args, output, where=..., **kwargs):
    """`output` is one of the arguments, and only `where` in it is compared."""
    results = []
    for library in (theirs, ours):
        results.append(own := output.clone())
        given, named = tree_map_only(torch.Tensor, lambda x, own=own: own if x is output else x, (args, kwargs))
        function_of(library, name)(*given, **named)
    assert not results[0].equal(output) and calc_diff(results[0][where], results[1][where]) < LIMIT


@pytest.mark.parametrize("m", [1, M])
def test_dense(m):
    d = normal(m, N)
    expect_agreement("fp8_gemm_nt", quantized(normal(m, K)), weights(N, K), d, output=d)
    expect_agreement("bf16_gemm_nt", normal(m, K), normal(N, K), d, output=d)


def test_a_weight_gradient():
    a, b, d = quantized(normal(256, K)), quantized(normal(N, K)), 32 * normal(256, N, dtype=FP32)
    expect_agreement("fp8_gemm_nt", a, b, d, c=d, recipe=(1, 1, 128), output=d)


@pytest.mark.parametrize("family", ["fp8", "bf16"])
@pytest.mark.parametrize("holds_ends", [False, True])
def test_contiguous(family, holds_ends):
    ids = indices([x for group, n in enumerate(COUNTS) for x in [group] * n + [-1] * (align(n, 128) - n)])
    ends = indices([sum(align(n, 128) for n in COUNTS[:group]) + n for group, n in enumerate(COUNTS)])
    x, d = normal(len(ids), K) * (ids >= 0)[:, None], normal(len(ids), N)
    a, b = (x, normal(len(COUNTS), N, K)) if family == "bf16" else (quantized(x), weights(len(COUNTS), N, K))
    layout, options = (ends, {"use_psum_layout": True}) if holds_ends else (ids, {})
    expect_agreement(f"m_grouped_{family}_gemm_nt_contiguous", a, b, d, layout, output=d, where=ids >= 0, **options)


@pytest.mark.parametrize("family", ["fp8_fp4", "bf16"])
def test_masked(family):
    x, d, counts = normal(len(COUNTS), 256, K), normal(len(COUNTS), 256, N), indices(COUNTS)
    a, b = (x, normal(len(COUNTS), N, K)) if family == "bf16" else (quantized(x), weights(len(COUNTS), N, K))
    is_real = torch.arange(256, device="cuda") < counts[:, None]
    expect_agreement(f"m_grouped_{family}_gemm_nt_masked", a, b, d, counts, 100, output=d, where=is_real)


def test_k_grouped():
    ks, d = [256, 0, 768], normal(3, 256, N, dtype=FP32)
    x, y = normal(256, K), normal(N, K)
    stacked = x.T.contiguous(), y.T.contiguous()
    expect_agreement("k_grouped_bf16_gemm_tn_contiguous", *stacked, d, ks, indices(ks), d, output=d)
    a, b = ((torch.cat([part.flatten() for part in q.split(ks, 1)]), s) for q, s in map(quantized, (x, y)))
    expect_agreement("k_grouped_fp8_gemm_nt_contiguous", a, b, d, ks, indices(ks), d, output=d)


def test_einsums():
    d = normal(M, 4, N)
    expect_agreement("fp8_einsum", "bhr,hdr->bhd", quantized(normal(M, 4, K)), weights(4, N, K), d, output=d)
    d = normal(128, 256, dtype=FP32)
    expect_agreement("einsum", "bmk,bnk->mn", normal(129, 128, 128), normal(129, 256, 128), d, d, output=d)


def test_skipping_the_middles_of_heads():
    a, d = quantized(normal(M, K)), normal(M, N + 2 * 64)
    expect_agreement("fp8_gemm_nt_skip_head_mid", a, weights(N, K), d, (128, 64, 128), output=d)


def test_logits():
    q, kv = normal(256, 64, 128, dtype=E4M3), (normal(K, 128, dtype=E4M3), normal(K, dtype=FP32).abs())
    arguments = q, kv, normal(256, 64, dtype=FP32), indices(range(256)), indices(range(K - 256, K))
    # Builds of DeepGEMM differ in the default.
    expected, actual = (function_of(each, "fp8_mqa_logits")(*arguments, clean_logits=True) for each in (theirs, ours))
    assert actual.isinf().equal(expected.isinf())
    assert calc_diff(actual[actual.isfinite()], expected[actual.isfinite()]) < LIMIT


def test_paged_logits():
    keys, scales = normal(32, 64 * 128, dtype=E4M3), normal(32, 64, dtype=FP32).abs()
    cache = torch.cat([keys.view(torch.uint8), scales.view(torch.uint8)], 1).view(32, 64, 1, 132)
    lengths, table = indices([[499, 500], [69, 70], [255, 256], [1, 2]]), indices(torch.randperm(32)).view(4, 8)
    arguments = normal(4, 2, 64, 128, dtype=E4M3), cache, normal(8, 64, dtype=FP32), lengths, table
    is_seen, results = torch.arange(512, device="cuda") < lengths.view(-1, 1), []
    for library in (theirs, ours):
        metadata = function_of(library, "get_paged_mqa_logits_metadata")(lengths, 64, library.get_num_sms())
        results.append(library.fp8_paged_mqa_logits(*arguments, metadata, 512, clean_logits=False)[is_seen])
    assert calc_diff(*results) < LIMIT
