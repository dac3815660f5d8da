"""Chooses whether a graph is compiled for a file, for the disk cache, or for this process alone."""

from __future__ import annotations

from fusion.backends.torch_internals import caches_graphs
from fusion.frontend.dynamo.caching.internals import is_compiling_ahead
from fusion.frontend.dynamo.caching.shipping import SavableCapture
from fusion.frontend.dynamo.caching.warm_starts import CachedCapture
from fusion.frontend.dynamo.capture import Capture
from fusion.frontend.dynamo.options import Options


def capture_for(options: Options) -> Capture:
    if is_compiling_ahead():
        return SavableCapture(options)
    return CachedCapture(options) if caches_graphs() else Capture(options)
