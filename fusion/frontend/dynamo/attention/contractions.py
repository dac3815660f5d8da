"""Reads a batched matmul of Dynamo's graph, whether it is spelled `@`, `matmul`, `bmm`, `baddbmm` or `einsum`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusion.frontend.dynamo.attention.examples import Mismatch, is_tensor, name_of, named, value_of
from fusion.frontend.dynamo.attention.replacing import permutation

MATMULS = ("matmul", "bmm", "baddbmm", "einsum")


class Factor(NamedTuple):
    """An operand of a contraction, with a label for each dim."""

    node: fx.Node
    labels: tuple[Any, ...]

    def unpermuted(self) -> Factor:
        """The same operand, from before any transposition."""
        if (dims := permutation(self.node)) is None:
            return self
        labels = tuple(self.labels[dims.index(dim)] for dim in range(len(dims)))
        return Factor(self.node.all_input_nodes[0], labels).unpermuted()

    def dims(self, labels: Sequence[Any]) -> tuple[int | None, ...]:
        """For each of `labels`, the dim that has it, or None. No other dim may exist."""
        if not {*labels[-2:]} <= {*self.labels} <= {*labels} or len({*self.labels}) < len(self.labels):
            raise Mismatch
        return tuple(self.labels.index(each) if each in self.labels else None for each in labels)


class Contraction(NamedTuple):
    """A product of two tensors that sums over one dim."""

    factors: tuple[Factor, Factor]
    result: tuple[Any, ...]
    """The label of each dim of the result."""
    summed: Any
    """The label of the dim that is summed over."""


def contraction(node: fx.Node) -> Contraction:
    name = name_of(node)
    if name not in MATMULS or "out" in node.kwargs or not is_tensor(node):
        raise Mismatch
    if name == "einsum":
        return _einsum(node)
    names = {"matmul": ("input", "other"), "bmm": ("input", "mat2"), "baddbmm": ("input", "batch1", "batch2")}[name]
    a, b = (named(node, *names)[each] for each in names[-2:])
    if min(value_of(x).dim() for x in (a, b)) < 2:
        raise Mismatch
    factors = Factor(a, (*_leading(a, 2), "m", "k")), Factor(b, (*_leading(b, 2), "k", "n"))
    return Contraction(factors, (*_leading(node, 2), "m", "n"), "k")


def arranged(x: torch.Tensor, dims: Sequence[int | None]) -> torch.Tensor:
    """`x` with these dims, and a dim of size 1 for each None."""
    present = [dim for dim in dims if dim is not None]
    x = x if present == sorted(present) else x.permute(present)
    return x[tuple(None if dim is None else slice(None) for dim in dims)] if None in dims else x


def _einsum(node: fx.Node) -> Contraction:
    equation, *operands = node.args
    given: Any = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or "->" not in equation or len(given) != 2:
        raise Mismatch
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    a, b, result = map(_labels, terms, (*given, node))
    if len(summed := {*a, *b} - {*result}) != 1:
        raise Mismatch
    return Contraction((Factor(given[0], a), Factor(given[1], b)), result, summed.pop())


def _labels(term: str, node: fx.Node) -> tuple[Any, ...]:
    before, _, after = term.partition("...")
    return *before, *_leading(node, len(before) + len(after)), *after


def _leading(node: fx.Node, others: int) -> range:
    """Labels for the dims that broadcast, which are counted from the last."""
    return range(others - value_of(node).dim(), 0)
