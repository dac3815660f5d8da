"""All of PyTorch's own samples, for each op in which our importer has a part. `FAILING` lists the exceptions."""

import pytest
from dynamo.opinfo import DTYPES, OPS, check, samples

pytestmark = pytest.mark.long

UNPOOLING = "torch's decomposition gives a contiguous result for a channels-last input, where its CPU kernel does not"
FAILING = {
    ("cpu", "nn.functional.max_unpool2d"): UNPOOLING,
    ("cpu", "nn.functional.max_unpool2d.grad"): UNPOOLING,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_every_sample_agrees_with_eager(request, backend, name, dtype):
    if cause := FAILING.get((backend.device.type, name)):
        request.applymarker(pytest.mark.xfail(reason=cause, raises=AssertionError, strict=True))
    if not [check(backend, sample) for sample in samples(name, DTYPES[dtype], backend.device)]:
        pytest.skip("ATen runs all of this op, or does not have it in this type")
