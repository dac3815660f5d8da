"""Finds the values that a matrix product's kernel could compute from each tile of its result, before it is stored.

This only decides what shares a region with the product. The runtime has the last word on what shares its kernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.nodes import base
from fusion.ir import Graph, Tensor
from fusion.ir.movement import stretches
from fusion.ir.tensor import Broadcast, Cat, Copy, Input, Pad, Permute, Pointwise, Reshape, Slice


@dataclass(frozen=True)
class _Origin:
    """How a value depends on the latest call that it needs."""

    slot: int = 0
    """The slot that follows that call."""
    in_tile: bool = False
    """Whether the call is a product, and one tile of that is enough for each element."""
    computes: bool = False
    """Whether the call's elements are more than moved."""


class Epilogues:
    def __init__(self, imported: Imported, whole: Graph) -> None:
        self._imported, self._whole = imported, whole
        self._products = {imported.slots[x]: x for x in imported.products}
        self._origins: dict[Tensor, _Origin] = {x: self._origin(x) for x in imported.products}
        for x in whole.nodes:
            self._origins[x] = self._origin(x)
        self._waiting: set[int] = set()
        """The slots whose product runs with the next one instead, as a gate does with what it gates."""
        for slot in sorted(self._meetings()):
            if slot - 1 not in self._waiting and self._can_wait(slot):
                self._waiting.add(slot)

    def earliest(self, x: Tensor) -> int:
        """The first slot in which all the calls that `x` needs have run."""
        slot = self._origins[x].slot
        return slot + (slot in self._waiting)

    def __contains__(self, x: Tensor) -> bool:
        """Whether the products of that slot could compute `x`."""
        return self._origins[x].in_tile and self._origins[x].computes

    def stand_ins(self) -> Iterator[Tensor]:
        """Values to store in a product's place: where later slots need only its sum with a residual, that sum."""
        imported, users = self._imported, self._whole.users
        for slot, product in self._products.items():
            x: Tensor = product
            last = x
            while len(users.get(x, ())) == 1 and self._origins[x := users[x][0]].in_tile and self.earliest(x) == slot:
                if x.numel is product.numel and x.dtype.itemsize <= product.dtype.itemsize:
                    last = x
            is_private = imported.inputs[product] not in imported.needed
            if is_private and last in self and len({imported.slots[user] for user in users[last]}) > 1:
                yield last

    def _origin(self, x: Tensor) -> _Origin:
        if isinstance(x, Input):
            return _Origin(self._imported.slots[x], in_tile=x in self._imported.products)
        origins = [self._origins[each] for each in x.tensors] or [_Origin()]
        slot = max(each.slot for each in origins)
        latest = [each for each in origins if each.slot == slot]
        in_tile = all(each.in_tile for each in latest) and _stays_in_tile(x)
        return _Origin(slot, in_tile, isinstance(x, Pointwise) or any(each.computes for each in latest))

    def _meetings(self) -> Iterator[int]:
        """The slots of the products that meet the very next one in an elementwise op."""
        for x in self._whole.nodes:
            if isinstance(x, Pointwise) and x in self:
                earlier = self._origins[x].slot - 1
                if any(self._origins[each].in_tile and self._origins[each].slot == earlier for each in x.tensors):
                    yield earlier

    def _can_wait(self, slot: int) -> bool:
        """Whether its product and the next share an operand, and nothing between the two needs the first."""
        imported = self._imported
        first, second = self._products[slot], self._products[slot + 1]
        ours, theirs = imported.factors[first], imported.factors[second]
        if first.shape != second.shape or set(ours[:2]).isdisjoint(theirs[:2]) or slot + 1 in imported.barriers:
            return False
        nodes = [base(imported.inputs[x]) for x in theirs]
        computed = (imported.stored[node] for node in nodes if node in imported.stored)
        return imported.inputs[first] not in nodes and all(self._origins[x].slot < slot for x in computed)


def _stays_in_tile(x: Tensor) -> bool:
    """Slices, pads and joins are how gates pair their columns. A permutation of heads is beyond any epilogue."""
    if isinstance(x, Permute):
        return x.rank == 2
    if isinstance(x, Broadcast):
        return not stretches(x)
    return isinstance(x, Pointwise | Copy | Reshape | Slice | Pad | Cat)
