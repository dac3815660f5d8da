"""The results of races. They are kept in memory and on disk, and the ranks of a job agree on them."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from fusion._forks import fork_safe_lock
from fusion.runtime import artifacts
from fusion.runtime.autotuning.racing import Timing, Unmeasurable
from fusion.runtime.caches import Bounded
from fusion.runtime.fingerprints import digest, environment, hardware, software
from fusion.runtime.seeding import is_capturing
from fusion.runtime.stats import COUNTS

LIBRARY = "library"
"""The name of the contender that is no kernel of ours."""

_known: Bounded[str, Verdict] = Bounded(4096)
_remembering = fork_safe_lock()
_incomplete_uses = 0


@dataclass(frozen=True)
class Verdict:
    """The timing of each contender that ran, by name, or else the `obstacle` that kept the race from being run."""

    timings: Mapping[str, Timing] = field(default_factory=dict)
    obstacle: str | None = None
    is_complete: bool = False
    """True if every contender ran. Otherwise it stays off the disk, as a failure may pass, such as a lack of memory."""

    def winner(self, default: str) -> str:
        """The fastest of our contenders that beat the default by more than the noise, or else the default."""
        ours = {name: timing for name, timing in self.timings.items() if name != LIBRARY}
        faster = (name for name, timing in ours.items() if default in ours and timing.beats(ours[default]))
        return min(faster, key=lambda name: ours[name].median, default=default)

    def dumps(self) -> str:
        return json.dumps([self.timings, self.obstacle, self.is_complete])

    @staticmethod
    def loads(text: str | bytes) -> Verdict:
        timings, *rest = json.loads(text)
        return Verdict({name: Timing(*map(float, each)) for name, each in timings.items()}, *rest)


def key_of(device: torch.device, *parts: str) -> str:
    """Names a race, and after an "@" the kind of machine that runs it. `parts` describe contenders and sizes."""
    return f"verdict-{digest(software(), *parts)}@{digest(environment(), hardware(device), threads_on(device))}"


def threads_on(device: torch.device) -> str:
    """The number of threads that run a CPU's kernels, on which the best division of their work depends."""
    return f"{torch.get_num_threads()} threads" if device.type == "cpu" else ""


def incomplete_uses() -> int:
    """How often an incomplete verdict has been handed out. What is compiled while this grows must stay off the disk."""
    return _incomplete_uses


def find(key: str) -> Verdict | None:
    """The verdict of a race that this process or an earlier one has run. An entry that cannot be read is a miss."""
    if (known := _known.get(key)) is not None:
        return _counted(known)
    if (contents := artifacts.fetch(key)) is not None:
        stored = None
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            stored = Verdict.loads(contents)
        return stored and _adopt(key, stored)
    return None


def decide(key: str, race: Callable[[], Mapping[str, Timing | Exception]]) -> Verdict:
    """Runs a race and keeps its verdict. It warns of each contender that fails, and if nothing can be timed."""
    try:
        if is_capturing():
            raise Unmeasurable("a CUDA graph is being captured")
        outcomes = race()
    except Unmeasurable as obstacle:
        warnings.warn(f"fusion leaves a kernel untuned, as {obstacle}", RuntimeWarning, stacklevel=1)
        return _adopt(key, Verdict(obstacle=str(obstacle)))
    COUNTS.tuned += 1
    for name, error in outcomes.items():
        if isinstance(error, Exception):
            warnings.warn(f"fusion could not time {name}: {error}", RuntimeWarning, stacklevel=1)
    timings = {name: x for name, x in outcomes.items() if isinstance(x, Timing)}
    verdict = _adopt(key, Verdict(timings, is_complete=len(timings) == len(outcomes)))
    if verdict.is_complete:
        artifacts.store(key, verdict.dumps().encode())
    return verdict


def _adopt(key: str, own: Verdict) -> Verdict:
    """The first rank to reach a verdict decides for all, so that replicated values keep equal bits. No rank waits.

    Ranks whose hosts differ, in their cores or threads for example, run the same kernels and so must agree too.
    """
    verdict = own
    if dist.is_available() and dist.is_initialized() and dist.get_backend() != "fake":
        group: Any = dist.group.WORLD
        on_any_machine = f"fusion/{key.partition('@')[0]}"
        verdict = Verdict.loads(group.get_group_store().compare_set(on_any_machine, "", own.dumps()))
    if verdict.obstacle is None:
        with _remembering:
            _known.put(key, verdict)
    return _counted(verdict)


def _counted(verdict: Verdict) -> Verdict:
    global _incomplete_uses
    with _remembering:
        _incomplete_uses += not verdict.is_complete
    return verdict
