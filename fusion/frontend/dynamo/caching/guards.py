"""The conditions on symbolic sizes that a stored graph needs.

What Dynamo knows of the sizes when it calls the back end is part of the key. What tracing then assumes is stored with
the graph. A later call must satisfy that, and Dynamo is then told to guard it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import sympy

from fusion.frontend.dynamo.caching import internals
from fusion.frontend.dynamo.caching.keys import Uncacheable


class ShapeGuards:
    """A snapshot of what Dynamo knows of symbolic sizes and numbers, which tells what tracing then adds."""

    def __init__(self) -> None:
        self._shapes = shapes = internals.shape_env()
        self._values, self._ranges = internals.traced_values(shapes), dict(shapes.var_to_range)
        self._guards, self._aliasing = len(shapes.guards), len(internals.aliasing_guards())
        asserts = [each.expr for group in shapes.deferred_runtime_asserts.values() for each in group]
        sizes = getattr(shapes, "size_like", ())  # Newer versions of torch have no such set.
        facts = self._ranges.items(), shapes.replacements.items(), sizes, shapes.divisible, asserts
        guards = [each.expr for each in shapes.guards]
        self.known = repr([shapes.settings, *(sorted(map(str, each)) for each in (*facts, guards))])
        """All that tracing may rely on without a guard of its own."""

    @property
    def is_static(self) -> bool:
        return not self._values

    def added(self) -> list[sympy.Basic]:
        """The conditions that have been assumed since this object was made."""
        conditions = [*(each.expr for each in self._shapes.guards[self._guards :]), *self._narrowed_ranges()]
        if len(internals.aliasing_guards()) > self._aliasing:
            raise Uncacheable("tracing has guarded which arguments are the same tensor")
        if not all(each.free_symbols <= self._values.keys() for each in conditions):
            raise Uncacheable("tracing has guarded a size that is no argument's")
        return conditions

    def _narrowed_ranges(self) -> Iterator[sympy.Basic]:
        for symbol in self._values.keys() & self._ranges.keys():
            before, now = self._ranges[symbol], self._shapes.var_to_range[symbol]
            if now.lower != before.lower:
                yield sympy.Ge(symbol, now.lower)
            if now.upper != before.upper:
                yield sympy.Le(symbol, now.upper)

    def hold(self, conditions: Sequence[sympy.Basic]) -> bool:
        """Whether the call that is being compiled satisfies the conditions."""
        return all(each.xreplace(self._values) is sympy.true for each in conditions)

    def assume(self, conditions: Sequence[sympy.Basic]) -> None:
        """Has Dynamo guard conditions that hold."""
        for each in conditions:
            self._shapes.evaluate_expr(each)
