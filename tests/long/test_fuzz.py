"""Thousands of random programs on each back end. Each batch has a seed of its own."""

import contextlib

import pytest
from fuzzing import Program, ScheduledProgram, fuzz
from lowering.programs.fuzzing import ProductProgram
from real_nvfuser import RealNvfuser, WithoutWrites
from support import Backend

pytestmark = pytest.mark.long

BATCH = 100
BATCHES = {
    ("cpu", Program): range(100, 140),
    ("emulator", Program): range(200, 240),
    ("emulator", ScheduledProgram): range(300, 320),
    ("emulator", ProductProgram): range(700, 705),
    ("cuda", Program): range(400, 408),
    ("cuda", ScheduledProgram): range(500, 502),
    ("cuda", ProductProgram): range(800, 812),
}


@pytest.mark.parametrize(
    ("backend", "kind", "seed"),
    [(*key, seed) for key, seeds in BATCHES.items() for seed in seeds],
    indirect=["backend"],
)
def test_against_aten(backend, kind, seed):
    assert fuzz(backend, seed, BATCH, kind=kind) == BATCH


WRONG_IN_NVFUSER = pytest.mark.xfail(
    reason="its max over dims 1 and 3 of a 128 x 2 x 24 x 2 tensor differs from torch's", raises=AssertionError
)


@pytest.mark.parametrize("seed", [*range(600, 604), pytest.param(604, marks=WRONG_IN_NVFUSER), *range(605, 612)])
@pytest.mark.parametrize("backend", ["nvfuser"], indirect=True)
def test_against_nvfuser(backend, seed):
    with contextlib.closing(RealNvfuser()) as reference:
        assert fuzz(Backend("cuda"), seed, 20, kind=WithoutWrites, reference=reference, shrinks=False) == 20
