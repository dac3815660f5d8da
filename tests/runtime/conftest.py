import pytest

from fusion.runtime import kernels
from fusion.runtime.caches import Bounded


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty disk cache, behind an empty memory cache."""
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(kernels, "_compiled", Bounded(8))
    return tmp_path / "cache"
