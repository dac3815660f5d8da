"""The bounded dict behind each in-memory cache."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Entry = TypeVar("Entry")


class Bounded(dict[Key, Entry]):
    """A dict that drops its oldest entry when it is full. A hit costs what it costs in any dict.

    Any thread may look up an entry, but a thread that calls `put` must hold a lock.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def put(self, key: Key, entry: Entry) -> Entry:
        if key not in self and len(self) >= self.capacity:
            del self[next(iter(self))]
        self[key] = entry
        return entry
