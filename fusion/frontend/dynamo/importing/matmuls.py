"""Which matrix products the runtime's kernels could run, and what they are in the IR."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Node

from fusion.backends.registry import backend_for
from fusion.frontend.dynamo.nodes import example, operand
from fusion.frontend.dynamo.ops import Result, Unsupported
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.options import Options
from fusion.ir import Tensor, primitives
from fusion.ir.tensor import Call
from fusion.scheduler.partition.dispatch import allows_tf32


def expect_kernels(options: Options, device: torch.device) -> None:
    backend = backend_for(options.backend, device)
    if options.matmul == "aten":
        raise Unsupported('the option matmul is "aten"')
    if not backend.generates_cuda:
        raise Unsupported(f"the {backend.name} back end is given no matrix products")
    if not backend.has_tensor_core_kernels(device):
        raise Unsupported("only Hopper GPUs have generated matrix products")


def suits_tensor_cores(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16) or (dtype is torch.float32 and allows_tf32())


def as_call(node: Node, out: Result, read: Callable[[Node], Tensor]) -> Call:
    """A `Call` rounds its result. So any addend but a bias is left to ATen, which adds it before rounding."""
    if not suits_tensor_cores(dtype := out.dtype.torch_dtype):
        unless = " unless torch allows TF32" * (dtype is torch.float32)
        raise Unsupported(f"kernels do not multiply matrices of {dtype}{unless}")
    if node.target is not aten.addmm.default:
        return Call((read(operand(node, 0)), read(operand(node, 1))), out.shape, out.dtype, "matmul")
    if any(isinstance(scale, Node) or scale != 1 for scale in node.kwargs.values()):
        raise Unsupported("it scales the product or the addend")
    if example(operand(node, 0)).dim() != 1 or (bias := read(operand(node, 0))).shape != out.shape[1:]:
        raise Unsupported("its addend is not one bias for each column")
    x, weight = read(operand(node, 1)), primitives.permute(read(operand(node, 2)), (1, 0))
    return Call((x, weight, bias), out.shape, out.dtype, "linear")
