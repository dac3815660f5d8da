import contextlib

import pytest
from compiled_attention import evaluated_regions
from support import long


@pytest.fixture(params=["quick", long("emulated")])
def gpu(request, backend):
    """A back end that gets attention nodes. A GPU runs their kernels. The emulator does so only in a long run."""
    if request.param == "emulated" and backend.name != "emulator":
        pytest.skip("the quick case runs the kernels")
    with evaluated_regions() if (backend.name, request.param) == ("emulator", "quick") else contextlib.nullcontext():
        yield backend
