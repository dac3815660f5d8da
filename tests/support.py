"""What tests share: a handle on each back end, and a comparison with FP64 references."""

import contextlib
import functools
import importlib.util
import types
from dataclasses import dataclass

import pytest
import torch

import fusion
from fusion.backends.cuda.archs import checked_arch, described_gpu
from fusion.backends.cuda.backend import current_gpu

BACKENDS = ("aten", "cpu", "emulator", "replay", "cuda", "nvfuser")


def is_present(name):
    if name == "nvfuser" and importlib.util.find_spec("nvfuser_direct") is None:
        return False
    return name not in ("cuda", "nvfuser") or torch.cuda.is_available()


def target_gpu():
    """The GPU that kernels are generated for: the installed one or else a described one, as `--arch` makes it."""
    return current_gpu(checked_arch(None))


SIBLINGS = pytest.mark.hopper_only("launches that sibling GEMMs share")


def need_clusters():
    if target_gpu().max_cluster == 1:
        pytest.skip("clusters need sm_90 or later")


def need_shared_memory(kilobytes):
    if target_gpu().shared_bytes < kilobytes << 10:
        pytest.skip(f"its kernel needs {kilobytes} KB of shared memory")


def nvrtc_arch():
    """What NVRTC compiles the kernels of the described GPU for."""
    gpu = described_gpu(checked_arch(None))
    return gpu.arch + "a" * gpu.has_wgmma


def long(*values):
    """A case that only `make test-long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def nvfuser_stand_in():
    """Our own builder on aten, to receive what the nvfuser back end would say to the real package."""
    module = types.ModuleType("nvfuser_stand_in")
    module.FusionDefinition = functools.partial(fusion.FusionDefinition, backend="aten")
    module.DataType = fusion.DataType
    return module


@dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        return torch.device("cuda", 0) if self.name in ("cuda", "nvfuser") else torch.device("cpu")

    @property
    def generates_kernels(self):
        return self.name in ("cpu", "emulator", "cuda")

    def define(self, **options):
        return fusion.FusionDefinition(backend="nvfuser" if self.name == "replay" else self.name, **options)

    def move(self, tensor):
        """The tensor on this device, with its sizes, strides, storage offset, and conjugate and negative bits."""
        return self.move_all([tensor])[0]

    def move_all(self, inputs):
        """Moves each tensor among the inputs. Those that share memory still do afterwards."""
        storages = {}

        def move(value):
            if not isinstance(value, torch.Tensor) or value.device == self.device:
                return value
            storage = value.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = storage.to(device=self.device)
            with torch.inference_mode(value.is_inference()), unpoisoned():  # Torch cannot poison FP4.
                moved = torch.empty(0, dtype=value.dtype, device=self.device)
                moved.set_(storages[storage.data_ptr()], value.storage_offset(), value.shape, value.stride())
                moved = moved.conj() if value.is_conj() else moved
                moved = torch._neg_view(moved) if value.is_neg() else moved
            if isinstance(value, torch.nn.Parameter):
                return torch.nn.Parameter(moved, value.requires_grad)
            return moved

        return [move(value) for value in inputs]

    def execute(self, fd, inputs):
        """Runs on the inputs where they are, which is how to see in-place writes and shared memory."""
        if self.name == "emulator":
            fd.explain(inputs, backend="cuda")  # NVRTC must accept what the emulator runs.
        return fd.execute(inputs, device=self.device)

    def run(self, fd, inputs):
        """Moves the inputs, runs, and returns the outputs on the CPU."""
        return [output.cpu() for output in self.execute(fd, self.move_all(inputs))]


@contextlib.contextmanager
def unpoisoned():
    """Lets `torch.empty` leave its pages untouched, so that a huge tensor costs nothing."""
    before = torch.utils.deterministic.fill_uninitialized_memory
    torch.utils.deterministic.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.utils.deterministic.fill_uninitialized_memory = before


def close(actual, expected, *, scale=None):
    """Asserts that `actual` has the shape and, for its dtype, the values of an FP64 or exact reference.

    Integers and bools must be equal. A float may be off by one rounding to its own type, and by a few dozen roundings
    in the type it was computed in. The latter are relative to `scale` too, the size of the terms that were added up,
    because terms can cancel. That defaults to the median size of the reference, which no outlier can inflate.
    """
    assert actual.shape == expected.shape, f"the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}"
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if not actual.is_floating_point():
        assert actual.tolist() == expected.tolist() if actual.dtype != expected.dtype else actual.equal(expected), (
            f"{actual} is not {expected}"
        )
        return
    expected = expected.double()
    if scale is None:
        sizes = expected[expected.isfinite() & (expected != 0)].abs()
        scale = sizes.median().item() if len(sizes) else 0.0
    stored = torch.finfo(actual.dtype)
    computed = 32 * torch.finfo(torch.float64 if actual.dtype == torch.float64 else torch.float32).eps
    rounded = expected.to(actual.dtype).double()
    torch.testing.assert_close(
        actual.double(),
        torch.where(rounded.isinf(), rounded, expected),
        rtol=stored.eps + computed,
        atol=stored.tiny * stored.eps + computed * scale,
        equal_nan=True,
    )
