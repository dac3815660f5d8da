import pytest
import torch


@pytest.fixture(autouse=True)
def as_a_user_runs(monkeypatch):
    """Turns the cache of graphs back on, and deterministic mode off, as that would send scatters to ATen."""
    monkeypatch.delenv("TORCHINDUCTOR_AUTOGRAD_CACHE")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    torch.use_deterministic_algorithms(False)
    with torch._functorch.config.patch(enable_autograd_cache=True):
        yield
    torch.use_deterministic_algorithms(True, warn_only=True)
