"""Offers each matmul to the segmenter, which says whether a generated kernel or ATen runs it.

An *offer* is the region that the matmul would start: the matmul, and all the work on its result that need not wait for
a later call. Only dependencies shape it, so it holds whatever a scheduler might fuse. If the segmenter keeps the
matmul, that region runs as it was offered. Otherwise the matmul stays an ordinary call, with the segmenter's reason.

Consecutive matmuls that share an operand, such as those of Q, K and V, are offered as one region if their kernels would
then share a launch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from torch.fx import Node

from fusion.frontend.dynamo.nodes import base
from fusion.frontend.dynamo.regions.cutting import Region, cut_region
from fusion.frontend.dynamo.regions.roots import Roots
from fusion.ir import Tensor
from fusion.ir.tensor import Input, MultiResult
from fusion.scheduler.partition.siblings import MOST_SIBLINGS


def offer_matmuls(
    roots: Roots, ask: Callable[[Region], Mapping[Input, str]], shares_a_launch: Callable[[Region], bool]
) -> dict[Tensor, int]:
    """The slot of each matmul that the segmenter keeps, and of each root that was offered with it.

    `ask` gives the matmuls of a region that the segmenter leaves to a library, each with its reason.
    """
    imported = roots.imported
    overwritten = {(imported.inputs[target], imported.slots[x]) for x, target in roots.writes.items()}
    taken: dict[Tensor, int] = {}

    def region(matmuls: Sequence[Input], slot: int) -> Region:
        return cut_region(roots, slot, matmuls, _work_after(roots, matmuls, slot, taken))

    def loses_operand(x: Input, slot: int) -> bool:
        return any((operand, slot) in overwritten for operand in _operands(roots, x))

    def offer(matmuls: Sequence[Input]) -> None:
        slot = imported.slots[matmuls[-1]]
        refusals = {x: "the work that follows it overwrites an operand" for x in matmuls if loses_operand(x, slot)}
        if offered := [x for x in matmuls if x not in refusals]:
            refusals |= ask(region(offered, slot))
        imported.calls.update((imported.inputs[x], reason) for x, reason in refusals.items())
        kept = [x for x in matmuls if x not in refusals]
        taken.update(dict.fromkeys([*kept, *_work_after(roots, kept, slot, taken)], slot))

    for lists in _siblings(roots):
        siblings = [x for each in lists for x in each]
        slot = imported.slots[siblings[-1]]
        may_join = len(lists) > 1 and not any(loses_operand(x, slot) for x in siblings)
        for matmuls in [siblings] if may_join and shares_a_launch(region(siblings, slot)) else lists:
            offer(matmuls)
    return taken


def likely_offers(roots: Roots) -> Iterator[Region]:
    """The regions that `offer_matmuls` asks about, as they would be if it had been left no earlier matmul."""
    for matmuls in _meeting(roots):
        slot = roots.imported.slots[matmuls[-1]]
        yield cut_region(roots, slot, matmuls, _work_after(roots, matmuls, slot, {}))


def _siblings(roots: Roots) -> Iterator[list[list[Input]]]:
    """The lists of `_meeting`, in runs whose matmuls share their A or their B, and can all wait for the last."""
    run: list[list[Input]] = []
    for matmuls in _meeting(roots):
        together = [x for each in (*run, matmuls) for x in each]
        shared = set.intersection(*(set(enumerate(roots.imported.matmuls[x].operands)) for x in together))
        is_sibling = shared and len(together) <= MOST_SIBLINGS
        if run and not (is_sibling and all(_can_wait(roots, together[:n], x) for n, x in enumerate(together) if n)):
            yield run
            run = []
        run.append(matmuls)
    if run:
        yield run


def _meeting(roots: Roots) -> Iterator[list[Input]]:
    """The matmuls, in lists that are always offered together: consecutive calls whose results meet, as in a gate."""
    meeting: list[Input] = []
    for x in roots.imported.matmuls:
        if meeting and not (_can_wait(roots, meeting, x) and _meets(roots, meeting, x)):
            yield meeting
            meeting = []
        meeting.append(x)
    if meeting:
        yield meeting


def _can_wait(roots: Roots, earlier: Sequence[Input], matmul: Input) -> bool:
    """Whether the `earlier` matmuls can wait for `matmul`, which is the next call and needs none of them."""
    imported = roots.imported
    slot = imported.slots[matmul]
    if imported.slots[earlier[-1]] != slot - 1 or roots.barrier_before(slot) == slot:
        return False
    waiting, operands = _dependents(roots, earlier, slot), _operands(roots, matmul)
    return not (
        any(imported.inputs[x] in operands for x in earlier) or any(imported.stored.get(x) in waiting for x in operands)
    )


def _meets(roots: Roots, earlier: Sequence[Input], matmul: Input) -> bool:
    """Whether a root needs the results of both `matmul` and one of the `earlier` matmuls."""
    slot = roots.imported.slots[matmul]
    return not _dependents(roots, earlier, slot).isdisjoint(_dependents(roots, [matmul], slot))


def _operands(roots: Roots, matmul: Input) -> set[Node]:
    """The nodes whose memory a matmul reads."""
    return {base(roots.imported.inputs[x]) for x in roots.imported.matmuls[matmul].operands}


def _dependents(roots: Roots, matmuls: Iterable[Tensor], slot: int) -> set[Tensor]:
    """The roots that need the result of one of `matmuls`, and can be computed in `slot`."""
    return _reached(matmuls, lambda x: (reader for reader in roots.readers[x] if roots.earliest[reader] <= slot))


def _work_after(roots: Roots, matmuls: Sequence[Input], slot: int, taken: Mapping[Tensor, int]) -> list[Tensor]:
    """The dependents of `matmuls`, and the roots that those read and no earlier slot computes, operands first."""

    def is_pending(x: Tensor) -> bool:
        return x in roots.position and taken.get(x, roots.imported.slots[x]) >= slot

    dependents = _dependents(roots, matmuls, slot)
    pending = _reached(dependents, lambda x: filter(is_pending, roots.reads[x]))
    pending.update(result for x in list(pending) if isinstance(x, MultiResult) for result in roots.readers[x])
    return sorted(dependents | pending, key=roots.position.__getitem__)


def _reached(starts: Iterable[Tensor], neighbours: Callable[[Tensor], Iterable[Tensor]]) -> set[Tensor]:
    """The values that one or more steps to `neighbours` lead to from `starts`."""
    found: set[Tensor] = set()
    frontier = set(starts)
    while frontier := {each for x in frontier for each in neighbours(x)} - found:
        found |= frontier
    return found
