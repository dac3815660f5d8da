import pytest
import torch


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache folder, in which graphs are kept."""
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path / "cache"))
    with torch._functorch.config.patch(enable_autograd_cache=True):
        yield tmp_path / "cache"
