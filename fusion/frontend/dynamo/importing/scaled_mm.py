"""Translates torch's scaled and grouped matmuls to the IR. Tracing has checked their types, shapes and strides."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.nn.functional import ScalingType

from fusion.backends.aten import evaluate_graph
from fusion.backends.cuda.backend import gpu_of, why_unsupported
from fusion.frontend.dynamo.nodes import example, operand, traced_value
from fusion.frontend.dynamo.ops import Unsupported
from fusion.frontend.dynamo.ops.table import reshaped
from fusion.ir import DataType, Graph, Output, Tensor
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import ceil_divide
from fusion.ir.matmuls import Scales, gathered_rows, matmul
from fusion.ir.primitives import cast, full, narrow
from fusion.ir.reshaping import repeat_interleave, transposed
from fusion.ir.scalar import ONE, ZERO, as_index, constant
from fusion.ir.scaled_mm import BLOCK, grouped, scaled, with_bias
from fusion.ir.tensor import Input

_OTHER_SCALES = "only FP32 scales are imported, as generated kernels use no instructions for MX or NVFP4 blocks"


@dataclass(frozen=True)
class _Traced:
    """What tracing knows of one call: the type of its result, and its sizes."""

    dtype: DataType
    typical: Evaluator
    """Gives the sizes that were traced. Torch guards on those that tell one kind of scale from another."""


def _scaled_mm(
    traced: _Traced,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if scale_a.dtype is not DataType.Float:
        raise Unsupported(_OTHER_SCALES)
    # Torch ignores it for any wider result.
    if scale_result is not None and traced.dtype.itemsize == 1:
        raise Unsupported("what scale_result does to an FP8 result depends on the device")
    shapes = [tuple(traced.typical.all(x.shape)) for x in (scale_a, scale_b)]
    if all(size == 1 for shape in shapes for size in shape):
        result = scaled(matmul(a, b, fast=use_fast_accum), reshaped(scale_a, ()), reshaped(scale_b, ()))
    elif shapes == [(traced.typical(a.shape[0]), 1), (1, traced.typical(b.shape[1]))]:
        result = _by_rows_and_columns(a, b, scale_a, scale_b, use_fast_accum)
    else:
        result = _by_blocks(traced, a, b, scale_a, transposed(scale_b))
    return _plus_bias(traced, result, bias)


def _scaled_mm_v2(
    traced: _Traced,
    a: Tensor,
    b: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: object,
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: object,
    bias: Tensor | None,
    out_dtype: object,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if scale_a[0].dtype is not DataType.Float:
        raise Unsupported(_OTHER_SCALES)
    if contraction_dim and [dim % 2 for dim in contraction_dim] != [1, 0]:
        raise Unsupported(f"it sums over the dims {list(contraction_dim)}")
    if recipe_a[0] == ScalingType.TensorWise.value:
        return _scaled_mm(traced, a, b, scale_a[0], scale_b[0], bias, use_fast_accum=use_fast_accum)
    if recipe_a[0] == ScalingType.RowWise.value:
        return _plus_bias(traced, _by_rows_and_columns(a, b, scale_a[0], scale_b[0], use_fast_accum), bias)
    # Here K comes last in the scales of 1x128 blocks, and first in those of square ones.
    left, right = (
        transposed(scales[0]) if recipe[0] == ScalingType.BlockWise128x128.value else scales[0]
        for scales, recipe in ((scale_a, recipe_a), (scale_b, recipe_b))
    )
    return _plus_bias(traced, _by_blocks(traced, a, b, left, right), bias)


def _by_rows_and_columns(a: Tensor, b: Tensor, left: Tensor, right: Tensor, fast: bool) -> Tensor:
    return scaled(matmul(a, b, fast=fast), reshaped(left, (a.shape[0], ONE)), reshaped(right, b.shape[1:]))


def _by_blocks(traced: _Traced, a: Tensor, b: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """A matmul with block scales. In both scales K is the last dim, which may be padded."""
    blocks, size = ceil_divide(a.shape[1], BLOCK), traced.typical

    def for_each_row(scales: Tensor, x: Tensor) -> Tensor:
        count, rows = scales.shape[0], x.shape[0]
        if size(scales.shape[1]) < size(blocks) or size(count) * BLOCK < size(rows):
            raise Unsupported("its scales do not cover the last, partial blocks")
        if size(count) == size(rows):
            return narrow(scales, (ZERO, ZERO), (rows, blocks))
        return repeat_interleave(narrow(scales, (ZERO, ZERO), (count, blocks)), 0, BLOCK, rows)

    return matmul(a, b, Scales(for_each_row(left, a), transposed(for_each_row(right, transposed(b))), BLOCK))


def _plus_bias(traced: _Traced, result: Tensor, bias: Tensor | None) -> Tensor:
    """Adds the bias, if there is one. Tracing does not check its size, so this does."""
    if bias is not None and traced.typical(bias.numel) != traced.typical(result.shape[1]):
        raise Unsupported("its bias is not one for each column")
    return with_bias(result, None if bias is None else reshaped(bias, result.shape[1:]))


def _grouped_mm(
    traced: _Traced, a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: object = None
) -> Tensor:
    _expect_same_k(traced, a, b)
    return matmul(a, b) if offs is None else grouped(a, b, offs)


def _gathered_grouped_mm(
    _: _Traced, a: Tensor, b: Tensor, offs: Tensor, a_rows: Tensor | None, b_rows: Tensor | None
) -> Tensor:
    if a_rows is not None:
        a = gathered_rows(a, a_rows) if b.rank == 3 else transposed(gathered_rows(transposed(a), a_rows))
    return grouped(a, b if b_rows is None else gathered_rows(b, b_rows), offs)


def _scaled_grouped_mm(
    traced: _Traced,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: None = None,
    scale_result: None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if scale_a.dtype is not DataType.Float:
        raise Unsupported(_OTHER_SCALES)
    _expect_same_k(traced, a, b)
    groups = offs.shape if offs is not None and a.rank == b.rank else ()
    left = reshaped(scale_a, (*groups, *a.shape[:-1], ONE))
    right = reshaped(scale_b, (*groups, *b.shape[:-2], ONE, b.shape[-1]))
    if offs is None:
        return scaled(matmul(a, b, fast=use_fast_accum), left, right)
    return grouped(a, b, offs, (left, right), fast=use_fast_accum)


def _expect_same_k(traced: _Traced, a: Tensor, b: Tensor) -> None:
    """Refuses operands that differ in K, which torch allows if the groups are along K."""
    if traced.typical(a.shape[-1]) != traced.typical(b.shape[-2]):
        raise Unsupported("its operands differ in the length of K")


_FORMS: dict[str, Callable[..., Tensor]] = {
    "aten._scaled_mm.default": _scaled_mm,
    "aten._scaled_mm_v2.default": _scaled_mm_v2,
    "aten._grouped_mm.default": _grouped_mm,
    "aten._scaled_grouped_mm.default": _scaled_grouped_mm,
    "fusion.gathered_grouped_mm.default": _gathered_grouped_mm,
}
"""The row of each op. They are keyed by name, because not every release of torch has all these ops."""


def is_scaled_or_grouped(node: Node) -> bool:
    return str(node.target) in _FORMS


def has_one_scale_each(node: Node) -> bool:
    """Whether the node is an FP8 matmul with a scale for each operand, which cuBLASLt has on every GPU with FP8."""
    if str(node.target) == "aten._scaled_mm_v2.default":
        return node.args[3] == [ScalingType.TensorWise.value]
    scales = (example(operand(node, position)) for position in (2, 3))
    return str(node.target) == "aten._scaled_mm.default" and all(traced_value(x.numel()) == 1 for x in scales)


def suits_torch(node: Node) -> bool:
    """Whether torch's own kernel can safely run this call.

    On a CPU, and on any GPU but Hopper, torch lacks some of these ops. On a GPU, an unaligned group offset along a
    contiguous dim would kill the CUDA context.
    """
    a, b = (example(operand(node, position)) for position in (0, 1))
    has_all = a.is_cuda and why_unsupported(a.device.index) is None and gpu_of(a.device, None).has_wgmma
    return bool(has_all and a.dim() == 2 and ("grouped" not in str(node.target) or (b.dim(), a.stride(1)) == (3, 1)))


def _constant_scale(node: Node) -> float | None:
    """The node's value, if it is one FP32 number that the program spells out. Such a scale needs no load."""
    if node.target is torch.ops.aten.full.default and isinstance(number := node.args[1], int | float):
        return number if example(node).dim() == 0 and example(node).dtype is torch.float32 else None
    return None


