"""Lets a matmul's region compute an operand that would otherwise be stored for it.

A weight may be dequantised from its codes or picked among experts, and the rows of a matmul that streams may come from
a prologue, such as a norm. Such a matmul cannot stay a call, as nothing stores that operand. If it gets no kernel, its
region calls the library.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch.fx import Node

from fusion.frontend.dynamo.importing.matmuls import MatmulForm, dispatcher_for, matrices
from fusion.frontend.dynamo.importing.sizes import Sizes
from fusion.frontend.dynamo.nodes import base, example, same_view
from fusion.frontend.dynamo.options import Options
from fusion.ir import Graph, Output, Tensor
from fusion.ir.graph import rebuild, topological
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.movement import view_base
from fusion.ir.passes.simplify import simplify
from fusion.ir.scalar import as_index
from fusion.ir.tensor import Gather, Input, Matmul
from fusion.scheduler.gemm.operands import behind_weight, is_dequantized, origin
from fusion.scheduler.partition.gemv_form import is_few, swapped
from fusion.scheduler.partition.prologues import Prologue, find_prologues


class Importing(Protocol):
    """The part of `Imported` that is needed here."""

    options: Options
    device: torch.device
    sizes: Sizes
    inputs: dict[Input, Node]
    stored: dict[Node, Tensor]
    matmuls: dict[Input, MatmulForm]
    expanded: dict[Node, str]


class ComputedOperands:
    """The operands that the matmuls of one graph compute themselves.

    `values` has the IR of each node, `make_input` gives a new input for a node in memory, and `is_written` tells
    whether the graph writes into a node's memory.
    """

    def __init__(
        self,
        imported: Importing,
        values: Mapping[Node, Any],
        make_input: Callable[[Node], Input],
        is_written: Callable[[Node], bool],
    ) -> None:
        self._imported, self._values, self._make_input, self._is_written = imported, values, make_input, is_written
        self.holders: dict[Tensor, Node] = {}
        """The computed node of each value that has one. Only such a value can be stored for a matmul."""
        self.values: list[Tensor] = []
        """The operands that have been left out of what their matmuls need in memory."""
        self._rows: dict[Node, tuple[Node, Tensor]] = {}
        """For each matmul that streams and may get a prologue, the operand with few rows, and its value with K last."""
        self._inputs: dict[Tensor, Input] = {}

    def offer(self, matmul: Node, form: MatmulForm) -> tuple[MatmulForm, list[Node]]:
        """The matmul with any weight that it computes, and the nodes that it is already sure to need in memory."""
        if (pair := matrices(matmul)) is None:
            return form, matmul.all_input_nodes
        left_out = []
        rows, weight = self._rows_and_weight(pair)
        if rows is not None and (picking := self._picking_weight(matmul, form, weight)) is not None:
            form, left_out = picking, [weight]
        elif self._is_quantized(matmul, pair[1]):
            form, left_out = self._computing(form, pair[1], ()), [pair[1]]
        if rows is not None and not same_view(*pair) and self._is_computed(rows) and self._streams(form):
            value = self._values[rows]
            self._rows[matmul] = rows, value if rows is pair[0] else swapped(value, -2, -1)
            left_out.append(rows)
        self.values += (self._values[x] for x in left_out)
        needs = (*map(self._imported.inputs.__getitem__, form.operands), *matmul.all_input_nodes)
        return form, [x for x in needs if not any(same_view(x, each) for each in left_out)]

    def attach_prologues(self, stored: Collection[Tensor]) -> list[Node]:
        """Gives each matmul its prologue, once all uses of values are known. Returns the nodes to store as well."""
        imported, operands = self._imported, [a for _, a in self._rows.values()]
        graph = Graph((), tuple(map(Output, [*stored, *operands])))
        prologues, needs = find_prologues(graph, operands, stored, imported.matmuls), []
        for result, form in imported.matmuls.items():
            if imported.inputs[result] not in self._rows:
                continue
            rows, a = self._rows[imported.inputs[result]]
            if (reads := self._held_reads(prologues[a])) is not None:
                computing = self._computing(form, rows, reads)
                if not any(self._is_written(imported.inputs[x]) for x in computing.operands):
                    form = imported.matmuls[result] = computing
            needs += (imported.inputs[x] for x in form.operands)
        return needs

    def _rows_and_weight(self, pair: tuple[Node, Node]) -> tuple[Node | None, Node]:
        """The operand that has few enough rows or columns for the matmul to stream, if any, and the other one."""
        (a, b), imported = pair, self._imported
        if not dispatcher_for(imported.options, imported.device).may_stream:
            return None, b
        if is_few(imported.sizes.extent(example(a).shape[-2])):
            return a, b
        return (b, a) if is_few(imported.sizes.extent(example(b).shape[-1])) else (None, b)

    def _is_computed(self, node: Node) -> bool:
        return (
            node in self._values and isinstance(value := self._values.get(base(node)), Tensor) and value in self.holders
        )

    def _picking_weight(self, matmul: Node, form: MatmulForm, weight: Node) -> MatmulForm | None:
        """The matmul with the gathers and the dequantisation behind its weight, if it then streams."""
        if not self._is_computed(weight):
            return None
        value = self._values[weight]
        viewed = view_base(value)
        is_picked = isinstance(viewed, Gather) and isinstance(view_base(viewed.source), Input)
        if not (is_picked or is_dequantized(value, may_gather=True)):
            return None
        behind = behind_weight(value)
        indices = [held for x in behind if isinstance(x, Gather) for held in self._held_indices(x.tensors[1])]
        picking = self._computing(form, weight, indices)
        is_free = self._why_stored(matmul, behind) is None
        is_steady = not any(self._is_written(self._imported.inputs[x]) for x in picking.operands)
        return picking if is_free and is_steady and self._streams(picking) else None

    def _held_indices(self, indices: Tensor) -> list[Tensor]:
        """The values to store for a gather. There are none if its indices are a function of one input alone."""
        reached = () if isinstance(origin(indices), Input) else topological([indices], self.holders)
        return [x for x in reached if x in self.holders]

    def _is_quantized(self, matmul: Node, weight: Node) -> bool:
        """Whether the matmul's B is computed from codes, and its region can do so in place of an earlier one."""
        if weight not in self._values or not is_dequantized(value := self._values[weight]):
            return False
        if (reason := self._why_stored(matmul, behind_weight(value))) is not None:
            self._imported.expanded[matmul] = reason
        return reason is None

    def _why_stored(self, matmul: Node, behind: Iterable[Tensor]) -> str | None:
        """Why the matmul's region cannot compute a weight that has these values behind it."""
        imported, values = self._imported, set(behind)
        inputs = {x for x in values if isinstance(x, Input)}
        if not values.isdisjoint(imported.stored.values()) or not inputs.isdisjoint(imported.matmuls):
            return "a value behind it is stored or made by an earlier call"
        if any(map(self._is_written, (*matmul.all_input_nodes, *map(imported.inputs.__getitem__, inputs)))):
            return "an operand of its matmul is written in place"
        return None

    def _held_reads(self, prologue: Prologue) -> list[Tensor] | None:
        """Values of computed nodes that hold all that the prologue reads beside inputs, or None if there are none."""
        computed = [x for x in prologue.reads if not isinstance(x, Input)]
        views = (x for x in prologue.computed if view_base(x) in computed and view_base(x) not in self.holders)
        held = [x for x in (*computed, *views) if x in self.holders]
        reached = topological(prologue.computed[-1:] or computed, {*held, *computed})
        return None if any(x in computed and x not in held for x in reached) else held

    def _computing(self, form: MatmulForm, operand: Node, reads: Collection[Tensor]) -> MatmulForm:
        """The matmul with the IR of one operand, back to the graph's inputs and to `reads`, which will be stored."""

        def as_input(x: Tensor) -> Input:
            if x not in self._inputs:
                self._inputs[x] = self._make_input(self.holders[x])
            return self._inputs[x]

        value, inputs = self._values[operand], self._imported.inputs
        value = rebuild([value], lambda _, copy: copy, reads, as_input)[value]
        return form.computing({x: value for x in form.operands if same_view(inputs[x], operand)})

    def _streams(self, form: MatmulForm) -> bool:
        """Whether the dispatcher lets the matmul stream, if its operands lie as they did in tracing."""
        imported, hint = self._imported, self._imported.sizes.hint

        def as_traced(x: Input) -> Input:
            fake = example(imported.inputs[x])
            misalignment = hint(fake.storage_offset()) % (VECTOR_BYTES // x.dtype.itemsize)
            return replace(x, operands=tuple(as_index(hint(each)) for each in fake.stride()), misalignment=misalignment)

        traced = form.computing({x: as_traced(x) for x in form.operands})
        graph = simplify(Graph(traced.operands, (Output(traced.value),)))
        assigned = dispatcher_for(imported.options, imported.device).assign(graph)
        return any(isinstance(x, Matmul) and x.streams for x in assigned.nodes)
