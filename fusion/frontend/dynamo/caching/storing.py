"""A capture whose result can be pickled, and loaded in the place of tracing and compiling."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from fusion._garbage import without_collection
from fusion.frontend.dynamo.caching import internals
from fusion.frontend.dynamo.caching.keys import Uncacheable
from fusion.frontend.dynamo.caching.pickling import LOCAL_OPS, GraphPickler
from fusion.frontend.dynamo.capture import Capture
from fusion.frontend.dynamo.failures import Failures
from fusion.frontend.dynamo.internals import outside_tracing
from fusion.frontend.dynamo.reporting import log
from fusion.runtime import PlanStore


class _Stored(NamedTuple):
    """What tracing and compiling leave behind."""

    entry: Any
    """AOTAutograd's cache entry, which holds the function of each ATen graph."""
    was_autocasting: bool
    failures: Failures
    replays_failures: bool
    reports: list[str]


class StorableCapture(Capture):
    """Can pickle what it has compiled, or load that from another capture's pickle."""

    _entries: Sequence[Any] = ()

    def trace_for_storage(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Traces and compiles, and keeps AOTAutograd's entry for `dumps`."""
        with internals.collecting_entries() as self._entries:
            return self.trace(module, inputs, internals.asking_for_entry)

    def dumps(self) -> tuple[bytes, list[PlanStore]]:
        """The pickle of what has been compiled, and its regions' stores. No graph may have run yet."""
        if not self._entries:
            raise Uncacheable("it runs in ATen as a whole")
        entry, self._entries = self._entries[-1], ()
        if self._failures.has_warned:
            raise Uncacheable("fusion has failed to compile a part of it")
        if internals.orders_effects(entry):
            raise Uncacheable("it has an op with side effects")
        entry, pickler = internals.portable(entry, LOCAL_OPS), GraphPickler()
        with without_collection():
            stored = _Stored(entry, internals.is_autocasting(), self._failures, self._replays_failures, self._reports)
            return pickler.dumps(stored), pickler.stores

    def loads(self, contents: bytes) -> tuple[Callable[..., Any], list[PlanStore]]:
        """The function that `trace` returned when the pickle was made, and its regions' stores."""
        with without_collection(), outside_tracing():
            stored, stores = pickle.loads(contents)
            compiled = internals.function_of(stored.entry, was_autocasting=stored.was_autocasting)
        self._failures, self._replays_failures = stored.failures, stored.replays_failures
        for report in stored.reports:
            log(report)
        return compiled, stores
