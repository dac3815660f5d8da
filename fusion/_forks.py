"""Keeps `os.fork` from copying a process in the middle of our work.

A child has only the thread that forked. A lock that another thread held would stay locked in it for ever, and a pipe to
a compiler would stay open, so that the parent would wait for ever too.
"""

from __future__ import annotations

# Hooks that are registered later run earlier. This module's takes a lock that a compiling thread may still need.
import concurrent.futures.thread  # noqa: F401
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_changed = threading.Condition()
_working: set[int] = set()
_forking: dict[int, ExitStack] = {}
"""For each thread that is in a fork, what it must undo afterwards."""
_locks: list[threading.Lock] = []


def fork_safe_lock() -> threading.Lock:
    """A lock that lasts as long as the process, and is never copied while held. Its holder must take no other."""
    _locks.append(threading.Lock())
    return _locks[-1]


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Any number of threads may be inside. A fork waits for them, and keeps others from entering meanwhile."""
    thread = threading.get_ident()
    if thread in _working:
        yield
        return
    try:
        with _changed:
            _changed.wait_for(lambda: not _forking)
            _working.add(thread)
        yield
    finally:
        with _changed:
            _working.discard(thread)
            _changed.notify_all()


def _before_fork() -> None:
    thread = threading.get_ident()
    undo = _forking[thread] = ExitStack()
    undo.enter_context(_changed)
    # If this thread is inside itself, the others may be waiting for it.
    _changed.wait_for(lambda: not _working or thread in _working)
    for lock in _locks:
        undo.enter_context(lock)


def _in_parent() -> None:
    with _changed:
        _forking.pop(threading.get_ident()).close()
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    _forking[threading.get_ident()].close()
    _forking.clear()
    _working.intersection_update([threading.get_ident()])
    _changed = threading.Condition()


def at_fork(**hooks: Callable[[], None]) -> None:
    """Registers hooks as `os.register_at_fork` does. A system without that function never forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
