"""Torch's symbolic sizes: as scalars of the IR, as Python that computes them, and as typical numbers."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from fusion.frontend.dynamo.internals import PythonPrinter
from fusion.frontend.dynamo.nodes import example
from fusion.frontend.dynamo.ops import Unsupported
from fusion.ir import DataType, Scalar, index
from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import as_index, symbol

UNKNOWN_SIZE = 64
"""The typical value of a size that depends on data, or is ragged."""


class Sizes:
    """The symbolic sizes of one graph."""

    def __init__(self) -> None:
        self.definitions: dict[Node, list[tuple[str, str]]] = {}
        """The variables to set once a node has run: each a name, and a template of how to read it from the result."""
        self.arguments: dict[Scalar, str | Node] = {}
        """For each symbol of the IR, the Python or the node that gives its value."""
        self.typical = Evaluator()
        self._variables: dict[sympy.Expr, sympy.Symbol] = {}
        self._hints: dict[sympy.Expr, int] = {}
        self._scalars: dict[sympy.Expr | Node, Scalar] = {}

    def learn(self, node: Node, *, only_symbols: bool = False) -> bool:
        """Notes the sizes that a value in memory reveals. Returns whether any were new."""
        before = len(self._variables)
        for size, template in _sizes_in(example(node)):
            expression = size.node.expr
            if (expression.is_Symbol or not only_symbols) and self.text(size) is None:
                name = f"sym{len(self._variables)}"  # Torch's own symbols are `s0`, `s1` and so on.
                self._variables[expression] = sympy.Symbol(name, integer=True)
                self._hints[expression] = size.node.hint if isinstance(size.node.hint, int) else UNKNOWN_SIZE
                self.definitions.setdefault(node, []).append((name, template))
        return len(self._variables) > before

    def text(self, size: torch.SymInt | int) -> str | None:
        """Python for the size, if what has run so far decides it."""
        return str(size) if isinstance(size, int) else self._printed(size.node.expr)

    def hint(self, size: torch.SymInt | int) -> int:
        """The value that the size had in tracing, or a typical one if it depends on data."""
        if isinstance(size, int):
            return size
        known = sympy.sympify(size.node.expr.xreplace(self._hints))
        return int(known.xreplace(dict.fromkeys(known.free_symbols, UNKNOWN_SIZE)))

    def extent(self, size: torch.SymInt | int) -> Scalar:
        """The size in the IR: a constant times some symbols. Sums and quotients become symbols, so reshapes cancel."""
        if isinstance(size, int):
            return as_index(size)
        expression = size.node.expr
        if expression not in self._scalars:
            if self._printed(expression) is None:
                raise Unsupported("the size of its result depends on data")
            count, factors = _factored(expression)
            if count < 0 or None in map(self._printed, factors):
                count, factors = 1, [expression]
            self._scalars[expression] = index.product(map(self._symbol, factors)) * count
        return self._scalars[expression]

    def number(self, node: Node) -> Scalar:
        """The scalar for a node that gives a symbolic number."""
        value = example(node)
        if isinstance(value, torch.SymInt):
            return self.extent(value)
        if node not in self._scalars:
            dtype = DataType.Bool if isinstance(value, torch.SymBool) else DataType.Double
            made = self._scalars[node] = symbol(f"number{len(self.arguments)}", dtype)
            self.arguments[made] = node
            self.typical.bind(made, True if dtype is DataType.Bool else 1.0)
        return self._scalars[node]

    def _symbol(self, factor: sympy.Expr) -> Scalar:
        if factor not in self._scalars:
            low = 0 if factor.is_nonnegative else float("-inf")
            made = self._scalars[factor] = symbol(f"extent{len(self.arguments)}", low=low)
            self.arguments[made] = str(self._printed(factor))
            self.typical.bind(made, int(factor.xreplace(self._hints)))
        return self._scalars[factor]

    def _printed(self, expression: sympy.Expr) -> str | None:
        named = expression.xreplace(self._variables)
        return PythonPrinter().doprint(named) if named.free_symbols <= set(self._variables.values()) else None


@functools.lru_cache(maxsize=1024)
def _factored(expression: sympy.Expr) -> tuple[int, list[sympy.Expr]]:
    """An integer and the symbolic factors whose product is the expression."""
    if not expression.is_Add:
        count, rest = expression.as_coeff_Mul()
        powers = [] if rest == 1 else list(rest.as_powers_dict().items())
    else:
        count, powers = sympy.factor_list(expression)
    if not (count.is_Integer and all(sympy.sympify(power).is_Integer and power > 0 for _, power in powers)):
        return 1, [expression]
    return int(count), [factor for factor, power in powers for _ in range(power)]


def _sizes_in(value: Any) -> Iterator[tuple[torch.SymInt, str]]:
    """Each symbolic size or stride of a value, with a template of the Python that reads it from the value."""
    if isinstance(value, torch.SymInt):
        yield value, "{}"
    elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
        layout: dict[str, Sequence[torch.SymInt | int]] = {"size": value.shape, "stride": value.stride()}
        for method, sizes in layout.items():
            yield from ((x, f"{{}}.{method}({dim})") for dim, x in enumerate(sizes) if isinstance(x, torch.SymInt))
