import pytest
import torch
from quantized import identical

import fusion.gemm as deep_gemm
from fusion.gemm import utils

everywhere = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
in_kernels = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
op_by_op = pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)

BF16, FP32, E4M3, E5M2, FP4 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
M, N, K = 74, 152, 304


def operands(place, m=M, n=N, k=K, left=None, right=None):
    """`a` `[M, K]`, `b` `[N, K]`, and their matmul in FP64."""
    (a, x), (b, y) = place.scaled(m, k, **left or {}), place.scaled(n, k, **{"block": (128, 128)} | (right or {}))
    return a, b, x @ y.T


def transposed(pair):
    return pair[0].mT, pair[1].mT


@everywhere
def test_the_default_recipe(place):
    (a, b, product), d = operands(place), place.output(M, N, dtype=BF16)
    place.call(deep_gemm.fp8_gemm_nt, a, b, d)
    place.expect_sum(d, product, K)


@op_by_op
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("dtypes", [(E4M3, E5M2), (FP4, E4M3), (E5M2, FP4), (FP4, FP4)], ids=str)
def test_each_layout_and_type(place, layout, dtypes):
    is_transposed = layout[0] == "t", layout[1] == "n"
    a, b, product = operands(
        place, M, N, K, *({"dtype": x, "is_transposed": turn} for x, turn in zip(dtypes, is_transposed))
    )
    given, d = [transposed(x) if turn else x for x, turn in zip((a, b), is_transposed)], place.output(M, N)
    place.call(getattr(deep_gemm, f"fp8_fp4_gemm_{layout}"), *given, d)
    place.expect_sum(d, product, K)
    place.call(deep_gemm.fp8_fp4_gemm_nt, a, b, d.fill_(torch.nan), compiled_dims="")
    place.expect_sum(d, product, K)


@op_by_op
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "blocks", [((1, 128), (1, 128)), ((1, 32), (32, 32)), ((128, 128), (1, 32)), ((1, 32), (128, 128))], ids=str
)
def test_each_recipe(place, blocks, packed):
    a, b, product = operands(place, M, N, K, *({"block": block, "packed": packed} for block in blocks))
    (gm, gka), (gn, gkb) = blocks
    styles = [{"recipe_a": blocks[0], "recipe_b": list(blocks[1])}] + [{"recipe": [gm, gn, gka]}] * (gka == gkb)
    for style in styles:
        d = place.output(M, N)
        place.call(deep_gemm.fp8_fp4_gemm_nt, a, b, d, **style)
        place.expect_sum(d, product, K)


@everywhere
def test_what_deep_gemm_has_only_on_blackwell(place):
    left, right = (
        {"dtype": E5M2, "is_transposed": True, "packed": True},
        {"dtype": FP4, "block": (1, 32), "packed": True},
    )
    (a, b, product), d = operands(place, M, N, K, left, right), place.output(M, N, dtype=BF16)
    c = 32 * place.operand(M, N)
    place.call(deep_gemm.fp8_fp4_gemm_tt, transposed(a), b, d, c, recipe_a=(1, 128), recipe_b=(1, 32))
    place.expect_sum(d, c + product, K)


@op_by_op
def test_packed_scales_of_b_change_the_default_recipe(place):
    (a, b, product), d = operands(place, right={"block": (1, 128), "packed": True}), place.output(M, N)
    place.call(deep_gemm.fp8_gemm_nt, a, b, d)
    place.expect_sum(d, product, K)


@in_kernels
def test_scales_of_any_strides_are_read_where_they_lie(place):
    (a, sfa), (b, _), _ = operands(place)
    per_row, per_tensor, d = sfa[:, 1:2].expand_as(sfa), sfa[0, 0].expand(2, 3), place.output(M, N)
    assert len(deep_gemm.explain(deep_gemm.fp8_gemm_nt, (a, per_row), (b, per_tensor), d).kernels) == 1
    place.call(deep_gemm.fp8_gemm_nt, (a, per_row), (b, per_tensor), d)
    place.expect_sum(d, a.double() @ b.double().T * sfa[:, 1:2] * sfa[0, 0], K)


@everywhere
def test_direct_output_equals_accumulation_into_zeros(place):
    x, y = place.operand(M, K), place.operand(N, K)
    x[0], y[0] = -0.0, 1
    with deep_gemm.backend(None if x.is_cuda else "aten"):
        a, b = utils.per_token_cast_to_fp8(x, False), utils.per_token_cast_to_fp8(y, False)
    total, direct, narrow = place.output(M, N).zero_(), place.output(M, N), place.output(M, N, dtype=BF16)
    for outputs in ((total, total), (direct,), (narrow,)):
        place.call(deep_gemm.fp8_gemm_nt, a, b, *outputs, recipe=(1, 1, 128))
    identical(direct, total.cpu())
    identical(narrow, total.cpu().bfloat16())
    assert not direct[0, 0].signbit() and utils.calc_diff(direct, x.double() @ y.double().T) < 1e-3


