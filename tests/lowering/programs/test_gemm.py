"""Each variant of the GEMM kernel, on ragged sizes."""

import pytest
import torch
from lowering.programs import matmuls
from lowering.programs.matmuls import BF16, Case, define, force, matrix, narrow
from support import long, nvrtc_arch

import fusion
from fusion import DataType, ops
from fusion.backends.cuda import nvrtc
from fusion.scheduler.gemm.config import GemmConfig

pytestmark = [
    pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True),
    pytest.mark.usefixtures("without_gemv"),
]

MATMUL = Case(None, lambda a, b: [ops.matmul(a, b)], lambda a, b: [a @ b])
COOPERATIVE = GemmConfig(256, cluster_m=2)
PINGPONG = GemmConfig(192, mma_tiles=2, warpgroups=1, pingpong=True, cluster_m=2)
TALL = GemmConfig(128, mma_tiles=2, cluster_n=2)
SMALL = GemmConfig(64, warpgroups=1)
NARROW = GemmConfig(8, warpgroups=1, swap_ab=True)
SPLIT = GemmConfig(64, split_k=3)


@pytest.mark.parametrize(
    ("config", "left", "right"),
    [
        (COOPERATIVE, False, True),
        (COOPERATIVE, True, False),
        (PINGPONG, False, False),
        (TALL, True, True),
        (TALL, False, True),
        (SPLIT, True, False),
        (GemmConfig(176, cluster_n=2), False, True),
        (GemmConfig(144, cluster_m=2, swap_ab=True), True, False),
        (GemmConfig(144, cluster_m=2, b_swizzle_width=16), True, False),
        (GemmConfig(96, mma_tiles=3, warpgroups=1, pingpong=True, cluster_n=2, b_swizzle_width=32), True, False),
        (GemmConfig(96, warpgroups=1, pingpong=True), False, True),
        (GemmConfig(32, warpgroups=1, swap_ab=True, split_k=8), False, False),
        (GemmConfig(32, warpgroups=1, cluster_m=2, cluster_n=4), True, True),
        (GemmConfig(64, cluster_m=2, cluster_n=2, split_k=2), False, False),
        long(GemmConfig(64, warpgroups=1, pingpong=True, cluster_m=4, cluster_n=2), False, False),
        long(GemmConfig(48, warpgroups=1, cluster_n=2, split_k=3), True, False),
    ],
    ids=str,
)
def test_configs_and_layouts(check, monkeypatch, config, left, right):
    force(monkeypatch, config)
    m, n = (601, 520) if config.split_k == 1 else (130, 72)
    check(MATMUL, [matrix(m, 275, transposed=left), matrix(275, n, transposed=right)])


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("RESIDUAL", COOPERATIVE),
        ("RESIDUAL", PINGPONG),
        ("RESIDUAL", SPLIT),
        ("RESIDUAL", GemmConfig(144, swap_ab=True)),
        ("BIAS_GELU", PINGPONG),
        ("BIAS_GELU", NARROW),
        ("TWO_WEIGHTS", GemmConfig(128, cluster_m=2)),
        ("TWO_WEIGHTS", GemmConfig(16, warpgroups=1, swap_ab=True, split_k=2)),
        ("GATE_GRADIENTS", PINGPONG),
        ("MANY_TYPES", SMALL),
        ("MANY_TYPES", GemmConfig(64, warpgroups=1, swap_ab=True)),
        ("TRANSPOSED", GemmConfig(64, swap_ab=True)),
        ("LOOKUP", SMALL),
        long("RESIDUAL", GemmConfig(64, cluster_m=4, cluster_n=2)),
        long("TWO_WEIGHTS", GemmConfig(32, cluster_m=2, cluster_n=4)),
        long("MANY_TYPES", GemmConfig(32, warpgroups=1, swap_ab=True, cluster_m=2, split_k=3)),
    ],
    ids=str,
)
def test_epilogues(check, monkeypatch, name, config):
    force(monkeypatch, config)
    case = getattr(matmuls, name)
    check(case, case.inputs(*((530, 400, 72) if config.tile_n > 64 else (150, 80, 200))))


