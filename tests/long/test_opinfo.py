"""All of PyTorch's own samples, for each op in which our importer has a part."""

import pytest
from dynamo.opinfo import DTYPES, OPS, check, samples

pytestmark = pytest.mark.long


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_every_sample_agrees_with_eager(backend, name, dtype):
    if not [check(backend, sample) for sample in samples(name, DTYPES[dtype], backend.device)]:
        pytest.skip("ATen runs all of this op, or does not have it in this type")
