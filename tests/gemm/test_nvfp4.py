import pytest
import torch
from quantized import E4M3, from_e2m1, swizzled_place

import fusion.gemm as deep_gemm

op_by_op = pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)

M, N, K = 140, 40, 96
NVFP4 = deep_gemm.cublaslt_nvfp4_gemm_nt


def operand(place, rows):
    """FP4 pairs, their scales in tiles that NaNs fill up, and their FP64 values."""
    pairs, scales = torch.randint(-128, 128, (rows, K // 2)).to(torch.int8), torch.rand(rows, K // 16).to(E4M3)
    tiles = torch.full((-(-rows // 128), 2, 32, 4, 4), 0x7F, dtype=torch.uint8)
    tiles.view(-1)[swizzled_place(torch.arange(rows)[:, None], torch.arange(K // 16), K // 16)] = scales.view(
        torch.uint8
    )
    values = from_e2m1(pairs).double() * scales.double().repeat_interleave(16, 1)
    return (pairs.to(place.device), tiles.to(place.device)), values.to(place.device)


@pytest.mark.parametrize("backend", ["aten", "emulator", "cuda"], indirect=True)
def test_the_gemm(place):
    (a, x), (b, y), d = operand(place, M), operand(place, N), place.output(M, N).normal_()
    expected = d + x @ y.T
    place.call(NVFP4, a, b, d, d)
    place.expect_sum(d, expected, K)
    place.refuses(r"sfa has shape .* it must be \[2, 2, 32, 4, 4\]", NVFP4, (a[0], b[1]), b, d)
    place.refuses("sfb has dtype torch.float32", NVFP4, a, (b[0], b[1].float()), d)
    place.refuses(r"b has shape .* must be \[N, K/2\], and a has K = 96", NVFP4, a, (b[0][:, 1:], b[1]), d)


@op_by_op
def test_the_baseline_of_two_fp4_operands_keeps_their_scales(place):
    (a, x), (b, y) = (place.scaled(rows, K, block=(1, 32), dtype=torch.int8) for rows in (M, N))
    powers = [2 ** scales.log2().round() for _, scales in (a, b)]
    x, y = (z * (new / old).repeat_interleave(32, 1) for z, new, old in zip((x, y), powers, (a[1], b[1])))
    d = place.output(M, N)
    run = deep_gemm.make_cublas_gemm((a[0], powers[0]), (b[0], powers[1]), d, None)
    assert d.isnan().all()
    run()
    place.expect_sum(d, x @ y.T, K)


@op_by_op
def test_any_other_baseline_drops_them(place):
    (a, _), (b, _), d = place.scaled(M, K), place.scaled(48, K, dtype=torch.int8), place.output(M, 48)
    deep_gemm.make_cublas_gemm(a, b, d, None)()
    place.expect_sum(d, a[0].double() @ from_e2m1(b[0].cpu()).to(d.device).double().T, K)
