"""FP8 matmuls with scales, and the reductions that fuse with a matmul."""

import re

import pytest
import torch
import torch.nn.functional as F
from lowering.programs.graphs import E4M3, E5M2, check, dequantized, narrow, operand, scaled, scales, transposed
from lowering.programs.matmuls import force, matrix
from support import target_gpu

from fusion.ir import DataType, matmuls
from fusion.ir import primitives as ir
from fusion.ir.scalar import ZERO, as_index, constant
from fusion.scheduler.gemm.config import GemmConfig

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def quantized(m, n, k, recipe, dtypes=(E4M3, E4M3)):
    a, b = operand(m, k, dtype=dtypes[0]), operand(n, k, dtype=dtypes[1])
    a_scale, b_scale = scales(a, recipe[0], recipe[2]).mT.contiguous().mT, scales(b, *recipe[1:])
    product = dequantized(a, a_scale, recipe[0], recipe[2]) @ dequantized(b, b_scale, *recipe[1:]).T
    return [a, b, a_scale, b_scale], product


@pytest.mark.parametrize(
    ("recipe", "config"),
    [
        ((1, 128, 128), GemmConfig(256, cluster_m=2)),
        ((1, 128, 128), GemmConfig(192, cluster_n=2)),
        ((1, 128, 128), GemmConfig(128, mma_tiles=2)),
        ((1, 128, 128), GemmConfig(16, warpgroups=1, swap_ab=True, split_k=2)),
        ((1, 128, 128), GemmConfig(192, warpgroups=1)),
        ((1, 1, 128), GemmConfig(144)),
        ((1, 1, 128), GemmConfig(112, mma_tiles=2, swap_ab=True)),
        ((1, 1, 32), GemmConfig(128)),
        ((128, 1, 256), GemmConfig(48, warpgroups=1)),
    ],
    ids=str,
)
def test_recipes_and_configs(backend, monkeypatch, recipe, config):
    force(monkeypatch, config)
    inputs, product = quantized(*((290, 392) if config.tile_n > 64 else (37, 200)), 300, recipe)
    check(backend, lambda *x: [narrow(scaled(*x, recipe))], inputs, [product])


@pytest.mark.parametrize("layout", ["side by side", "in rows", "misaligned"])
def test_only_scales_that_tma_cannot_load_take_cp_async(backend, monkeypatch, layout):
    force(monkeypatch, GemmConfig(256))
    (a, b, a_scale, b_scale), product = quantized(131, 256, 640, (1, 128, 128))
    shifted = torch.empty(a_scale.numel() + 1)[1:].view(a_scale.mT.shape).mT.copy_(a_scale)
    a_scale = {"side by side": a_scale, "in rows": a_scale.contiguous(), "misaligned": shifted}[layout]
    kernel = check(backend, lambda *x: [narrow(scaled(*x))], [a, b, a_scale, b_scale], [product])
    assert ("cp_async_word" in kernel.source) == (layout != "side by side" or not target_gpu().has_wgmma)


@pytest.mark.parametrize("config", [GemmConfig(64), GemmConfig(64, warpgroups=1, swap_ab=True)], ids=str)
def test_a_gated_pair_has_scales_for_each_column(backend, monkeypatch, config):
    force(monkeypatch, config)
    (a, b, a_scale, b_scale), product = quantized(150, 2 * 100, 384, (1, 1, 128))

    def program(*x):
        both, shape = scaled(*x, (1, 1, 128)), (as_index(150), as_index(100))
        return [ir.pointwise("sub", *(ir.narrow(both, (ZERO, as_index(start)), shape) for start in (0, 100)))]

    check(backend, program, [a, b, a_scale, b_scale.T.contiguous().T], [product[:, :100] - product[:, 100:]])


