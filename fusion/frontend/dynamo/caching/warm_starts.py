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
from fusion.frontend.dynamo.caching.pickling import GraphPickler
from fusion.frontend.dynamo.caching.storing import StorableCapture
from fusion.frontend.dynamo.gradients import Absent, Variant
from fusion.frontend.dynamo.reporting import log
from fusion.runtime import artifacts
from fusion.runtime.autotuning.verdicts import incomplete_uses
from fusion.runtime.disk import read_binary
from fusion.runtime.fingerprints import digest

VARIANTS = 8
"""The number of graphs that one key can hold. They differ in the symbolic sizes that they accept."""


class CachedCapture(StorableCapture):
    """Loads the compiled graph from disk if it is there, and otherwise compiles it and puts it there."""

    _identities: Sequence[str] = ()
    """The entries that may hold this graph. A graph without a safe key has none."""
    _stored: str | None = None
    """The digest of the pickle that the cache has for this graph, under which later variants of it are stored."""
    _incomplete_before = 0
    """What `incomplete_uses` gave when the latest compile began."""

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
        self._incomplete_before = incomplete_uses()
        traced = self.trace_for_storage(module, inputs)
        self._store(vacant[0] if vacant else self._identities[-1])
        return traced

    def _load(self, contents: bytes) -> Callable[..., Any] | None:
        """The function in an entry, or None if that is for other sizes."""
        conditions, compressed = pickle.loads(contents)
        if not self._guards.hold(conditions):
            return None
        compiled, _ = self.loads(zlib.decompress(compressed))
        if self._backward_pass is not None:
            self._backward_pass.provide = functools.cache(functools.partial(_stored_variant, digest(contents)))
        self._guards.assume(conditions)
        return compiled

    def _store(self, identity: str) -> None:
        try:
            if any(map(has_subclasses, self._entries)):
                raise Uncacheable("it makes a tensor subclass")
            conditions, (contents, _) = self._guards.added(), self.dumps()
            self._expect_complete_races()
            artifacts.store(identity, entry := pickle.dumps((conditions, zlib.compress(contents, 1))))
            self._stored = digest(entry)
        except Uncacheable as reason:
            log(f"a graph is not cached, as {reason}")

    def _expect_complete_races(self) -> None:
        """A graph holds the choices between kernels and libraries, so a later process could not race for them again."""
        if self.options.autotune and incomplete_uses() != self._incomplete_before:
            raise Uncacheable("one of its races could not be run in full")

    def later_variant(self, absent: Absent) -> Variant:
        """Compiles a variant of the backward graph and stores it, unless it shares the forward pass's recorder."""
        self._incomplete_before = incomplete_uses()
        variant = super().later_variant(absent)
        if self._stored and not (self.options.cuda_graphs or self._failures.has_warned):
            try:
                self._expect_complete_races()
                artifacts.store(_variant_identity(self._stored, absent), GraphPickler().dumps(variant))
            except Uncacheable as reason:
                log(f"a backward graph is not cached, as {reason}")
        return variant


def _variant_identity(graph: str, absent: Absent) -> str:
    return f"backward-{digest(graph, repr(absent))}"


def _stored_variant(graph: str, absent: Absent) -> Variant | None:
    """The variant of a loaded graph's backward pass that the process which traced it has stored, if any."""
    if (contents := artifacts.fetch(_variant_identity(graph, absent))) is None:
        log("a loaded backward graph is given zeros for the gradients that have not arrived")
        return None
    variant: Variant = pickle.loads(contents)[0]
    return variant
