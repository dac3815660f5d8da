import math

import pytest
import torch
from support import target_gpu

import fusion
import fusion.gemm as deep_gemm

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def test_limits_read_back(place):
    assert fusion.gemm is deep_gemm and deep_gemm.init("anywhere", "anywhere") is None
    sms = (
        torch.cuda.get_device_properties(0).multi_processor_count
        if torch.cuda.is_available()
        else target_gpu().sm_count
    )
    for setter, getter, most in (
        (deep_gemm.set_num_sms, deep_gemm.get_num_sms, sms),
        (deep_gemm.set_tc_util, deep_gemm.get_tc_util, 100),
    ):
        assert getter() == most
        setter(7)
        for bad in (-1, most + 1, 2.5):
            place.refuses(f"must be an integer from 0 to {most}", setter, bad)
        assert getter() == 7
        setter(0)
        assert getter() == most


def test_the_number_of_sms_bounds_the_grid(place):
    if not place.has_kernels:
        pytest.skip("this GPU multiplies in ATen")
    a, b, d = place.operand(600, 64), place.operand(264, 64), place.output(600, 264)
    for sms in (0, 3):
        deep_gemm.set_num_sms(sms)
        with deep_gemm.backend("cuda"):
            (kernel,) = deep_gemm.explain(deep_gemm.bf16_gemm_nt, a, b, d).kernels
        assert (math.prod(kernel.grid) <= 3) == bool(sms)
    assert d.isnan().all()
    place.call(deep_gemm.bf16_gemm_nt, a, b, d)
    place.expect_sum(d, a.double() @ b.double().T, 64)


def test_explain_names_what_torch_runs(place):
    a, d = place.operand(8, 8), place.output(8, 8)
    report = deep_gemm.explain(deep_gemm.cublaslt_gemm_nt, a, a, d)
    assert not report.kernels and "cuBLASLt" in str(report) and d.isnan().all()
    place.refuses("explain needs one call", deep_gemm.explain, deep_gemm.get_num_sms)
    place.refuses("no back end 'gpu'", deep_gemm.backend("gpu").__enter__)


def test_wishes_are_checked_and_change_no_kernel(place):
    def source():
        with deep_gemm.backend("cuda"):
            return deep_gemm.explain(deep_gemm.bf16_gemm_nt, a, a, d).kernels[0].source

    a, d = place.operand(24, 64), place.output(24, 24)
    before = source()
    assert deep_gemm.get_pdl() is False
    deep_gemm.set_pdl(True)
    deep_gemm.set_tc_util(50)
    for multiple in (32, (64, 16)):
        deep_gemm.set_block_size_multiple_of(multiple)
    assert deep_gemm.get_pdl() is True and source() == before
    for bad in (0, (1, 2, 3), "8"):
        place.refuses("must be a positive integer, or a pair", deep_gemm.set_block_size_multiple_of, bad)
    for setter in (deep_gemm.set_pdl, deep_gemm.set_ignore_compile_dims, deep_gemm.use_deterministic_algorithms):
        place.refuses("must be True or False", setter, "no")


def test_compiled_dims_can_be_ignored_but_not_those_of_an_einsum(place):
    def graphs():
        with deep_gemm.backend("cuda"):
            calls = (deep_gemm.bf16_gemm_nt, a[0], a[1], d), (deep_gemm.einsum, "bmk,bnk->mn", a, a, d, d)
            return [deep_gemm.explain(*call).graph for call in calls]

    a, d = place.operand(2, 24, 192), place.output(24, 24, margin=0)
    dense, einsum = graphs()
    deep_gemm.set_ignore_compile_dims(True)
    general, same = graphs()
    assert "192" in dense and "192" not in general and same == einsum


@pytest.mark.long
def test_deterministic_algorithms_give_a_row_the_same_bits_in_any_batch(place):
    if not place.has_kernels:
        pytest.skip("this GPU multiplies in ATen")
    a, b = place.operand(200, 8192), place.operand(8192, 64)
    deep_gemm.use_deterministic_algorithms(True)
    assert deep_gemm.get_deterministic_algorithms() is True
    results = [place.output(rows, 64) for rows in (1, 200)]
    for d in results:
        place.call(deep_gemm.bf16_gemm_nn, a[: len(d)], b, d)
    place.expect_sum(results[1], a.double() @ b.double(), 8192)
    assert results[0][0].equal(results[1][0])
    traced = fusion.explain(deep_gemm.bf16_gemm_nn, a[:1], b, results[0], backend="cuda")
    with deep_gemm.backend("cuda"):
        whole = deep_gemm.explain(deep_gemm.bf16_gemm_nn, a[:1], b, results[0])
        deep_gemm.use_deterministic_algorithms(False)
        split = deep_gemm.explain(deep_gemm.bf16_gemm_nn, a[:1], b, results[0])
    assert whole.kernels[0].schedule != split.kernels[0].schedule and "must be batch-invariant" in str(traced)
