import pytest
import torch

import fusion.gemm as deep_gemm

everywhere = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)

BF16 = torch.bfloat16
OVER_BATCH, OVER_TOKENS, TO_D, TO_R = "bmk,bnk->mn", "bhd,bhr->hdr", "bhr,hdr->bhd", "bhd,hdr->bhr"


@everywhere
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_sum_over_a_batch(place, dtype):
    a, b, d = place.operand(3, 70, 64), place.operand(3, 40, 64), place.output(70, 40, dtype=dtype, margin=0)
    c = None if dtype is BF16 else d.normal_()
    expected = torch.einsum(OVER_BATCH, a.double(), b.double()) + (0 if c is None else c)
    place.call(deep_gemm.einsum, OVER_BATCH, a, b, d, c)
    place.expect_sum(d, expected, 3 * 64)


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_a_long_sum_over_a_batch_is_cut_into_parts(place):
    counts = []
    for batch in (67, 70):
        a, b, d = place.operand(batch, 24, 128), place.operand(batch, 16, 128), place.output(24, 16, margin=0).normal_()
        expected = d + torch.einsum(OVER_BATCH, a.double(), b.double())
        place.call(deep_gemm.einsum, OVER_BATCH, a, b, d, d)
        place.expect_sum(d, expected, batch * 128)
        counts.append(place.builds())
    assert counts[0] == counts[1]
    if place.has_kernels:  # The second kernel adds to `d` in place.
        report = deep_gemm.explain(deep_gemm.einsum, OVER_BATCH, a, b, d, d)
        assert "float32[16, 24, 16]" in str(report) and len(report.kernels) == 2


@pytest.mark.parametrize(
    ("backend", "expr"),
    [
        ("emulator", TO_D),
        ("emulator", OVER_TOKENS),
        *((x, y) for x in ("aten", "cuda") for y in (TO_D, TO_R, OVER_TOKENS)),
    ],
    indirect=["backend"],
)
def test_fp8(place, expr):
    def by_token(width, **options):
        (data, scales), values = place.scaled(2, 130, width, **options)
        return tuple(x.transpose(0, 1).contiguous() for x in (data, scales)), values.transpose(0, 1)

    if expr == OVER_TOKENS:
        (a, x), (b, y), d = (
            by_token(48, block=(128, 1)),
            by_token(32, block=(128, 1)),
            place.output(2, 48, 32).normal_(),
        )
        options = {"c": d, "recipe": (1, 1, 128)}
    else:
        (a, x), (b, y) = by_token(272 if expr == TO_D else 144), place.scaled(2, 144, 272, block=(128, 128))
        d, options = place.output(130, 2, 144 if expr == TO_D else 272, dtype=BF16), {}
    expected = torch.einsum(expr, x, y) + options.get("c", 0)
    place.call(deep_gemm.fp8_einsum, expr, a, b, d, **options)
    place.expect_sum(d, expected, 272)
    place.refuses("fp8_einsum has no expression 'bmk,bnk->mn'", deep_gemm.fp8_einsum, OVER_BATCH, a, b, d)
    place.refuses(
        r"sfa has shape .* but it must be \[.*ceil", deep_gemm.fp8_einsum, expr, (a[0], a[1][1:]), b, d, **options
    )
    place.refuses("b has dtype torch.int8", deep_gemm.fp8_einsum, expr, a, (b[0].view(torch.int8), b[1]), d)


@everywhere
@pytest.mark.parametrize("use_cublaslt", [False, True])
@pytest.mark.parametrize("expr", [TO_D, TO_R])
def test_a_gemm_for_each_head(place, expr, use_cublaslt):
    terms, width = (72, 24) if expr == TO_D else (24, 72)
    a, b = place.operand(3, 13, terms).transpose(0, 1), place.operand(3, 24, 80)[..., :72]
    d = place.output(13, 3, width, dtype=BF16)
    place.call(deep_gemm.einsum, expr, a, b, d, use_cublaslt=use_cublaslt, matmuls=not use_cublaslt)
    place.expect_sum(d, torch.einsum(expr, a.double(), b.double()), terms)


@everywhere
def test_heads_may_share_their_weights(place):
    a, b, d = place.operand(5, 2, 64), place.operand(16, 64).expand(2, -1, -1), place.output(5, 2, 16, dtype=BF16)
    place.call(deep_gemm.einsum, TO_D, a, b, d)
    place.expect_sum(d, torch.einsum(TO_D, a.double(), b.double()), 64)


@everywhere
def test_an_empty_batch(place):
    d = place.output(8, 16, dtype=BF16, margin=0)
    place.call(deep_gemm.einsum, OVER_BATCH, place.operand(0, 8, 64), place.operand(0, 16, 64), d, matmuls=0)
    assert not d.any()


@everywhere
def test_bad_calls(place):
    def refuses(message, *args, **kwargs):
        place.refuses(message, deep_gemm.einsum, *args, **kwargs)

    a, b, d = place.operand(2, 8, 64), place.operand(2, 16, 64), place.output(8, 16, margin=0)
    refuses("no expression 'bik,bjk->ij'; the choices are 'bmk,bnk->mn'", "bik,bjk->ij", a, b, d, d)
    refuses("c must be d", OVER_BATCH, a, b, d)
    refuses("c must be d", OVER_BATCH, a, b, d, d.clone())
    refuses("c must be None", OVER_BATCH, a, b, d.bfloat16(), d.bfloat16())
    refuses("use_cublaslt must be False", OVER_BATCH, a, b, d, d, use_cublaslt=True)
    refuses("a has shape .* must be contiguous", OVER_BATCH, a.mT.contiguous().mT, b, d, d)
    refuses("a has B = 2", OVER_BATCH, a, b[:1], d, d)
    refuses("b has dtype torch.float32", OVER_BATCH, a, b.float(), d, d)
    if place.insists_on_kernels:
        refuses("K is 32, .* multiple of 64", OVER_BATCH, place.operand(2, 8, 32), place.operand(2, 16, 32), d, d)

    a, d = place.operand(5, 2, 64), place.output(5, 2, 16, dtype=BF16)
    refuses("c must be None", TO_D, a, b, d, d)
    refuses("d has dtype torch.float32, but it must be torch.bfloat16", TO_D, a, b, d.float())
    refuses("b has shape .* last stride must be 1", TO_D, a, b.mT.contiguous().mT, d)
    refuses("a has D = 64", TO_R, a, b, d)
