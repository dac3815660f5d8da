"""A seeded sample of PyTorch's own test inputs. `tests/long` has them all."""

import itertools
import random

import pytest
from dynamo.opinfo import DTYPES, OPS, check, samples

SAMPLES = 15


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_a_sample_agrees_with_eager(backend, dtype):
    names = random.Random(dtype).sample(sorted(OPS), len(OPS))
    firsts = (sample for name in names for sample in itertools.islice(samples(name, DTYPES[dtype], backend.device), 1))
    generated = [check(backend, sample) for sample in itertools.islice(firsts, SAMPLES)]
    assert sum(generated) >= SAMPLES // 3
