"""Lets many child processes share one GPU: they compile at once, as far as memory allows, and are timed alone."""

import contextlib
import os
import signal
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from benchmarks.isolation import Child, Failure, Last, finished


class ChildFailed(Exception):
    """A child raised, died or ran out of time, and has been stopped."""


def ask(child: Child, message: Any, time_limit_s: float) -> Any:
    child.start(message, time_limit_s)
    while not (answers := finished([child])):
        pass
    [(_, answer)] = answers
    if isinstance(answer, Last) and isinstance(answer.result, Failure):
        child.stop()
        raise ChildFailed(answer.result.reason)
    return answer


class Memory:
    """Admits jobs in order as memory becomes free. A job may pass an earlier one that does not fit yet."""

    def __init__(self, free_bytes: float, needs: Mapping[str, float]) -> None:
        self._needs = {job: min(round(need), round(free_bytes)) for job, need in needs.items()}
        self._admitted = {job: threading.Event() for job in needs}
        self._lock, self._free_bytes = threading.Lock(), 0
        self._release(round(free_bytes))

    @contextlib.contextmanager
    def reserved(self, job: str) -> Iterator[None]:
        self._admitted[job].wait()
        try:
            yield
        finally:
            self._release(self._needs[job])

    def _release(self, count: int) -> None:
        with self._lock:
            self._free_bytes += count
            for job, admitted in self._admitted.items():
                if not admitted.is_set() and self._needs[job] <= self._free_bytes:
                    self._free_bytes -= self._needs[job]
                    admitted.set()


class Turns:
    """Gives some children the machine to themselves, by suspending the others, which may be tuning kernels."""

    def __init__(self, children: Collection[Child]) -> None:
        self._children, self._lock = children, threading.Lock()

    @contextlib.contextmanager
    def alone(self, chosen: Collection[Child]) -> Iterator[None]:
        others = [child for child in self._children if child not in chosen]
        with self._lock:
            try:
                _signal(others, signal.SIGSTOP)
                yield
            finally:
                _signal(others, signal.SIGCONT)


def _signal(children: Collection[Child], number: int) -> None:
    for child in children:
        if not child.pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.process.pid, number)
