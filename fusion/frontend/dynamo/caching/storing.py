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
from fusion.frontend.dynamo.gradients import BackwardPass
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
    backward_pass: BackwardPass | None


class StorableCapture(Capture):
    """Can pickle what it has compiled, or load that from another capture's pickle."""

    _entries: Sequence[Any] = ()

    def trace_for_storage(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Traces and compiles, and keeps AOTAutograd's entry for `dumps`."""
        with internals.collecting_entries() as self._entries:
            return self.trace(module, inputs, internals.asking_for_entry)

    def dumps(self, *, builds_kernels: bool = False) -> tuple[bytes, list[PlanStore]]:
        """The pickle of what has been compiled, and its regions' stores. No graph may have run yet.

        A loaded graph cannot be specialised again, so the pickle has the backward graph that takes every gradient.
        `builds_kernels` says whether to compile that graph's kernels now.
        """
        if not self._entries:
            raise Uncacheable("it runs in ATen as a whole")
        entry, self._entries = self._entries[-1], ()
        if (backward := self._backward_pass) is not None and () not in backward.variants:
            with without_collection():
                backward.variants[()] = self.variant((), builds_kernels=builds_kernels)
        if self._failures.has_warned:
            raise Uncacheable("fusion has failed to compile a part of it, or to make it batch-invariant")
        if internals.orders_effects(entry):
            raise Uncacheable("it has an op with side effects")
        entry, pickler = internals.portable(entry, LOCAL_OPS), GraphPickler()
        with without_collection():
            state = self._failures, self._replays_failures, self._reports, backward
            stored = _Stored(entry, internals.is_autocasting(), *state)
            return pickler.dumps(stored), pickler.stores

    def loads(self, contents: bytes) -> tuple[Callable[..., Any], list[PlanStore]]:
        """The function that `trace` returned when the pickle was made, and its regions' stores."""
        with without_collection(), outside_tracing():
            stored, stores = pickle.loads(contents)
            compiled = internals.function_of(stored.entry, was_autocasting=stored.was_autocasting)
        self._failures, self._replays_failures = stored.failures, stored.replays_failures
        self._backward_pass = stored.backward_pass
        if stored.backward_pass is not None:
            stored.backward_pass.stop_materializing()
        for report in stored.reports:
            log(report)
        return compiled, stores
