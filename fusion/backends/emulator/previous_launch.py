"""Remembers what the previous launch wrote, because on a GPU that kernel may still run when the next one starts."""

import threading
import weakref
from collections.abc import Iterable

import torch

from fusion.ir.values import span_bytes


class PreviousLaunch(threading.local):
    """The bytes that a thread's latest launch wrote. Each thread stands for a stream. No tensor is kept alive."""

    def __init__(self) -> None:
        self._spans: list[tuple[weakref.ref[torch.UntypedStorage], range]] = []

    def record(self, written: Iterable[torch.Tensor]) -> None:
        self._spans = [(weakref.ref(x.untyped_storage()), _addresses(x)) for x in written]

    def wrote(self, x: torch.Tensor) -> bool:
        """Whether the span of `x` meets that of a tensor which the launch wrote, and which has not been freed."""
        own = _addresses(x)
        living = (span for storage, span in self._spans if storage() is not None)
        return any(max(own.start, span.start) < min(own.stop, span.stop) for span in living)


def _addresses(x: torch.Tensor) -> range:
    return range(x.data_ptr(), x.data_ptr() + span_bytes(x))
