"""10,000 random programs on the CPU and the emulator, and 1,000 on a GPU. Each batch has a seed of its own."""

import importlib

import pytest
import torch
from fuzzing import Program, ScheduledProgram, fuzz, on_aten, replayed
from random_programs import RandomProgram
from support import Backend

pytestmark = pytest.mark.long

BATCH = 100
BATCHES = {
    ("cpu", Program): range(100, 140),
    ("emulator", Program): range(200, 240),
    ("emulator", ScheduledProgram): range(300, 320),
    ("cuda", Program): range(400, 408),
    ("cuda", ScheduledProgram): range(500, 502),
}


@pytest.mark.parametrize(
    ("backend", "kind", "seed"),
    [(*key, seed) for key, seeds in BATCHES.items() for seed in seeds],
    indirect=["backend"],
)
def test_against_aten(backend, kind, seed):
    assert fuzz(backend, seed, BATCH, kind=kind) == BATCH


class WithoutWrites(RandomProgram):
    """nvFuser writes into an input as raw bytes, and while other threads still read it."""

    def output(self, x):
        self.fd.add_output(x.handle)


@pytest.mark.parametrize("seed", range(600, 612))
@pytest.mark.parametrize("backend", ["nvfuser"], indirect=True)
def test_against_nvfuser(backend, seed):
    nvfuser = importlib.import_module("nvfuser_direct")

    def on_nvfuser(fd, inputs):
        """It fuses about one program in a hundred wrongly, and then gives another answer if it must keep ops apart."""
        moved = backend.move_all(inputs)
        results = replayed(fd, nvfuser).execute(moved)
        try:
            torch.testing.assert_close(results, on_aten(fd, moved), equal_nan=True, rtol=1e-8, atol=1e-8)
        except AssertionError:
            return replayed(fd, nvfuser, apart=True).execute(moved)
        return results

    assert fuzz(Backend("cuda"), seed, 20, kind=WithoutWrites, reference=on_nvfuser, shrinks=False) == 20
