"""Specialises a backward graph for the results that got no gradient, by propagating zeros through it.

AOTAutograd traces one backward graph, which takes a *tangent* for every differentiable result. In eager, a result that
the loss does not use starts no work at all. Here its tangent is a known zero, and so is whatever is linear in that. A
sum drops such a term, and an op that no rule covers is given real zeros.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true

from fusion.frontend.dynamo.internals import (
    GradAOTOutput,
    OpOverload,
    PythonPrinter,
    TangentAOTInput,
    tree_leaves,
    unset_fake_temporarily,
)
from fusion.frontend.dynamo.nodes import (
    FLEX_BACKWARD,
    base,
    example,
    is_view,
    memory_order,
    mutates,
    returned,
    returned_bases,
)
from fusion.frontend.dynamo.ops.table import aten, prims
from fusion.frontend.dynamo.passes.gathered_rows import GATHERED_GROUPED_MM
from fusion.frontend.dynamo.passes.updates import has_layout


def _ops(names: str) -> list[Any]:
    return [getattr(aten, name) for name in names.split()]


_PRODUCTS = frozenset([*_ops("mul mm bmm mv dot vdot _grouped_mm"), GATHERED_GROUPED_MM.overloadpacket])
"""The ops that give zero if either of their first two operands is zero."""
_LINEAR = """
    _conj_physical _to_copy _unsafe_index clone col2im cumsum div flip gather im2col index index_select mean neg repeat
    roll sum take tril triu
"""
_TERMS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys([*_ops(_LINEAR), prims.convert_element_type, *_ops("cat stack")], (0,)),
    **dict.fromkeys(_ops("add sub complex slice_scatter select_scatter diagonal_scatter as_strided_scatter"), (0, 1)),
    **dict.fromkeys(_ops("constant_pad_nd index_put _unsafe_index_put masked_fill"), (0, 2)),
    **dict.fromkeys(_ops("index_add index_copy scatter scatter_add"), (0, 3)),
    aten.copy: (1,),
    aten.where: (1, 2),
}
"""The ops that give zero if all the operands at these positions are zero."""
_ZEROS = frozenset(_ops("zeros zeros_like new_zeros"))
_FILLS = frozenset(_ops("full full_like new_full scalar_tensor"))


def tangents(graph: fx.Graph) -> tuple[int, ...]:
    """The positions of the backward graph's arguments that may be absent.

    A lone tangent is there whenever the backward pass runs. AOTAutograd can take a tensor subclass apart only if it is
    given one, so a graph that has such a tangent gets zeros for all that are absent.
    """
    given, symbols = enumerate(graph.find_nodes(op="placeholder")), symbol_arguments(graph)
    found = {position: node for position, node in given if "desc" in node.meta and node.meta["desc"].is_tangent()}
    is_plain = all(isinstance(x.meta["desc"], TangentAOTInput) and _can_make(x, symbols) for x in found.values())
    return tuple(found) if len(found) > 1 and is_plain else ()


def likely_absent(graph: fx.Graph) -> tuple[int, ...]:
    """The tangents that a training step is expected to lack: if some results are scalars, those of all the others."""
    given, candidates = graph.find_nodes(op="placeholder"), tangents(graph)
    others = tuple(position for position in candidates if example(given[position]).dim())
    return others if others != candidates else ()


def without_gradients(module: fx.GraphModule, absent: Collection[int], *, is_linear: bool) -> fx.GraphModule:
    """A copy of a backward graph without the arguments at `absent`. It returns None for what only those reach.

    `is_linear` says that each result is linear in the tangents, which that of an `autograd.Function` need not be.
    """
    with unset_fake_temporarily():
        module = copy.deepcopy(module)
    if absent:
        given = module.graph.find_nodes(op="placeholder")
        _Propagation(module.graph, [given[position] for position in absent], is_linear=is_linear).run()
    return module


def size_text(size: int | torch.SymInt) -> str:
    """A size as Python, in terms of torch's symbols."""
    return str(size) if isinstance(size, int) else str(PythonPrinter().doprint(size.node.expr))


def evaluate_size(text: str, **symbols: int) -> int:
    """The value of a size that `size_text` has written."""
    return int(eval(text, {"math": math, "torch": torch}, symbols))


def symbol_arguments(graph: fx.Graph) -> dict[str, fx.Node]:
    """The argument that gives each symbolic size."""
    sizes = (node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt))
    return {size_text(example(node)): node for node in sizes if example(node).node.expr.is_Symbol}


