"""Cuts part of a graph out as a graph of its own, such as a region between two ATen calls or a backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import symbols
from fusion.ir.generator import GENERATOR
from fusion.ir.graph import Check, Graph, Output, Rule, rebuild, with_generator
from fusion.ir.primitives import placeholder
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import Input, Random, Tensor


@dataclass(frozen=True)
class Subgraph:
    """A copy of some nodes, which reads `Input` nodes where the originals read the rest of their graph."""

    copies: dict[Tensor, Tensor]
    """The copy of each original node."""
    reads: tuple[Tensor, ...]
    """The original values that have become inputs, in order of first use."""

    def __getitem__(self, original: Tensor) -> Tensor:
        return self.copies[original]

    @property
    def symbols(self) -> tuple[Scalar, ...]:
        """The symbols that the copies use in their shapes and operands, apart from the random generator's."""
        found = (each for x in self.copies.values() for scalar in (*x.shape, *x.scalars) for each in symbols(scalar))
        return tuple(each for each in dict.fromkeys(found) if each not in GENERATOR)

    def graph(self, outputs: Iterable[Output], scalars: Iterable[Scalar] = (), checks: Iterable[Check] = ()) -> Graph:
        """The graph whose inputs are the copies of `reads`, then `scalars`, then the generator's if it draws."""
        return with_generator(Graph((*(self[x] for x in self.reads), *scalars), tuple(outputs), tuple(checks)))


def cut_out(
    roots: Iterable[Tensor],
    boundary: Container[Tensor],
    rule: Rule = lambda original, copy: copy,
    declare: Callable[[Tensor], Input] = lambda x: placeholder(x.shape, x.dtype),
) -> Subgraph:
    """Copies the nodes that compute `roots` from the values in `boundary`, and from any `Input` that they reach.

    `declare` makes the input that stands for each of those values, and `rule` may adjust or replace any node that is
    not in `boundary`. To fix the order of the inputs, list them first among the roots. Draws from torch's generator
    are numbered again from 0, because the subgraph takes its own offset from the generator.
    """
    reads: list[Tensor] = []
    draws = itertools.count()

    def as_input(x: Tensor) -> Input:
        reads.append(x)
        return declare(x)

    def adjust(original: Tensor, copy: Tensor) -> Tensor:
        if isinstance(copy, Random) and copy.draw is not None:
            copy = replace(copy, draw=next(draws))
        copy = rule(original, copy)
        return as_input(copy) if copy is original and isinstance(copy, Input) and copy not in GENERATOR else copy

    return Subgraph(rebuild(roots, adjust, boundary, as_input), tuple(reads))
