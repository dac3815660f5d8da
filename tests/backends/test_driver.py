"""How launches treat contexts, streams and memory, against a stand-in for a driver with two GPUs."""

from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as bindings

from fusion.backends.cuda import driver

OK, STATUS = bindings.CUresult.CUDA_SUCCESS, bindings.CUresult
CODE = SimpleNamespace(starts_early=False, name="kernel", shared_bytes=0, block=(32, 1, 1), table=None, parameters="P")


class TwoGpus:
    """A context, a module and a function are each their device plus one. As in CUDA, the last need the first."""

    CUlaunchConfig, CUresult = bindings.CUlaunchConfig, STATUS

    def __init__(self):
        self.contexts, self.launches, self.loads_that_fail = [1], [], 0

    def cuCtxGetCurrent(self):
        return OK, self.contexts[-1]

    def cuCtxSetCurrent(self, context):
        self.contexts[-1] = context
        return (OK,)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuModuleLoadData(self, binary):
        self.loads_that_fail -= 1
        return STATUS.CUDA_ERROR_OUT_OF_MEMORY if self.loads_that_fail >= 0 else OK, self.contexts[-1]

    def cuModuleGetFunction(self, module, name):
        return OK, module

    def cuLaunchKernelEx(self, config, function, *_):
        if self.contexts[-1] != function:
            return (STATUS.CUDA_ERROR_INVALID_HANDLE,)
        self.launches.append((function - 1, int(config.hStream)))
        return (OK,)

    def cuGetErrorString(self, status):
        return OK, b"described"


@pytest.fixture
def gpus(monkeypatch):
    gpus = TwoGpus()
    monkeypatch.setattr(driver, "_driver", lambda: gpus)
    monkeypatch.setattr(driver, "_primary_context", lambda device: device + 1)
    monkeypatch.setattr(driver, "current_stream", lambda device: 100 + device)
    return gpus


@pytest.mark.parametrize(("home", "current"), [(0, 0), (0, 1), (1, 0)])
def test_a_kernel_runs_once_on_its_own_device_and_stream_and_leaves_the_current_one(gpus, home, current):
    gpus.contexts = [current + 1]
    driver.CudaKernel(b"", CODE, home).launch((1, 1, 1), [torch.zeros(1)])
    assert (gpus.launches, gpus.contexts) == ([(home, 100 + home)], [current + 1])


def test_a_kernel_that_finds_no_memory_raises_and_the_next_one_loads(gpus):
    gpus.loads_that_fail = 3
    with pytest.raises(torch.OutOfMemoryError, match="cuModuleLoadData failed"):
        driver.CudaKernel(b"", CODE, 1)
    driver.CudaKernel(b"", CODE, 1).launch((1, 1, 1), [torch.zeros(1)])
    assert (gpus.launches, gpus.contexts) == ([(1, 101)], [1])


@pytest.mark.parametrize(("home", "context_after"), [(0, 1), (1, 0)])
def test_a_thread_without_a_context_keeps_only_that_of_the_current_device(gpus, monkeypatch, home, context_after):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    gpus.contexts = [0]
    driver.CudaKernel(b"", CODE, home).launch((1, 1, 1), [torch.zeros(1)])
    assert (gpus.launches, gpus.contexts) == ([(home, 100 + home)], [context_after])
