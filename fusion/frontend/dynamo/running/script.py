"""A graph as plain data: lines of Python, regions, and each tensor's layout. Launchers are written from it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusion.ir import Scalar
from fusion.runtime import Executor
from fusion.runtime.source import Line


class Layout(NamedTuple):
    """What a tensor is expected to be. Its sizes are known once the graph's arguments are."""

    shape: tuple[Scalar, ...]
    strides: tuple[Scalar, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0
    """The bytes from the last multiple of 16 to its first element."""


class Place(NamedTuple):
    """Where a view lies, provided that its base has the layout that is expected of it."""

    base: str
    offset: Scalar


@dataclass(frozen=True)
class Call:
    """A line that must run, such as an ATen call."""

    line: Line
    by_layout: frozenset[str] = frozenset()
    """The variables that it reads for their elements alone, so that any tensor on the same memory would do."""
    may_keep: bool = True
    """False if it is certain that neither its results nor anything else will refer to what it reads."""
    is_foreign: bool = False
    """True for code that fusion knows nothing of, such as a custom op. It may switch streams, and return anything."""


@dataclass(frozen=True)
class RegionCall:
    """A region. Its line calls the executor, which checks the arguments and finds a plan for them."""

    line: Line
    executor: Executor
    operands: tuple[str | Scalar, ...] | None
    """The variable or the size for each input of the region. It is None if a size is known only as the graph runs."""
    overwrites: bool
    """Whether any operand is donated."""


@dataclass(frozen=True)
class Script:
    """The steps of one graph, in order. The last returns."""

    device: torch.device
    inputs: tuple[str, ...]
    steps: Sequence[Call | RegionCall]
    views: Mapping[str, Line]
    """The line that makes each view in ATen. It runs only once a step needs it."""
    places: Mapping[str, Place]
    matmuls: Sequence[str]
    """The results of ATen's matmuls, whose memory is certain to be new."""
    layouts: Mapping[str, Layout]
    sizes: Mapping[str, str]
    """The name of each dynamic size of the arguments, with the Python that reads it from the list `arguments`."""
    extents: Mapping[Scalar, str]
    """The Python for each symbol in the layouts and the operands, in terms of `sizes`."""
    constants: Mapping[str, Any]

    def making(self, names: Iterable[str], made: set[str]) -> Iterator[Line]:
        """The lines that make those of the views that are not in `made`, to which it adds them."""
        for name in names:
            if name in self.views and name not in made:
                made.add(name)
                yield from self.making(self.views[name].reads, made)
                yield self.views[name]

    def sources(self, names: Iterable[str]) -> Iterator[str]:
        """The variables from which these can be made, none of which is a view."""
        for name in names:
            yield from self.sources(self.views[name].reads) if name in self.views else (name,)

    def checked_lines(self, start: int, alive: Container[str]) -> Iterator[Line]:
        """The steps from `start` on, in the form that expects nothing of any layout."""
        made = {name for name in self.views if name in alive}
        for step in self.steps[start:]:
            yield from self.making(step.line.reads, made)
            yield step.line
