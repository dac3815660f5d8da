"""Hands a small tensor that has died to a later allocation of its size, which saves an allocation and a free."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusion.runtime.source import Line

HELD_BYTES = 4 << 20
"""The most dead memory that waits to be used again. Kernels on larger tensors outlast their allocations."""


class Buffer(NamedTuple):
    """Memory that a line allocates, and that starts at a multiple of 16 bytes."""

    kind: Hashable
    """Its dtype and its number of elements."""
    nbytes: int
    layout: Hashable
    over: Callable[[str], Line] | None
    """Gives the line that makes the tensor on another's memory instead. A library's result has none."""


@dataclass
class Recycler:
    """Learns what the lines of a launcher do with their variables, by position, and then rewrites the allocations."""

    buffers: dict[str, Buffer] = field(default_factory=dict)
    producers: set[int] = field(default_factory=set)
    """The lines whose results share no memory with what they read. The results of any other line may."""
    leaked: set[str] = field(default_factory=set)
    """The variables that the caller, or a call that could keep them, is given."""
    barriers: set[int] = field(default_factory=set)
    """The calls that could switch to another stream, on which dead memory may not be free yet."""

    def rewritten(self, lines: Sequence[Line]) -> Iterator[Line]:
        deaths = self._deaths(lines)
        dead: dict[str, Buffer] = {}
        for position, line in enumerate(lines):
            if position in self.barriers:
                dead.clear()
            yield self._recycling(line, dead)
            dead.update((name, self.buffers[name]) for name in deaths.get(position, ()))
            while position in deaths and sum(each.nbytes for each in dead.values()) > HELD_BYTES:
                del dead[next(iter(dead))]

    def _recycling(self, line: Line, dead: dict[str, Buffer]) -> Line:
        """The line, or one that takes the place of its allocation with the latest dead buffer that suits."""
        if not line.results or (wanted := self.buffers.get(line.results[0])) is None or wanted.over is None:
            return line
        suited = [name for name, each in dead.items() if each.kind == wanted.kind]
        if alike := [name for name in suited if dead[name].layout == wanted.layout]:
            del dead[name := alike[-1]]
            return Line(f"{line.results[0]} = {name}", line.results, (name,))
        if suited:
            del dead[name := suited[-1]]
            return wanted.over(name)
        return line

    def _deaths(self, lines: Sequence[Line]) -> dict[int, list[str]]:
        """The small buffers that nothing can see after each line."""
        owners: dict[str, frozenset[str]] = {}
        last_use: dict[str, int] = {}
        for position, line in enumerate(lines):
            read = frozenset(owner for name in line.reads for owner in owners.get(name, ()))
            for name in line.results:
                shared = frozenset() if position in self.producers else read
                owners[name] = frozenset([name]) if name in self.buffers else shared
            last_use.update(dict.fromkeys([*sorted(read), *filter(self.buffers.__contains__, line.results)], position))
        leaked = {owner for name in self.leaked for owner in owners.get(name, ())}
        deaths = defaultdict(list)
        for name, position in last_use.items():
            if name not in leaked and 0 < self.buffers[name].nbytes <= HELD_BYTES:
                deaths[position].append(name)
        return deaths
