"""The CTAs of a cluster that share the loads of an operand."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir.arithmetic import apply
from fusion.ir.index import less
from fusion.ir.scalar import ZERO, Scalar


class Multicast(NamedTuple):
    """`size` CTAs that need the same tile. Their ranks in the cluster start at `first`, and are `stride` apart."""

    size: int = 1
    own: Scalar = ZERO
    """This CTA's position among them."""
    first: Scalar = ZERO
    stride: int = 1

    @property
    def mask(self) -> int:
        """A bit for each of the CTAs, counted from `first`."""
        return sum(1 << position * self.stride for position in range(self.size))

    def rank(self, position: Scalar) -> Scalar:
        return self.first + position * self.stride


ALONE = Multicast()


class Peers(NamedTuple):
    """The CTAs that load into this one's stages, and it into theirs: those of its row and its column in the cluster."""

    row: Multicast = ALONE
    column: Multicast = ALONE

    @property
    def size(self) -> int:
        """It counts this CTA, once."""
        return self.row.size + self.column.size - 1

    def rank(self, number: Scalar) -> Scalar:
        """The rank in the cluster of the peer with this number."""
        row, column = self
        if column.size == 1 or row.size == 1:
            return (row if row.size > 1 else column).rank(number)
        other = (column.own + number + 1 + (-row.size) % column.size) % column.size
        return apply("where", less(number, row.size), row.rank(number), column.rank(other))


NO_PEERS = Peers()
