"""One random case of each kind of scaled or grouped product. `tests/long` has many more."""

import pytest
from scaled_fuzzing import CASES, check_product


@pytest.mark.parametrize("seed", range(len(CASES)))
@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_a_random_product(hopper, seed):
    check_product(hopper, seed)
