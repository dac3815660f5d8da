"""Thousands of random PyTorch programs through `torch.compile`. Each batch has seeds of its own."""

import pytest
from frontend.dynamo.against_eager import usual_kernels
from frontend.dynamo.fuzzer.checking import fuzz

from fusion.frontend.dynamo.regions import donating

pytestmark = pytest.mark.long

BATCH = 20
SEEDS = {"cpu": range(10_000, 11_600), "emulator": range(20_000, 20_800), "cuda": range(30_000, 30_600)}
REUSING_SEEDS = {"cpu": range(71_000, 71_160), "emulator": range(72_000, 72_060)}


@pytest.mark.parametrize(
    ("backend", "first"),
    [(name, seed) for name, seeds in SEEDS.items() for seed in seeds[::BATCH]],
    indirect=["backend"],
)
def test_against_eager(backend, first):
    assert fuzz(backend, range(first, first + BATCH)) > 0.6


@pytest.mark.parametrize(
    ("backend", "first"),
    [(name, seed) for name, seeds in REUSING_SEEDS.items() for seed in seeds[::BATCH]],
    indirect=["backend"],
)
def test_with_all_dead_memory_used_again(backend, first, monkeypatch):
    """The programs' tensors are too small to be donated otherwise, and deterministic mode recycles no buffer."""
    for name, value in {"LEAST_BYTES": 0, "LEAST_SHARE": 0, "MARGIN": 1}.items():
        monkeypatch.setattr(donating, name, value)
    with usual_kernels():
        assert fuzz(backend, range(first, first + BATCH)) > 0.6
