"""Moves the router's weight of each row from a grouped matmul's result to its operand: `(a @ B) * w` is `(a * w) @ B`.

The weight's gradient is then a sum over the rows of `a`, and not over those of the result. So the result is not saved,
and its gradient goes into the matmuls as it is. The multiplication joins the epilogue that computes `a`, and the sum
joins the one that computes the gradient of `a`. This must happen before autograd, so it rewrites Dynamo's graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusion.frontend.dynamo.attention.effects import may_be_written, records_gradients
from fusion.frontend.dynamo.attention.examples import erase_unused, is_tensor, name_of, named, same, value_of
from fusion.frontend.dynamo.internals import is_plain_example
from fusion.frontend.dynamo.nodes import operand

BLOCK = 64
"""An epilogue sums each block of this many columns of a row, and a small kernel adds up the blocks."""


def weighted_grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor, weights: Tensor, masks: Sequence[Tensor], dtype: torch.dtype
) -> Tensor:
    """`_grouped_mm(a, b, offs) * weights` in `dtype`, with zeros in the rows that any of the masks selects."""
    for mask in masks:
        weights = weights.masked_fill(mask, 0)
    rows, blocks = a.shape[0], b.shape[1] // BLOCK if b.shape[1] % BLOCK == 0 else 1
    by_block = torch.unflatten(a.float(), 1, (blocks, -1)) * weights.float().expand(rows, blocks).unsqueeze(2)
    result = torch._grouped_mm(by_block.flatten(1).to(a.dtype), b, offs)
    for mask in masks:
        result = result.masked_fill(mask, 0)
    # Like a mask, a product makes the result and its gradient dense, and `_grouped_mm` refuses an expanded gradient.
    return (result if masks else result * 1).to(dtype)


def move_row_weights(module: fx.GraphModule, generates_gemms: Callable[[torch.device], bool]) -> None:
    """Rewrites the graph and its bodies, such as those of checkpoints, on a device whose GEMMs have epilogues."""
    for each in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        calls = [x for x in each.graph.nodes if name_of(x) in ("_grouped_mm", "grouped_mm") and len(x.args) > 1]
        for matmul in filter(_has_groups_of_rows, calls):
            if generates_gemms(value_of(matmul).device):
                _move(matmul)
        if calls:
            each.recompile()


def _move(matmul: fx.Node) -> None:
    """Does nothing unless the result's only use is to be weighted by rows, perhaps after some rows are zeroed."""
    chain = [matmul]
    while len(chain[-1].users) == 1 and _zeroes_rows(user := next(iter(chain[-1].users)), chain[-1]):
        chain.append(user)
    if len(chain[-1].users) != 1:
        return
    (product,) = chain[-1].users
    factors = [x for x in product.args if x is not chain[-1]]
    if name_of(product) not in ("mul", "multiply") or len(factors) != 1 or product.kwargs:
        return
    weights, masks, operands = factors[0], [operand(x, 1) for x in chain[1:]], _operands(matmul)[:3]
    if not (_is_column(weights, matmul) and value_of(weights).requires_grad and value_of(product).is_contiguous()):
        return
    if may_be_written([*operands, *masks], matmul, product) or not all(map(records_gradients, (*chain, product))):
        return
    if value_of(product).dtype in (torch.bfloat16, torch.float32):
        product.op, product.target = "call_function", weighted_grouped_mm
        product.args = *operands, weights, masks, value_of(product).dtype
        erase_unused(chain)


def _operands(matmul: fx.Node) -> list[Any]:
    """The two matrices, the offsets, the bias and the result's type."""
    given = named(matmul, "a", "b", offs=None, bias=None, out_dtype=None)
    return [given[name] for name in ("a", "b", "offs", "bias", "out_dtype")]


def _has_groups_of_rows(matmul: fx.Node) -> bool:
    *tensors, bias, out_dtype = map(value_of, _operands(matmul))
    is_plain = bias is None and out_dtype is None and all(map(is_plain_example, tensors))
    if not (is_plain and [x.dim() for x in tensors] == [2, 3, 1]):
        return False
    return tensors[0].dtype is torch.bfloat16 and tensors[0].is_contiguous() and not same(tensors[0].shape[1], 0)


def _zeroes_rows(node: fx.Node, matrix: fx.Node) -> bool:
    if name_of(node) != "masked_fill" or len(node.args) != 3 or node.args[0] is not matrix:
        return False
    return _is_column(node.args[1], matrix) and repr(node.args[2]) in ("0", "0.0")


def _is_column(x: Any, matrix: fx.Node) -> bool:
    """Whether `x` is a tensor with one element for each row of the matrix."""
    return is_tensor(x) and is_plain_example(value_of(x)) and same(value_of(x).shape, (value_of(matrix).shape[0], 1))
