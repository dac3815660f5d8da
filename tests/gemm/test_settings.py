import math

import pytest
import torch

import fusion
import fusion.gemm as deep_gemm

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def test_limits_read_back(place):
    assert fusion.gemm is deep_gemm and deep_gemm.init("anywhere", "anywhere") is None
    sms = torch.cuda.get_device_properties(0).multi_processor_count if torch.cuda.is_available() else 132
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
