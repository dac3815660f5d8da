"""Decides in which slot each root is computed, that is, between which two ATen calls."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from networkx.utils import UnionFind

from fusion.frontend.dynamo.regions.cutting import Region, cut_region
from fusion.frontend.dynamo.regions.roots import Roots
from fusion.ir import Tensor
from fusion.ir.tensor import Input

REACH = 8
"""A root may move to any of this many slots that last touched a value which it reads."""


def place(roots: Roots, taken: Mapping[Tensor, int]) -> Iterator[Region]:
    """The regions, in order. `taken` has the slots of the matmuls that left ATen, and of the roots that follow them.

    Other work stays where the program has it, unless an earlier slot has much of what it reads on the chip anyway.
    """
    slots = {**roots.imported.slots, **taken}
    touched_in: dict[Tensor, list[int]] = defaultdict(list)
    for slot, own in sorted(_by_slot(roots, slots).items()):
        for component in _components(roots, own):
            reads = {x for root in component for x in roots.reads[root]}.difference(component)
            chosen = slot
            if not any(root in roots.writes for root in component):
                earliest = max([roots.barrier_before(slot), *(slots[x] for x in reads)])
                chosen = _best_slot(roots, component, reads, range(earliest, slot + 1), touched_in)
            for x in (*reads, *component):
                if chosen not in touched_in[x][-REACH:]:
                    touched_in[x].append(chosen)
            slots.update(dict.fromkeys(component, chosen))
    placed = _by_slot(roots, slots)
    matmuls: dict[int, list[Input]] = defaultdict(list)
    for x in filter(taken.__contains__, roots.imported.matmuls):
        matmuls[taken[x]].append(x)
    for slot in sorted({*placed, *matmuls}):
        yield cut_region(roots, slot, matmuls[slot], placed[slot])


def _by_slot(roots: Roots, slots: Mapping[Tensor, int]) -> dict[int, list[Tensor]]:
    found: dict[int, list[Tensor]] = defaultdict(list)
    for root in roots.position:
        found[slots[root]].append(root)
    return found


def _components(roots: Roots, own: list[Tensor]) -> list[list[Tensor]]:
    """Splits the roots of a slot into sets that move together: one reads another, or both read one large value."""
    together: UnionFind[Tensor] = UnionFind(own)
    members = set(own)
    for root in own:
        largest = max(map(roots.nbytes, (root, *roots.reads[root])))
        together.union(root, *(x for x in roots.reads[root] if x in members or 8 * roots.nbytes(x) >= largest))
    components: dict[Tensor, list[Tensor]] = defaultdict(list)
    for root in own:
        components[together[root]].append(root)
    return list(components.values())


def _best_slot(
    roots: Roots, component: list[Tensor], reads: set[Tensor], allowed: range, touched_in: dict[Tensor, list[int]]
) -> int:
    """The allowed slot that touches the most bytes of `reads` anyway, or else the last, where the program has them."""
    slot = allowed.stop - 1
    saved: Counter[int] = Counter()
    for x in reads:
        saved.update({each: roots.nbytes(x) for each in touched_in[x][-REACH:] if each in allowed})
    best = max(saved, key=lambda each: (saved[each], each), default=slot)
    # Moving up holds the results for longer, which only a real saving is worth.
    return best if 2 * saved[best] >= max(map(roots.nbytes, (*reads, *component))) else slot
