"""Thousands of random PyTorch programs through `torch.compile`. Each batch has seeds of its own."""

import pytest
from frontend.dynamo.fuzzer.checking import fuzz

pytestmark = pytest.mark.long

BATCH = 20
SEEDS = {"cpu": range(10_000, 11_600), "emulator": range(20_000, 20_800), "cuda": range(30_000, 30_600)}


@pytest.mark.parametrize(
    ("backend", "first"),
    [(name, seed) for name, seeds in SEEDS.items() for seed in seeds[::BATCH]],
    indirect=["backend"],
)
def test_against_eager(backend, first):
    assert fuzz(backend, range(first, first + BATCH)) > 0.6
