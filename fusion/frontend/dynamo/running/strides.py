"""Gives each operand of an ATen call the strides that the op needs.

Kernels store their results with the strides that were traced. A library, a custom op or a hook on saved tensors may
return any others, so the functions here check at run time, and copy only what differs.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from fusion.frontend.dynamo.attention.blockwise import flex_backward, flex_forward
from fusion.frontend.dynamo.collectives import is_wait
from fusion.frontend.dynamo.internals import (
    OpOverload,
    TorchDispatchMode,
    layout_tag,
    run_functionalized,
    tree_map_only,
)
from fusion.frontend.dynamo.nodes import FLEX, fence, first, has_memory, is_flex, mutates, traced_op, written_operands
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.running.control_flow import CONTROL_FLOW
from fusion.frontend.dynamo.subgraphs import subgraphs_of

_ADDRESSING = {aten.as_strided.default: 3, aten.as_strided_copy.default: 3, aten.as_strided_scatter.default: 4}
"""The ops that address the storage of their first operand, each with the position of its offset."""
_CUDNN_BACKWARD = (aten._scaled_dot_product_cudnn_attention_backward.default, aten._cudnn_attention_backward.default)
_CUDNN_OUTPUT = 4


class Need(enum.Enum):
    """What an operand must have in common with the tensor that was traced."""

    TRACED_STRIDES = enum.auto()
    TRACED_STRIDES_AND_OFFSET = enum.auto()


def needs(node: Node) -> dict[Node, Need]:
    """The operands of a call that must be laid out as they were in tracing."""
    if node.target in _ADDRESSING:
        has_offset = any(each is not None for each in node.args[_ADDRESSING[node.target] :])
        return {first(node): Need.TRACED_STRIDES_AND_OFFSET if has_offset else Need.TRACED_STRIDES}
    found = {first(node): Need.TRACED_STRIDES} if node.target is fence else {}
    # The body of a `torch.cond`, or a Triton kernel's launch, was traced for these strides.
    has_body = getattr(traced_op(node), "namespace", None) == "higher_order"
    if has_body or _tag(node) in (torch.Tag.needs_exact_strides, torch.Tag.needs_fixed_stride_order):
        found = {each: Need.TRACED_STRIDES for each in node.all_input_nodes if has_memory(each)}
    # An op that writes to a view is given the whole tensor, and the strides and the offset of the view.
    options: Mapping[str, Any] = node.kwargs
    for name, position in options.items():
        if name.endswith("_base_index") and name.replace("_base_index", "_storage_offset") in options:
            found[options["_all_bases"][position]] = Need.TRACED_STRIDES_AND_OFFSET
    return found


def adapted(node: Node) -> Callable[..., Any] | None:
    """A function to call in the place of an op that needs other strides, has subgraphs, or would hold all scores."""
    op: Any = node.target
    if is_flex(node):
        return flex_forward if op is FLEX else flex_backward
    if subgraphs_of(node) and op.name() in CONTROL_FLOW:
        return CONTROL_FLOW[op.name()]
    if op in _CUDNN_BACKWARD:
        # Torch caches cuDNN's plan by the strides of the output, and assumes that the gradient has the same.
        return lambda gradient, *rest, **options: op(
            laid_out(gradient, rest[_CUDNN_OUTPUT - 1].stride()), *rest, **options
        )
    if _tag(node) is not torch.Tag.needs_contiguous_strides:
        return None

    def on_contiguous(*arguments: Any, **options: Any) -> Any:
        arguments, options = tree_map_only(torch.Tensor, _contiguous, (arguments, options))
        return op(*arguments, **options)

    def writing_contiguous(*arguments: Any, **options: Any) -> Any:
        with _ContiguousOperands(traced_op(node)):
            return run_functionalized(op, *arguments, **options)

    return writing_contiguous if op.__name__.startswith("auto_functionalized") else on_contiguous


def has_strides(x: torch.Tensor, strides: Sequence[int]) -> bool:
    """Whether these strides would put each element of `x` where it is."""
    return x.stride() == strides or all(a == b or n < 2 for n, a, b in zip(x.shape, x.stride(), strides))


def laid_out(x: torch.Tensor, strides: Sequence[int], offset: int | None = None) -> torch.Tensor:
    """`x` if it has these strides and this offset, and otherwise a copy that has."""
    if (has_strides(x, strides) and offset in (None, x.storage_offset())) or not x.numel():
        return x
    end = (offset or 0) + 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides))
    copy = x.new_empty(end).as_strided(x.shape, strides, offset or 0).detach()
    once = tuple(slice(None if stride else 1) for stride in strides)
    copy[once] = x[once]
    return copy


def _tag(node: Node) -> torch.Tag | None:
    """The layout that an op asks for, or None where a copy would be wrong: for an in-place write, or a wait."""
    op = traced_op(node)
    return layout_tag(op) if isinstance(op, OpOverload) and not (mutates(node) or is_wait(node)) else None


def _contiguous(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous() if x.layout is torch.strided else x


class _ContiguousOperands(TorchDispatchMode):
    """Runs an op on contiguous copies and copies back what it wrote. Torch makes the written views out of our reach."""

    def __init__(self, op: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._op = op

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        if op is not self._op:
            return op(*arguments, **(options or {}))
        given = arguments, options or {}
        dense = tree_map_only(torch.Tensor, _contiguous, given)
        result = op(*dense[0], **dense[1])
        for original, copy in zip(written_operands(op, *given), written_operands(op, *dense)):
            if copy is not original:
                original.copy_(copy)
        return result
