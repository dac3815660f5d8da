"""The GEMM of GPUs without TMA, on ragged sizes. `pytest --arch sm_80` runs all the other GEMM tests on it too."""

import dataclasses

import pytest
import torch
from lowering.programs import graphs, matmuls
from lowering.programs.graphs import E4M3, E5M2, dequantized, narrow, operand, scaled, scales, transposed
from lowering.programs.matmuls import Case, define, force, matrix
from lowering.programs.quantized_weights import FORMATS, linear
from support import close, long, target_gpu

import fusion
from fusion import ops
from fusion.ir.matmuls import matmul
from fusion.ir.tensor import GroupedBy
from fusion.scheduler.atoms import AMPERE
from fusion.scheduler.gemm.config import GemmConfig

pytestmark = [
    pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True),
    pytest.mark.usefixtures("without_gemv"),
]
on_ampere = pytest.mark.parametrize("arch", ["sm_80"], indirect=True)
with_and_without_fp8 = pytest.mark.parametrize("arch", ["sm_80", "sm_89"], indirect=True)

MATMUL = Case(None, lambda a, b: [ops.matmul(a, b)], lambda a, b: [a @ b])
SMALL = GemmConfig(32, warpgroups=1, b_swizzle_width=32, atoms=AMPERE)
SQUARE_WARPS = GemmConfig(128, mma_tiles=4, warpgroups=1, warpgroups_n=2, atoms=AMPERE)
SIDE_BY_SIDE = GemmConfig(64, mma_tiles=2, warpgroups=1, warpgroups_n=2, atoms=AMPERE)


@pytest.mark.parametrize(
    ("arch", "config", "left", "right"),
    [
        ("sm_86", SQUARE_WARPS, False, True),
        ("sm_80", SIDE_BY_SIDE, True, False),
        long("sm_80", SQUARE_WARPS, True, False),
        long("sm_89", GemmConfig(128, mma_tiles=2, warpgroups=1, atoms=AMPERE), False, False),
        long("sm_80", GemmConfig(8, swap_ab=True, b_swizzle_width=16, atoms=AMPERE), True, True),
    ],
    ids=str,
    indirect=["arch"],
)
def test_warp_layouts_and_operand_layouts(check, monkeypatch, arch, config, left, right):
    force(monkeypatch, config)
    inputs = [matrix(261, 147, transposed=left), matrix(147, 136, transposed=right)]
    assert "load_operand" in check(MATMUL, inputs).source


@on_ampere
def test_an_input_of_the_epilogue_is_staged_in_a_ring(check, monkeypatch, arch):
    force(monkeypatch, SIDE_BY_SIDE, subtile_n=16, epilogue_stages=2)
    assert "load_fragment" in check(matmuls.RESIDUAL, matmuls.RESIDUAL.inputs(270, 72, 72)).source


@on_ampere
def test_the_last_cta_of_a_split_adds_all_parts_and_runs_the_epilogue(check, monkeypatch, arch):
    """The last split has no element of K at all."""
    force(monkeypatch, dataclasses.replace(SMALL, split_k=4))
    assert "split-K 4" in check(matmuls.BIAS_GELU, matmuls.BIAS_GELU.inputs(70, 40, 328)).schedule


@with_and_without_fp8
@pytest.mark.parametrize("dtypes", [(E4M3, E5M2), long((E5M2, E4M3))], ids=str)
def test_every_fp8_code_keeps_its_value(backend, arch, dtypes):
    """Each row has one code, at its own place along K. Codes that are not finite spoil only their row or column."""
    places = torch.arange(256)[:, None] % 32 == torch.arange(32)
    a, b = ((torch.arange(256, dtype=torch.uint8)[:, None] * places).view(dtype) for dtype in dtypes)
    inputs = backend.move_all([a, b])
    work = graphs.executor(lambda a, b: [matmul(a, transposed(b))], inputs, backend.name)
    assert ("load_widened" in work.explain(inputs).kernels[0].source) != target_gpu().has_fp8
    expected = (a.double()[:, None] * b.double()).sum(2).float()
    torch.testing.assert_close(work.run(inputs)[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("arch", ["sm_89", long("sm_80")], indirect=True)
def test_block_scales_over_spans_of_rows(backend, monkeypatch, arch):
    force(monkeypatch, dataclasses.replace(SMALL, mma_tiles=2))
    a, b = operand(150, 272), operand(3, 40, 272)
    a_scale, b_scale = scales(a, 1, 128), scales(b, 128, 128)
    starts, ends = torch.tensor([[0, 5, 9], [5, 5, 143]], dtype=torch.int32)
    expected = torch.zeros(150, 40, dtype=torch.double)
    for start, end, weight in zip(starts, ends, dequantized(b, b_scale, 128, 128)):
        expected[start:end] = dequantized(a, a_scale, 1, 128)[start:end] @ weight.T

    def program(*x):
        return [narrow(scaled(*x[:4], groups=graphs.groups(GroupedBy.M, *x[4:])))]

    graphs.check(backend, program, [a, b, a_scale, b_scale, starts, ends], [expected])


@on_ampere
def test_tf32_operands_are_rounded_and_not_cut_off(backend, tf32, arch):
    inputs = backend.move_all([torch.full((8, 8), 1 + 3 * 2**-12), torch.eye(8).mT])
    assert define(MATMUL.program, inputs, backend.name).execute(inputs)[0].unique().tolist() == [1 + 2**-10]


@on_ampere
@pytest.mark.parametrize("name", ["int8_mm", long("int4")])
def test_integer_operands(backend, arch, name):
    if name == "int4":
        function, inputs = linear(name), [matrix(20, 288), *FORMATS[name].tensors(75, 288)]
        expected = function(inputs[0].double(), *inputs[1:])
    else:
        a, b = (torch.randint(-128, 128, (rows, 144), dtype=torch.int8) for rows in (70, 24))
        function, inputs, expected = torch._int_mm, [a, b.T], a.int() @ b.int().T
    torch.compiler.reset()
    options, inputs = {"backend": backend.name, "matmul": "fusion"}, backend.move_all(inputs)
    assert [each.scheduler for each in fusion.explain(function, *inputs, **options).kernels] == ["matmul"]
    close(torch.compile(function, backend="fusion", options=options, dynamic=False)(*inputs), expected)
