"""Writes a graph as a script: a line of Python for each ATen call, view and fused region, in order."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch.fx import GraphModule, Node

from fusion.backends.cpu.pages import with_huge_pages
from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.nodes import MATMULS, base, example, first, is_plain_matmul, is_view, op_name, traced_op
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.memory_orders import follows_chosen_order
from fusion.frontend.dynamo.passes.ownership import has_own_memory, is_written_later, only_reads, safe_to_overwrite
from fusion.frontend.dynamo.regions.cutting import Region, in_order
from fusion.frontend.dynamo.running.control_flow import Subgraph
from fusion.frontend.dynamo.running.launching import GraphRunner
from fusion.frontend.dynamo.running.layouts import Layouts
from fusion.frontend.dynamo.running.script import Call, Layout, RegionCall, Script
from fusion.frontend.dynamo.running.strides import Need, adapted, laid_out, needs
from fusion.ir import Scalar, Tensor, index
from fusion.ir.tensor import Input, Operand
from fusion.runtime import Executor
from fusion.runtime.source import Line, Namespace, listed

Boxed: TypeAlias = Callable[[list[Any]], Any]
"""A function that takes its arguments out of a list, so that it can free them."""

_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.convolution.default: torch.convolution,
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
_KEEPING_NOTHING = ("aten.convolution", "aten._scaled_dot_product")
"""Prefixes of ops whose results are never their operands. Others, such as a sparse constructor, may not declare it."""


class Wrapper:
    """Writes the script of one graph."""

    def __init__(
        self, imported: Imported, regions: Mapping[Region, Executor], subgraphs: Mapping[GraphModule, Subgraph]
    ) -> None:
        self._imported, self._sizes, self._subgraphs = imported, imported.sizes, subgraphs
        self._namespace = Namespace([("math", math), ("torch", torch)])
        self._constant = self._namespace.constant
        self._names: dict[Node | Tensor, str] = {}
        self._orders: dict[Tensor, tuple[int, ...] | None] = {}
        self._numbers = itertools.count()
        self._steps: list[Call | RegionCall] = []
        self._views: dict[str, Line] = {}
        self._aliased: dict[str, tuple[str, ...]] = {}
        """For each variable that may be no new tensor, the variables that it was made from."""
        self._reads: list[str] = []
        self._matmuls: list[str] = []
        self._fresh: set[str] = set()
        """The variables whose memory nothing outside the graph has seen."""

        given = imported.graph.find_nodes(op="placeholder")
        sizes = {
            name: template.format(f"arguments[{position}]")
            for position, node in enumerate(given)
            for name, template in self._sizes.definitions.get(node, ())
        }
        self._layouts = Layouts(self._sizes, sizes, are_stable=not any(map(_changes_layout, imported.graph.nodes)))
        inputs = self._line(given, "").results
        for node in given:
            self._learn(node)
        for item in in_order(imported, regions):
            if isinstance(item, Region):
                self._run_region(item, regions[item])
            else:
                self._run_call(item)
        self._return(self._line([], f"return {self._render(imported.graph.output_node().args[0])}"))
        places, layouts, extents = self._layouts.places, self._layouts.known, self._layouts.extents
        constants = self._namespace.values
        self.script = Script(
            imported.device, inputs, self._steps, self._views, places, self._matmuls, layouts, sizes, extents, constants
        )

    def function(self) -> Boxed:
        return GraphRunner(self.script)

    def _line(self, keys: Sequence[Any], text: str, *, unpacks: bool = False) -> Line:
        """A line that gives each key a variable, and reads the variables that have been rendered since the last one."""
        names = tuple(f"v{next(self._numbers)}" for _ in keys)
        self._names.update(zip(keys, names, strict=True))
        target = f"[{', '.join(names)}] = " if unpacks else f"{names[0]} = " if names else ""
        reads, self._reads = tuple(dict.fromkeys(self._reads)), []
        return Line(target + text, names, reads)

    def _learn(self, node: Node) -> None:
        """Takes the sizes that a tensor in memory reveals, and expects it to have the layout that was traced."""
        for name, template in self._sizes.definitions.get(node, ()):
            self._steps.append(Call(self._line([], f"{name} = {template.format(self._use(node))}")))
        self._layouts.expect(self._names[node], self._layouts.traced(example(node)))

    def _run_region(self, region: Region, executor: Executor) -> None:
        texts, layouts, device = list(map(self._operand, region.arguments)), self._layouts, self._imported.device
        donated = set(region.donated)
        passed = (self._to_overwrite(text) if x in donated else text for x, text in zip(region.arguments, texts))
        call = f"{self._constant(executor.run, 'fused')}(({listed(passed)}), {self._constant(device, 'device')})"
        results = [self._imported.inputs[x] if isinstance(x, Input) else x for x in region.results]
        line, operands = self._line(results, call, unpacks=True), tuple(map(self._known, region.arguments, texts))
        self._steps.append(RegionCall(line, executor, None if None in operands else cast(Any, operands), bool(donated)))
        self._orders.update(region.results)
        for name, (x, order), output in zip(line.results, region.results.items(), executor.graph.outputs, strict=True):
            if output.target is not None:
                layouts.expect(name, layouts.known.get(texts[output.target]))
                self._aliased[name] = (texts[output.target],)
            else:
                layouts.expect(name, Layout(x.shape, index.dense_strides(x.shape, order), x.dtype.torch_dtype, device))
                self._fresh.add(name)

    def _to_overwrite(self, text: str) -> str:
        return f"{self._constant(safe_to_overwrite, 'safe_to_overwrite')}({text})"

    def _known(self, x: Operand, text: str) -> str | Scalar | None:
        """An operand of a region as a launcher takes it, unless its sizes are known only as the graph runs."""
        if not isinstance(x, Scalar):
            return text if text in self._layouts.known else None
        if isinstance(self._sizes.arguments.get(x), Node):
            return text
        return x if self._layouts.are_given([x]) else None

    def _run_call(self, node: Node) -> None:
        text, is_new = self._expression(node), has_own_memory(node)
        if follows_chosen_order(node) and (strides := self._traced_strides(node)) is not None:
            text = f"{self._constant(laid_out, 'laid_out')}({text}, {strides})"
        line = self._line([node], self._to_overwrite(text) if is_new and is_written_later(node) else text)
        is_pure = only_reads(node) and not is_view(node)
        may_keep = not (is_pure and (is_plain_matmul(node) or op_name(node).startswith(_KEEPING_NOTHING)))
        self._steps.append(Call(line, frozenset(line.reads if is_pure else ()), may_keep, _is_foreign(node)))
        if is_new:
            self._fresh.update(line.results)
        if is_plain_matmul(node):
            self._matmuls += line.results
        if not is_pure:
            self._aliased[line.results[0]] = line.reads
        self._learn(node)
        # Taking the results apart at once lets each be freed by itself.
        for user in node.users:
            if user.target is operator.getitem:
                self._run_call(user)

    def _return(self, line: Line) -> None:
        """Ends the script. A result need be a view to autograd only if that sees its memory under another name."""
        bases, places = Counter(x for name in line.reads for x in self._bases(name)), self._layouts.places
        alone = (x for x in line.reads if x in places and places[x].base in self._fresh and bases[places[x].base] == 1)
        self._steps.append(Call(line, frozenset(alone)))

    def _bases(self, name: str) -> set[str]:
        """The variables whose memory a variable may share."""
        found, pending = {name}, [name]
        while pending:
            pending += (new := set(self._aliased.get(pending.pop(), ())) - found)
            found |= new
        return found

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
        outer, self._reads = self._reads[:-1], [name]
        line = self._line([x], f"torch.view_as_real({name}{'.conj()' * fake.is_conj()}.resolve_conj())")
        self._steps.append(Call(line))
        self._layouts.expect(line.results[0], self._layouts.as_pairs(fake))
        self._reads = outer
        return self._use(x)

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
        if node.op == "get_attr" and not isinstance(value := example(node), torch.Tensor):
            return self._constant(self._subgraphs.get(value, value) if isinstance(value, GraphModule) else value)
        if node not in self._names:
            outer, self._reads = self._reads, []
            line = self._line([node], self._provide(node))
            (name,), self._reads = line.results, outer
            self._aliased[name] = line.reads
            if self._place(node, name, line):
                self._views[name] = line
            else:
                self._steps.append(Call(line))
                self._layouts.expect(name, self._layouts.traced(example(node)))
        return self._use(node)

    def _place(self, node: Node, name: str, line: Line) -> bool:
        """Notes where a node lies in another's memory. True if so much is known of it that a launcher may skip it."""
        layouts = self._layouts
        if node in self._imported.stored:
            source, fake = line.reads[0], example(node)
            if source in layouts.known and not fake.is_complex() and self._has_no_gaps(node):
                is_same = line.text == f"{name} = {source}"
                if (layout := layouts.known[source] if is_same else layouts.traced(fake)) is not None:
                    layouts.place(name, source, layout)
        elif is_view(node) and node.target is not aten.as_strided.default:
            viewing: Any = first(node) if node.target is operator.getitem else node
            if (viewed := self._names[first(viewing)]) not in layouts.known:
                return False
            if isinstance(example(node), list | tuple):
                return True
            layouts.place_view(name, node, viewed, _BINDINGS.get(viewing.target, viewing.target))
        return name in layouts.places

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
        if node.op == "get_attr":
            return self._constant(example(node))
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
        name = self._use(value)
        if example(node).is_complex():
            name = f"torch.view_as_complex({name}).detach()"
        if not self._restrided(node):
            return name
        if self._has_no_gaps(node):
            return f"{name}.as_strided({name}.shape, {self._traced_strides(node)}).detach()"
        return f"{self._constant(_with_gaps, 'with_gaps')}({name}, {self._traced_strides(node)})"

    def _restrided(self, node: Node) -> list[int]:
        """The typical size of each dim in which a stored node's stride differs from eager's."""
        value, fake, typical = self._imported.stored[node], example(node), self._sizes.typical
        if (order := self._orders[value]) is None or self._traced_strides(node) is None:
            return []
        shape, order = value.shape[: fake.dim()], order[:-1] if fake.is_complex() else order
        strides = zip(index.dense_strides(shape, order), map(self._sizes.extent, fake.stride()), shape)
        return [typical(extent) for ours, eager, extent in strides if typical(ours) != typical(eager)]

    def _has_no_gaps(self, node: Node) -> bool:
        """Whether eager's strides put each element of a stored node where its kernel does."""
        return max(self._restrided(node), default=1) == 1 or not self._sizes.typical(self._imported.stored[node].numel)


def _is_foreign(node: Node) -> bool:
    """Whether the node is a call of a custom op or a collective, or picks one of the results of such a call."""
    call = first(node) if node.target is operator.getitem else node
    op = traced_op(call)
    return isinstance(op, OpOverload) and op.namespace != "aten" and not only_reads(call)


def _changes_layout(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.inplace_view in node.target.tags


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
