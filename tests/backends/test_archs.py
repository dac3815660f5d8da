"""The `arch` option: what it selects, what it refuses, and that no cache mixes generations."""

from dataclasses import replace

import pytest
import torch
from support import close

import fusion
from fusion.backends.cuda import archs
from fusion.backends.cuda.backend import CudaJit
from fusion.scheduler.device import A100, B200, DESCRIBED_GPUS, H100, L40S


def doubled(x):
    return x.sin() * 2


def definition(backend="emulator", **options):
    with fusion.FusionDefinition(backend, **options) as fd:
        fd.add_output(fd.ops.sin(fd.define_tensor([-1], contiguity=True)))
    return fd


@pytest.mark.parametrize("name", DESCRIBED_GPUS)
def test_the_builder_describes_each_generation(name):
    report = definition("cuda", arch=name).explain([torch.randn(100)])
    assert report.device == f"a described {DESCRIBED_GPUS[name].name}"
    assert ("griddepcontrol" in report.kernels[0].source) == DESCRIBED_GPUS[name].has_dependent_launch


def test_explain_and_compile_take_it():
    x = torch.randn(100)
    for name in ("sm_80", "sm_90"):
        report = fusion.explain(doubled, x, arch=name)
        assert (report.backend, report.device) == ("cuda", f"a described {DESCRIBED_GPUS[name].name}")
        assert ("griddepcontrol" in report.kernels[0].source) == (name == "sm_90")
    compiled = torch.compile(doubled, backend="fusion", options={"backend": "emulator", "arch": "sm_86"})
    close(compiled(x), doubled(x.double()))


def test_the_default_reaches_gemm_and_yields_to_the_option(monkeypatch):
    x = torch.randn(100)
    a, d = torch.randn(64, 64).bfloat16(), torch.empty(64, 64).bfloat16()
    for name in ("sm_90", "sm_89"):
        monkeypatch.setattr(archs.DEFAULT, "arch", name)
        assert DESCRIBED_GPUS[name].name in definition().explain([x]).device
        assert A100.name in definition(arch="sm_80").explain([x]).device
        with fusion.gemm.backend("emulator"):
            assert DESCRIBED_GPUS[name].name in fusion.gemm.explain(fusion.gemm.bf16_gemm_nt, a, a, d).device


def test_bad_names_are_refused(monkeypatch):
    with pytest.raises(RuntimeError, match="there is no arch 'sm_75'; the choices are sm_80, sm_86"):
        fusion.explain(doubled, torch.randn(4), arch="sm_75")
    with pytest.raises(RuntimeError, match="there is no arch 80"):
        definition(arch=80)
    with pytest.raises(RuntimeError, match="arch needs the cuda or the emulator back end, not cpu"):
        definition("cpu", arch="sm_80")
    monkeypatch.setattr(archs.DEFAULT, "arch", "ampere")
    with pytest.raises(RuntimeError, match="there is no arch 'ampere', which FUSION_ARCH names"):
        definition()


def test_a_later_gpu_keeps_its_sms_and_the_tighter_limits():
    assert archs.imitating(H100, "sm_80") == replace(A100, name="NVIDIA H100 as sm_80", sm_count=H100.sm_count)
    assert archs.imitating(L40S, "sm_80") == replace(L40S, name="NVIDIA L40S as sm_80", capability=(8, 0))
    assert archs.imitating(H100, "sm_90") is H100
    assert len({CudaJit(H100, 0, each).toolchain() for each in (None, "sm_80", "sm_89")}) == 3


def test_a_generation_that_the_gpu_cannot_run_is_refused():
    with pytest.raises(RuntimeError, match="needs a GPU of that generation or later, but NVIDIA A100 is sm_80"):
        archs.imitating(A100, "sm_89")
    with pytest.raises(RuntimeError, match="uses wgmma, which only that generation runs, but NVIDIA B200 is sm_100"):
        archs.imitating(B200, "sm_90")
