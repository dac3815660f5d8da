"""Has ranks compare what they are about to run, as a difference would otherwise leave them waiting for each other.

They meet in the process group's store, which needs no device and cannot be confused with a collective. The first rank
collects a ballot from each, and hands back one verdict.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import torch.distributed as dist

from fusion.distributed.mesh import format_ranks
from fusion.runtime.sharded import internals
from fusion.runtime.sharded.world import default_group


class Ballot(NamedTuple):
    program: str = ""
    """A digest of the definition and its shardings."""
    call: str = ""
    """The global shapes, in words."""
    error: str = ""


class Meeting:
    """`name` is the same on all of `ranks`, and is used once."""

    def __init__(self, name: str, ranks: tuple[int, ...]) -> None:
        store = default_group().get_group_store()
        self._store = dist.PrefixStore(f"fusion/{name}", store)  # type: ignore[attr-defined]
        self._timeout = internals.timeout(default_group())
        self._rank, (self._first, *self._others) = dist.get_rank(), ranks

    def vote(self, ballot: Ballot) -> str:
        """What stands in the way of running, or nothing."""
        if self._rank != self._first:
            self._post(ballot)
            return self._late([f"verdict/{self._rank}"], [self._first]) or self._take([f"verdict/{self._rank}"])[0]
        keys = [f"ballot/{rank}" for rank in self._others]
        verdict = self._late(keys, self._others)
        if not verdict:
            ballots = [ballot, *(Ballot(*each) for each in self._take(keys))]
            verdict = _judge(dict(zip([self._first, *self._others], ballots)))
        self._announce(verdict)
        return verdict

    def excuse(self, ballot: Ballot) -> None:
        """Leaves word of an error, for ranks that may or may not come."""
        if self._rank == self._first:
            self._announce(_judge({self._rank: ballot}))
        else:
            self._post(ballot)

    def _post(self, ballot: Ballot) -> None:
        self._store.set(f"ballot/{self._rank}", json.dumps(ballot))

    def _announce(self, verdict: str) -> None:
        for rank in self._others:
            self._store.set(f"verdict/{rank}", json.dumps(verdict))

    def _late(self, keys: list[str], ranks: list[int]) -> str:
        try:
            self._store.wait(keys, self._timeout)
        except RuntimeError:
            if absent := [rank for key, rank in zip(keys, ranks) if not self._store.check([key])]:
                return (
                    f"ranks {format_ranks(absent)} did not answer within {self._timeout.total_seconds():g} seconds: "
                    "every rank of a mesh must run the same definitions, with the same global shapes, in one order"
                )
        return ""

    def _take(self, keys: list[str]) -> list[Any]:
        values = [json.loads(each) for each in self._store.multi_get(keys)]
        for key in keys:
            self._store.delete_key(key)
        return values


def _judge(ballots: dict[int, Ballot]) -> str:
    (first, expected), *_ = ballots.items()
    for rank, ballot in ballots.items():
        if ballot.error:
            return f"on rank {rank}, {ballot.error}"
    for rank, ballot in ballots.items():
        if ballot.program != expected.program:
            return f"ranks {first} and {rank} hold different definitions, or shard them differently"
        if ballot.call != expected.call:
            return (
                f"the global shapes of the inputs are {expected.call} on rank {first}, but {ballot.call} on rank "
                f"{rank}; a plain tensor is taken for an even shard, so pass an uneven one as a DistributedTensor with "
                "its global_shape"
            )
    return ""
