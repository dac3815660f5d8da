import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import close

import fusion  # noqa: F401 - it registers the back end

on_own_kernels = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)

PROGRAM = """
import torch


def layer(x, weight):
    return (x @ weight).sigmoid()


def ramp(x):
    return x.cos() * 3
"""

RECEIVER = """
import pathlib, sys
import torch
import fusion
from fusion.backends.cuda import nvrtc
from shipped import layer, ramp

def check(compiled, function, *arguments):
    results = [each(*arguments) for each in (compiled, function)]
    gradients = [torch.autograd.grad(each.sum(), arguments) if each.requires_grad else () for each in results]
    torch.testing.assert_close(*zip(results, gradients))

nvrtc.version = nvrtc.compile_cubin = None
device = sys.argv[1]
torch.use_deterministic_algorithms(True, warn_only=True)
x, weight = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))
with open("layer.bin", "rb") as file:
    check(torch.compiler.load_compiled_function(file), layer, x, weight)
assert torch.compiler.load_cache_artifacts(pathlib.Path("artifacts.bin").read_bytes()).fusion_artifacts
check(torch.compile(ramp, backend="fusion"), ramp, x.detach())
stats = fusion.stats()
assert stats.disk_hits and (stats.compiled, stats.planned, stats.traced) == (0, 0, 0), stats
"""


def ahead(function, *arguments, dynamic=None, **options):
    compiled = torch.compile(function, backend="fusion", fullgraph=True, dynamic=dynamic, options=options or None)
    return compiled.aot_compile((arguments, {}))


def reloaded(compiled, folder):
    compiled.save_compiled_function(str(folder / "function.bin"))
    with (folder / "function.bin").open("rb") as file:
        return torch.compiler.load_compiled_function(file)


@pytest.fixture(autouse=True)
def aot_compile_is_on():
    """Torch 2.10 has `aot_compile` only with this setting."""
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield


@on_own_kernels
def test_another_process_needs_no_cache_and_no_compiler(backend, tmp_path, monkeypatch):
    (tmp_path / "shipped.py").write_text(PROGRAM)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "shipped", raising=False)
    from shipped import layer, ramp

    x, weight = (torch.randn(8, 8, device=backend.device, requires_grad=True) for _ in range(2))
    ahead(layer, x, weight).save_compiled_function(str(tmp_path / "layer.bin"))
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        torch.compile(ramp, backend="fusion")(x.detach())
        (tmp_path / "artifacts.bin").write_bytes(torch.compiler.save_cache_artifacts()[0])
    environment = os.environ | {"FUSION_CACHE_DIR": "empty", "PATH": "", "TORCHINDUCTOR_AUTOGRAD_CACHE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-W", "error:fusion", "-c", RECEIVER, backend.device.type]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_saved_function_leaves_overlapping_arguments_to_aten(tmp_path):
    def update(x, y):
        return x.add_(y) * 2

    loaded, x = reloaded(ahead(update, torch.ones(3), torch.ones(3), backend="aten"), tmp_path), torch.ones(3)
    assert loaded(x, torch.ones(3)).tolist() == [4] * 3
    with pytest.warns(RuntimeWarning, match="overlaps another"):
        assert reloaded(loaded, tmp_path)(x, x[:]).tolist() == [8] * 3


def test_a_saved_function_that_addresses_storage_is_right_at_another_offset(tmp_path):
    def window(x):
        return x.as_strided((2,), (1,), 2) * 2

    memory = torch.arange(6.0)
    loaded = reloaded(ahead(window, memory[:4].requires_grad_(), backend="aten"), tmp_path)
    x = memory[1:5].requires_grad_()
    with pytest.warns(RuntimeWarning, match="another offset"):
        assert torch.autograd.grad(loaded(x).sum(), x)[0].tolist() == [0, 2, 2, 0]


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="torch's guards fail on aot_compile under autocast")
def test_a_saved_function_keeps_autocast_out_of_its_graphs(tmp_path):
    def exact(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    x = torch.randn(4, 4)
    with torch.autocast("cpu"):
        compiled = ahead(exact, x, backend="aten")
    loaded = reloaded(compiled, tmp_path)
    loaded.disable_guard_check()  # Torch's guards on tensors expect the autocast state of the time of loading.
    with torch.autocast("cpu"):
        assert loaded(x).dtype is torch.float32
        close(loaded(x), exact(x))


def test_another_version_refuses_a_saved_function(tmp_path):
    compiled = ahead(lambda x: x + 1, torch.ones(3), backend="aten")
    versions = mock.patch("fusion.frontend.dynamo.caching.shipping.software", side_effect=["one", "other", "other"])
    with versions, pytest.raises(RuntimeError, match="saved with one, and cannot be loaded with other"):
        reloaded(compiled, tmp_path)


def test_a_function_that_cannot_be_saved_still_runs_and_says_why(tmp_path):
    def chatty(x):
        torch.ops.aten._print("called")
        return x + 1

    compiled = ahead(chatty, torch.ones(2), backend="aten")
    assert compiled(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="cannot save this function, as it has an op with side effects"):
        reloaded(compiled, tmp_path)
