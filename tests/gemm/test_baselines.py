"""`make_cublas_gemm` computes what the GEMM that it is timed against does."""

import pytest
import torch

import fusion.gemm as deep_gemm

pytestmark = pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)

FP4 = torch.int8


def test_two_fp4_operands_keep_their_scales(place):
    (a, x), (b, y) = (place.scaled(rows, 96, block=(1, 32), dtype=FP4) for rows in (140, 40))
    powers = [2 ** scales.log2().round() for _, scales in (a, b)]
    x, y = (z * (new / old).repeat_interleave(32, 1) for z, new, old in zip((x, y), powers, (a[1], b[1])))
    d = place.output(140, 40)
    run = deep_gemm.make_cublas_gemm((a[0], powers[0]), (b[0], powers[1]), d, None)
    assert d.isnan().all()
    run()
    place.expect_sum(d, x @ y.T, 96)


@pytest.mark.parametrize("addend", ["none", "d", "c"])
@pytest.mark.parametrize(
    "options", [{"block": (128, 128)}, {"block": (32, 128), "is_transposed": True}, {"dtype": FP4, "packed": True}]
)
def test_blocks_of_128_are_multiplied_in_fp8_with_their_scales(place, options, addend):
    if place.device.type == "cuda" and not (place.has_kernels and float(torch.version.cuda) >= 12.9):
        pytest.skip("cuBLASLt has block scales on Hopper, from CUDA 12.9 on")
    (a, x), (b, y), d = place.scaled(36, 384), place.scaled(144, 384, **options), place.output(36, 144, margin=0)
    c = None if addend == "none" else (d if addend == "d" else torch.empty_like(d)).normal_()
    expected = x @ y.T + (0 if c is None else c)
    run = deep_gemm.make_cublas_gemm(a, b, d, c)
    run()
    place.expect_sum(d, expected, 384)
    assert [data.dtype for data, _ in run.args[:2]] == [torch.float8_e4m3fn] * 2


@pytest.mark.parametrize(
    ("m", "n", "k", "options"),
    [
        (1, 144, 256, {"block": (128, 128)}),
        (36, 40, 256, {}),
        (36, 144, 96, {"block": (128, 128), "dtype": FP4}),
        (36, 144, 16, {}),
        (36, 144, 256, {"block": (1, 32), "packed": True}),
        (36, 0, 256, {}),
    ],
)
def test_other_pairs_are_scaled_into_bf16(place, m, n, k, options):
    (a, x), (b, y), d = place.scaled(m, k), place.scaled(n, k, **options), place.output(m, n)
    deep_gemm.make_cublas_gemm(a, b, d)()
    place.expect_sum(d, x.bfloat16().double() @ y.bfloat16().double().T, k)


def test_data_alone_is_multiplied_without_scales(place):
    ((a, _), _), ((b, _), _), d = place.scaled(36, 96), place.scaled(48, 96), place.output(36, 48)
    deep_gemm.make_cublas_gemm(a, b, d)()
    place.expect_sum(d, a.double() @ b.double().T, 96)


def test_scales_that_cannot_be_applied_are_refused(place):
    a, packed, d = place.scaled(8, 128)[0], place.scaled(8, 128, packed=True)[0], place.output(8, 8)
    place.refuses("b is of type Tensor, but it must be a pair", deep_gemm.make_cublas_gemm, a, a[0], d)
    place.refuses(r"sfb has shape \[3, 1\] for 8 by 128 values", deep_gemm.make_cublas_gemm, a, (a[0], a[1][:3]), d)
    place.refuses("fits blocks of any length", deep_gemm.make_cublas_gemm, packed, a, d)


@pytest.mark.long
def test_the_block_scaled_call_breaks_no_graph(place):
    (a, x), (b, y), d = place.scaled(36, 256), place.scaled(16, 256, block=(128, 128)), place.output(36, 16)
    torch.compile(lambda: deep_gemm.make_cublas_gemm(a, b, d)(), backend="aot_eager", fullgraph=True)()
    assert (d - x @ y.T).norm() < 0.01 * d.norm()
