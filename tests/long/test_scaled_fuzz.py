"""Hundreds of random scaled and grouped matmuls. Each batch is a test, so that separate processes can run them."""

import pytest
from scaled_fuzzing import check_matmul

pytestmark = pytest.mark.long

BATCH, BATCHES = 40, 16
FIRST_SEEDS = {"emulator": 1000, "cuda": 2000}


@pytest.mark.parametrize("batch", range(BATCHES), ids="batch{:02}".format)
@pytest.mark.parametrize("backend", FIRST_SEEDS, indirect=True)
def test_against_fp64(backend, batch):
    first, failures = FIRST_SEEDS[backend.name] + batch * BATCH, []
    for seed in range(first, first + BATCH):
        try:
            check_matmul(backend, seed)
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, "\n\n".join(failures)
