"""Keeps compiled graphs in the disk cache, so that a restart only runs Dynamo."""

from __future__ import annotations

import functools
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fusion.frontend.dynamo.caching.guards import ShapeGuards
from fusion.frontend.dynamo.caching.internals import has_subclasses
from fusion.frontend.dynamo.caching.keys import Uncacheable, held_tensors, key_of
from fusion.frontend.dynamo.caching.storing import StorableCapture
from fusion.frontend.dynamo.reporting import log
from fusion.runtime import artifacts
from fusion.runtime.disk import read_binary
from fusion.runtime.fingerprints import digest

VARIANTS = 8
"""The number of graphs that one key can hold. They differ in the symbolic sizes that they accept."""


class CachedCapture(StorableCapture):
    """Loads the compiled graph from disk if it is there, and otherwise compiles it and puts it there."""

    _identities: Sequence[str] = ()
    """The entries that may hold this graph. A graph without a safe key has none."""

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            key, self._guards = key_of(module, inputs, self.options), ShapeGuards()
            variants = range(1 if self._guards.is_static else VARIANTS)
            self._identities = [f"graph-{digest(key, self._guards.known)}-{number}" for number in variants]
        except Uncacheable as reason:
            log(f"a graph is not cached, as {reason}")
        return super().__call__(module, inputs)

    def compiled(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if not self._identities:
            return self.trace(module, inputs)
        vacant = []
        for identity in self._identities:
            try:
                if (contents := read_binary(identity)) is None:
                    vacant.append(identity)
                elif (loaded := self._load(contents)) is not None:
                    artifacts.export(identity, contents)
                    return functools.partial(loaded, *held_tensors(module).values())
            except Exception as error:
                log(f"a cached graph cannot be loaded: {error!r}")
                vacant.append(identity)
        traced = self.trace_for_storage(module, inputs)
        self._store(vacant[0] if vacant else self._identities[-1])
        return traced

    def _load(self, contents: bytes) -> Callable[..., Any] | None:
        """The function in an entry, or None if that is for other sizes."""
        conditions, compressed = pickle.loads(contents)
        if not self._guards.hold(conditions):
            return None
        compiled, _ = self.loads(zlib.decompress(compressed))
        self._guards.assume(conditions)
        return compiled

    def _store(self, identity: str) -> None:
        try:
            if any(map(has_subclasses, self._entries)):
                raise Uncacheable("it makes a tensor subclass")
            conditions, (contents, _) = self._guards.added(), self.dumps()
            artifacts.store(identity, pickle.dumps((conditions, zlib.compress(contents, 1))))
        except Uncacheable as reason:
            log(f"a graph is not cached, as {reason}")
