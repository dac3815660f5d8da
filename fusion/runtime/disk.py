"""The disk cache of kernels, plans and graphs: a folder of bounded size, with one checksummed file for each entry.

Entries are private to their user. Processes share the folder without locks: an entry appears by a rename, so readers
see all of it or none.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fusion._forks import fork_safe_lock

DEFAULT_MEGABYTES = 1024
_MAGIC = b"fusion kernel 1\n"
_OUR_NAMES = re.compile(r"[0-9a-f]{40}\.kernel(\.\w+\.partial)?")
_ABANDONED_SECONDS = 3600
"""A partial entry that is this old was left by a process that died."""
_SURVEYS = 16
"""Listing the folder is slow, so a process lists it only after it has written `1 / _SURVEYS` of the size limit."""

_room: dict[tuple[Path, int], int] = {}
"""For a folder and its limit, the bytes that this process may add before it looks again."""
_trimming = fork_safe_lock()


class Entry(NamedTuple):
    """A file in the cache."""

    last_used: float
    nbytes: int
    path: Path


def cache_folder() -> Path:
    folder = os.environ.get("FUSION_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fusion"
    try:
        return Path(folder).expanduser()
    except RuntimeError:
        raise FileNotFoundError(f"{folder} is in the home folder of a user who has none") from None


def size_limit() -> int:
    """The most bytes that the cache may hold."""
    megabytes = os.environ.get("FUSION_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise RuntimeError(f"FUSION_CACHE_MB must be a whole number of megabytes, but is {megabytes!r}")
    return int(megabytes) << 20


def read_binary(identity: str) -> bytes | None:
    """The binary stored under this key. An entry that is damaged, or that another user could write, is a miss."""
    try:
        with open(_path(identity), "rb", opener=_open_plainly) as file:
            status = os.fstat(file.fileno())
            if not _is_ours(status) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            header, binary = file.read(len(_header(identity, b""))), file.read()
            with contextlib.suppress(OSError):  # A read-only cache still serves.
                os.utime(file.fileno())
    except OSError:
        return None
    return binary if header == _header(identity, binary) else None


def write_binary(identity: str, binary: bytes) -> None:
    """Stores a binary under this key. If the folder cannot be written, it only warns."""
    contents, limit = _header(identity, binary) + binary, size_limit()
    if len(contents) > limit:
        return
    try:
        path = _path(identity)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(len(contents), limit)
        _write_whole(path, contents)
    except OSError as error:
        # With no file's name in it, Python shows the warning only once.
        cause = f"in {cache_folder()} ({error.strerror})" if error.strerror else f"({error})"
        warnings.warn(f"kernels cannot be cached {cause}; FUSION_CACHE_DIR names another folder", RuntimeWarning, 1)


def entries() -> list[Entry]:
    """This user's entries, whole or partial, the least recently used first. Other files in the folder are not ours."""
    return sorted(_entries(cache_folder()))


def clear() -> list[Entry]:
    """Removes the entries, and returns them."""
    found = entries()
    for entry in found:
        entry.path.unlink(missing_ok=True)
    return found


def _entries(folder: Path) -> Iterator[Entry]:
    for name in filter(_OUR_NAMES.fullmatch, os.listdir(folder) if folder.exists() else ()):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            if _is_ours(status := (folder / name).lstat()):
                yield Entry(status.st_mtime, status.st_size, folder / name)


def _make_room(nbytes: int, limit: int) -> None:
    key = cache_folder(), limit
    with _trimming:
        if _room.get(key, 0) < nbytes:
            wanted = max(nbytes, limit // _SURVEYS)
            _trim(limit - wanted)
            _room[key] = wanted
        _room[key] -= nbytes


def _trim(nbytes: int) -> None:
    """Removes abandoned partial entries, and the least recently used ones until at most `nbytes` are left."""
    found = entries()
    excess = sum(entry.nbytes for entry in found) - nbytes
    for entry in found:
        is_partial = entry.path.suffix == ".partial"
        if time.time() - entry.last_used > _ABANDONED_SECONDS if is_partial else excess > 0:
            entry.path.unlink(missing_ok=True)
            excess -= entry.nbytes


def _write_whole(path: Path, contents: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(contents)
        with contextlib.suppress(FileNotFoundError):  # The cache has just been cleared.
            os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _open_plainly(path: str, flags: int) -> int:
    """Opens a file without following a symbolic link or blocking on a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _is_ours(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _path(identity: str) -> Path:
    return cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:40]}.kernel"


def _header(identity: str, binary: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(identity.encode() + b"\0" + binary).digest()
