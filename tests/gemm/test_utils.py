"""The cast helpers and conversions, bit for bit."""

import math

import pytest
import torch
from quantized import (
    E2M1_VALUES,
    E4M3,
    awkward,
    block_amax,
    exponent_words,
    from_e2m1,
    identical,
    power_above,
    spread,
    swizzled_place,
    to_e2m1,
    to_e4m3,
    to_nvfp4,
)

import fusion
import fusion.gemm as deep_gemm
from fusion.gemm import utils

everywhere = pytest.mark.parametrize("backend", ["aten", "cpu", "emulator", "cuda"], indirect=True)
on_kernels = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
in_aten = pytest.mark.parametrize("backend", ["aten"], indirect=True)


def run(place, function, *args, kernels=1):
    """For a GPU, the call must be so many kernels."""
    args = place.backend.move_all(args)
    if place.backend.name in ("emulator", "cuda"):
        with deep_gemm.backend("cuda"):
            report = deep_gemm.explain(function, *args)
        assert len(report.kernels) == kernels and not report.fallbacks, str(report)
    return function(*args)


def scaled(x, block, largest, use_ue8m0):
    scales = block_amax(x, *block).clamp(min=1e-4) / largest
    scales = power_above(scales) if use_ue8m0 else scales
    return x.float() * spread(1 / scales, *block, x.shape), scales


FP8_CASTS = {
    "token": (utils.per_token_cast_to_fp8, (1, 128), (37, 384), torch.bfloat16, False, 1),
    "token-ragged": (utils.per_token_cast_to_fp8, (1, 32), (9, 77), torch.float32, True, 2),
    "block": (utils.per_block_cast_to_fp8, (128, 128), (300, 384), torch.bfloat16, False, 1),
    "block-ragged": (utils.per_block_cast_to_fp8, (32, 32), (70, 100), torch.float16, True, 2),
    "channel": (utils.per_channel_cast_to_fp8, (128, 1), (256, 43), torch.bfloat16, False, 1),
}


@everywhere
@pytest.mark.parametrize("case", FP8_CASTS)
def test_casts_to_fp8(place, case):
    function, block, shape, dtype, use_ue8m0, kernels = FP8_CASTS[case]
    x = awkward(*shape, dtype)
    q, s = run(place, function, x, use_ue8m0, max(block), kernels=kernels)
    values, scales = scaled(x, block, 448, use_ue8m0)
    identical(s, scales)
    identical(q, to_e4m3(values))
    assert q.is_contiguous() and s.is_contiguous()


@everywhere
@pytest.mark.parametrize(("n", "gran_k", "use_ue8m0", "kernels"), [(256, 32, True, 1), (150, 128, False, 2)])
def test_casts_to_fp4_and_back(place, n, gran_k, use_ue8m0, kernels):
    x = awkward(12, n)
    x[4, :14] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(2) * torch.tensor([1] * 7 + [-1] * 7)
    x[4, 14:] = 6
    q, s = run(place, utils.per_token_cast_to_fp4, x, use_ue8m0, gran_k, kernels=kernels)
    values, scales = scaled(x, (1, gran_k), 6, use_ue8m0)
    identical(s, scales)
    identical(q, to_e2m1(values, ties_to_even=False).view(torch.int8))
    assert from_e2m1(q.cpu())[4, :7].tolist() == [0, 0.5, 1, 1.5, 2, 3, 4]
    restored = run(place, utils.cast_back_from_fp4, q, s, gran_k)
    identical(restored, from_e2m1(q.cpu()) * spread(scales, 1, gran_k, x.shape))


@on_kernels
def test_packed_scales(place):
    x = awkward(6, 256)
    _, words = run(place, utils.per_token_cast_to_fp8, x, True, 32, True)
    identical(words, exponent_words(scaled(x, (1, 32), 448, True)[1]))
    x = x[:, :160]
    q, words = run(place, utils.per_token_cast_to_fp4, x, True, 32, True, kernels=2)
    scales = scaled(x, (1, 32), 6, True)[1]
    identical(words, exponent_words(scales, fill=127))
    restored = run(place, utils.cast_back_from_fp4, q, words, 32, True)
    identical(restored, from_e2m1(q.cpu()) * spread(scales, 1, 32, x.shape))


