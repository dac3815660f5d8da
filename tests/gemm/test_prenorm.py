import pytest
import torch

import fusion.gemm as deep_gemm

everywhere = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)

FP32 = torch.float32
M, N, K = 13, 24, 5 * 64


def tf32(x):
    """The nearest value with ten bits after the point. A tie goes to the even one."""
    bits = x.contiguous().view(torch.int32)
    return torch.where(x.isnan(), x, ((bits + 0xFFF + (bits >> 13 & 1)) & -0x2000).view(FP32))


@everywhere
def test_the_gemm_and_the_squares(place):
    a, b, d, sqr_sum = place.operand(M, K), place.operand(N, K, dtype=FP32), place.output(M, N), place.output(M)
    place.call(deep_gemm.tf32_hc_prenorm_gemm, a, b, d, sqr_sum)
    place.expect_sum(d, a.double() @ tf32(b).double().T, K)
    place.expect_sum(sqr_sum, a.double().square().sum(1), K)


@everywhere
@pytest.mark.parametrize("blocks", [[2, 2, 1], [1] * 5, [1] * 5 + [0, 0]], ids=["uneven", "even", "some-empty"])
def test_splits_take_runs_of_blocks(place, blocks):
    splits, lengths = len(blocks), [64 * count for count in blocks]
    a, b = place.operand(M, K), place.operand(N, K, dtype=FP32)
    d, sqr_sum = place.output(splits, M, N), place.output(splits, M)
    place.call(deep_gemm.tf32_hc_prenorm_gemm, a, b, d, sqr_sum, splits, matmuls=len(set(blocks) - {0}))
    runs = list(zip(a.double().split(lengths, 1), tf32(b).double().split(lengths, 1)))
    place.expect_sum(d, torch.stack([x @ y.T for x, y in runs]), K)
    place.expect_sum(sqr_sum, torch.stack([x.square().sum(1) for x, _ in runs]), K)


@everywhere
def test_b_is_exactly_tf32_over_its_range_and_infinities_pass(place):
    a, b = torch.zeros(M, K, dtype=torch.bfloat16), torch.zeros(N, K)
    a[:, :M] = torch.eye(M)
    a[-2:, 0] = torch.tensor([torch.inf, torch.nan])
    b[:, :M] = torch.randn(N, M) * 2.0 ** torch.randint(-100, 120, (N, M))
    ties, largest = [1 + 2**-11, 1 + 3 * 2**-11], (2 - 2**-10) * 2.0**127
    b[:9, 0] = torch.tensor([1, -1, 0, *ties, largest, torch.inf, -torch.inf, torch.nan])
    d, sqr_sum = place.output(M, N), place.output(M)
    place.call(deep_gemm.tf32_hc_prenorm_gemm, a.to(place.device), b.to(place.device), d, sqr_sum)
    expected = (a.double()[:, None] * tf32(b).double()).sum(-1)
    torch.testing.assert_close(d.double().cpu(), expected, rtol=0, atol=0, equal_nan=True)


@everywhere
@pytest.mark.parametrize(("m", "k"), [(0, K), (M, 0)])
def test_an_empty_a(place, m, k):
    a, b, d, sqr_sum = place.operand(m, k), place.operand(N, k, dtype=FP32), place.output(m, N), place.output(m)
    place.call(deep_gemm.tf32_hc_prenorm_gemm, a, b, d, sqr_sum, matmuls=0)
    assert not d.any() and not sqr_sum.any()


@everywhere
def test_bad_calls(place):
    def refuses(message, *args):
        place.refuses(message, deep_gemm.tf32_hc_prenorm_gemm, *args)

    a, b, d, sqr_sum = place.operand(M, K), place.operand(N, K, dtype=FP32), place.output(M, N), place.output(M)
    refuses("b has dtype torch.bfloat16, but it must be torch.float32", a, b.bfloat16(), d, sqr_sum)
    refuses("sqr_sum has dtype torch.float64", a, b, d, sqr_sum.double())
    refuses("sqr_sum has shape .* a has M = 13", a, b, d, sqr_sum[1:])
    refuses("b has shape .* last stride must be 1", a, b.T.contiguous().T, d, sqr_sum)
    refuses("K is 72, but it must be a multiple of 64", a[:, :72], b[:, :72], d, sqr_sum)
    refuses(r"d has shape \[13, 24\], but it must be \[S, M, N\]", a, b, d, sqr_sum, 1)
    refuses("its first size must be num_splits, 2", a, b, d[None], sqr_sum[None], 2)
    refuses("num_splits is 0", a, b, d, sqr_sum, 0)
    if place.insists_on_kernels:
        refuses("kernels need", a[:, 4:68], b[:, :64], d, sqr_sum)