@pytest.mark.parametrize(("depth", "row_bytes"), [(16, 32), (32, 32), (48, 64), (80, 128)])
def test_a_short_k_gets_a_narrow_swizzle(backend, monkeypatch, depth, row_bytes):
    force(monkeypatch, GemmConfig(48, cluster_m=2))
    a, b = operand(300, depth), operand(100, depth)
    program = lambda a, b: [matmuls.matmul(a, transposed(b), fast=True)]  # noqa: E731
    source = check(backend, program, [a, b], [a.double() @ b.double().T]).source
    assert f"KMajor<{row_bytes}>, KMajor<{row_bytes}>>" in source or not target_gpu().has_wgmma


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_nothing_is_looked_up_for_rows_beyond_the_last(backend, monkeypatch, dtype):
    force(monkeypatch, GemmConfig(64))
    a, b, table, counts = matrix(70, 32), matrix(64, 32), torch.randn(5, 64), torch.randint(1, 6, (70,)).to(dtype)

    def program(a, b, table, counts):
        product = matmuls.matmul(a, transposed(b))
        count = ir.broadcast(counts, product.shape, [0])
        found = ir.gather(table, ir.pointwise("sub", ir.cast(count, DataType.Int), constant(1, DataType.Int)), 0)
        return [ir.pointwise("add", ir.pointwise("mul", product, ir.cast(count, DataType.Float)), found)]

    expected = a.double() @ b.double().T * counts[:, None] + table[counts.long() - 1]
    check(backend, program, [a, b, table, counts], [expected])


@pytest.mark.parametrize("dtypes", [(E4M3, E5M2), (E5M2, E5M2)], ids=str)
def test_either_format_on_either_side(backend, dtypes):
    inputs, product = quantized(70, 40, 144, (1, 128, 128), dtypes)
    check(backend, lambda *x: [scaled(*x)], inputs, [product])


@pytest.mark.parametrize("fast", [False, True])
def test_without_scales_only_a_fast_sum_is_not_promoted(backend, fast):
    (a, b, *_), _ = quantized(70, 40, 272, (1, 1, 128))
    program = lambda a, b: [matmuls.matmul(a, transposed(b), fast=fast)]  # noqa: E731
    kernel = check(backend, program, [a, b], [a.double() @ b.double().T])
    assert ("promoted" in kernel.schedule) is not fast


def test_an_operand_that_is_not_contiguous_along_k_is_copied(backend):
    (a, b, *rest), product = quantized(70, 48, 144, (1, 128, 128))
    check(backend, lambda *x: [scaled(*x)], [a, b.T.contiguous().T, *rest], [product], alone=False)


