"""Who runs a matmul, and the reason that `explain` gives when ATen does."""

import pytest
import torch
from lowering.programs import matmuls
from lowering.programs.matmuls import BF16, define, matrix
from support import close


def explain(case, inputs, **options):
    report = define(case.program, inputs, **{"matmul": "auto"} | options).explain(inputs)
    reasons = [each.reason.removeprefix("it runs in ATen, as ") for each in report.fallbacks]
    return [each.scheduler for each in report.kernels], reasons


def empty(*shapes, dtype=BF16):
    return [torch.empty(shape, dtype=dtype) for shape in shapes]


def test_an_epilogue_that_saves_a_pass_fuses():
    assert explain(matmuls.RESIDUAL, empty((4096, 768), (768, 768), (4096, 768))) == (["matmul"], [])


def test_a_bare_matmul_stays_in_cublas():
    assert explain(matmuls.PLAIN, empty((4096, 768), (768, 768))) == (
        [],
        ["nothing fuses into it that cuBLAS cannot do"],
    )


def test_an_epilogue_that_saves_next_to_nothing_does_not_fuse():
    found = explain(matmuls.RESIDUAL, empty((2048, 131072), (2048, 131072), (2048, 2048)))
    assert found == (["pointwise"], ["cuBLAS and a separate kernel should be faster"])


def test_aten_can_be_asked_for():
    found = explain(matmuls.RESIDUAL, matmuls.RESIDUAL.inputs(64, 64, 64), matmul="aten")
    assert found == (["pointwise"], ['matmul="aten" was asked for'])


@pytest.mark.parametrize(
    ("dtype", "reason"),
    [(torch.float32, "torch does not allow TF32"), (torch.float64, "no GEMM kernel is generated for Double")],
)
def test_wide_types_use_aten(dtype, reason):
    assert reason in explain(matmuls.PLAIN, empty((64, 64), (64, 64), dtype=dtype), matmul="fusion")[1][0]


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (matrix(20, 72)[:, 1:41], "does not start at a multiple of 16 bytes"),
        (matrix(20, 44).contiguous()[:, :40], "strides are not known to be multiples of 16 bytes"),
        (matrix(20, 80)[:, ::2], "neither its rows nor its columns are contiguous"),
    ],
    ids=["start", "stride", "gaps"],
)
def test_an_operand_that_tma_cannot_address_is_still_right(x, reason):
    inputs = [x, matrix(24, 40)]
    fd = define(matmuls.PLAIN.program, inputs, "emulator")
    (fallback,) = fd.explain(inputs).fallbacks
    assert "TMA cannot address an operand" in fallback.reason
    assert reason in fallback.reason
    close(fd.execute(inputs)[0], x.double() @ inputs[1].double().T, scale=8)


@pytest.mark.hopper_only("TMA")
def test_a_dim_that_tma_cannot_count_is_refused():
    # Unlike a new tensor, a storage is not filled with NaN, so it takes no memory.
    row = torch.empty(0, dtype=BF16).set_(torch.UntypedStorage(2**32)).view(1, 2**31)
    assert explain(matmuls.PLAIN, [row[:, :-64]] * 2, matmul="fusion") == (["matmul"], [])
    with pytest.raises(RuntimeError, match=f"cannot address {2**31} elements in one dim"):
        explain(matmuls.PLAIN, [row, row], matmul="fusion")


def test_an_unknown_choice_is_refused():
    with pytest.raises(RuntimeError, match="matmul cannot be 'cublas'; the choices are auto, fusion, aten"):
        define(matmuls.PLAIN.program, empty((8, 8), (8, 8)), matmul="cublas")


def test_a_batch_invariant_definition_keeps_its_matmuls_from_cublas():
    program, inputs = matmuls.PLAIN.program, matmuls.PLAIN.inputs(256, 256, 256)
    plain, invariant = (define(program, inputs, matmul="auto", batch_invariant=each) for each in (False, True))
    assert plain.explain(inputs).fallbacks
    assert [each.scheduler for each in invariant.explain(inputs).kernels] == ["matmul"]
