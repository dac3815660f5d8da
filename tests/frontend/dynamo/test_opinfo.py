"""A seeded sample of PyTorch's own test inputs. `tests/long` has them all."""

import itertools
import random

import pytest
from frontend.dynamo.opinfo import ACCEPTED, DTYPES, OPS, check, samples, wrongly_accepted

SAMPLES = 15


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_a_sample_agrees_with_eager(backend, dtype):
    names = random.Random(dtype).sample(sorted(OPS), len(OPS))
    firsts = (sample for name in names for sample in itertools.islice(samples(name, DTYPES[dtype], backend.device), 1))
    generated = [check(backend, sample) for sample in itertools.islice(firsts, SAMPLES)]
    assert sum(generated) >= SAMPLES // 3


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_sample_of_what_eager_refuses_is_refused(backend):
    names = random.Random(0).sample(sorted(OPS), len(OPS))
    verdicts = (each for name in names if name not in ACCEPTED for each in wrongly_accepted(backend, name, limit=1))
    assert list(itertools.islice(verdicts, SAMPLES)) == [None] * SAMPLES
