"""Generates the function that runs a graph: ATen calls and fused regions in turn, each tensor freed at its last use.

Its source holds only numbers and generated names. Every other value reaches it through the function's globals.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node

from fusion.backends.cpu.pages import with_huge_pages
from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.nodes import MATMULS, base, example, first
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.regions.cutting import Region, in_order
from fusion.frontend.dynamo.running.control_flow import Subgraph
from fusion.frontend.dynamo.running.strides import Need, adapted, laid_out, needs
from fusion.ir import Scalar, Tensor, index
from fusion.ir.tensor import Input, Operand

Boxed: TypeAlias = Callable[[list[Any]], Any]
"""A function that takes its arguments out of a list, so that it can free them."""

_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.t.default: torch.t,
    aten.transpose.int: torch.transpose,
    aten.permute.default: torch.permute,
    aten.unsqueeze.default: torch.unsqueeze,
    aten.expand.default: torch.Tensor.expand,
    aten.detach.default: torch.detach,
    # The partitioner is given each `detach` as an `alias`, which would come to require a gradient with its source.
    aten.alias.default: torch.detach,
    # A library may lay out its result otherwise than tracing foresaw.
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
}
"""The commonest ops, as functions that take half the time that `torch.ops` does."""


@dataclass(frozen=True)
class _Line:
    """A line of the function, with the variables that it sets and those that it reads."""

    text: str
    results: tuple[str, ...]
    reads: tuple[str, ...]


class Wrapper:
    """The source of the function that runs one graph."""

    def __init__(
        self,
        imported: Imported,
        regions: Mapping[Region, Callable[..., Any]],
        subgraphs: Mapping[GraphModule, Subgraph],
    ) -> None:
        """`regions` and `subgraphs` have the function that runs each."""
        self._imported, self._sizes, self._subgraphs = imported, imported.sizes, subgraphs
        self._globals: dict[str, Any] = {"math": math, "torch": torch}
        self._constants: dict[int, str] = {}
        self._names: dict[Node | Tensor, str] = {}
        self._orders: dict[Tensor, tuple[int, ...] | None] = {}
        self._numbers = itertools.count()
        self._lines: list[_Line] = []
        self._reads: list[str] = []

        given = imported.graph.find_nodes(op="placeholder")
        self._bind(given, "arguments", unpacks=True)
        self._lines.append(_Line("arguments.clear()", (), ()))
        for node in given:
            self._define_sizes(node)
        for item in in_order(imported, regions):
            if isinstance(item, Region):
                self._run_region(item, regions[item])
            else:
                self._run_call(item)
        self._bind([], f"return {self._render(imported.graph.output_node().args[0])}")

    @property
    def lines(self) -> Iterator[str]:
        """The body of the function, with a `del` after the last use of each variable."""
        last_use = {name: line for line in self._lines for name in (*line.results, *line.reads)}
        for line in self._lines:
            yield line.text
            done = [name for name in dict.fromkeys((*line.results, *line.reads)) if last_use[name] is line]
            if done and line is not self._lines[-1]:
                yield f"del {', '.join(done)}"

    def function(self) -> Boxed:
        source = "\n    ".join(["def run(arguments):", *self.lines])
        exec(compile(source, "<fusion graph>", "exec"), self._globals)
        run: Boxed = self._globals.pop("run")
        return run

    def _bind(self, keys: list[Any], text: str, *, unpacks: bool = False) -> None:
        """Adds a line, which reads the variables that have been rendered since the last one."""
        names = tuple(f"v{next(self._numbers)}" for _ in keys)
        self._names.update(zip(keys, names, strict=True))
        target = f"[{', '.join(names)}] = " if unpacks else f"{names[0]} = " if names else ""
        self._lines.append(_Line(target + text, names, tuple(self._reads)))
        self._reads = []

    def _constant(self, value: object, stem: str = "c") -> str:
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"{stem}_{len(self._constants)}"
            self._globals[name] = value
        return self._constants[id(value)]

    def _define_sizes(self, node: Node) -> None:
        for name, template in self._sizes.definitions.get(node, ()):
            self._bind([], f"{name} = {template.format(self._use(node))}")

    def _run_region(self, region: Region, run: Callable[..., Any]) -> None:
        arguments = "".join(f"{self._operand(x)}, " for x in region.arguments)
        device = self._constant(self._imported.device, "device")
        results = [self._imported.inputs[x] if isinstance(x, Input) else x for x in region.results]
        self._bind(results, f"{self._constant(run, 'fused')}(({arguments}), {device})", unpacks=True)
        self._orders.update(region.results)

    def _run_call(self, node: Node) -> None:
        self._bind([node], self._expression(node))
        self._define_sizes(node)
        # Taking the results apart at once lets each be freed by itself.
        for user in node.users:
            if user.target is operator.getitem:
                self._run_call(user)

    def _operand(self, x: Operand) -> str:
        if isinstance(x, Scalar) and x.is_constant:
            return self._render(x.value)
        if isinstance(x, Scalar):
            return self._render(source) if isinstance(source := self._sizes.arguments[x], Node) else source
        if not isinstance(x, Input):
            return self._use(x)
        name, fake = self._render(node := self._imported.inputs[x]), example(node)
        if not fake.is_complex():
            return name
        # A gradient may have another conjugate bit than tracing saw.
        return f"torch.view_as_real({name}{'.conj()' * fake.is_conj()}.resolve_conj())"

    def _use(self, key: Node | Tensor) -> str:
        self._reads.append(self._names[key])
        return self._names[key]

    def _render(self, value: Any, needed: Mapping[Node, Need] | None = None) -> str:
        """Python for an argument. `needed` has the tensors in it that must be laid out as in tracing."""
        if isinstance(value, Node):
            return self._as_traced(value, needed[value]) if needed and value in needed else self._variable(value)
        if isinstance(value, list | tuple):
            items = "".join(f"{self._render(each, needed)}, " for each in value)
            return f"[{items[:-2]}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            items = ", ".join(f"{self._render(key)}: {self._render(each, needed)}" for key, each in value.items())
            return f"{{{items}}}"
        is_literal = value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
        return repr(value) if is_literal else self._constant(value)

    def _variable(self, node: Node) -> str:
        if node.op == "get_attr":
            value = example(node)
            return self._constant(self._subgraphs.get(value, value) if isinstance(value, GraphModule) else value)
        if node not in self._names:
            outer, self._reads = self._reads, []
            self._bind([node], self._provide(node))
            self._reads = outer
        return self._use(node)

    def _as_traced(self, node: Node, need: Need) -> str:
        name, fake = self._variable(node), example(node)
        is_known = need is Need.TRACED_STRIDES and (node.op == "get_attr" or base(node) in self._imported.stored)
        if is_known or (strides := self._traced_strides(node)) is None:
            return name
        offset = self._sizes.text(fake.storage_offset()) if need is Need.TRACED_STRIDES_AND_OFFSET else None
        return f"{self._constant(laid_out, 'laid_out')}({name}, {strides}, {offset})"

    def _traced_strides(self, node: Node) -> str | None:
        strides = [self._sizes.text(stride) for stride in example(node).stride()]
        return None if None in strides else f"({''.join(f'{stride}, ' for stride in strides)})"

    def _provide(self, node: Node) -> str:
        """Python for a node that only exists in ATen once it is asked for."""
        if node in self._imported.stored:
            return self._with_eager_strides(node, self._imported.stored[node])
        if node.target is aten.copy_.default:
            return self._render(first(node))
        if isinstance(node.target, OpOverload) and not isinstance(value := example(node), torch.Tensor | list | tuple):
            return str(self._sizes.text(value))
        return self._expression(node)

    def _expression(self, node: Node) -> str:
        needed = needs(node)
        arguments = [self._render(each, needed) for each in node.args]
        if node.target is operator.getitem:
            return f"{arguments[0]}[{arguments[1]}]"
        if node.kwargs:
            options = self._render(node.kwargs, needed) if _has_nodes(node) else self._constant(dict(node.kwargs))
            arguments.append(f"**{options}")
        op: Any = node.target
        if op in MATMULS and (allocate := _huge_result(example(node))) is not None:
            arguments.append(f"out={self._constant(allocate, 'allocate')}()")
        stem = op._opname if isinstance(op, OpOverload) and op.namespace == "aten" else "op"
        call = f"{self._constant(adapted(node) or _BINDINGS.get(op, op), stem)}({', '.join(arguments)})"
        # Autograd would not let the caller write to a result that it knows to be a view.
        is_hidden_view = op is aten._unsafe_view.default and any(user.op == "output" for user in node.users)
        return f"{call}.detach()" if is_hidden_view else call

    def _with_eager_strides(self, node: Node, value: Tensor) -> str:
        """Python for a region's result with eager's strides, which may have gaps, or differ in dims of size 1."""
        name, order, fake = self._use(value), self._orders[value], example(node)
        shape = value.shape[: fake.dim()]
        if fake.is_complex():
            name, order = f"torch.view_as_complex({name}).detach()", order and order[:-1]
        if order is None or (traced := self._traced_strides(node)) is None:
            return name
        strides = zip(index.dense_strides(shape, order), map(self._sizes.extent, fake.stride()), shape)
        typical = self._sizes.typical
        differing = [typical(extent) for ours, eager, extent in strides if typical(ours) != typical(eager)]
        if not differing:
            return name
        if max(differing) == 1 or not typical(value.numel):
            return f"{name}.as_strided({name}.shape, {traced}).detach()"
        return f"{self._constant(_with_gaps, 'with_gaps')}({name}, {traced})"


def _huge_result(fake: torch.Tensor) -> Callable[[], torch.Tensor] | None:
    """An allocator of huge pages for a large result on a CPU, which ATen would fault in a small page at a time."""
    if not fake.is_cpu or fake.layout is not torch.strided or not all(isinstance(size, int) for size in fake.shape):
        return None
    plain = functools.partial(torch.empty, tuple(fake.shape), dtype=fake.dtype, device="cpu")
    huge = with_huge_pages(plain, fake.numel() * fake.itemsize)
    return None if huge is plain else huge


def _has_nodes(node: Node) -> bool:
    found: list[Node] = []
    torch.fx.map_arg(node.kwargs, found.append)
    return bool(found)


def _with_gaps(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return laid_out(x, strides) if all(strides) else x
