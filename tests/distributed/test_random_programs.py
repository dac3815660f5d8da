import pytest
from distributed.fuzzing import check_programs


@pytest.mark.parametrize("first", [0, 10])
def test_randomly_sharded_programs_match_one_device(four, first):
    assert min(four.run(check_programs, range(first, first + 10), "aten")) >= 10
