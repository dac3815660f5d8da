"""Decides who runs each matrix product: a kernel of ours, as a `Matmul`, or ATen, as a `Call` that says why."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusion.ir import matmuls, primitives
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph, topological
from fusion.ir.index import ceil_divide, dot, is_multiple, product, unflatten
from fusion.ir.layout import VECTOR_BYTES, Layouts, as_view
from fusion.ir.movement import Index, view_base
from fusion.ir.passes.simplify import simplify
from fusion.ir.scalar import ONE, ZERO, Scalar, constant
from fusion.ir.tensor import Call, Gather, GroupedBy, Matmul, Tensor
from fusion.scheduler import gemm
from fusion.scheduler.formulas import Formulas, Interface
from fusion.scheduler.gemm.boxes import ROW_BYTES
from fusion.scheduler.gemm.operands import matrix_element
from fusion.scheduler.gemm.orienting import operand_view
from fusion.scheduler.gemm.tiling import SLAB
from fusion.scheduler.inline import replaced
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Target

CHOICES = ("auto", "fusion", "aten")
OPERAND_TYPES = (DataType.BFloat16, DataType.Half, DataType.Float, DataType.Float8_e4m3fn, DataType.Float8_e5m2)
LEAST_GAIN = 1.02
"""The estimates are no better than this."""


def checked_matmul(choice: str) -> str:
    if choice not in CHOICES:
        raise RuntimeError(f"matmul cannot be {choice!r}; the choices are {', '.join(CHOICES)}")
    return choice


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def multiplies_floats(x: Tensor) -> bool:
    return isinstance(x, Call | Matmul) and x.source.dtype is DataType.Float


@dataclass
class Products:
    """With "auto", each `Call` that could be ours first is, and `reconsider` sees what came of it."""

    target: Target[Any]
    choice: str = "auto"
    allows_tf32: bool = False
    _returned: dict[int, str] = field(default_factory=dict)

    def assign(self, graph: Graph) -> Graph:
        """Takes a simplified graph, and gives one."""
        if not any(isinstance(x, Call | Matmul) for x in graph.nodes):
            return graph
        layouts, numbers = Layouts(()), itertools.count()

        def rule(x: Tensor) -> Tensor:
            if isinstance(x, Matmul):
                found = self._unwanted(x) or self._product(x, layouts)
                return matmuls.in_library(x, found.reason) if isinstance(found, Rejection) else found
            if isinstance(x, Call):
                ours = self._for_call(x, next(numbers), layouts)
                return replace(x, reason=ours.reason) if isinstance(ours, Rejection) else ours
            return x

        return simplify(graph.rewritten(rule))

    def reconsider(self, steps: Sequence[tuple[object, Interface]], sizes: Evaluator) -> bool:
        """Gives back the products that gain nothing from what fused into them. Tells if there were any."""
        before = len(self._returned)
        reread = {x for work, names in steps if not _multiplies(work) for x in names.tensors.values()}
        for work, names in steps:
            if not (isinstance(work, Formulas) and names.origins):
                continue
            # Apart from the product, the epilogue could be part of the kernel that reads its results.
            spared = sum(x.buffer.dtype.itemsize for x in work.stores if names.tensors[x.buffer.name] in reread)
            if gemm.is_bare(work):
                self._returned.update(dict.fromkeys(names.origins, "nothing fuses into it that cuBLAS cannot do"))
            elif gemm.gain(work, names.sizes(sizes), self.target.device, spared) < LEAST_GAIN:
                self._returned.update(dict.fromkeys(names.origins, "cuBLAS and a separate kernel should be faster"))
        return len(self._returned) > before

    def _for_call(self, x: Call, number: int, layouts: Layouts) -> Tensor | Rejection:
        if number in self._returned:
            return Rejection(self._returned[number])
        if (unwanted := self._unwanted(x)) is not None:
            return unwanted
        refusal = None
        for a, b in _as_matrices(x):
            found = self._product(matmuls.matmul(a, b), layouts, may_turn=self.choice == "fusion")
            if isinstance(found, Rejection):
                refusal = found
                continue
            result = primitives.reshape(replace(found, origin=number if self.choice == "auto" else None), x.shape)
            for bias in x.tensors[2:]:
                result = primitives.pointwise("add", result, _stretched(primitives.cast(bias, found.dtype), x.shape))
            return primitives.cast(result, x.dtype)
        assert refusal is not None
        return refusal

    def _unwanted(self, x: Call | Matmul) -> Rejection | None:
        if self.choice == "aten":
            return Rejection('matmul="aten" was asked for')
        if multiplies_floats(x) and not self.allows_tf32:
            return self._unfit_device() or Rejection("tensor cores would round FP32, and torch does not allow TF32")
        return None

    def _unfit_device(self) -> Rejection | None:
        if self.target.tensor_core_schedulers:
            return None
        return Rejection("only Hopper GPUs have generated matrix products")

    def _product(self, x: Matmul, layouts: Layouts, *, may_turn: bool = True) -> Matmul | Rejection:
        if (unfit := self._unfit_device() or _unfit_form(x)) is not None:
            return unfit
        step = ROW_BYTES // x.source.dtype.itemsize
        if x.grouping is not None and x.grouping.packed and not _can_stay_packed(x, step, layouts):
            x = matmuls.unpacked(x)
        if is_copied := bool(x.grouping and x.grouping.by is GroupedBy.K and x.grouping.run % step):
            layouts.add(list(topological(x.matrices, layouts)))
            x = matmuls.with_aligned_depth(x, step, layouts.order)
        matrices = []
        starts = x.grouping.run if x.grouping and x.grouping.by is GroupedBy.M else 0, 0
        for matrix, depth, start in zip(x.matrices, (-1, -2), starts, strict=True):
            # Tensor cores turn only 16-bit operands themselves, and only from aligned starts.
            may_copy = is_copied or (may_turn and bool(matrix.dtype.itemsize != 2 or start))
            found = _addressable(matrix, depth % matrix.rank, layouts, start, may_copy)
            if isinstance(found, Rejection):
                return found
            matrices.append(found)
        return replace(x, operands=(*matrices, *x.operands[2:]))


def _unfit_form(x: Matmul) -> Rejection | None:
    if unknown := [each.dtype.name for each in x.matrices if each.dtype not in OPERAND_TYPES]:
        return Rejection(f"no matrix product is generated for {unknown[0]}")
    if any(ZERO in each.shape for each in x.matrices):
        return Rejection("it is empty")
    if x.block is not None and (x.source.dtype.itemsize > 1 or (x.block not in (32, 64) and x.block % ROW_BYTES)):
        return Rejection("kernels scale only FP8 operands, in blocks of 32, 64 or a multiple of 128")
    if x.grouping is not None and x.grouping.by is GroupedBy.ROW_IDS and x.grouping.run % SLAB:
        return Rejection(f"rows that name their groups must come in runs of a multiple of {SLAB}")
    return None


def _can_stay_packed(x: Matmul, step: int, layouts: Layouts) -> bool:
    """Whether each group's matrices take whole steps, and lie in memory as they are read."""
    (a, b), depth = x.matrices, x.source.shape[1]
    assert x.grouping is not None
    layouts.add(list(topological(x.matrices, layouts)))
    views = (as_view(each, view_base(each), layouts[view_base(each)]) for each in (a, b))
    are_dense = [view and view[0] for view in views] == [(depth, ONE), (ONE, depth)]
    return are_dense and x.grouping.run % step == 0 and is_multiple(depth, step)