@on_kernels
def test_a_new_number_of_rows_compiles_nothing(place):
    x = place.backend.move(awkward(31, 128))
    utils.per_token_cast_to_fp8(x, False)
    before = fusion.stats().compiled
    q, _ = utils.per_token_cast_to_fp8(x[:29], False)
    assert fusion.stats().compiled == before and len(q) == 29


@on_kernels
def test_results_are_contiguous_for_a_transposed_input(place):
    x = awkward(64, 24).T
    q, s = utils.per_token_cast_to_fp8(place.backend.move(x), False, 32)
    identical(q, to_e4m3(scaled(x, (1, 32), 448, False)[0]))
    assert q.is_contiguous() and s.is_contiguous()


@everywhere
def test_empty_inputs(place):
    for m, n in ((0, 512), (256, 0)):
        x = torch.empty(m, n, device=place.device)
        results = (
            *utils.per_token_cast_to_fp4(x, True, use_packed_ue8m0=True),
            *utils.per_block_cast_to_fp8(x, False),
            *utils.per_channel_cast_to_fp8(x, False),
        )
        shapes = [(m, n // 2), (m, n // 512), (m, n), (m // 128, n // 128), (m, n), (m // 128, n)]
        assert [each.shape for each in results] == shapes


@everywhere
def test_ceil_to_ue8m0(place):
    powers = 2.0 ** torch.arange(-149, 128, dtype=torch.float64).view(-1, 1)
    near = (powers * torch.tensor([1 - 2**-24, 1, -1 - 2**-23, 1.5], dtype=torch.float64)).float()
    x = torch.cat([near, torch.tensor([[0, -0.0, math.inf, math.nan]])])
    identical(run(place, utils.ceil_to_ue8m0, x), power_above(x))


@everywhere
@pytest.mark.parametrize("transposed", [False, True], ids=["k-major", "mn-major"])
def test_convert_to_fp8(place, transposed):
    pairs = torch.arange(-128, 128).to(torch.int8).view(2, 8, 16)
    turn = (lambda x: x.mT) if transposed else (lambda x: x)
    scales = torch.ones(3)
    q, s = run(place, lambda q: utils.convert_to_fp8((q, scales)), turn(pairs))
    identical(turn(q), from_e2m1(pairs).to(E4M3))
    assert s is scales and turn(q).is_contiguous() and utils.convert_to_fp8((q, s))[0] is q


@on_kernels
@pytest.mark.parametrize(("gran_mn", "n"), [(1, 64), (16, 40)])
def test_nvfp4_and_its_exact_bf16(place, gran_mn, n):
    x = awkward(20, n).nan_to_num(1, 2, -2)
    q, s, factor = run(place, utils.cast_to_nvfp4, x, gran_mn, kernels=2 if n % 16 == 0 else 3)
    identical(factor, torch.tensor(448 * 6.0) / x.float().abs().max())
    values, scales = to_nvfp4(x, factor.cpu(), gran_mn)
    identical(s, scales)
    identical(q, values.view(torch.int8))
    products = run(place, utils.convert_nvfp4_to_bf16, q, s, gran_mn)
    assert products.dtype == torch.bfloat16
    identical(products.float(), from_e2m1(values) * spread(scales, gran_mn, 16, x.shape))


@in_aten
def test_the_nvfp4_factor_is_finite(place):
    for largest, factor in ((0, 1), (math.inf, 1), (math.nan, 1), (1e-40, torch.finfo(torch.float32).max)):
        q, _, got = utils.cast_to_nvfp4(torch.tensor([[0.0, largest]]))
        assert got == factor and (largest != 0 or q == 0)


@in_aten
def test_every_e2m1_value_times_every_scale_is_a_bf16(place):
    scales = torch.arange(127, dtype=torch.uint8).view(E4M3).view(-1, 1)
    products = utils.convert_nvfp4_to_bf16(to_e2m1(E2M1_VALUES).expand(127, 8), scales)
    identical(products.double(), E2M1_VALUES.double() * scales.double())


@on_kernels
def test_cublaslt_scale_layout(place):
    exponents = torch.randint(-9, 9, (130, 5))
    sf = place.backend.move(2.0**exponents)
    row, column = torch.meshgrid(torch.arange(130), torch.arange(10), indexing="ij")
    e = exponents[row, column // 2]
    expected = torch.zeros(2, 3, 32, 4, 4, dtype=torch.uint8)
    expected.view(-1)[swizzled_place(row, column, 10)] = torch.where(e >= -6, 8 * (e + 7), 2 ** (e + 9)).byte()
    identical(run(place, utils.to_cublaslt_vec16_sf_layout, sf, kernels=2), expected)
    for misfit in (2**-10, 2**9, 1.5, 1 + 2**-20, 1 - 2**-20, 0, -1, math.inf, math.nan):
        sf[129, 4] = misfit
        with pytest.raises(RuntimeError, match=r"a power of two from 2\^-9 to 2\^8"):
            utils.to_cublaslt_vec16_sf_layout(sf)


@on_kernels
def test_calc_diff(place):
    x = torch.randn(7, 33).bfloat16()
    y = x + torch.randn(7, 33) / 100
    expected = 1 - 2 * (x.double() * y).sum() / (x.double() ** 2 + y.double() ** 2).sum()
    torch.testing.assert_close(run(place, utils.calc_diff, x, y).cpu(), expected, rtol=1e-9, atol=0)
    assert run(place, utils.calc_diff, x * 0, y * 0) == 0 and run(place, utils.calc_diff, x, y / 0 * 0).isnan()


@in_aten
def test_bad_arguments(place):
    x, pairs = torch.ones(6, 96), torch.ones(6, 48, dtype=torch.int8)
    for message, function, *args in (
        (r"x has shape \[96\], but it must be \[M, N\]", utils.per_token_cast_to_fp8, x[0], False),
        ("x is of type list, but it must be a tensor", utils.per_block_cast_to_fp8, [1.0], False),
        ("x has dtype torch.int8, but it must be torch.bfloat16 or", utils.per_block_cast_to_fp8, pairs, False),
        ("gran_k is 0, but it must be a positive integer", utils.per_token_cast_to_fp8, x, False, 0),
        ("has 3 scales, but to be packed it must have a multiple of 4", utils.per_token_cast_to_fp8, x, True, 32, True),
        ("use_ue8m0 must be set too", utils.per_token_cast_to_fp4, x, False, 32, True),
        ("x has 95 columns, but it must have an even number", utils.per_token_cast_to_fp4, x[:, 1:], False),
        ("gran_k is 3, but it must be even", utils.per_token_cast_to_fp4, x, False, 3),
        ("x has 6 rows, but it must have a multiple of gran_k, 128", utils.per_channel_cast_to_fp8, x, False),
        (r"for rows of 96 values it must be \[6, 3\]", utils.cast_back_from_fp4, pairs, x[:, :2], 32),
        ("sf has dtype torch.float32, but it must be torch.int32", utils.cast_back_from_fp4, pairs, x, 32, True),
        (r"it must be \[6, 6\]", utils.convert_nvfp4_to_bf16, pairs, x.to(E4M3)),
        ("it must be a pair of values and scales", utils.convert_to_fp8, pairs),
        ("one of its strides must be 1", utils.convert_to_fp8, (pairs[:, ::2], x)),
        (r"y has shape \[96, 6\]", utils.calc_diff, x, x.T),
    ):
        place.refuses(message, function, *args)


def helpers(x, ends):
    q, s = utils.per_token_cast_to_fp4(x, True, 32)
    blocks = utils.per_block_cast_to_fp8(x, False, 32)
    nvfp4 = utils.cast_to_nvfp4(x)
    return (
        *utils.per_token_cast_to_fp8(x * 2, True, 32, True),
        *utils.per_channel_cast_to_fp8(x, False, 4),
        *blocks,
        *utils.convert_to_fp8((q.T, s)),
        utils.convert_nvfp4_to_bf16(*nvfp4[:2]),
        utils.calc_diff(x, utils.cast_back_from_fp4(q, s, 32)),
        utils.to_cublaslt_vec16_sf_layout(utils.ceil_to_ue8m0(s.clamp(2**-9, 2**8))),
        utils.transform_sf_into_required_layout(s[1:], len(x) - 1, 512, (1, 128, 128), is_sfa=True),
        utils.get_mn_major_tma_aligned_packed_ue8m0_tensor(s, ends),
        utils.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(s, ends, None, 32, 32, True),
    )


@in_aten
def test_torch_compile_makes_one_graph_for_any_number_of_rows(place):
    torch.compiler.reset()
    compiled = torch.compile(helpers, backend="fusion", options={"backend": "aten"}, fullgraph=True, dynamic=True)
    ends = torch.tensor([3, 168], dtype=torch.int32)  # The second group starts at the alignment, 128.
    for rows, stance in ((168, "default"), (200, "fail_on_recompile")):
        x = torch.randn(rows, 128, requires_grad=True)
        with torch.compiler.set_stance(stance):
            results = compiled(x, ends)
        for got, wanted in zip(results, helpers(x, ends), strict=True):
            identical(got, wanted)
            assert got.stride() == wanted.stride()


mostly_in_aten = pytest.mark.parametrize(
    "backend",
    ["aten", *(pytest.param(name, marks=pytest.mark.long) for name in ("cpu", "emulator")), "cuda"],
    indirect=True,
)


@mostly_in_aten
@pytest.mark.parametrize(
    ("shape", "dims", "use_ue8m0"),
    [((9, 64), (0,), False), ((3, 1, 5, 32), [0, 1, 2], True), ((6, 4, 7), (1,), False), ((5, 8), (), True)],
)
def test_a_cast_with_a_scale_for_each_index_of_some_dims(place, shape, dims, use_ue8m0):
    x = (torch.randn(shape) * 100 ** torch.randn(shape)).bfloat16()
    amax = x.float().abs().amax([dim for dim in range(x.dim()) if dim not in dims], keepdim=True)
    scales = amax.clamp(min=1e-4) / 448
    scales = power_above(scales) if use_ue8m0 else scales
    for given in (x, x.mT.contiguous().mT):
        q, s = utils.per_custom_dims_cast_to_fp8(given.to(place.device), dims, use_ue8m0)
        identical(q, to_e4m3(x.float() * (1 / scales)))
        identical(s, scales.squeeze())


@mostly_in_aten
def test_exponents_are_packed_and_unpacked(place):
    exponents = torch.arange(256, dtype=torch.int32)[torch.randperm(256)].view(2, 8, 16)
    scales = (exponents << 23).view(torch.float32)
    words = run(place, utils.pack_ue8m0_to_int, scales.mT.contiguous().mT)
    identical(words, exponents.byte().view(torch.int32))
    identical(run(place, utils.unpack_ue8m0_from_int, words), scales)


@mostly_in_aten
def test_fp4_pairs_are_transposed(place):
    def packed(codes):
        return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.int8).contiguous()

    codes = torch.randperm(6 * 16).view(6, 16) % 16
    identical(run(place, utils.transpose_packed_fp4, packed(codes)), packed(codes.T))


@in_aten
def test_bad_calls_of_the_helpers_for_any_rank(place):
    x, cast = torch.ones(3, 4), utils.per_custom_dims_cast_to_fp8
    for dims in ((0, 1), (2,), (-1,)):
        place.refuses("must name dims from 0 to 1, and leave one to reduce", cast, x, dims, False)
    place.refuses("dims is 0, but it must be a tuple", cast, x, 0, False)
    place.refuses("only a dim in dims may have size 0", cast, x[:, :0], (0,), False)
    for bad in (-1.0, 3.0, math.nan):
        place.refuses("must hold positive powers of two", utils.pack_ue8m0_to_int, x * bad)
    place.refuses("a row of x has 3 scales", utils.pack_ue8m0_to_int, x.T)
    place.refuses("packed_sf has dtype torch.float32", utils.unpack_ue8m0_from_int, x)
    place.refuses("a has 3 rows", utils.transpose_packed_fp4, x.char())
    pack, sizes = utils.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor, place.indices([384])
    place.refuses("grouped_layout is given under its older name too", pack, x, sizes, [384], ks_tensor=sizes)


@in_aten
def test_the_helpers_for_any_rank_break_no_graph(place):
    def chain(x):
        q, s = utils.per_custom_dims_cast_to_fp8(x, (0, 1), True)
        return utils.transpose_packed_fp4(q[0].view(torch.int8)), utils.unpack_ue8m0_from_int(
            utils.pack_ue8m0_to_int(s)
        )

    x = torch.randn(3, 4, 16)
    for actual, expected in zip(torch.compile(chain, backend="aot_eager", fullgraph=True, dynamic=True)(x), chain(x)):
        identical(actual, expected)
