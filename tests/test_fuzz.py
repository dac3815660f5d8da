"""Random programs give what the aten back end gives. `tests/long` has many more."""

import pytest
from fuzzing import ScheduledProgram, fuzz
from lowering.programs.fuzzing import ProductProgram
from support import long


@pytest.mark.parametrize(("seed", "count"), [(0, 10), long(1, 40)])
@pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
def test_random_programs(backend, seed, count):
    assert fuzz(backend, seed, count) == count


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_random_schedules(backend):
    assert fuzz(backend, 0, 12, kind=ScheduledProgram) == 12


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_random_products(backend):
    assert fuzz(backend, 0, 4, kind=ProductProgram) == 4