@pytest.mark.parametrize(
    ("name", "config", "width"),
    [
        ("BIAS_GRADIENT", GemmConfig(128, mma_tiles=2, warpgroups=1, pingpong=True, cluster_m=2), 136),
        ("ONLY_COLUMN_SUMS", GemmConfig(8), 75),
        long("BIAS_GRADIENT", SPLIT, 72),
        long("BIAS_GRADIENT", TALL, 264),
        long("BIAS_GRADIENT", GemmConfig(32, cluster_m=4, cluster_n=2), 72),
        long("BIAS_GRADIENT", GemmConfig(32, cluster_m=2, cluster_n=2, split_k=2), 72),
        long("BIAS_GRADIENT", GemmConfig(48, mma_tiles=3, warpgroups=1, pingpong=True), 75),
    ],
    ids=str,
)
def test_columns_are_summed_without_the_rows_past_the_end(check, monkeypatch, name, config, width):
    force(monkeypatch, config)
    case = getattr(matmuls, name)
    check(case, case.inputs(270, width, 200), kernels=("matmul", "outer"))


@pytest.mark.parametrize("name", ["RESIDUAL", "MANY_TYPES"])
def test_odd_widths_take_a_direct_epilogue(check, name):
    case = getattr(matmuls, name)
    assert "tma_store" not in check(case, case.inputs(70, 75, 40)).source


@pytest.mark.parametrize(
    "case", [matmuls.halves(72), matmuls.interleaved(96, 32), matmuls.interleaved(72, 1)], ids=["halves", "32", "1"]
)
def test_gated_columns(check, case):
    check(case, case.inputs(140, None, 100))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 70, 40), (3, 40, 24)),
        ((2, 1, 70, 40), (3, 40, 24)),
        ((3, 70, 40), (40, 24)),
        ((40,), (40, 24)),
        ((70, 8), (8,)),
    ],
)
def test_batches_and_vectors(check, left, right):
    check(MATMUL, [(torch.randint(-4, 5, shape) / 8).to(BF16) for shape in (left, right)])


def test_fp16_with_a_k_of_one(check):
    check(MATMUL, [matrix(70, 1, dtype=torch.half), matrix(1, 24, dtype=torch.half)])


def test_heads_that_are_interleaved_in_memory(check):
    q, k = (matrix(2 * 70, 3 * 40).view(2, 70, 3, 40).transpose(1, 2) for _ in range(2))
    check(MATMUL, [q, k.mT])


@pytest.mark.parametrize(("left", "right", "copies"), [(False, True, 0), (True, False, 2)])
def test_tf32_transposes_the_operands_that_it_must(check, tf32, left, right, copies):
    inputs = [matrix(72, 76, transposed=left, dtype=torch.float), matrix(76, 40, transposed=right, dtype=torch.float)]
    check(MATMUL, inputs, kernels=("transpose",) * copies + ("matmul",))


def test_fp32_is_exact_again_once_tf32_is_forbidden(backend, tf32):
    inputs = backend.move_all([torch.full((8, 8), 1 + 3 * 2**-12), torch.eye(8).mT])
    fd = define(MATMUL.program, inputs, backend.name)
    for precision, expected in [("tf32", 1 + 2**-10), ("ieee", 1 + 3 * 2**-12)] * 2:
        torch.backends.cuda.matmul.fp32_precision = precision
        for _ in range(3):
            assert fd.execute(inputs)[0].unique().tolist() == [expected]


@pytest.mark.parametrize("columns", [72, 75])
def test_nothing_is_written_outside_the_output(backend, columns):
    memory = torch.full((90, 96), 7.0, dtype=BF16)
    x, w, memory = backend.move_all([matrix(70, 40), matrix(columns, 40), memory])
    target, expected = memory[8:78, 8 : 8 + columns], memory.clone()
    with fusion.FusionDefinition(backend=backend.name, matmul="fusion") as fd:
        handles = [fd.from_pytorch(each) for each in (x, w, target)]
        fd.add_output(narrow(ops.add(ops.linear(*handles[:2]), handles[2])), handles[2])
    assert [each.scheduler for each in fd.explain([x, w, target]).kernels] == ["matmul"]
    fd.execute([x, w, target])
    expected[8:78, 8 : 8 + columns] += (x.float() @ w.float().T).to(BF16)
    assert memory.equal(expected)


def test_a_matmul_may_overwrite_its_own_operand(backend):
    x, w = backend.move_all([matrix(70, 136), matrix(136, 136)])
    expected = (x.float() @ w.float()).to(BF16)
    with fusion.FusionDefinition(backend=backend.name, matmul="fusion") as fd:
        left = fd.from_pytorch(x)
        fd.add_output(ops.matmul(left, fd.from_pytorch(w)), left)
    fd.execute([x, w])
    assert x.equal(expected)


