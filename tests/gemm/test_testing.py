"""`fusion.gemm.testing`."""

import os

import pytest
import torch

import fusion.gemm as deep_gemm
from fusion.gemm import testing
from fusion.gemm.testing.bench import mean_time


def test_bytes_are_counted_through_nesting():
    x = torch.empty(3, 5)
    assert testing.count_bytes(x, (x.bfloat16(), [None, x[:, 0]]), None) == 60 + 30 + 12


def test_bits_are_compared():
    x = torch.tensor([[0.0, torch.nan], [1.0, 2.0]]).T
    for same in (x, x[0, 0], x[:0], x.to(torch.float8_e4m3fn)):
        testing.assert_bitwise_equal(same, same.contiguous().clone())
    with pytest.raises(
        AssertionError, match=r"d: 1 of 4 elements differ, first at \[0, 0\], where x is 0.0 and y is -0.0"
    ):
        testing.assert_bitwise_equal(x, torch.where(x == 0, -0.0, x), "d")
    with pytest.raises(AssertionError, match=r"but y is torch\.int32"):
        testing.assert_bitwise_equal(x, x.view(torch.int32))


def test_decorators_follow_their_conditions(monkeypatch, capsys):
    def read():
        return os.environ.get("SOME_SETTING")

    monkeypatch.setenv("SOME_SETTING", "1")
    assert [testing.ignore_env("SOME_SETTING", lambda x=x: x)(read)() for x in (True, False)] == [None, "1"]
    assert [testing.test_filter(lambda x=x: x)(read)() for x in (True, False)] == ["1", None]
    assert capsys.readouterr().out.count("read was skipped") == 1
    assert testing.get_arch_major() == (torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 9)


def test_a_name_of_deep_gemms_stands_for_all_our_kernels():
    launches = {"fusion_pointwise_a": [1.0, 1.0], "fusion_matmul_b": [3.0, 5.0], "nvjet_c": [7.0, 9.0], "fill": [50.0]}
    times = [mean_time(launches, name, 2, False) for name in ("fp8_gemm", "matmul", "nvjet", "reduce")]
    assert times == [5, 4, 8, 0] and mean_time(launches, "fusion", 2, True) == 2.5
    with pytest.raises(RuntimeError, match="with_multiple_kernels must be True"):
        mean_time(launches, "fusion", 2, False)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_the_timers_agree(place, tmp_path):
    def multiply():
        deep_gemm.bf16_gemm_nt(a, a, d)

    if not place.has_kernels:
        pytest.skip("this GPU multiplies in ATen")
    a, d = place.operand(2048, 2048), place.output(2048, 2048, dtype=torch.bfloat16)
    ours, absent = testing.bench_kineto(multiply, ("bf16_gemm", "absent"), 5, trace_path=str(tmp_path / "trace.json"))
    assert 1e-5 < ours < 1e-2 and absent == 0 and (tmp_path / "trace.json").exists()
    assert 1e-5 < testing.bench(multiply, high_precision=True) < 1e-2


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_timers_need_a_gpu():
    for timer, *args in ((testing.bench,), (testing.bench_kineto, "gemm")):
        with pytest.raises(RuntimeError, match="times work on a GPU, but there is none"):
            timer(lambda: None, *args)
