"""ATen's matmuls in the IR, so that they can be offered to the segmenter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Node

from fusion.backends.interface import CodegenBackend
from fusion.backends.registry import backend_for
from fusion.frontend.dynamo.importing.scaled_mm import scaled_or_grouped_matmul
from fusion.frontend.dynamo.nodes import MATMULS, example, operand
from fusion.frontend.dynamo.ops import Result, Unsupported
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.options import Options
from fusion.ir import Tensor, primitives
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import topological
from fusion.ir.tensor import ExternMatmul, Input
from fusion.scheduler.partition.dispatch import Dispatcher, allows_tf32


@dataclass(frozen=True)
class MatmulForm:
    """The IR that computes the result of one ATen matmul."""

    value: Tensor
    operands: tuple[Input, ...]
    """The inputs that it reads, each once: the two matrices, then any scales, offsets and bias."""


def import_matmul(
    node: Node, out: Result, read: Callable[[Node], Input], typical: Evaluator, options: Options, device: torch.device
) -> MatmulForm:
    """Raises `Unsupported` if the IR cannot express the node, or the segmenter would refuse it in any region."""
    backend, is_plain = backend_for(options.backend, device), node.target in MATMULS
    if not isinstance(backend, CodegenBackend):
        raise Unsupported(f"the {backend.name} back end is given no matmuls")
    dispatcher = Dispatcher(backend.target(device), options.matmul, allows_tf32())
    if (refusal := dispatcher.refusal([out.dtype] if is_plain else [])) is not None:
        raise Unsupported(refusal.reason)
    value = _as_call(node, out, read) if is_plain else scaled_or_grouped_matmul(node, read, typical)
    return MatmulForm(value, tuple(x for x in topological([value]) if isinstance(x, Input)))


def _as_call(node: Node, out: Result, read: Callable[[Node], Tensor]) -> ExternMatmul:
    """A `ExternMatmul` rounds its result. So any addend but a bias is left to ATen, which adds it before rounding."""
    if node.target is not aten.addmm.default:
        return ExternMatmul((read(operand(node, 0)), read(operand(node, 1))), out.shape, out.dtype, "matmul")
    if any(isinstance(scale, Node) or scale != 1 for scale in node.kwargs.values()):
        raise Unsupported("it scales the matmul or the addend")
    if example(operand(node, 0)).dim() != 1 or (bias := read(operand(node, 0))).shape != out.shape[1:]:
        raise Unsupported("its addend is not one bias for each column")
    x, weight = read(operand(node, 1)), primitives.permute(read(operand(node, 2)), (1, 0))
    return ExternMatmul((x, weight, bias), out.shape, out.dtype, "linear")
