"""What a user sees when fusion cannot compile something, or is asked for what it does not have."""

import re
import runpy
import tempfile
import warnings

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, compiled, explained, on_kernel_backends, trained

from fusion.backends.cuda.backend import CudaJit
from fusion.backends.emulator.backend import EmulatorJit
from fusion.frontend.dynamo.ops import TABLE
from fusion.runtime import kernels
from fusion.runtime.caches import Bounded


@pytest.fixture
def refusing(monkeypatch, tmp_path):
    """Makes the compilers refuse each kernel that has `tanh` in it. Returns the list of their sources."""
    refused = []

    def wrap(build):
        def picky(self, code):
            if "tanh" in code.source:
                refused.append(code.source)
                raise RuntimeError("the compiler refuses tanh")
            return build(self, code)

        return picky

    for compiler in (CudaJit, EmulatorJit):
        monkeypatch.setattr(compiler, "compile", wrap(compiler.compile))
    monkeypatch.setattr(kernels, "_compiled", Bounded(64))
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return refused


def lenient(backend, function, **settings):
    return torch.compile(function, backend="fusion", options={"backend": backend.name}, fullgraph=True, **settings)


def layers(x, weight):
    return ((x.tanh() @ weight).sigmoid() @ weight).tanh().sum(0)


def fusion_warnings(caught):
    return [str(each.message) for each in caught if str(each.message).startswith("fusion")]


@on_kernel_backends
def test_aten_runs_what_fails_to_build_after_one_warning(backend, refusing):
    ours = lenient(backend, layers)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        agree(backend, ours, layers, trained(4, 8), trained(8, 8))
        attempts = len(refusing)
        agree(backend, ours, layers, trained(4, 8), trained(8, 8))
    (message,) = fusion_warnings(caught)
    assert "could not build a kernel" in message and "the compiler refuses tanh" in message
    assert len(set(refusing)) > 1 and len(refusing) == attempts


@on_kernel_backends
def test_aten_runs_a_graph_that_cannot_be_planned(backend, monkeypatch):
    monkeypatch.setattr("fusion.frontend.dynamo.compiled.Roots", lambda _: 1 / 0)
    with pytest.warns(RuntimeWarning, match="(?s)could not plan a graph.*ZeroDivisionError"):
        agree(backend, lenient(backend, layers), layers, trained(4, 8), trained(8, 8))
    with pytest.raises(Exception, match="division by zero"):
        compiled(backend, layers)(*backend.move_all([trained(4, 8), trained(8, 8)]))


def update(x, total, rows, scale):
    noise = F.dropout(torch.ones_like(x), 0.5).clamp(max=0)
    y = torch.cat([x[1:], x[:1] * scale]).masked_fill(x > 9, -torch.inf).tanh() + noise
    total.add_(y[rows].cumsum(0).amax(0) / x.shape[0])


@on_kernel_backends
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_script_in_the_warning_fails_on_the_same_kernel(backend, refusing, dynamic):
    given = torch.randn(43)[1:].view(6, 7).t(), torch.zeros(6), torch.tensor([3, 0, 1]), torch.tensor(2.0)
    with pytest.warns(RuntimeWarning, match="could not build") as caught:
        agree(backend, lenient(backend, update, dynamic=dynamic), update, *given)
    (script,) = re.findall(r"run: python (\S+)", fusion_warnings(caught)[0])
    failed = set(refusing)
    refusing.clear()
    with pytest.raises(RuntimeError, match="the compiler refuses tanh"):
        runpy.run_path(script)
    assert refusing and set(refusing) <= failed


@on_kernel_backends
def test_strict_raises_instead(backend, refusing):
    with pytest.raises(RuntimeError, match="the compiler refuses tanh"):
        compiled(backend, torch.nn.Tanh())(torch.randn(4, device=backend.device))


@on_kernel_backends
def test_explain_shows_only_the_failed_regions_in_aten(backend, refusing):
    with pytest.warns(RuntimeWarning, match="could not build"):
        report = explained(backend, layers, torch.randn(4, 8), torch.randn(8, 8))
    assert report.backend == backend.name and len(report.kernels) == 1
    assert ["could not be built" in each.reason for each in report.fallbacks if each.op == "tanh"] == [True, True]


@on_kernel_backends
def test_aten_runs_an_op_that_fails_to_import(backend, monkeypatch):
    monkeypatch.setitem(TABLE, torch.ops.aten.tanh, lambda *_: 1 / 0)
    given = torch.randn(4, 8), torch.randn(8, 8)
    with pytest.warns(RuntimeWarning, match="could not import aten.tanh.default") as caught:
        agree(backend, lenient(backend, layers), layers, *given)
    assert len(fusion_warnings(caught)) == 1
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        agree(backend, compiled(backend, layers), layers, *given)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "quickest"}, "there is no mode 'quickest'; the choices are default, reduce-overhead"),
        ({"options": {"triton.cudagraphs": True}}, "there is no option 'triton.cudagraphs'; the choices are backend"),
        ({"options": {"strict": "yes"}}, "the option 'strict' must be True or False, but is 'yes'"),
        ({"options": {"backend": "metal"}}, "there is no back end 'metal'; the choices are cuda"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="fusion", **settings)(torch.ones(2))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_each_mode_works_on_the_cpu(mode):
    assert torch.compile(lambda x: x + 1, backend="fusion", mode=mode)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="beside a GPU, a graph of CPU tensors is no mistake")
def test_the_cuda_back_end_needs_a_gpu():
    with pytest.raises(RuntimeError, match="the cuda back end needs cuda tensors"):
        torch.compile(lambda x: x + 1, backend="fusion", options={"backend": "cuda"})(torch.ones(2))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_program_on_the_gpu_may_have_a_graph_on_the_cpu(backend):
    def scaled(x, counts):
        total = (counts + 1).sum()
        return x * 2 if total > 0 else x

    x = torch.ones(2, device=backend.device)
    assert compiled(backend, scaled, fullgraph=False)(x, torch.ones(3)).tolist() == [2, 2]
