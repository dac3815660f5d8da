import contextlib

import pytest
from compiled_attention import evaluated_regions


@pytest.fixture
def gpu(hopper):
    """A back end that gets attention nodes. A GPU runs their kernels. For the emulator, ATen evaluates their IR."""
    with evaluated_regions() if hopper.name == "emulator" else contextlib.nullcontext():
        yield hopper
