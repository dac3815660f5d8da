"""Builds Python functions from generated lines.

The text holds only numbers and names that fusion makes. Every other value reaches it through the function's globals.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple


class Line(NamedTuple):
    """A statement, with the variables that it sets and those that it reads."""

    text: str
    results: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()


class Namespace:
    """The globals of generated functions."""

    def __init__(self, values: Iterable[tuple[str, Any]] = ()) -> None:
        self.values = dict(values)
        self._names: dict[int, str] = {}

    def constant(self, value: object, stem: str = "c") -> str:
        """The name by which generated code knows a value."""
        if id(value) not in self._names:
            name = self._names[id(value)] = f"{stem}_{len(self.values)}"
            self.values[name] = value
        return self._names[id(value)]

    def evaluate(self, expression: str, variables: Mapping[str, Any]) -> Any:
        """The value that an expression would have in a generated function with these local variables."""
        return eval(expression, self.values, variables)

    def define(self, signature: str, body: Iterable[str]) -> Any:
        """Makes the function `def signature: body`. Functions with the same text share their byte code."""
        defined: dict[str, Any] = {}
        exec(_compile("\n    ".join([f"def {signature}:", *body])), self.values, defined)
        return defined.popitem()[1]


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> CodeType:
    return compile(source, "<fusion launcher>", "exec")


def listed(items: Iterable[object]) -> str:
    """The items with a comma after each, as a tuple of any length has them."""
    return "".join(f"{item}, " for item in items)


def with_dels(lines: Sequence[Line]) -> Iterator[str]:
    """The text of the lines, with a `del` after the last use of each variable."""
    last_use = {name: number for number, line in enumerate(lines) for name in (*line.results, *line.reads)}
    for number, line in enumerate(lines):
        yield line.text
        done = [name for name in dict.fromkeys((*line.results, *line.reads)) if last_use[name] == number]
        if done and number < len(lines) - 1:
            yield f"del {', '.join(done)}"
