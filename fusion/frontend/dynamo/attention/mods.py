"""Imports a *mod*, which is an ATen graph on one score and its positions, as IR on all the scores at once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.internals import OpOverload, outside_tracing, tree_leaves
from fusion.frontend.dynamo.nodes import example, op_name
from fusion.frontend.dynamo.ops import TABLE, Result, Unsupported
from fusion.frontend.dynamo.ops.checks import CpuAssert
from fusion.frontend.dynamo.ops.indexing import flat_positions
from fusion.frontend.dynamo.ops.table import aten, filled, prims, reshaped
from fusion.ir import DataType, Scalar, Tensor, primitives
from fusion.ir.graph import rebuild, topological
from fusion.ir.tensor import Shape

_IDENTITIES = {aten.alias, aten.detach, aten.view, aten._unsafe_view, aten.expand, aten.squeeze, aten.sum}
"""The ops that change nothing if they take one element and give one."""
_ELEMENTWISE = {
    *(aten._to_copy, aten.clone, aten.lift_fresh_copy, aten.masked_fill, aten.where, aten.floor_divide),
    *(aten.new_ones, aten.new_zeros, aten.new_full, aten.ones_like, aten.zeros_like, aten.full_like),
    *(aten.__lshift__, aten.__rshift__, aten.copy, aten.fill, aten.rsub, prims.convert_element_type),
}
"""The elementwise ops that torch does not tag as pointwise."""


@dataclass(frozen=True)
class PerScore:
    """A 0-d value of a mod that differs from score to score. Its tensor has the shape of the scores."""

    tensor: Tensor


@dataclass(frozen=True)
class _Row:
    """A captured tensor that has been indexed in only its first dims, as `bias[h]` has in `bias[h][q]`."""

    source: Tensor
    indices: tuple[Tensor, ...]


@dataclass(frozen=True)
class Scattered:
    """The gradient of a captured tensor. In each part, every score adds a term at its indices."""

    parts: tuple[tuple[tuple[Tensor, ...], Tensor], ...]


def is_elementwise(op: object) -> bool:
    is_row = isinstance(op, OpOverload) and op.overloadpacket in TABLE
    return is_row and (torch.Tag.pointwise in op.tags or op.overloadpacket in _ELEMENTWISE)  # type: ignore[attr-defined]


class ModImporter:
    """Imports mods for scores of one shape. `extent` gives the IR of a size that may be symbolic."""

    def __init__(self, shape: Shape, extent: Callable[[Any], Scalar]) -> None:
        self._shape, self._extent = shape, extent

    def __call__(self, mod: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """The mod's results. A captured tensor is given as it is, and so is a result that all scores share."""
        values = dict(zip(mod.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in mod.graph.nodes:
            if node.op == "get_attr":
                values[node] = _constant(example(node))
            elif node.op == "call_function":
                values[node] = self._value(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
        results = fx.map_arg(mod.graph.output_node().args[0], values.__getitem__)
        return list(results) if isinstance(results, list | tuple) else [results]

    def spread(self, value: Any, dtype: DataType | None = None) -> Tensor:
        """A 0-d value of a mod, as a tensor with the shape of the scores."""
        x = value.tensor if isinstance(value, PerScore) else value
        if not isinstance(x, Tensor) or (x is value and x.rank):
            raise Unsupported("a mod computes more than one element for each score")
        return filled(self._shape, x, dtype or x.dtype)

    def gradient(self, value: Any) -> Tensor:
        """Like `spread`, for a result of a joint graph, in which None stands for zero."""
        return filled(self._shape, 0, DataType.Float) if value is None else self.spread(value, DataType.Float)

    def _value(self, node: fx.Node, arguments: Any, options: Any) -> Any:
        traced, op = example(node), getattr(node.target, "overloadpacket", None)
        if isinstance(traced, torch.SymInt | int):
            return self._extent(traced)
        if node.target is operator.getitem:
            return arguments[0][arguments[1]]
        if op_name(node).startswith("flex_lib.zeros_and_scatter"):
            return self._scattered(*arguments[1:])
        if op not in TABLE:
            raise Unsupported(f"a mod uses {op_name(node)}, for which no kernel is generated")
        operands = tree_leaves((arguments, options))
        if not any(isinstance(x, PerScore | _Row | Scattered) for x in operands):
            out = [*map(self._result, traced)] if isinstance(traced, list | tuple) else self._result(traced)
            return _row(op, out, arguments, options)
        if op in (aten.index, aten.select):
            return self._indexed(op, *arguments)
        if any(isinstance(x, Scattered) for x in operands):
            return _combined(node, arguments, options)
        if traced.dim() == 0 and op in _IDENTITIES and isinstance(arguments[0], PerScore):
            return PerScore(self.spread(arguments[0], _unrounded(self._result(traced).dtype)))
        if traced.dim() or not is_elementwise(node.target):
            raise Unsupported(f"a mod applies {op_name(node)} to more than one element for each score")
        spread = [self.spread(x) if isinstance(x, PerScore | _Row | Tensor) else x for x in arguments]
        return PerScore(_row(op, Result(self._shape, _unrounded(self._result(traced).dtype)), spread, options))

    def _result(self, traced: torch.Tensor) -> Result:
        if traced.is_complex():
            raise Unsupported("kernels have no complex numbers")
        return Result(tuple(map(self._extent, traced.shape)), DataType.from_torch(traced.dtype))

    def _indexed(self, op: Any, x: Any, *where: Any) -> Any:
        """Indexes the first dims of a captured tensor. Once no dim is left, each score gathers its element."""
        row = x if isinstance(x, _Row) else _Row(x, ())
        given = where[0] if op is aten.index else [filled((), where[1], DataType.Int) if where[0] == 0 else None]
        if not isinstance(row.source, Tensor) or any(each is None for each in given):
            raise Unsupported("a mod indexes a dim before the dims ahead of it")
        source, indices = row.source, (*row.indices, *map(self.spread, given))
        if len(indices) < source.rank:
            return _Row(source, indices)
        flat = primitives.broadcast(reshaped(source, [source.numel]), (*self._shape[:3], source.numel), [3])
        return PerScore(primitives.gather(flat, flat_positions(source.shape, dict(enumerate(indices))), 3))

    def _scattered(self, indices: Sequence[Any], terms: Any) -> Scattered:
        outer = tuple(map(self.spread, indices))
        inner = terms.parts if isinstance(terms, Scattered) else [((), self.gradient(terms))]
        return Scattered(tuple(((*outer, *rest), each) for rest, each in inner))


def _unrounded(dtype: DataType) -> DataType:
    """Torch traces a score and its gradient in the query's type, and casts back to that. Both are really FP32."""
    return DataType.Float if dtype in (DataType.BFloat16, DataType.Half) else dtype


def _combined(node: fx.Node, arguments: Sequence[Any], options: Any) -> Scattered:
    """The sum of two gradients of a tensor that a mod reads twice, or one gradient in another type."""
    keeps_terms = node.target is aten._to_copy.default or (node.target is aten.add.Tensor and not options)
    if keeps_terms and all(isinstance(x, Scattered) for x in arguments):
        return Scattered(tuple(part for x in arguments for part in x.parts))
    raise Unsupported(f"a mod indexes the result of an op on a tensor that needs a gradient ({op_name(node)})")


def _constant(x: torch.Tensor) -> Tensor:
    if x.dim():
        raise Unsupported("a mod makes a tensor from a list")
    with outside_tracing():
        return filled((), x.item(), DataType.from_torch(x.dtype))


def _row(op: Any, out: Any, arguments: Sequence[Any], options: Any) -> Any:
    """Applies a row of the op table, without the checks that eager makes only on a CPU."""
    made = TABLE[op](out, *arguments, **options)
    known = {x for x in tree_leaves(list(arguments)) if isinstance(x, Tensor)}
    if isinstance(made, Tensor) and any(isinstance(x, CpuAssert) for x in topological([made], known)):
        return rebuild([made], lambda _, x: x.tensors[1] if isinstance(x, CpuAssert) else x, known)[made]
    return made
