"""Reads an ATen graph into the IR, leaving to ATen what has no form there.

Each node becomes one of three things. A *call* runs in ATen, in its turn, and what it returns is an `Input` of the IR.
A *view*, or arithmetic on the host, is *replayed* in ATen only if a call or the caller needs it. Any other
node is *computed*, and exists only in the IR unless one of those needs it in memory.

A matmul is a call too, but its form in the IR is kept beside it. The segmenter later says whether a region runs it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fusion.frontend.complex_math import PART_TYPES
from fusion.frontend.dynamo.attention.examples import why_not_generated
from fusion.frontend.dynamo.attention.importing import AttentionImporter
from fusion.frontend.dynamo.importing.bodies import as_returned, body_of, instantiate, stack_before
from fusion.frontend.dynamo.importing.checks import Checks, after_checks, follows_cpu_eager
from fusion.frontend.dynamo.importing.matmuls import MatmulForm, import_matmul
from fusion.frontend.dynamo.importing.operands import ComputedOperands
from fusion.frontend.dynamo.importing.scaled_mm import is_scaled_or_grouped
from fusion.frontend.dynamo.importing.sizes import Sizes
from fusion.frontend.dynamo.importing.slice_writes import scatter_window, window_of_input
from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.nodes import (
    SYMBOLIC,
    WHY_IN_ATEN,
    base,
    example,
    fence,
    first,
    has_complex,
    is_attention,
    is_complex,
    is_plain_matmul,
    is_view,
    main_device,
    mutates,
    operand,
    readers,
    same_view,
    traced_op,
    write_over,
)
from fusion.frontend.dynamo.ops import TABLE, Result, Unsupported
from fusion.frontend.dynamo.ops.complex_ops import COMPLEX, ComplexTensor
from fusion.frontend.dynamo.ops.seeding import POP_SEED, PUSH_SEED
from fusion.frontend.dynamo.ops.table import aten, filled
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.passes.draws import is_key
from fusion.frontend.dynamo.passes.memory_orders import in_chosen_order
from fusion.frontend.dynamo.passes.pinning import with_pins
from fusion.frontend.dynamo.subgraphs import has_host_effects, subgraphs_of
from fusion.frontend.dynamo.tracing.unused import KEEP
from fusion.frontend.inlining import Body
from fusion.ir import DataType, Tensor, primitives
from fusion.ir.binding import is_host_scalar
from fusion.ir.dtypes import FLOAT4S
from fusion.ir.graph import topological
from fusion.ir.layout import order_of_strides
from fusion.ir.scalar import as_index
from fusion.ir.tensor import Input, Scatter

_LIBRARIES = {
    "this form of matmul runs in ATen": ("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "_scaled_grouped"),
    "attention runs in ATen": ("_scaled_dot_product", "_flash_attention", "_efficient_attention", "_cudnn_attention"),
    "convolutions run in ATen": ("convolution", "_convolution"),
    "sorting runs in ATen": ("sort", "kthvalue", "median", "unique", "_unique"),
}
"""For each reason, the prefixes of the names of ops whose libraries no generated kernel would beat."""
_UPDATES_IN_ATEN = "ATen changes a small part of a large tensor in place, where a kernel would copy all of it"


class Imported:
    """One ATen graph in the IR. A *slot* is the time between two calls: slot `n` comes just before call `n`."""

    def __init__(
        self, graph: Graph, options: Options, on_error: Callable[[Node, Exception], None], *, is_backward: bool
    ) -> None:
        self.graph, self.options, self.sizes, self._on_error = graph, options, Sizes(), on_error
        self.device = main_device(graph)
        self.calls: dict[Node, str | None] = {}
        """The calls in order, each with the reason why ATen runs it, or None if it is no work of ATen's."""
        self.matmuls: dict[Input, MatmulForm] = {}
        """The result of each call that a region may take over, with the IR that would compute it."""
        self.expanded: dict[Node, str] = {}
        """The matmuls whose quantised weight is dequantised into memory first, each with the reason."""
        self.barriers = [0]
        """The slots that nothing may move ahead of."""
        self.replayed: set[Node] = set()
        """The views and the host arithmetic, which run in ATen only if they are needed there."""
        self.stored: dict[Node, Tensor] = {}
        """The computed nodes that are needed in memory."""
        self.needed: set[Node] = set()
        """All the nodes whose memory a call or the caller sees."""
        self.writes: dict[Tensor, Input] = {}
        """The new values of inputs, each with its input."""
        self.checks: list[Tensor] = []
        """The values that only check data. They must be computed, though nothing reads them."""
        self.inputs: dict[Input, Node] = {}
        """The node that each input of the IR stands for."""
        self.slots: dict[Tensor, int] = {}
        """Each value, operands first, with the slot that the program made it in."""
        self._values: dict[Node, Any] = {}
        self._computed: set[Node] = set()
        self._ready: dict[Node, int] = {}
        self._unflushed: list[Node] = []
        self._has_written_input = False
        self._last_user = {base(each): node for node in graph.nodes for each in node.all_input_nodes}
        self._mutated = {base(each) for node in graph.nodes if mutates(node) for each in node.all_input_nodes[:1]}
        writes_inputs = any(node.op == "placeholder" for node in self._mutated)
        self._checker = Checks(self.device, options.backend, writes_inputs=writes_inputs, is_backward=is_backward)
        self._attention = AttentionImporter(options, self.sizes, self._argument)
        self._operands = ComputedOperands(self, self._values, self._input, self._is_written)
        self._read()
        for inline, check in self._checker.missed([*self.stored.values(), *self.writes, *self._operands.values]):
            self._add_check(check, self.slots.get(inline, len(self.calls)))
        self._need(self._operands.attach_prologues([*self.stored.values(), *self.writes, *self.checks]))

    def _read(self) -> None:
        given = self.graph.find_nodes(op="placeholder")
        for only_symbols in (True, False):
            for node in given:
                self.sizes.learn(node, only_symbols=only_symbols)
        for node in self.graph.nodes:
            if node.op == "output":
                self._need(node.all_input_nodes)
            elif node.op != "call_function":
                self._ready[node] = 0
            elif node.target is operator.getitem:
                self._pick(node)
            elif self._is_arithmetic(node):
                self.replayed.add(node)
            elif node.target is not KEEP:
                try:
                    self._import(node)
                except Unsupported as refusal:
                    self._call(node, str(refusal))
                except Exception as error:
                    self._on_error(node, error)
                    self._call(node, f"importing it failed: {error!r}")

    def _is_arithmetic(self, node: Node) -> bool:
        """Whether the node computes a number on the host from sizes and other numbers."""
        value = example(node)
        if not isinstance(value, (*SYMBOLIC, int, float)) or node.is_impure():
            return False
        if isinstance(node.target, OpOverload):
            is_size = node.target.__name__.startswith("sym_") and isinstance(value, torch.SymInt | int)
            return is_size and self.sizes.text(example(node)) is not None
        return not any(isinstance(example(each), torch.Tensor) for each in node.all_input_nodes)

    def _pick(self, node: Node) -> None:
        """Imports a `getitem`, which takes one of an op's several results."""
        source, position = first(node), node.args[1]
        if source in self._ready:
            self._in_memory(node)
        elif source in self.replayed:
            self._values[node] = self._values[source][position]
            self.replayed.add(node)
        elif isinstance(picked := self._values[source][position], Tensor):
            self._compute(node, picked)
        else:
            self._values[node] = picked

    def _import(self, node: Node) -> None:
        if node.target is fence:
            self._fence(node)
            return
        if node.target is write_over:
            self._write_over(*node.args)
            return
        if "functional" in node.meta:
            self._write_part(node)
            return
        if node.target is aten.copy_.default and first(node).op == "placeholder":
            self._write(node)
            return
        if subgraphs_of(node) or node.target in (PUSH_SEED, POP_SEED) or "is_allocation" in node.meta:
            self._call(node, None)
            return
        if (body := body_of(node, self.options)) is not None:
            self._inline(node, body)
            return
        if is_attention(node):
            self._values[node] = self._attention.results(node)
            return
        if is_plain_matmul(node) or is_scaled_or_grouped(node) or node.target is aten._int_mm.default:
            self._import_matmul(node)
            return
        table, read = (COMPLEX, self._complex_argument) if has_complex(node) else (TABLE, self._argument)
        if table is TABLE and (window := window_of_input(node)) is not None:
            self._compute(node, scatter_window(node, window, self._argument))
            return
        row = table.get(node.target.overloadpacket) if isinstance(node.target, OpOverload) else None
        if row is None or mutates(node):
            raise Unsupported(node.meta.get(WHY_IN_ATEN) or _why_not(node))
        if node.target is aten.view.dtype and table is COMPLEX:
            raise Unsupported("it reads bits as another type")
        arguments = [map_aggregate(each, read) for each in node.args]
        options = {name: map_aggregate(each, read) for name, each in node.kwargs.items()}
        value = example(node)
        if (
            isinstance(value, torch.Tensor)
            and value.is_conj()
            and not (is_view(node) or node.target is aten._conj.default)
        ):
            raise Unsupported("its result is a lazy conjugate")
        on_host = self._is_host_arithmetic(node)
        results = list(map(self._result, value)) if isinstance(value, list | tuple) else self._result(value, on_host)
        made = with_pins(node, row(results, *arguments, **options), self.slots)
        if not is_view(node):
            made, checks = self._checker.separate(node.target, made, self.slots)
            for check in checks:
                self._add_check(check, len(self.calls))
        if is_view(node) or on_host:
            self.replayed.add(node)
        if isinstance(made, list) or node in self.replayed:
            self._values[node] = made
        else:
            self._compute(node, in_chosen_order(node, made))

    def _inline(self, node: Node, body: Body) -> None:
        """Imports one of fusion's own custom ops as its body."""
        given = [self._inlined_argument(node, each) for each in body.arguments]
        results, written = instantiate(body.graph, given)
        made = as_returned(node, results, {body.arguments[target]: x for target, x in written.items()}, self._tensor)
        made = with_pins(node, made, self.slots)
        tensors = [x for x in made if x is not None] if isinstance(made, list) else [made]
        for check in self._checker.of_body(tensors, self.slots):
            self._add_check(check, len(self.calls))
        if isinstance(made, list):
            self._values[node] = made
        else:
            self._compute(node, made)

    def _inlined_argument(self, user: Node, argument: Any) -> Any:
        """An argument of a body, of any type. A list is stacked by a call, which copies only what it must."""
        if isinstance(argument, list):
            argument = stack_before(user, argument)
            self._call(argument, None)
        if isinstance(argument, Node) and isinstance(value := example(argument), torch.Tensor):
            shape, dtype = tuple(map(self.sizes.extent, value.shape)), DataType.from_torch(value.dtype)
            return self._tensor(argument, Result(shape, dtype))
        return self._argument(argument)

    def _is_host_arithmetic(self, node: Node) -> bool:
        """Whether it makes a 0-d CPU tensor beside a GPU's, and would make the same one at any later time."""
        if self.device.type == "cpu" or not is_host_scalar(example(node)) or node.is_impure():
            return False
        operands = (each for each in node.all_input_nodes if isinstance(example(each), torch.Tensor))
        return all(is_host_scalar(example(each)) and base(each) not in self._mutated for each in operands)

    def _write(self, node: Node) -> None:
        """Imports the `copy_` with which tracing writes the new value of an input."""
        if "is_in_place" in operand(node, 1).meta:  # ATen copies nothing, unless a custom op needed another layout.
            self._call(node, None)
            return
        target, result = self._tensor(first(node)), self._result(example(first(node)))
        assert isinstance(target, Input)
        if example(first(node)).is_conj():
            raise Unsupported("it writes to a lazy conjugate")
        if has_complex(node):
            update = COMPLEX[aten.copy](result, target, self._complex_argument(node.args[1]))
        else:
            update = filled(result.shape, self._argument(node.args[1]), result.dtype)
        self._await_checks(node)
        if self._checker.precede_writes and isinstance(update, Scatter) and update.op is not None:
            # A call that fails is replayed, and must not have added in place before it failed.
            if len(operand(node, 1).users) == 1:
                self.slots[update] = len(self.calls)
            else:
                update = primitives.copy(update)
        value = self._values[node] = primitives.copy(update)
        self._place(value)
        self.writes[value] = target
        self.replayed.add(node)
        self._has_written_input = True

    def _write_part(self, node: Node) -> None:
        """Imports a write in place to a view of memory, which `passes/in_place.py` has put between fences."""
        op, view = node.meta["functional"], first(node)
        if op.overloadpacket not in TABLE or example(view).is_complex():
            raise Unsupported(_UPDATES_IN_ATEN)
        target, others = self._input(view), map_aggregate(node.args[1:], self._argument)
        update = TABLE[op.overloadpacket](self._result(example(view)), target, *others, **node.kwargs)
        if op is not aten.copy.default and not (isinstance(update, Scatter) and update.source is target):
            raise Unsupported(_UPDATES_IN_ATEN)
        self.slots[target] = len(self.calls)
        update, checks = self._checker.separate(op, update, self.slots)
        for check in checks:
            self._add_check(check, len(self.calls))
        self._await_checks(node)
        self._place(value := primitives.copy(update))
        self.writes[value] = target

    def _write_over(self, op: Any, *given: Any) -> None:
        """Imports a call of `write_over`. The op's results have the types of the operands, so its row is told none."""
        arguments = list(map(self._argument, given))
        for target, result in zip(arguments, TABLE[op.overloadpacket](None, *arguments), strict=False):
            self._place(value := primitives.copy(result))
            self.writes[value] = target

    def _fence(self, node: Node) -> None:
        """Ends the slot, and stores each value that is still to be used and would be computed from the memory."""
        reached, pending = set(), [base(first(node))]
        while pending:
            users = [x for x in pending.pop().users if x in self._values and x not in self._ready and x not in reached]
            reached.update(users)
            pending += users
        self._need([x for x in sorted(reached & self._computed) if self._last_user.get(x, node) > node])
        self._call(node, None)

    def _import_matmul(self, node: Node) -> None:
        out = self._result(example(node))
        form = import_matmul(node, out, self._matmul_operand, self.sizes.typical, self.options, self.device)
        form, needs = self._operands.offer(node, form)
        self._call(node, None, needs)  # If it stays a call, the segmenter gives the reason.
        result = self._tensor(node)
        assert isinstance(result, Input)
        self.matmuls[result] = form

    def _is_written(self, node: Node) -> bool:
        """Whether the graph writes into the node's memory."""
        return base(node) in self._mutated or any(each.target is fence for each in readers(base(node)))

    def _matmul_operand(self, node: Node) -> Input:
        """The operand as ATen would be given it. If the previous matmul has it too, the two share one input."""
        previous = next(reversed(self.matmuls.values())).operands if self.matmuls else ()
        shared = next((x for x in previous if same_view(self.inputs[x], node)), None)
        return self._input(node) if shared is None else shared

    def _compute(self, node: Node, value: Tensor) -> None:
        """Gives a computed node its value. No two nodes share a value, as each may need memory of its own."""
        value = self._values[node] = primitives.copy(value) if value in self.slots else value
        if (
            isinstance(value, Scatter)
            and isinstance(value.source, Input)
            and self.inputs[value.source] in self._mutated
        ):
            self._await_checks(node)  # It may be done in place.
        self._place(value)
        self._computed.add(node)
        self._operands.holders[value] = node
        self._unflushed.append(node)

    def _place(self, value: Tensor, slot: int | None = None) -> None:
        """Puts a value, and each of its operands that has no slot yet, in `slot` or else the current one."""
        slot = len(self.calls) if slot is None else slot
        for each in list(topological([value], self.slots)):
            self.slots.setdefault(each, 0 if isinstance(each, Input) else slot)

    def _add_check(self, check: Tensor, slot: int) -> None:
        self._place(check, slot)
        self.checks.append(check)

    def _await_checks(self, write: Node) -> None:
        """Starts a new slot, if this one has a check that must pass before an input is written."""
        if self._checker.precede_writes and self.checks and self.slots[self.checks[-1]] == len(self.calls):
            with self.graph.inserting_before(write):
                self._call(self.graph.call_function(after_checks), None)

    def _call(self, node: Node, reason: str | None, needs: list[Node] | None = None) -> None:
        """Leaves a node to ATen, which ends the current slot. It reads its arguments from memory, or else `needs`."""
        self._need(node.all_input_nodes if needs is None else needs)
        touches_tensors = any(
            isinstance(example(each), torch.Tensor | list | tuple) for each in (node, *node.all_input_nodes)
        )
        self.calls[node] = reason if touches_tensors and not (is_view(node) or is_key(node)) else None
        if mutates(node) or self._has_written_input:
            # What is still to be used must be computed now, while its operands hold their old values.
            self._need([each for each in self._unflushed if self._last_user.get(each, node) > node])
            self._unflushed.clear()
            self.barriers.append(len(self.calls))
        self._in_memory(node)

    def _in_memory(self, node: Node) -> None:
        self._ready[node] = len(self.calls)
        if self.sizes.learn(node) or isinstance(example(node), SYMBOLIC) or node.is_impure(impure_random=False):
            self.barriers.append(len(self.calls))

    def _need(self, nodes: list[Node]) -> None:
        """Notes that these nodes, or the nodes that they view, must be in memory."""
        for node in nodes:
            while node in self.replayed and is_view(node):
                node = first(node)
            self.needed.add(node)
            if node in self._computed:
                self.stored[node] = self._values[node]

    def _complex_argument(self, argument: Any) -> Any:
        """An argument for a row of `COMPLEX`. The input for a lazy conjugate holds its memory, not its values."""
        if not isinstance(argument, Node):
            return argument
        if not is_complex(value := example(argument)):
            return self._argument(argument)
        z = ComplexTensor(self._tensor(argument))
        return z.conjugate() if value.is_conj() and argument in self._ready else z

    def _argument(self, argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        value = example(argument)
        if isinstance(value, SYMBOLIC):
            return self.sizes.number(argument)
        if isinstance(value, int | float):
            return value
        if not isinstance(value, torch.Tensor):
            raise Unsupported(f"it takes a {type(value).__name__}")
        if value.is_complex():
            raise Unsupported("it takes a complex tensor")
        return self._tensor(argument)

    def _tensor(self, node: Node, result: Result | None = None) -> Tensor:
        if node not in self._values:
            made = self._values[node] = self._input(node, result)
            self.slots[made] = self._ready[node]
        found: Tensor = self._values[node]
        return found

    def _input(self, node: Node, result: Result | None = None) -> Input:
        result = result or self._result(example(node), not is_complex(example(node)))
        if result.dtype in PART_TYPES:
            result = Result((*result.shape, as_index(2)), PART_TYPES[result.dtype])
        made = Input((), result.shape, result.dtype, self.order(node))
        self.inputs[made] = node
        return made

    def _result(self, value: Any, may_be_on_host: bool = False) -> Result:
        """The shape and the type of a traced value in the IR. Raises `Unsupported` if kernels cannot hold it."""
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            raise Unsupported("kernels handle only strided tensors")
        if value.device != self.device and not (may_be_on_host and is_host_scalar(value)):
            raise Unsupported(f"it has a tensor on {value.device}, and this graph's kernels run on {self.device}")
        try:
            dtype = DataType.from_torch(value.dtype)
        except KeyError:
            dtype = None
        if dtype is None or dtype in FLOAT4S:
            raise Unsupported(f"kernels do not compute with {value.dtype}")
        return Result(
            tuple(map(self.sizes.extent, value.shape)), dtype, follows_cpu_eager(self.device, self.options.backend)
        )

    def order(self, node: Node) -> tuple[int, ...]:
        """The dims of a node's tensor as eager would lay them out, outermost first. Complex pairs add a last dim."""
        value = example(node)
        order = order_of_strides(*([*map(self.sizes.hint, each)] for each in (value.shape, value.stride())))
        return (*order, len(order)) if value.is_complex() else order


def _why_not(node: Node) -> str:
    """The reason that `explain` gives for an op that has no form in the IR."""
    if not isinstance(op := traced_op(node), OpOverload):
        subgraphs = [x for x in map(example, node.all_input_nodes) if isinstance(x, GraphModule)]
        if any(map(has_host_effects, subgraphs)):
            return "its body has a module of fusion.nn, and so runs op by op"
        return "its body runs op by op" if subgraphs else "it is no operator of ATen's"
    if any(word in op.__name__ for word in ("attention", "attn")) and (refusal := why_not_generated(node)):
        return refusal
    if op.namespace not in ("aten", "prims"):
        return "it is a custom op"
    if known := [reason for reason, stems in _LIBRARIES.items() if op.__name__.startswith(stems)]:
        return known[0]
    if op is not node.target and torch.Tag.nondeterministic_seeded in op.tags:
        return "a checkpoint repeats its draws from the state of torch's generator"
    if mutates(node):
        return "it writes in place"
    return "no kernel is generated for this op" + " on complex numbers" * has_complex(node)