class _Propagation:
    """One traversal of a backward graph, which finds the zeros and rewrites the nodes that read them."""

    def __init__(self, graph: fx.Graph, absent: list[fx.Node], *, is_linear: bool) -> None:
        self.graph, self.zeros = graph, set(absent)
        given = graph.find_nodes(op="placeholder")
        present = {given[position] for position in tangents(graph)} - self.zeros
        self.gradients = _downstream(graph, present | self.zeros)
        """The nodes that depend on a tangent."""
        unreached = self.gradients - _downstream(graph, present) if is_linear else set()
        self.unreached = {position for position, x in enumerate(returned(graph)) if x in unreached}
        """The positions of the results that only absent tangents reach, even through ops that no rule covers."""
        self.symbols, self.held = symbol_arguments(graph), returned_bases(graph)

    def run(self) -> None:
        for node in list(self.graph.nodes):
            if node.op == "output":
                self._return_none(node)
            elif self.zeros.isdisjoint(node.all_input_nodes):
                continue
            elif self._gives_zero(node) and _can_make(node, self.symbols):
                self.zeros.add(node)
            elif not self._drop_term(node):
                self._give_zeros(node)
        for node in sorted(self.zeros, reverse=True):
            self.graph.erase_node(node)
        self.graph.eliminate_dead_code()

    def _gives_zero(self, node: fx.Node) -> bool:
        op = getattr(node.target, "overloadpacket", None)
        if is_view(node) or node.target is operator.getitem:
            return node.args[0] in self.zeros
        if op in _PRODUCTS:
            return any(each in self.zeros for each in node.args[:2])
        if op in _TERMS:
            terms = [node.args[position] for position in _TERMS[op] if position < len(node.args)]
            return "value" not in node.kwargs and all(map(self._is_zero, tree_leaves(terms)))
        # The gradient of an op is linear in the gradients of that op's results.
        return _is_gradient_op(node) and self.gradients.intersection(node.all_input_nodes) <= self.zeros

    def _is_zero(self, x: Any) -> bool:
        """Whether an operand is a zero gradient, or a constant zero, such as the tensor that a scatter starts from."""
        if not isinstance(x, fx.Node):
            return bool(x == 0)
        op = getattr(base(x).target, "overloadpacket", None)
        return x in self.zeros or op in _ZEROS or (op in _FILLS and self._is_zero(base(x).args[-1]))

    def _drop_term(self, node: fx.Node) -> bool:
        """Replaces a sum of a tensor and a zero by that tensor. Returns whether the node was such a sum."""
        terms = [each for each in node.args if each not in self.zeros]
        if node.target is not aten.add.Tensor or node.kwargs or len(terms) != 1 or not isinstance(terms[0], fx.Node):
            return False
        term, total = terms[0], example(node)
        if not isinstance(example(term), torch.Tensor) or not _can_make(node, self.symbols):
            return False
        # Two gradients must not come to share memory.
        is_shared = node in self.held and (base(term) in self.held or base(term).op != "call_function")
        is_alike = has_layout(example(term), total) and _starts_alike(example(term), total)
        if is_shared or not is_alike or "is_reordered" in term.meta:  # ATen would give that term other strides.
            term = self._insert(node, total, aten.copy.default, self._empty(node, total), term)
        if node in self.held:
            self.held.add(base(term))
        self.gradients.add(term)
        node.replace_all_uses_with(term)
        self.graph.erase_node(node)
        return True

    def _give_zeros(self, node: fx.Node) -> None:
        """Gives a node real zeros. One of fusion's own ops gets None instead for an optional gradient, `d_...`."""
        op = node.target
        if isinstance(op, OpOverload) and op.namespace == "fusion":
            for position, (argument, declared) in enumerate(zip(node.args, op._schema.arguments, strict=False)):
                is_optional_gradient = declared.name.startswith("d_") and isinstance(declared.type, torch.OptionalType)
                if is_optional_gradient and argument in self.zeros:
                    node.update_arg(position, None)
        for operand in [each for each in node.all_input_nodes if each in self.zeros]:
            empty = self._empty(node, example(operand))
            node.replace_input_with(operand, self._insert(node, example(empty), aten.zero.default, empty))

    def _return_none(self, output: fx.Node) -> None:
        """Returns None for a zero gradient. One that AOTAutograd wraps in a tensor subclass must be a tensor."""
        results = returned(self.graph)
        for position, role in enumerate(output.meta["desc"]):
            if isinstance(role, GradAOTOutput) and (position in self.unreached or results[position] in self.zeros):
                results[position] = None
        output.args = (tuple(results),)
        self._give_zeros(output)

    def _empty(self, before: fx.Node, like: torch.Tensor) -> fx.Node:
        shape, order = [self._size(before, size) for size in like.shape], list(memory_order(like))
        options = {"dtype": like.dtype, "device": like.device}
        with like.fake_mode:  # type: ignore[attr-defined]
            value = aten.empty_permuted.default(like.shape, order, **options)
        return self._insert(before, value, aten.empty_permuted.default, shape, order, **options)

    def _size(self, before: fx.Node, size: int | torch.SymInt) -> int | fx.Node:
        if not isinstance(size, torch.SymInt):
            return size
        symbols = {name: self.symbols[name] for name in sorted(map(str, size.node.expr.free_symbols))}
        return self._insert(before, size, evaluate_size, size_text(size), **symbols)

    def _insert(self, before: fx.Node, value: Any, op: Any, /, *arguments: Any, **options: Any) -> fx.Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, arguments, options)
        node.meta["val"] = value
        return node


def _downstream(graph: fx.Graph, sources: set[fx.Node]) -> set[fx.Node]:
    """The `sources` and all the nodes that depend on them."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _can_make(node: fx.Node, symbols: Collection[str]) -> bool:
    """Whether zeros could be made in the node's place: its tensors are strided, and `symbols` decide their sizes."""
    tensors = [x for x in tree_leaves(example(node)) if isinstance(x, torch.Tensor)]
    is_known = all(str(symbol) in symbols for x in tensors for symbol in free_symbols(x.shape))
    return is_known and all(x.layout is torch.strided for x in tensors)


def _starts_alike(x: torch.Tensor, y: torch.Tensor) -> bool:
    return statically_known_true(x.storage_offset() == y.storage_offset())


def _is_gradient_op(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return op is FLEX_BACKWARD
    return op.namespace in ("aten", "fusion") and "backward" in op.__name__ and not mutates(node)
