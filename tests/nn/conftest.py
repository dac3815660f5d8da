import pytest
import torch

import fusion.gemm


@pytest.fixture
def device(backend):
    """Points `fusion.nn` at the back end."""
    with fusion.gemm.backend(backend.name):
        yield backend.device


@pytest.fixture
def anywhere():
    """For what no kernel decides: the GPU if there is one, and otherwise ATen, which compiles nothing."""
    on_gpu = torch.cuda.is_available()
    with fusion.gemm.backend(None if on_gpu else "aten"):
        yield torch.device("cuda", 0) if on_gpu else torch.device("cpu")
