"""Offers each matmul to the segmenter, which says whether a generated kernel or ATen runs it.

An *offer* is the region that the matmul would start: the matmul, and all the work on its result that need not wait for
a later call. Only dependencies shape it, so it holds whatever a scheduler might fuse. If the segmenter keeps the
matmul, that region runs as it was offered. Otherwise the matmul stays an ordinary call, with the segmenter's reason.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from fusion.frontend.dynamo.nodes import base
from fusion.frontend.dynamo.regions.cutting import Region, cut_region
from fusion.frontend.dynamo.regions.roots import Roots
from fusion.ir import Tensor
from fusion.ir.tensor import Input, MultiResult


def offer_matmuls(roots: Roots, ask: Callable[[Region], Mapping[Input, str]]) -> dict[Tensor, int]:
    """The slot of each matmul that the segmenter keeps, and of each root that was offered with it.

    `ask` gives the matmuls of a region that the segmenter leaves to a library, each with its reason.
    """
    imported = roots.imported
    overwritten = {(imported.inputs[target], imported.slots[x]) for x, target in roots.writes.items()}
    taken: dict[Tensor, int] = {}
    for siblings in _siblings(roots):
        slot = imported.slots[siblings[-1]]
        refusals = {
            x: "the work that follows it overwrites an operand"
            for x in siblings
            if any((base(imported.inputs[operand]), slot) in overwritten for operand in imported.matmuls[x].operands)
        }
        if offered := [x for x in siblings if x not in refusals]:
            refusals |= ask(cut_region(roots, slot, offered, _work_after(roots, offered, slot, taken)))
        imported.calls.update((imported.inputs[x], reason) for x, reason in refusals.items())
        kept = [x for x in siblings if x not in refusals]
        taken |= dict.fromkeys([*kept, *_work_after(roots, kept, slot, taken)], slot)
    return taken


def _siblings(roots: Roots) -> Iterator[list[Input]]:
    """The matmuls, in lists that are offered together: consecutive calls whose results meet, like a gate's two."""
    siblings: list[Input] = []
    for x in roots.imported.matmuls:
        if siblings and not _joins(roots, siblings, x):
            yield siblings
            siblings = []
        siblings.append(x)
    if siblings:
        yield siblings


def _joins(roots: Roots, earlier: Sequence[Input], matmul: Input) -> bool:
    """Whether the `earlier` matmuls can wait for `matmul`, and a root needs the results of both."""
    imported = roots.imported
    slot = imported.slots[matmul]
    if imported.slots[earlier[-1]] != slot - 1 or roots.barrier_before(slot) == slot:
        return False
    waiting = _dependents(roots, earlier, slot)
    operands = {base(imported.inputs[x]) for x in imported.matmuls[matmul].operands}
    if any(imported.inputs[x] in operands for x in earlier) or any(imported.stored.get(x) in waiting for x in operands):
        return False
    return not waiting.isdisjoint(_dependents(roots, [matmul], slot))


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
