import gc
import os
import shutil
import sys
import tempfile

import pytest
import torch
from support import BACKENDS, Backend, is_present, nvfuser_stand_in, target_gpu

from fusion.backends.cuda import archs
from fusion.scheduler.device import DESCRIBED_GPUS


def pytest_addoption(parser):
    parser.addoption(
        "--backend", action="append", choices=BACKENDS, help="run the cross-back-end tests on this one; repeatable"
    )
    parser.addoption("--arch", choices=DESCRIBED_GPUS, help="generate the kernels of this generation of GPUs")


def pytest_configure(config):
    if arch := config.getoption("--arch"):
        os.environ[archs.ARCH_VARIABLE] = archs.DEFAULT.arch = arch  # The variable is for subprocesses.
    for name in config.getoption("--backend") or ():
        if not is_present(name):
            raise pytest.UsageError(f"the {name} back end needs a GPU{' and nvfuser_direct' * (name == 'nvfuser')}")
    # Workers inherit the variable from the process that starts them, so one run has one cache.
    if "FUSION_CACHE_DIR" not in os.environ:
        directory = os.environ["FUSION_CACHE_DIR"] = tempfile.mkdtemp(prefix="fusion-tests-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    # Workers share few cores, so idle threads must not spin. And tracing makes many objects, but little garbage.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    gc.set_threshold(100_000)
    # With deterministic algorithms on, torch wants cuBLAS to have a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def pytest_generate_tests(metafunc):
    """Runs a test that takes `backend` on each one present, unless it names its own with `indirect=True`."""
    named = (name for mark in metafunc.definition.iter_markers("parametrize") for name in _parameter_names(mark))
    if "backend" in metafunc.fixturenames and "backend" not in named:
        chosen = metafunc.config.getoption("--backend") or filter(is_present, BACKENDS)
        metafunc.parametrize("backend", list(dict.fromkeys(chosen)), indirect=True)


def _parameter_names(mark):
    names = mark.args[0]
    return names.replace(" ", "").split(",") if isinstance(names, str) else names


@pytest.fixture
def backend(request, monkeypatch):
    if not is_present(request.param):
        pytest.skip(f"the {request.param} back end is not present")
    if request.param == "replay":
        monkeypatch.setitem(sys.modules, "nvfuser_direct", nvfuser_stand_in())
    return Backend(request.param)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("hopper_only"):
        if not target_gpu().has_wgmma:
            pytest.skip(f"only Hopper has {mark.args[0]}")


@pytest.fixture
def arch(request, monkeypatch):
    """Makes a generation the default for one test, as `--arch` does for all. Give it with `indirect=True`."""
    monkeypatch.setattr(archs.DEFAULT, "arch", request.param)
    return request.param


@pytest.fixture(autouse=True)
def trusted_estimates(request, monkeypatch):
    """On another generation, "auto" chooses by estimates as on Hopper, or else most tests would reach only cuBLAS."""
    if not target_gpu().has_wgmma and not request.node.get_closest_marker("cautious"):
        monkeypatch.setattr("fusion.scheduler.partition.dispatch.Dispatcher.is_cautious", False)


@pytest.fixture
def without_gemv(monkeypatch):
    """Gives the GEMM even the matmuls of few rows, which it runs under batch invariance and for `fusion.gemm`."""
    monkeypatch.setattr("fusion.scheduler.partition.dispatch.Dispatcher.may_stream", False)


@pytest.fixture(scope="session", autouse=True)
def poisoned_memory():
    """Fills each new tensor with NaN, or its type's largest integer, so that an element never written shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = True


@pytest.fixture(scope="session", autouse=True)
def uncached_graphs():
    """Many tests watch a compile, or patch the compiler. With the variable set to 1, a second run tests the cache.

    A worker must not inherit the variable, as torch would then let no test turn the cache on.
    """
    config = torch._functorch.config
    config.enable_autograd_cache = os.environ.setdefault("TORCHINDUCTOR_AUTOGRAD_CACHE", "0") == "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
