"""The quick test, before every sharded call, of whether all ranks have the same fingerprint.

It runs on the host alone, so it never waits for a GPU, and a CUDA graph does not capture it.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from fusion.distributed.mesh import format_ranks
from fusion.runtime.sharded import internals
from fusion.runtime.sharded.store import no_answer
from fusion.runtime.sharded.world import default_group

with contextlib.suppress(ImportError):  # Windows has no `SHARED_FOLDER` either, so its ranks use `OverGloo`.
    import fcntl

FINGERPRINT_BITS = 62
SHARED_FOLDER = "/dev/shm"
_WORD_BYTES = 8
_SPIN_SECONDS = 1e-3
"""How long a rank polls for another before it sleeps between looks, and also the longest of those sleeps."""


class Handshake(Protocol):
    """A way for a fixed set of ranks to compare one number."""

    def all_have(self, fingerprint: int) -> bool:
        """Waits for every rank's fingerprint. All ranks get the same answer."""


class OverGloo:
    """The handshake of ranks on several machines."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def all_have(self, fingerprint: int) -> bool:
        sent = torch.tensor([fingerprint] * self._group.size(), device="cpu")
        received = torch.empty_like(sent)
        # An all-gather goes around a ring, so its latency grows with the number of ranks.
        dist.all_to_all_single(received, sent, group=self._group)
        return received.equal(sent)


class InSharedMemory:
    """The handshake of ranks on one machine, which all map the file at `path`.

    A rank writes its fingerprint and a sequence number as one word, so that no fence is needed. It can be one
    call ahead of another, so even and odd calls have separate words. It also locks one byte of the file, and the
    system frees that lock if the rank dies.
    """

    def __init__(self, path: str, ranks: Sequence[int]) -> None:
        self._ranks, self._place, self._sequence = ranks, ranks.index(dist.get_rank()), 0
        self._file = os.fdopen(os.open(path, os.O_RDWR), "r+b", buffering=0)
        self._words = memoryview(mmap.mmap(self._file.fileno(), 2 * len(ranks) * _WORD_BYTES)).cast("Q")
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._place)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def all_have(self, fingerprint: int) -> bool:
        self._sequence = (self._sequence + 1) % 4
        words, own = self._words[self._sequence % 2 :: 2], self._sequence << FINGERPRINT_BITS | fingerprint
        words[self._place] = own
        start = time.monotonic()
        while absent := [place for place, word in enumerate(words) if word >> FINGERPRINT_BITS != self._sequence]:
            if time.monotonic() - start < _SPIN_SECONDS:
                os.sched_yield()
            else:
                self._expect_alive(absent, words, time.monotonic() - start)
                time.sleep(min((time.monotonic() - start) / 16, _SPIN_SECONDS))
        return words.tolist().count(own) == len(words)

    def _expect_alive(self, absent: Sequence[int], words: memoryview, waited: float) -> None:
        # A rank may write its word and then end, so the word is read after the lock.
        if gone := [at for at in absent if self._has_left(at) and words[at] >> FINGERPRINT_BITS != self._sequence]:
            raise RuntimeError(
                f"ranks {format_ranks([self._ranks[at] for at in gone])} have ended, or given up waiting"
            )
        if waited > (timeout := internals.timeout(default_group()).total_seconds()):
            raise no_answer([self._ranks[at] for at in absent], timeout)

    def _has_left(self, place: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, place)
        except OSError:
            return False
        return True


@contextlib.contextmanager
def shared_file(ranks: int) -> Iterator[str]:
    """The path of a new private file for `InSharedMemory`, or "" if there is no shared memory. It is unlinked after."""
    with contextlib.ExitStack() as cleanup:
        try:
            descriptor, path = tempfile.mkstemp(prefix="fusion-", dir=SHARED_FOLDER)
            cleanup.callback(os.unlink, path)
            with open(descriptor, "wb") as file:
                file.write(bytes(2 * ranks * _WORD_BYTES))
        except OSError:
            path = ""
        yield path