def test_an_epilogue_of_library_functions_and_doubles(check):
    def program(x, w):
        y = ops.cast(ops.linear(x, w), fusion.DataType.Float)
        return [ops.div(ops.sqrt(ops.abs(y)), ops.add(ops.sin(y), 2.0)), ops.exp(ops.cast(y, fusion.DataType.Double))]

    def reference(x, w):
        y = (x @ w.T).to(BF16).double()
        return [y.abs().sqrt() / (y.sin() + 2), y.exp()]

    check(Case(None, program, reference), matmuls.PLAIN.inputs(70, 24, 40))


def test_nan_and_infinity_stay_in_their_rows_and_columns(check):
    x, w = matmuls.PLAIN.inputs(70, 72, 40)
    x[3, 39], w[5, 0] = torch.nan, torch.inf
    check(matmuls.PLAIN, [x, w])


@pytest.mark.parametrize("config", [GemmConfig(128, mma_tiles=2), GemmConfig(32)], ids=str)
@pytest.mark.parametrize("outputs", ["elements", "runs", "both", "drawn again"])
def test_an_epilogue_draws_the_numbers_that_a_separate_kernel_would(backend, monkeypatch, outputs, config):
    """With two draws, the scheduler offers only tiles half as wide."""
    force(monkeypatch, GemmConfig(64, mma_tiles=2) if outputs == "drawn again" and config.mma_tiles == 2 else config)
    inputs = backend.move_all([matrix(300, 64), matrix(256, 64)])

    def drop(y):
        return narrow(ops.where(ops.lt(ops.rand_like(ops.cast(y, DataType.Float)), 0.5), y, 0.0))

    def program(x, w):
        y = drop(ops.linear(x, w))
        runs = ops.reshape(y, [x.size(0), 8, 32])
        peaks = ops.max(runs, [2])
        below = ops.reshape(narrow(ops.sub(runs, ops.broadcast(peaks, [False, False, True]))), y.shape())
        return {"elements": [y], "runs": [peaks], "both": [peaks, below], "drawn again": [drop(below)]}[outputs]

    def run(matmul):
        torch.manual_seed(0)
        return define(program, inputs, backend.name, matmul).execute(inputs)

    (kernel,) = define(program, inputs, backend.name).explain(inputs).kernels
    assert (kernel.scheduler, nvrtc.resource_usage(kernel.source, nvrtc_arch()).spill_bytes) == ("matmul", 0)
    torch.testing.assert_close(run("fusion"), run("aten"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("config", "gathers"), [(GemmConfig(128, pingpong=True, cluster_n=2), False), long(PINGPONG, True)], ids=str
)
def test_matrices_that_are_joined_along_k_are_loaded_where_they_lie(check, monkeypatch, config, gathers):
    def program(x, w, h, b, rows):
        left = ops.cat([ops.index_select(x, rows, 0) if gathers else x, h], 1)
        return [ops.matmul(left, ops.cat([ops.permute(w, [1, 0]), ops.permute(b, [1, 0])], 0))]

    case = Case(None, program, lambda x, w, h, b, rows: [(x[rows] if gathers else x) @ w.T + h @ b.T])
    force(monkeypatch, config)
    inputs = [matrix(530, 136), matrix(400, 136), matrix(530, 24), matrix(400, 24), torch.randperm(530)]
    check(case, inputs, kernels=("pointwise",) * gathers + ("matmul",))


@pytest.mark.parametrize("width", [128, long(16)])
def test_the_input_of_a_blockwise_reduction_is_staged(check, monkeypatch, width):
    """Attention's backward pass needs these sums of its output times that output's gradient, for each head."""

    def program(x, w, other):
        product = ops.mul(ops.cast(y := ops.linear(x, w), DataType.Float), other)
        return [y, ops.sum(ops.reshape(product, [x.size(0), 256 // width, width]), [2])]

    def reference(x, w, other):
        return [y := (x @ w.T).to(BF16).double(), (y * other).unflatten(1, (-1, width)).sum(2)]

    force(monkeypatch, TALL)
    kernel = check(Case(None, program, reference), [matrix(300, 72), matrix(256, 72), matrix(300, 256)])
    assert "load_fragment" in kernel.source
