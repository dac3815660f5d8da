"""One line on a terminal that says what a long compile is doing."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

QUIET_SECONDS = 2.0
"""A compile that is shorter than this shows nothing."""
REFRESH_SECONDS = 0.25
_CLEAR_LINE = "\r\x1b[K"
_showing: ContextVar[list[Callable[[], str]] | None] = ContextVar("showing", default=None)


@contextmanager
def progress(describe: Callable[[], str]) -> Iterator[None]:
    """Shows `describe()` on a terminal for as long as the block runs, once that is over `QUIET_SECONDS`.

    A block within another takes over that one's line.
    """
    if (describers := _showing.get()) is None:
        with _line(describers := [describe]):
            yield
        return
    describers.append(describe)
    try:
        yield
    finally:
        describers.pop()


@contextmanager
def _line(describers: list[Callable[[], str]]) -> Iterator[None]:
    stream = sys.stderr
    if stream is None or not stream.isatty():
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def show() -> None:
        if not done.wait(QUIET_SECONDS):
            while not done.is_set():
                print(
                    f"{_CLEAR_LINE}fusion: {describers[-1]()} ({time.monotonic() - start:.0f} s)",
                    end="",
                    file=stream,
                    flush=True,
                )
                done.wait(REFRESH_SECONDS)
            print(_CLEAR_LINE, end="", file=stream, flush=True)

    thread = threading.Thread(target=show, name="fusion-progress", daemon=True)
    thread.start()
    token = _showing.set(describers)
    try:
        yield
    finally:
        _showing.reset(token)
        done.set()
        thread.join()
