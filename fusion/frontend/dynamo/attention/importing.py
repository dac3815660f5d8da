"""Gives the importer the IR of each op that is attention."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_int, guard_or_false

from fusion.frontend.dynamo.attention.block_masks import BlockLists
from fusion.frontend.dynamo.attention.dispatch import refusal
from fusion.frontend.dynamo.attention.flex import Flex
from fusion.frontend.dynamo.attention.masks import is_in_memory, stored_if_costly
from fusion.frontend.dynamo.attention.ops import ATTENTION, record_backward, record_forward
from fusion.frontend.dynamo.importing.sizes import Sizes
from fusion.frontend.dynamo.nodes import FLEX, FLEX_BACKWARD, example, is_attention, is_flex
from fusion.frontend.dynamo.ops import Unsupported
from fusion.frontend.dynamo.options import Options
from fusion.ir import Tensor, primitives
from fusion.ir.layout import order_of_strides
from fusion.scheduler.attention.summaries import Summaries

_OPERANDS, _SUMMARY = 3, 4


class AttentionImporter:
    """Imports the attention of one graph, whose layers share what is made of their masks.

    `read` gives the IR of a node that is an argument.
    """

    def __init__(self, options: Options, sizes: Sizes, read: Callable[[fx.Node], Any]) -> None:
        self._options, self._sizes, self._read = options, sizes, read
        self._summaries = Summaries()
        self._biases: dict[Tensor, Tensor] = {}
        self._stored = functools.cache(lambda x: x if is_in_memory(x) else primitives.copy(x, boundary=True))
        self._block_lists: dict[BlockLists, BlockLists] = {}

    def results(self, node: fx.Node) -> list[Any]:
        if is_flex(node):
            try:
                return self._flex(node)
            except Unsupported as reason:
                raise Unsupported(f"it runs block by block, as {reason}") from None
        arguments: Any = list(fx.map_arg(node.args, self._read))
        arguments[_OPERANDS] = list(map(self._operand, node.args[_OPERANDS]))  # type: ignore[arg-type]
        if arguments[_SUMMARY] is not None:  # The operands are what the summary is made of, and are as costly.
            arguments[_OPERANDS] = [x if x.rank < 2 else self._stored(x) for x in arguments[_OPERANDS]]
            arguments[_SUMMARY] = self._stored(arguments[_SUMMARY])
        return (record_forward if node.target is ATTENTION else record_backward)(self._summaries, *arguments)

    def _operand(self, node: fx.Node) -> Tensor:
        is_shared = sum(map(is_attention, node.users)) > 1
        x: Tensor = self._read(node)
        return stored_if_costly(x, self._biases) if is_shared else x

    def _flex(self, node: fx.Node) -> list[Any]:
        query, key, value = map(example, node.args[:3])  # type: ignore[arg-type]
        if not query.dtype == key.dtype == value.dtype:
            raise Unsupported("its query, key and value differ in type")
        kind = {"is_training": node.target is FLEX_BACKWARD, "is_plain": False}
        shapes = query.shape, key.shape, value.shape
        if reason := refusal(self._options, query.device, query.dtype, *shapes, sdpa=None, **kind):
            raise Unsupported(reason)
        given: Any = node.args
        *leading, block_mask, scale, _, captured, masking = given
        leading, scale, captured, masking = fx.map_arg((leading, scale, captured, masking), self._flex_argument)
        block = [guard_int(example(x) if isinstance(x, fx.Node) else x) for x in block_mask[-3:-1]]
        if guard_or_false(example(block_mask[2]).size(-1) * block[0] < query.size(2)):
            raise Unsupported("its block mask has too few rows for its queries")
        lists = None, None, *fx.map_arg(block_mask[2:6], self._read), *block, example(block_mask[-1])
        flex = Flex(leading[:3], self._sizes.extent, self._block_lists)
        orders = list(map(self._order, example(node)[:3]))
        if node.target is FLEX:
            return flex.forward(flex.modifiers(leading[3], lists, scale, captured, masking), orders[0])
        modifiers = flex.modifiers(leading[7], lists, scale, captured, masking)
        return flex.backward(modifiers, leading[3:7], leading[8], captured, orders)

    def _flex_argument(self, node: fx.Node) -> Any:
        return value if isinstance(value := example(node), fx.GraphModule) else self._read(node)

    def _order(self, x: torch.Tensor) -> tuple[int, ...]:
        return order_of_strides(*([*map(self._sizes.hint, each)] for each in (x.shape, x.stride())))
