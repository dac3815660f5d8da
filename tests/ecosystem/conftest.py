import pytest
import torch


@pytest.fixture(autouse=True)
def as_a_user_runs(monkeypatch):
    """Deterministic mode, which other tests use to poison memory, would send scatters to ATen."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(True, warn_only=True)
