import pytest
import torch

from fusion.frontend.dynamo.attention import recording
from fusion.frontend.dynamo.ops import indexing


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo remembers the sizes and back ends that a function has met, and limits how often it compiles one."""
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def scatters_in_kernels(monkeypatch):
    """Tests turn deterministic algorithms on to have new tensors poisoned. That must not leave scatters to ATen."""
    monkeypatch.setattr(indexing, "is_deterministic", lambda: False)
    monkeypatch.setattr(recording, "is_deterministic", lambda: False)