def runs(x, width):
    return ir.reshape(x, (x.shape[0], x.shape[1] // width, as_index(width)))


def test_a_gate_and_its_quantisation_are_one_kernel(backend, monkeypatch):
    force(monkeypatch, GemmConfig(128))
    inputs, product = quantized(150, 512, 256, (1, 128, 128))

    def program(*x):
        both, shape = scaled(*x), (as_index(150), as_index(256))
        gate, up = (ir.narrow(both, (ZERO, as_index(start)), shape) for start in (0, 256))
        gated = runs(ir.pointwise("mul", ir.pointwise("mul", gate, ir.pointwise("sigmoid", gate)), up), 128)
        scale = ir.pointwise("div", ir.reduce("max", ir.pointwise("abs", gated), [2]), constant(448, DataType.Float))
        q = ir.pointwise("div", gated, ir.broadcast(scale, gated.shape, (0, 1)))
        return [ir.cast(ir.reshape(q, shape), DataType.Float8_e4m3fn), scale]

    gated = (F.silu(product[:, :256]) * product[:, 256:]).view(150, 2, 128)
    scale = gated.abs().amax(2) / 448
    check(backend, program, inputs, [(gated / scale[..., None]).flatten(1), scale])


@pytest.mark.parametrize("stores_product", [False, True])
def test_what_reductions_and_stores_share_is_cached_if_it_can_replace_the_accumulator(
    backend, monkeypatch, stores_product
):
    force(monkeypatch, GemmConfig(64, mma_tiles=2))
    inputs, product = quantized(150, 128, 128, (1, 128, 128))

    def program(*x):
        y = scaled(*x)
        rounded = ir.cast(ir.pointwise("abs", y), DataType.BFloat16)
        cut = runs(ir.cast(rounded, DataType.Float), 32)
        below = ir.pointwise("sub", cut, ir.broadcast(ir.reduce("max", cut, [2]), cut.shape, (0, 1)))
        totals = ir.reduce("sum", below, [2]), ir.reduce("min", cut, [2])
        return [rounded, ir.reshape(below, y.shape), *totals, *[y] * stores_product]

    rounded = product.abs().bfloat16().double()
    cut = rounded.view(150, 4, 32)
    below = cut - cut.amax(2, keepdim=True)
    expected = [rounded, below.flatten(1), below.sum(2), cut.amin(2), *[product] * stores_product]
    assert (
        bool(re.search(r"Registers<bf16, \d+> cached0", check(backend, program, inputs, expected).source))
        != stores_product
    )


@pytest.mark.parametrize(("columns_a_scale", "addends"), [(1, 0), (128, 3)], ids=["scales", "addends"])
def test_reductions_that_no_tile_has_registers_for_take_their_own_kernel(backend, columns_a_scale, addends):
    recipe, shape = (1, columns_a_scale, 128), (as_index(40), as_index(128))
    (inputs, product), biases = quantized(40, 256, 128, recipe), [torch.randn(256) for _ in range(addends)]

    def program(a, b, a_scale, b_scale, *biases):
        both = scaled(a, b, a_scale, b_scale, recipe)
        for bias in biases:
            both = ir.pointwise("add", both, ir.broadcast(bias, both.shape, [1]))
        gate, up = (ir.narrow(both, (ZERO, as_index(start)), shape) for start in (0, 128))
        return [ir.reduce("max", runs(ir.pointwise("sub", gate, up), 128), [2])]

    gate, up = (product + sum(biases)).chunk(2, 1)
    check(backend, program, [*inputs, *biases], [(gate - up).amax(1, keepdim=True)], alone=False)


@pytest.mark.parametrize(
    "config",
    [GemmConfig(128, warpgroups=4, m_tiles_per_cta=2), GemmConfig(96, cluster_m=2, m_tiles_per_cta=2)],
    ids=str,
)
def test_a_weighted_sum_over_blocks_may_be_the_only_result(backend, monkeypatch, config):
    force(monkeypatch, config)
    a, b, weights = operand(600, 64), operand(7 * 32, 64), torch.randn(7, 32)

    def program(a, b, weights):
        heads = runs(matmuls.matmul(a, transposed(b), fast=True), 32)
        weighted = ir.pointwise("mul", ir.pointwise("abs", heads), ir.broadcast(weights, heads.shape, (1, 2)))
        return [ir.copy(transposed(ir.reduce("sum", weighted, [2])), (0, 1))]

    expected = ((a.double() @ b.double().T).abs().view(600, 7, 32) * weights).sum(2).T
    check(backend, program, [a, b, weights], [expected])


@pytest.mark.parametrize(
    "config", [GemmConfig(32, mma_tiles=2, cluster_n=2), GemmConfig(48, warpgroups=1, split_k=3)], ids=str
)
def test_a_norms_statistics_come_from_the_operand_as_it_is_multiplied(backend, monkeypatch, config):
    force(monkeypatch, config)
    a, b = matrix(300, 200), matrix(72, 200)

    def program(a, b):
        wide, product = ir.cast(a, DataType.Float), matmuls.matmul(a, transposed(b))
        squares = ir.reduce("sum", ir.pointwise("mul", wide, wide), [1])
        return [ir.pointwise("mul", product, ir.broadcast(ir.pointwise("rsqrt", squares), product.shape, [0])), squares]

    squares = a.double().square().sum(1)
    check(backend, program, [a, b], [a.double() @ b.double().T * squares.rsqrt()[:, None], squares])


def test_a_sum_whose_padding_would_count_takes_its_own_kernel(backend):
    a, b = matrix(70, 40), matrix(24, 40)

    def program(a, b):
        return [
            matmuls.matmul(a, transposed(b)),
            ir.reduce("sum", ir.pointwise("exp", ir.cast(a, DataType.Float)), [1]),
        ]

    check(backend, program, [a, b], [a.double() @ b.double().T, a.double().exp().sum(1)], alone=False)
