"""Transformer blocks give each rank its part of the single-device result, with the fewest collectives."""

import pytest
from distributed.programs import CASES, check_case, sending_to_itself


@pytest.mark.parametrize("shards", ["even", "uneven"])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", CASES)
def test_block(group, name, size, shards):
    group(size).run(check_case, name, shards == "even", "aten")


@pytest.mark.parametrize("shards", ["even", "uneven"])
@pytest.mark.parametrize("name", CASES)
def test_a_lone_rank_shards_as_several_do_and_sends_nothing(group, name, shards):
    group(1).run(sending_to_itself, check_case, name, shards == "even", "aten")
    group(1).run(check_case, name, shards == "even", "aten", "cpu", False)


@pytest.mark.parametrize("name", ["sequence-parallel MLP", "cross-entropy", "all-to-all"])
def test_block_in_generated_kernels(two, name):
    two.run(check_case, name, False, "cpu")