def _addressable(x: Tensor, depth: int, layouts: Layouts, start: int, may_copy: bool) -> Tensor | Rejection:
    """The operand in a form that TMA can fetch. What is no view may always be copied, as ATen would copy it too."""
    layouts.add(list(topological([x], layouts)))
    refusal = _unfit_operand(x, depth, layouts, start)
    base = view_base(x)
    is_view = not isinstance(base, Gather) and as_view(x, base, layouts[base]) is not None
    if refusal is not None and (may_copy or not is_view):
        x = _copied_along(x, depth)
        layouts.add(list(topological([x], layouts)))
        refusal = _unfit_operand(x, depth, layouts, start)
    return refusal or x


def _copied_along(x: Tensor, depth: int) -> Tensor:
    """A view of a copy that is contiguous along K, with room for its rows to start at whole vectors."""
    vector, zeros = VECTOR_BYTES // x.dtype.itemsize, [ZERO] * x.rank
    room = ceil_divide(x.shape[depth], vector) * vector - x.shape[depth]
    padded = primitives.pad(x, zeros, replaced(tuple(zeros), depth, room), constant(0, x.dtype))
    order = [*(dim for dim in range(x.rank) if dim != depth), depth]
    return primitives.narrow(primitives.copy(padded, order, boundary=True), zeros, x.shape)


def _unfit_operand(x: Tensor, depth: int, layouts: Layouts, start: int) -> Rejection | None:
    batch, *plane = Axis("batch", product(x.shape[:-2])), Axis("row", x.shape[-2]), Axis("column", x.shape[-1])

    def stored(base: Tensor, index: Index) -> Scalar:
        layout = layouts[base]
        return load(Buffer("", base.dtype, GLOBAL, ONE, layout.misalignment), dot(index, layout.strides))

    element = matrix_element(x, (*unflatten(batch.index, x.shape[:-2]), *(axis.index for axis in plane)), stored)
    side, along = plane if depth == x.rank - 1 else plane[::-1]
    view = operand_view(element, side, along, batch, start)
    return view if isinstance(view, Rejection) else None


def _as_matrices(x: Call) -> Iterator[tuple[Tensor, Tensor]]:
    """Ways to give the operands of `torch.matmul` or `F.linear` one batch shape, best first."""
    a, b = x.tensors[:2]
    a = primitives.reshape(a, (ONE, *a.shape)) if a.rank == 1 else a
    b = (
        primitives.reshape(b, (*b.shape, ONE))
        if b.rank == 1
        else primitives.permute(b, (1, 0))
        if x.op == "linear"
        else b
    )
    if b.rank == 2 < a.rank:
        yield primitives.reshape(a, (product(a.shape[:-1]), a.shape[-1])), b
    batch = x.shape[: max(a.rank, b.rank) - 2]
    yield _stretched(a, (*batch, *a.shape[-2:])), _stretched(b, (*batch, *b.shape[-2:]))


def _stretched(x: Tensor, shape: tuple[Scalar, ...]) -> Tensor:
    return x if x.shape == shape else primitives.broadcast(x, shape, range(len(shape) - x.rank, len(shape)))


def _multiplies(work: object) -> bool:
    return isinstance(work, Formulas) and work.contraction is not None
