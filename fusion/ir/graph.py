"""A whole program: inputs, outputs, and the conditions on its sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusion.ir.generator import GENERATOR
from fusion.ir.printer import format_definition, format_operand, format_parameter
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import Input, MultiResult, Operand, Random, Tensor

Rule: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""Takes an original node and the same node on rebuilt operands, and returns the node to use in its place."""


@dataclass(frozen=True)
class Output:
    """A value that a graph returns, or writes into one of its inputs, or both."""

    value: Tensor
    target: int | None = None
    """The position of the input that this is written into, if it is written in place."""
    returned: bool = True


@dataclass(frozen=True)
class Check:
    """A condition on sizes that only a run can test. `message` is formatted with `values` if it fails."""

    condition: Scalar
    message: str
    values: tuple[Scalar, ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    """A program. Its nodes are those that its outputs depend on."""

    inputs: tuple[Operand, ...]
    """`Input` nodes, and the symbols of run-time scalars."""
    outputs: tuple[Output, ...]
    checks: tuple[Check, ...] = ()

    @functools.cached_property
    def nodes(self) -> tuple[Tensor, ...]:
        """The tensor inputs, then each value that an output needs, operands first."""
        inputs = (each for each in self.inputs if isinstance(each, Tensor))
        return tuple(topological([*inputs, *(output.value for output in self.outputs)]))

    @functools.cached_property
    def users(self) -> dict[Tensor, list[Tensor]]:
        users: dict[Tensor, list[Tensor]] = {each: [] for each in self.nodes}
        for each in self.nodes:
            for operand in dict.fromkeys(each.tensors):
                users[operand].append(each)
        return users

    def results_of(self, x: Tensor) -> list[Tensor]:
        """The tensors that the node `x` computes: `x` itself, or those results of a `MultiResult` that are used."""
        return self.users[x] if isinstance(x, MultiResult) else [x]

    def mapping(self, rule: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor]:
        """Applies `rule` to each node after its operands have been replaced, and returns what each node has become."""
        new: dict[Tensor, Tensor] = {}
        for x in self.nodes:
            new[x] = rule(_on_new_operands(x, new))
        return new

    def rewritten(self, rule: Callable[[Tensor], Tensor]) -> Graph:
        """The graph with each node replaced as by `mapping`."""
        new = self.mapping(rule)
        inputs = tuple(new[each] if isinstance(each, Tensor) else each for each in self.inputs)
        return Graph(inputs, tuple(replace(output, value=new[output.value]) for output in self.outputs), self.checks)

    def __str__(self) -> str:
        """One line for each value.

        Graphs print alike only if they differ at most in checks and in their symbols' facts.
        """
        nodes = [x for x in self.nodes if x not in GENERATOR]
        names = {x: f"t{number}" for number, x in enumerate(nodes)}
        parameters = ", ".join(format_parameter(x, names) for x in self.inputs if x not in GENERATOR)
        lines = [format_definition(x, names) for x in nodes if not isinstance(x, Input)]
        for output in self.outputs:
            if output.target is not None:
                lines.append(f"{format_operand(self.inputs[output.target], names)} <- {names[output.value]}")
        lines.append(f"return {', '.join(names[output.value] for output in self.outputs if output.returned)}".rstrip())
        return "\n  ".join([f"fusion({parameters}):", *lines])


def topological(roots: Iterable[Tensor], leaves: Container[Tensor] = ()) -> Iterator[Tensor]:
    """Yields each value that `roots` depend on once, operands first. It does not look behind `leaves`."""
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            yield current
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            if current not in leaves:
                stack.extend((operand, False) for operand in reversed(current.tensors))


def rebuild(
    roots: Iterable[Tensor],
    rule: Rule,
    leaves: Container[Tensor] = (),
    at_leaf: Callable[[Tensor], Tensor] = lambda x: x,
) -> dict[Tensor, Tensor]:
    """Rebuilds the nodes between `leaves` and `roots`, operands first, and returns what each has become.

    A leaf becomes what `at_leaf` returns, and any other node what `rule` returns. Unchanged nodes are shared.
    """
    new: dict[Tensor, Tensor] = {}
    for x in topological(roots, leaves):
        new[x] = at_leaf(x) if x in leaves else rule(x, _on_new_operands(x, new))
    return new


def _on_new_operands(x: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor:
    if all(new[each] is each for each in x.tensors):
        return x
    return replace(x, operands=tuple(new[each] if isinstance(each, Tensor) else each for each in x.operands))


def count_draws(graph: Graph) -> int:
    """The number of offsets of torch's generator that one run of the graph uses up."""
    return max((x.draw + 1 for x in graph.nodes if isinstance(x, Random) and x.draw is not None), default=0)


def with_generator(graph: Graph) -> Graph:
    """The graph with the generator's hidden inputs appended, if it draws from the generator."""
    return replace(graph, inputs=graph.inputs + GENERATOR) if count_draws(graph) else graph


def without_generator(graph: Graph) -> Graph:
    """The graph with only the inputs that a caller passes."""
    return replace(graph, inputs=graph.inputs[: -len(GENERATOR)]) if count_draws(graph) else graph
