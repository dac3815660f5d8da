"""Generates the function that turns a call's dynamic sizes into all the numbers that its launcher needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from fusion.ir import DataType, Scalar
from fusion.ir.arithmetic import symbols
from fusion.ir.evaluate import Evaluator, compute
from fusion.runtime.invariants import Invariant
from fusion.runtime.source import Namespace, listed

Numbers: TypeAlias = "Scalar | int | tuple[Numbers, ...]"
Measure: TypeAlias = Callable[..., tuple[Any, ...] | None]
"""Takes the sizes. Gives the launcher's numbers, or None if these sizes need another launcher."""


class Measures:
    """The shapes, strides and grids of one launcher, and the invariants that bound its class of sizes.

    What does not vary is a constant. All else is computed once for each size, however many layers use it.
    """

    def __init__(self, extents: Mapping[Scalar, str], sizes: Mapping[str, int], namespace: Namespace) -> None:
        """`extents` has the Python for each symbol in terms of `sizes`, which are those of the present call."""
        self._extents, self._sizes, self._namespace = extents, sizes, namespace
        self._evaluate = Evaluator({x: namespace.evaluate(text, sizes) for x, text in extents.items()})
        self._lines: list[str] = []
        self._names: dict[Numbers, str] = {}
        self._invariants: set[Invariant] = set()
        self.used: dict[str, None] = {}
        """The variables that the launcher reads, in the order in which it is given them."""

    def present(self, numbers: Numbers) -> Any:
        """Their values in the present call."""
        if isinstance(numbers, tuple):
            return tuple(map(self.present, numbers))
        return self._evaluate(numbers) if isinstance(numbers, Scalar) else numbers

    def name(self, numbers: Numbers) -> str:
        """The launcher's name for a number, or for a nested tuple of numbers."""
        name = self._name(numbers)
        if name.startswith("measure"):
            self.used[name] = None
        return name

    def require(self, invariant: Invariant) -> None:
        """Confines the launcher to the sizes at which the invariant has its present value."""
        function, operands = invariant
        if varies(operands) and invariant not in self._invariants:
            self._invariants.add(invariant)
            call = f"{self._namespace.constant(function)}({listed(map(self._name, operands))})"
            self._lines.append(f"if {call} != {self._namespace.constant(function(*self.present(operands)))}: return")

    def function(self) -> Measure:
        body = [*self._lines, f"return ({listed(self.used)})"]
        measure: Measure = self._namespace.define(f"measure({listed(self._sizes)})", body)
        return measure

    def _name(self, numbers: Numbers) -> str:
        if numbers not in self._names:
            if varies(numbers):
                text = self._text(numbers)
                self._names[numbers] = f"measure{len(self._names)}"
                self._lines.append(f"{self._names[numbers]} = {text}")
            else:
                self._names[numbers] = self._namespace.constant(self.present(numbers))
        return self._names[numbers]

    def _text(self, x: Numbers) -> str:
        if isinstance(x, tuple):
            return f"({listed(map(self._name, x))})"
        assert isinstance(x, Scalar)
        if x.op == "symbol":
            return self._extents[x]
        args = list(map(self._name, x.args))
        if x.dtype is DataType.Index and x.op == "sum":
            return " + ".join(f"{factor} * {arg}" for arg, factor in zip(args, x.attr, strict=True))
        if x.op == "product":
            return " * ".join(args)
        if x.op in ("//", "%") and x.args[1].is_constant and x.args[1].value:
            return f" {x.op} ".join(args)
        return f"{self._namespace.constant(compute)}({self._namespace.constant(x)}, [{listed(args)}])"


def varies(numbers: Numbers) -> bool:
    """Whether any of the numbers depends on a dynamic size."""
    if isinstance(numbers, tuple):
        return any(map(varies, numbers))
    return isinstance(numbers, Scalar) and not numbers.is_constant and bool(symbols(numbers))
