"""All of PyTorch's own samples, for each op in which our importer has a part. `FAILING` lists the exceptions."""

import pytest
import torch
from frontend.dynamo.opinfo import ACCEPTED, DTYPES, OPS, check, samples, wrongly_accepted

pytestmark = pytest.mark.long

FAILING = {}
if torch.__version__ < "2.12":
    FAILING["index_fill", "fp32"] = "torch traces the value's gradient with one distinct index, and Inductor fails too"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_every_sample_agrees_with_eager(request, backend, name, dtype):
    if cause := FAILING.get((name, dtype)):
        request.applymarker(pytest.mark.xfail(reason=cause, raises=RuntimeError, strict=True))
    if not [check(backend, sample) for sample in samples(name, DTYPES[dtype], backend.device)]:
        pytest.skip("ATen runs all of this op, or does not have it in this type")


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_all_that_eager_refuses_is_refused(request, backend, name):
    """Not on a GPU, where some of these samples end the CUDA context."""
    if cause := ACCEPTED.get(name):
        request.applymarker(pytest.mark.xfail(reason=cause, raises=AssertionError))
    if not (verdicts := list(wrongly_accepted(backend, name))):
        pytest.skip("eager refuses none of this op's samples")
    assert not any(verdicts)
