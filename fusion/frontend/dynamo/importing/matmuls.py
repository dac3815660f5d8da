"""ATen's matmuls in the IR, so that they can be offered to the segmenter."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusion.backends.interface import CodegenBackend
from fusion.backends.registry import backend_for
from fusion.frontend.dynamo.importing.scaled_mm import has_one_scale_each, scaled_or_grouped_matmul
from fusion.frontend.dynamo.nodes import is_plain_matmul, operand
from fusion.frontend.dynamo.ops import Result, Unsupported
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.options import Options
from fusion.ir import DataType, Tensor, matmuls, primitives
from fusion.ir.evaluate import Evaluator
from fusion.ir.extern.matmuls import matmul_sum, row_scaled_mm
from fusion.ir.graph import rebuild, topological
from fusion.ir.scalar import constant
from fusion.ir.tensor import ExternMatmul, Input
from fusion.scheduler.partition.dispatch import Dispatcher, allows_tf32


@dataclass(frozen=True)
class MatmulForm:
    """The IR that computes the result of one ATen matmul."""

    value: Tensor
    operands: tuple[Input, ...]
    """The inputs that it reads, each once: the two matrices, then any scales, offsets and bias."""

    @staticmethod
    def of(value: Tensor) -> MatmulForm:
        return MatmulForm(value, tuple(x for x in topological([value]) if isinstance(x, Input)))

    def computing(self, operands: Mapping[Tensor, Tensor]) -> MatmulForm:
        """The same matmul, with these of its operands replaced by the values that they would hold."""
        return MatmulForm.of(rebuild([self.value], lambda x, copy: operands.get(x, copy))[self.value])


def dispatcher_for(options: Options, device: torch.device) -> Dispatcher:
    """What decides who runs a matmul. Raises `Unsupported` on a back end that generates no kernels."""
    backend = backend_for(options.backend, device, options.arch)
    if not isinstance(backend, CodegenBackend):
        raise Unsupported(f"the {backend.name} back end is given no matmuls")
    return Dispatcher(backend.target(device), options.matmul, allows_tf32(), batch_invariant=options.batch_invariant)


def generates_gemms(options: Options, device: torch.device) -> bool:
    """Whether any matmul can get a generated kernel."""
    generates_kernels = isinstance(backend_for(options.backend, device), CodegenBackend)
    return generates_kernels and not dispatcher_for(options, device).refusal([])


def matrices(node: Node) -> tuple[Node, Node] | None:
    """The A and the B of a matmul that has one term, and neither block scales nor groups."""
    if node.target is matmul_sum or not is_plain_matmul(node):
        return None
    start = 0 if node.target in (aten.mm.default, aten.bmm.default, row_scaled_mm) else 1
    return operand(node, start), operand(node, start + 1)


def import_matmul(
    node: Node, out: Result, read: Callable[[Node], Input], typical: Evaluator, options: Options, device: torch.device
) -> MatmulForm:
    """Raises `Unsupported` if the IR cannot express the node, or the segmenter would refuse it in any region."""
    dispatcher, is_plain = dispatcher_for(options, device), is_plain_matmul(node)
    if (refusal := dispatcher.refusal([out.dtype] if is_plain else [])) is not None:
        raise Unsupported(refusal.reason)
    if dispatcher.is_cautious and dispatcher.target.device.has_fp8 and has_one_scale_each(node):
        raise Unsupported(dispatcher.caution("cuBLASLt").reason)
    if node.target is aten._int_mm.default:
        value: Tensor = _as_int8_call(out, read(operand(node, 0)), read(operand(node, 1)))
    elif node.target is row_scaled_mm:
        value = _with_row_factors(out, *(read(operand(node, position)) for position in range(len(node.args))))
    else:
        value = _as_call(node, out, read) if is_plain else scaled_or_grouped_matmul(node, read, typical)
    return MatmulForm.of(value)


def _as_int8_call(out: Result, a: Tensor, b: Tensor) -> ExternMatmul:
    if a.dtype is not DataType.Char:
        raise Unsupported(f"no GEMM kernel is generated for {a.dtype.name}")
    return ExternMatmul((a, b), out.shape, out.dtype, "int_mm")


def _with_row_factors(out: Result, a: Tensor, b: Tensor, factors: Tensor, bias: Tensor | None = None) -> Tensor:
    """cuBLAS could not apply the factors before it rounds, so this is no call that could go back to it."""
    result = matmuls.matmul(a, b) * primitives.broadcast(factors, out.shape, (0, 1))
    if bias is not None:
        result += primitives.broadcast(primitives.cast(bias, result.dtype), out.shape, (1,))
    return primitives.cast(result, out.dtype)


def _as_call(node: Node, out: Result, read: Callable[[Node], Tensor]) -> ExternMatmul:
    """The matmul with its addend and its scales, which apply before the result is rounded."""
    if node.target is matmul_sum:
        operands = tuple(read(operand(node, position)) for position in range(len(node.args)))
        return ExternMatmul(operands, out.shape, out.dtype, "matmul_sum")
    if node.target in (aten.mm.default, aten.bmm.default):
        return ExternMatmul((read(operand(node, 0)), read(operand(node, 1))), out.shape, out.dtype, "matmul")
    scales: list[Any] = [node.kwargs.get(name, 1) for name in ("alpha", "beta")]
    if any(isinstance(each, Node) for each in scales):
        raise Unsupported("its alpha or beta changes from call to call")
    if scales[0] == 0:
        raise Unsupported("its alpha is 0, so it multiplies nothing")
    addend, a, b = (read(operand(node, position)) for position in range(3))
    if scales == [1, 1] and out.rank == 2 and addend.shape == out.shape[1:]:
        return ExternMatmul((a, primitives.permute(b, (1, 0)), addend), out.shape, out.dtype, "linear")
    alpha, beta = (constant(each, DataType.Float) for each in scales)
    return ExternMatmul((a, b, addend, alpha, beta), out.shape, out.dtype, "addmm")