def scaled_or_grouped_matmul(node: Node, read: Callable[[Node], Tensor], typical: Evaluator) -> Tensor:
    def imported(x: Any) -> Any:
        if not isinstance(x, Node):
            return x
        number = _constant_scale(x)
        return read(x) if number is None else full((), constant(number, DataType.Float))

    arguments, options = map_aggregate((node.args, node.kwargs), imported)
    dtype = DataType.from_torch(example(node).dtype)
    return cast(_FORMS[str(node.target)](_Traced(dtype, typical), *arguments, **options), dtype)


def evaluate_matmul(node: Node, values: Mapping[Node, Any]) -> torch.Tensor:
    """Runs the node by evaluating its form in the IR op by op, for the calls that torch's own kernel cannot run."""

    def declared(x: torch.Tensor) -> Input:
        return Input((), tuple(map(as_index, x.shape)), DataType.from_torch(x.dtype), tuple(range(x.dim())))

    inputs = {each: declared(values[each]) for each in node.all_input_nodes}
    graph = Graph(tuple(inputs.values()), (Output(scaled_or_grouped_matmul(node, inputs.__getitem__, Evaluator())),))
    (result,) = evaluate_graph(graph, [values[each] for each in inputs], Evaluator(), example(node).device)
    return result.contiguous()
