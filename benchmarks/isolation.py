"""Maps a function over jobs in child processes, so that a crash, a hang or a ruined CUDA context costs one job.

Children are forked, which saves importing torch again, so the parent must never touch CUDA.
"""

import contextlib
import multiprocessing
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

FORK = multiprocessing.get_context("fork")

Job = TypeVar("Job")


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(frozen=True)
class Last:
    """Wraps a result after which its process is of no more use, and must be replaced."""

    result: Any


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def isolated(
    function: Callable[[Job], Any],
    jobs: Sequence[Job],
    time_limit_s: float,
    processes: int = 1,
    share: Callable[[Job], float] = lambda job: 0.0,
) -> Iterator[tuple[Job, Any]]:
    """Yields each job with its result or a `Failure`, as jobs end. The `share`s of running jobs sum to at most 1."""
    waiting = {number: min(share(job), 1.0) for number, job in enumerate(jobs)}
    idle: list[Child] = []
    busy: dict[Child, float] = {}
    try:
        while waiting or busy:
            for number in list(waiting):
                if len(busy) < processes and sum(busy.values()) + waiting[number] <= 1:
                    child = idle.pop() if idle else Child(lambda number: function(jobs[number]))
                    child.start(number, time_limit_s)
                    busy[child] = waiting.pop(number)
            for child, result in finished(busy):
                del busy[child]
                if isinstance(result, Last):
                    child.stop()
                    result = result.result
                else:
                    idle.append(child)
                yield jobs[child.message], result
    finally:
        stop_all([*idle, *busy])


def finished(busy: Collection["Child"]) -> list[tuple["Child", Any]]:
    """Waits until a child has answered or run out of time, and returns each that has, with its result."""
    ready = wait([child.pipe for child in busy], min(child.deadline for child in busy) - time.monotonic())
    return [
        (child, child.result() if child.pipe in ready else Last(Failure(f"stopped after {child.time_limit_s:g} s")))
        for child in busy
        if child.pipe in ready or child.deadline <= time.monotonic()
    ]


def stop_all(children: Collection["Child"]) -> None:
    for child in children:
        child.process.kill()  # All at once, as a CUDA context is slow to die.
    for child in children:
        child.stop()


class Child:
    """A forked process that applies one function to each message that it is sent."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=_serve, args=(function, theirs, self.pipe))
        self.process.start()
        theirs.close()

    def start(self, message: Any, time_limit_s: float) -> None:
        self.message, self.time_limit_s, self.deadline = message, time_limit_s, time.monotonic() + time_limit_s
        with contextlib.suppress(ConnectionError):  # `result` reports that the process has died.
            self.pipe.send(message)

    def result(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            return Last(Failure(f"the process died with exit code {self.process.exitcode}"))

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(function: Callable[[Any], Any], pipe: Connection, parents_end: Connection) -> None:
    # With the parent's end closed here, a parent that is killed ends this loop too.
    parents_end.close()
    while True:
        message = pipe.recv()
        try:
            pipe.send(function(message))
        except Exception as error:
            traceback.print_exc(limit=-4)
            pipe.send(Last(Failure(brief(error))))
