"""The entries of the disk cache that `torch.compile` uses. `torch.compiler.save_cache_artifacts` exports them."""

from __future__ import annotations

from fusion.backends.torch_internals import CacheArtifact, record_artifact, register_artifact
from fusion.runtime.disk import read_binary, write_binary


@register_artifact
class _Artifact(CacheArtifact):
    """An entry of the disk cache, which `torch.compiler.load_cache_artifacts` puts back there."""

    def populate_cache(self) -> None:
        write_binary(self.key, self.content)

    @staticmethod
    def type() -> str:
        return "fusion"


def export(identity: str, contents: bytes) -> None:
    """Has the next `save_cache_artifacts` include this entry."""
    record_artifact(_Artifact.type(), identity, contents)


def store(identity: str, contents: bytes) -> None:
    """Writes an entry to the disk cache, and exports it."""
    write_binary(identity, contents)
    export(identity, contents)


def fetch(identity: str) -> bytes | None:
    """Reads an entry from the disk cache, and exports it."""
    if (contents := read_binary(identity)) is not None:
        export(identity, contents)
    return contents
