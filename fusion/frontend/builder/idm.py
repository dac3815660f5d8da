"""`fusion.idm`, nvFuser's `IdModel`: it tells which axes of different tensors run through the same indices."""

from __future__ import annotations

import enum
import itertools

from networkx.utils import UnionFind

from fusion.frontend.builder.fusions import Fusion, as_fusion
from fusion.frontend.builder.literals import wrong_type
from fusion.frontend.builder.scheduling.schedulable import IterDomain
from fusion.scheduler.schedule.nest import Axis, Split, Transform, results, sources

__all__ = ["IdMappingMode", "IdModel", "ValGraph"]


class IdMappingMode(enum.Enum):
    """nvFuser's kinds of mapping between axes. Only `exact` is supported."""

    exact = enum.auto()
    almost_exact = enum.auto()
    broadcast = enum.auto()
    permissive = enum.auto()
    loop = enum.auto()


class ValGraph:
    """Sets of axes that are mapped to each other.

    Axes that an op iterates over together are mapped, and so are the results of equal transforms of mapped axes.
    """

    def __init__(self) -> None:
        self._same: UnionFind[Axis] = UnionFind()

    def map_vals(self, val0: IterDomain, val1: IterDomain) -> None:
        self._same.union(_checked(val0)._axis, _checked(val1)._axis)

    def disjoint_val_sets(self) -> ValGraph:
        return self

    def strict_are_mapped(self, entry0: IterDomain, entry1: IterDomain) -> bool:
        transforms = (_checked(each)._placement.nest.transforms for each in (entry0, entry1))
        for first, second in itertools.product(*transforms):
            if self._are_alike(first, second):
                for pair in zip(results(first), results(second)):
                    self._same.union(*pair)
        return self._same[entry0._axis] == self._same[entry1._axis]

    def _are_alike(self, first: Transform, second: Transform) -> bool:
        if type(first) is not type(second):
            return False
        if [self._same[axis] for axis in sources(first)] != [self._same[axis] for axis in sources(second)]:
            return False
        return not isinstance(first, Split) or any(
            x.extent is y.extent for x, y in zip(results(first), results(second))
        )


class IdModel:
    """Holds the graph of the exact mapping. The options are accepted for compatibility, and change nothing."""

    def __init__(
        self, fusion: Fusion, build_graphs: bool = False, allow_self_mapping: bool = True, validate: bool = False
    ) -> None:
        as_fusion(fusion)
        self._exact = ValGraph()

    def maybe_build_graph(self, mode: IdMappingMode) -> ValGraph:
        if not isinstance(mode, IdMappingMode):
            raise wrong_type("mode", "an IdMappingMode", mode)
        if mode is not IdMappingMode.exact:
            raise RuntimeError(f"only the exact mapping exists, and not the {mode.name} one")
        return self._exact


def _checked(axis: object) -> IterDomain:
    if not isinstance(axis, IterDomain):
        raise wrong_type("an axis", "an IterDomain", axis)
    return axis
