"""The two kinds of cache: bounded tables in memory, and binaries on disk."""

from __future__ import annotations

import hashlib
import os
import tempfile
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Entry = TypeVar("Entry")

_MAGIC = b"fusion kernel 1\n"


class Bounded(dict[Key, Entry]):
    """A dict that drops its oldest entry when it is full. A hit costs what it costs in any dict.

    Any thread may look up an entry. Those that `put` one must hold a lock.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def put(self, key: Key, entry: Entry) -> Entry:
        if key not in self and len(self) >= self.capacity:
            del self[next(iter(self))]
        self[key] = entry
        return entry


def cache_folder() -> Path:
    if chosen := os.environ.get("FUSION_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusion"


def read_binary(identity: str) -> bytes | None:
    """The binary that was stored for this text. An entry that is damaged, or another's, is a miss."""
    try:
        with _path(identity).open("rb") as file:
            trusted = not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid == os.geteuid()
            header, binary = file.read(len(_header(identity, b""))), file.read()
    except OSError:
        return None
    return binary if trusted and header == _header(identity, binary) else None


def write_binary(identity: str, binary: bytes) -> None:
    """Readers see the whole entry or none of it. A folder that cannot be written costs a warning, and no more."""
    path = _path(identity)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_header(identity, binary) + binary)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        message = f"kernels cannot be cached in {path.parent} ({error.strerror}); FUSION_CACHE_DIR names another folder"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _path(identity: str) -> Path:
    return cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:40]}.kernel"


def _header(identity: str, binary: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(identity.encode() + b"\0" + binary).digest()
