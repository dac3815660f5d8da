"""Machines that are not this one: old and new GPUs, ROCm, and systems that lack a package or a system call."""

import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fusion
from fusion.backends import registry
from fusion.backends.code import CompileError
from fusion.backends.cuda import backend as cuda
from fusion.backends.cuda import driver, nvrtc
from fusion.frontend import dynamo

GPU = torch.device("cuda", 0)
UNSUPPORTED = {
    "turing": ({"name": "Tesla T4", "capability": (7, 5)}, "Tesla T4 is sm_75, but the cuda back end needs sm_80"),
    "rocm": ({"name": "MI250X", "capability": (9, 0), "hip": "7.0"}, "MI250X runs under ROCm"),
    "no bindings": ({"name": "H100", "capability": (9, 0), "bindings": False}, "needs the package cuda-bindings"),
}


@pytest.fixture
def pretend(monkeypatch):
    """A function that changes what torch says of the GPU."""

    def install(name, capability, hip=None, bindings=True):
        limits = {"multi_processor_count": 80, "max_threads_per_multi_processor": 2048}
        limits |= {} if hip else {"shared_memory_per_block_optin": 96 << 10}
        gpu = SimpleNamespace(name=name, major=capability[0], minor=capability[1], **limits)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _=None: gpu)
        monkeypatch.setattr(torch.version, "hip", hip)
        if not bindings:
            monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)

    def forget():
        for each in (cuda.why_unsupported, cuda._installed_gpu, registry._warn_once, driver._driver):
            each.cache_clear()

    forget()
    yield install
    forget()


@pytest.fixture(params=UNSUPPORTED)
def reason(request, pretend):
    """Makes the GPU one that has no kernels, and gives the words that say why."""
    machine, words = UNSUPPORTED[request.param]
    pretend(**machine)
    return words


def test_an_unsupported_gpu_warns_once_and_runs_in_aten(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = [registry.backend_for(None, GPU).name for _ in range(3)]
        assert not fusion.gemm.settings.has_kernels(GPU)
    assert chosen == ["aten"] * 3
    assert [reason in str(each.message) for each in caught] == [True]
    assert registry.backend_for(None, torch.device("cpu")).name == "cpu"


def test_asking_for_the_cuda_back_end_on_an_unsupported_gpu_is_an_error(reason):
    for ask in (cuda.CUDA.target, cuda.CUDA.jit):
        with pytest.raises(RuntimeError, match=reason):
            ask(GPU)


def test_torch_compile_runs_the_graph_of_an_unsupported_gpu_as_captured(reason):
    """The graph is traced for a GPU and then given CPU tensors, which no generated kernel would take."""
    module = torch.fx.symbolic_trace(lambda x: torch.nn.functional.softmax(x * 2, -1))
    with FakeTensorMode():
        example = torch.empty(3, 5, device=GPU)
    for node in module.graph.nodes:
        node.meta["example_value"] = example
    with pytest.warns(RuntimeWarning, match=reason):
        function = dynamo.backend(module, [example])
    x = torch.randn(3, 5)
    assert function(x).equal((x * 2).softmax(-1))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_real_gpu_that_passes_for_an_old_one_gives_eagers_results(backend, pretend):
    x = torch.randn(3, 5, device=backend.device, requires_grad=True)
    pretend("Tesla T4", (7, 5))
    with fusion.FusionDefinition() as fd:
        fd.add_output(fd.ops.exp(fd.from_pytorch(x)))
    before = fusion.stats()
    with pytest.warns(RuntimeWarning, match="sm_75"):
        assert torch.compile(lambda x: x.exp(), backend="fusion")(x).equal(x.exp())
    assert fd.execute([x.detach()])[0].equal(x.exp())
    assert fusion.stats() == before
    assert "sm_75" in fusion.explain(lambda x: x.exp(), x).fallbacks[0].reason


def scale_and_shift(backend):
    with fusion.FusionDefinition(backend=backend) as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(fd.ops.add(fd.ops.mul(fd.ops.sum(x, [1]), 3.25), 0.4375))
    return fd


@pytest.mark.parametrize(
    ("arch", "nearest"), [("sm_90a", "sm_90a"), ("sm_86", "sm_86"), ("sm_103", "sm_100"), ("sm_130", "sm_120")]
)
def test_the_nearest_architecture_is_never_a_later_one(monkeypatch, arch, nearest):
    monkeypatch.setattr(nvrtc, "_known_archs", lambda: (75, 80, 86, 90, 100, 120))
    assert nvrtc.nearest_arch(arch) == nearest


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx_whose_roundings_are_settled(pretend):
    pretend("NVIDIA Z900", (99, 0))
    source = scale_and_shift("cuda").explain([torch.ones(8, 64)]).kernels[0].source
    with pytest.raises(CompileError):
        nvrtc.compile_cubin(source, "sm_990")
    jit, code = cuda.CUDA.jit(GPU), SimpleNamespace(source=source, maps=())
    ptx = jit.compile(code).decode()
    assert f".target sm_{max(nvrtc._known_archs())}" in ptx and ptx.endswith("\0")
    # The driver may contract a multiplication and an addition that name no rounding mode.
    assert "add.rn.f32" in ptx and not re.search(r"\b(add|sub|mul)\.f32", ptx)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_real_gpu_runs_the_ptx_of_an_older_architecture(backend, monkeypatch, tmp_path):
    images, compile_ptx = [], nvrtc.compile_ptx
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(nvrtc, "_known_archs", lambda: (75,) if torch.cuda.get_device_capability() == (8, 0) else (80,))
    monkeypatch.setattr(nvrtc, "compile_ptx", lambda *given: images.append(given) or compile_ptx(*given))
    x = torch.randn(8, 64)
    torch.testing.assert_close(backend.run(scale_and_shift("cuda"), [x])[0], x.sum(1) * 3.25 + 0.4375)
    assert images


WITHOUT_POSIX = """
import ctypes, os, sys, warnings
import torch, torch._dynamo.backends.common

register_at_fork = os.register_at_fork
del os.register_at_fork
sys.modules["cuda"] = sys.modules["fcntl"] = None
load, ctypes.CDLL = ctypes.CDLL, lambda name, *rest: load(os.fspath(name), *rest)  # Windows refuses None.
import fusion, fusion.nn

os.register_at_fork = register_at_fork  # The standard library expects it wherever there is `os.fork`.
fusion.backends.host.os = type("os", (), {"name": "nt"})
with warnings.catch_warnings(record=True) as caught:
    for scale in (2, 3):
        assert torch.compile(lambda x: x * scale, backend="fusion")(torch.ones(2)).tolist() == [scale] * 2
print(*(each.message for each in caught), sep="\\n")
"""


def test_a_system_without_cuda_bindings_or_posix_imports_the_package_and_runs_in_aten():
    root = Path(fusion.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("fusion") == done.stdout.count("in ATen, op by op. CPU kernels need a POSIX system") == 1
