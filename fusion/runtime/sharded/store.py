"""Lets ranks exchange messages of any size through the process group's store.

The store needs no device, and a message in it cannot be confused with a collective. It is too slow for every call.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from fusion.distributed.mesh import format_ranks
from fusion.runtime.sharded import internals
from fusion.runtime.sharded.world import default_group

Decision = TypeVar("Decision")


def decide_together(
    name: str, ranks: Sequence[int], message: object, decide: Callable[[list[Any]], Decision]
) -> Decision:
    """The first rank collects a message from each rank and calls `decide` on them. Every rank returns its decision.

    `name` is the same on all ranks, and is used once. Messages and decisions travel as JSON.
    """
    store: Any = dist.PrefixStore(f"fusion/{name}", default_group().get_group_store())  # type: ignore[attr-defined]
    rank, (first, *others) = dist.get_rank(), ranks
    if rank == first:
        try:
            failure, decision = "", decide([message, *_take(store, {each: f"from/{each}" for each in others})])
        except RuntimeError as error:
            failure, decision = str(error), None
        store.multi_set([f"to/{each}" for each in others], [json.dumps((failure, decision))] * len(others))
    else:
        store.set(f"from/{rank}", json.dumps(message))
        ((failure, decision),) = _take(store, {first: f"to/{rank}"})
    if failure:
        raise RuntimeError(failure)
    return decision  # type: ignore[return-value]


def no_answer(ranks: Sequence[int], seconds: float) -> RuntimeError:
    return RuntimeError(
        f"ranks {format_ranks(ranks)} did not answer within {seconds:g} seconds: "
        "every rank of a mesh must make the same sharded calls, in one order"
    )


def _take(store: Any, keys: dict[int, str]) -> list[Any]:
    """Waits for each rank's key, and removes it from the store."""
    timeout = internals.timeout(default_group())
    try:
        store.wait(list(keys.values()), timeout)
    except RuntimeError:
        if absent := [rank for rank, key in keys.items() if not store.check([key])]:
            raise no_answer(absent, timeout.total_seconds()) from None
    values = [json.loads(each) for each in store.multi_get(list(keys.values()))]
    for key in keys.values():
        store.delete_key(key)
    return values
