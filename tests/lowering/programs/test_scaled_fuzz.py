"""One random case of each kind of scaled or grouped matmul. `tests/long` has many more."""

import pytest
import torch
from lowering.programs.matmuls import any_config
from scaled_fuzzing import CASES, check_matmul
from scaled_fuzzing.gemm_cases import fresh_place

from fusion import gemm


@pytest.mark.parametrize("seed", range(len(CASES)))
@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_a_random_matmul(backend, seed):
    check_matmul(backend, seed)


@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_slices_that_share_their_scales_keep_their_own_accumulators(backend, block):
    """With one k-tile and one scale for all, the slices' promotions differ only in what the tensor cores left."""
    for rank in range(0, 240, 10):
        with any_config(rank, clusters=0), fresh_place(backend) as place:
            (a, x), (b, y) = (place.scaled(rows, 128, block=(128, block)) for rows in (256, 384))
            d = place.output(256, 384, dtype=torch.float32)
            gemm.fp8_fp4_gemm_nt(a, b, d, recipe_a=(128, block), recipe_b=(128, block), compiled_dims="mnk")
            place.expect_sum(d, x @ y.T, 128)
