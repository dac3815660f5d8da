import pytest
import torch

import fusion.gemm as deep_gemm

M, K, HEADS = 37, 144, 3
SKIP = deep_gemm.fp8_gemm_nt_skip_head_mid
SPLITS = [(64, 32, 64), (24, 5, 40), (3, 0, 3), (0, 8, 16)]


def arguments(place, left, middle, right, dtype=torch.bfloat16):
    (a, x), (b, y) = place.scaled(M, K), place.scaled(HEADS * (left + right), K, block=(128, 128))
    return a, b, place.output(M, HEADS * (left + middle + right), dtype=dtype), x @ y.T


@pytest.mark.parametrize(
    ("backend", "splits"),
    [("emulator", SPLITS[0]), ("cpu", SPLITS[1]), *((name, each) for name in ("aten", "cuda") for each in SPLITS)],
    indirect=["backend"],
    ids=str,
)
def test_the_middles_stay_as_they_are(place, splits):
    left, middle, right = splits
    a, b, d, product = arguments(place, *splits, dtype=torch.bfloat16 if left == right else torch.float32)
    expected, columns = d.normal_().double(), torch.arange(len(b[0]), device=d.device)
    written = columns + middle * ((columns + right) // (left + right))
    expected[:, written] = product
    place.call(SKIP, a, b, d, list(splits))
    place.expect_sum(d, expected, K)
    assert d.double().index_fill(1, written, 0).equal(expected.index_fill(1, written, 0))
    if place.has_kernels and left == right:
        assert len(deep_gemm.explain(SKIP, a, b, d, splits).kernels) == 1


@pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)
def test_bad_calls(place):
    a, b, d, _ = arguments(place, 8, 4, 8)
    place.refuses(r"head_splits is \(8, 8\), but it must be sizes", SKIP, a, b, d, (8, 8))
    place.refuses(r"with left \+ right > 0", SKIP, a, b, d, (0, 4, 0))
    place.refuses("N is 48, but it must be a multiple of a head's 20 columns", SKIP, a, b, d, (8, 4, 12))
    place.refuses(r"with the middles of 3 heads it must be \[M, 72\]", SKIP, a, b, d, (8, 8, 8))
    place.refuses("a has M = 37", SKIP, a, b, d[1:], (8, 4, 8))
    place.refuses("b has dtype torch.int8", SKIP, a, (b[0].view(torch.int8), b[1]), d, (8, 4, 8))
    place.refuses("compiled_dims is 'x'", SKIP, a, b, d, (8, 4, 8), compiled_dims="x")