@op_by_op
@pytest.mark.parametrize(("fp4_operands", "limit"), [(0, 1e-3), (1, 1e-2), (2, 2e-2)])
def test_the_error_against_unquantised_operands(place, fp4_operands, limit):
    x, y, d = place.operand(64, 2048), place.operand(128, 2048), place.output(64, 128, dtype=BF16)
    casts = [utils.per_token_cast_to_fp8] * (2 - fp4_operands) + [utils.per_token_cast_to_fp4] * fp4_operands
    place.call(deep_gemm.fp8_fp4_gemm_nt, casts[0](x, True, 32), casts[1](y, True, 32), d, recipe=(1, 1, 32))
    assert utils.calc_diff(d, x.double() @ y.double().T) < limit


@everywhere
def test_a_quantised_result_takes_one_kernel(place):
    (a, b, product), d = operands(place, n=256), (place.output(M, 256, dtype=E4M3, margin=16), place.output(M, 2))
    place.call(deep_gemm.fp8_gemm_nt, a, b, d)
    place.expect_quantized(d, product)
    assert not place.has_kernels or len(deep_gemm.explain(deep_gemm.fp8_gemm_nt, a, b, d).kernels) == 1


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("k", [K, 0])
def test_a_quantised_result_of_any_width(place, k):
    a, b, d = place.operand(M, k), place.operand(N, k), (place.output(M, N, dtype=E4M3), place.output(2, M).T)
    place.call(deep_gemm.bf16_gemm_nt, a, b, d, matmuls=k > 0)
    place.expect_quantized(d, a.double() @ b.double().T)


@op_by_op
def test_empty_sizes(place):
    for m, n in ((0, N), (M, 0)):
        place.call(deep_gemm.fp8_gemm_nt, *operands(place, m, n)[:2], place.output(m, n), matmuls=0)
    (a, b, _), d, c = operands(place, k=0), place.output(M, N), place.operand(M, N, dtype=FP32)
    place.call(deep_gemm.fp8_gemm_nt, a, b, d, matmuls=0)
    assert not d.any()
    place.call(deep_gemm.fp8_gemm_nt, a, b, d, c, matmuls=0)
    assert d.equal(c)


@in_kernels
def test_a_new_m_compiles_nothing(place):
    counts = []
    for m in (73, 74, 76, 80):
        ((a, sfa), b, product), d = operands(place, m), place.output(m, N, dtype=BF16)
        by_column = place.operand(3, m, dtype=FP32).T.copy_(sfa)
        place.call(deep_gemm.fp8_gemm_nt, (a, by_column), b, d)
        place.expect_sum(d, product, K)
        counts.append(place.builds())
    assert len(set(counts)) == 1


@op_by_op
def test_bad_calls(place):
    def refuses(message, *args, **kwargs):
        place.refuses(message, deep_gemm.fp8_fp4_gemm_nt, *args, **kwargs)

    (a, b, _), d = operands(place), place.output(M, N)
    deep_gemm.fp8_fp4_gemm_nt(a, b, d)
    refuses(r"a is of type Tensor, but it must be a pair \(data, scales\)", a[0], b, d)
    refuses("a has 3 items", (*a, b[0]), b[1:], d)
    refuses("sfb is of type NoneType", a, (b[0], None), d)
    refuses("a has dtype torch.bfloat16, but it must be torch.float8_e4m3fn or", (a[0].bfloat16(), a[1]), b, d)
    refuses("sfa has dtype torch.float64, but it must be torch.float32 or torch.int32", (a[0], a[1].double()), b, d)
    refuses(r"sfa has shape \[3, 74\], but it must be \[M, ceil\(K/128\)\] = \[74, 3\]", (a[0], a[1].T), b, d)
    refuses(r"sfb has shape \[2, 3\], but it must be \[N, ceil\(K/128\)\]", a, b, d, recipe=(1, 1, 128))
    refuses(r"sfb .* must be \[N, ceil\(K/512\)\] = \[152, 1\]", a, (b[0], b[1].int()), d)
    refuses(r"b has shape .* must be \[N, K/2\], and a has K = 304", a, (b[0].view(FP4), b[1]), d)
    refuses("one of its strides must be 1", (a[0][:, ::2], a[1]), b, d)
    refuses(r"recipe is \(1, 128, 64\), but it must be \(gm, gn, gk\)", a, b, d, recipe=(1, 128, 64))
    refuses(r"recipe_b is \(1, 1, 128\), but it must be \(gn, gk\)", a, b, d, recipe_a=(1, 128), recipe_b=(1, 1, 128))
    refuses("either recipe must be given, or both", a, b, d, recipe_a=(1, 128))
    refuses("either recipe must be given, or both", a, b, d, None, (1, 128, 128), (1, 128), (128, 128))
    refuses("d has dtype torch.float8_e4m3fn, but it must be torch.bfloat16", a, b, d.to(E4M3))
    refuses("d has dtype torch.float32, but it must be torch.float8_e4m3fn", a, b, (d, d[:, :2]))
    refuses(r"sfd has shape \[74, 1\], but it must be \[M, ceil\(N/128\)\]", a, b, (d.to(E4M3), d[:, :1]))
    refuses("c must be None", a, b, (d.to(E4M3), d[:, :2]), d)
    if place.insists_on_kernels:
        refuses("a starts 8 bytes past", (place.operand(M, K + 8, dtype=E4M3)[:, 8:], a[1]), b, d)
