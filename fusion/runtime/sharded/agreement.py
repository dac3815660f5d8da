"""Has ranks compare what they are about to run, as a difference would give wrong results or leave them waiting.

They do so before every call, because a rank cannot tell from its own arguments that the others' have changed. A
handshake compares fingerprints. Only if those differ do the ranks compare details, through the store.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

from fusion.runtime.sharded.handshakes import FINGERPRINT_BITS, Handshake, InSharedMemory, OverGloo, shared_file
from fusion.runtime.sharded.store import Decision, decide_together
from fusion.runtime.sharded.world import World, digest, world


@dataclass(frozen=True)
class CallSummary:
    """What one rank is about to run, or why it cannot."""

    program: str = ""
    """A digest of the definition and its shardings."""
    shapes: str = ""
    """The global shapes, in words."""
    backend: str = ""
    """The `torch.distributed` back end that would carry the call's collectives, if it has any."""
    error: str = ""

    @functools.cached_property
    def fingerprint(self) -> int:
        return int(digest(self), 16) % (1 << FINGERPRINT_BITS)


class Peers:
    """A set of ranks that make sharded calls together, whatever the definition."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks, self._decisions, self._lock = ranks, 0, threading.Lock()
        self._handshake: Handshake | None = None

    def mismatch(self, summary: CallSummary) -> str:
        """Waits for the other ranks. Returns why the call cannot run, or "" if all their summaries equal this one."""
        with self._lock:
            # If the handshake raises, the ranks are out of step, so the next call must connect anew.
            handshake, self._handshake = self._handshake or self._connect(), None
            agree, self._handshake = handshake.all_have(summary.fingerprint), handshake
            return "" if agree else self._decide_together(astuple(summary), self._describe_mismatch)

    def _connect(self) -> Handshake:
        """Sets up the handshake: in shared memory if all ranks can open a file that the first made, and else gloo.

        The first rank makes the file only once all have arrived, so a job that is killed while it waits leaves none
        behind.
        """
        local = None
        with contextlib.ExitStack() as cleanup:
            path = self._decide_together(None, lambda _: cleanup.enter_context(shared_file(len(self._ranks))))
            with contextlib.suppress(OSError):
                local = InSharedMemory(path, self._ranks)
            if self._decide_together(local is not None, all) and local is not None:
                return local
        return OverGloo(world().group(self._ranks, "gloo"))

    def _decide_together(self, message: object, decide: Callable[[list[Any]], Decision]) -> Decision:
        self._decisions += 1
        return decide_together(f"{digest(self._ranks)}/{self._decisions}", self._ranks, message, decide)

    def _describe_mismatch(self, messages: list[Any]) -> str:
        summaries = {rank: CallSummary(*each) for rank, each in zip(self._ranks, messages, strict=True)}
        if errors := [f"on rank {rank}, {summary.error}" for rank, summary in summaries.items() if summary.error]:
            return errors[0]
        first, expected = self._ranks[0], summaries[self._ranks[0]]
        rank, summary = next(each for each in summaries.items() if each[1] != expected)
        if summary.program != expected.program:
            return f"ranks {first} and {rank} hold different definitions, or shard them differently"
        if summary.shapes != expected.shapes:
            return (
                f"the global shapes of the inputs are {expected.shapes} on rank {first}, but {summary.shapes} on rank "
                f"{rank}; a plain tensor is taken for an even shard, so pass an uneven one as a DistributedTensor with "
                "its global_shape"
            )
        return (
            f"the devices of the inputs need {expected.backend} on rank {first}, but {summary.backend} on rank {rank}"
        )


_peers: weakref.WeakKeyDictionary[World, dict[tuple[int, ...], Peers]] = weakref.WeakKeyDictionary()


def peers_of(here: World, ranks: tuple[int, ...]) -> Peers | None:
    """The `Peers` of these ranks, or None if this rank has nobody among them to agree with."""
    if here.is_fake or here.rank not in ranks or len(ranks) == 1:
        return None
    return _peers.setdefault(here, {}).setdefault(ranks, Peers(ranks))
