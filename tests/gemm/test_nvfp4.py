import pytest
import torch
from quantized import E4M3, from_e2m1, swizzled_place

import fusion.gemm as deep_gemm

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
