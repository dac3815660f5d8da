"""A segment: the part of a graph that one scheduler is asked to run."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from fusion.ir.graph import topological
from fusion.ir.layout import Layout
from fusion.ir.tensor import Tensor


@dataclass(frozen=True)
class Rejection:
    """Why something cannot be done, in the user's terms."""

    reason: str


@dataclass(frozen=True, eq=False)
class Segment:
    """The values between `reads` and `writes`, each of which has its layout in memory."""

    reads: Mapping[Tensor, Layout]
    """The values that are in memory already."""
    writes: Mapping[Tensor, Layout]
    in_place: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """For each written value that has no memory of its own, the value whose memory it takes."""
    is_tentative: bool = False
    """True if a plan gives up `in_place` at the sizes where a later kernel of the segment needs the old values."""

    @functools.cached_property
    def nodes(self) -> tuple[Tensor, ...]:
        """All its values, those that it reads included, operands first."""
        return tuple(topological(self.writes, self.reads))

    def home(self, x: Tensor) -> tuple[Tensor, Layout]:
        """The value whose memory holds the written value `x`, with its layout. It may have another shape than `x`."""
        home = self.in_place.get(x, x)
        return home, self.reads.get(home, self.writes[x])

    @property
    def computed(self) -> list[Tensor]:
        return [each for each in self.nodes if each not in self.reads]
