"""How TMA addresses attention's matrices, and the copies of those that it cannot address."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusion.ir import primitives
from fusion.ir.attention import AttentionNode
from fusion.ir.graph import Graph, topological
from fusion.ir.index import bounds, dot
from fusion.ir.layout import Layouts
from fusion.ir.movement import VIEWS, Index, view_base
from fusion.ir.scalar import ONE, Scalar, find
from fusion.ir.tensor import Full, Gather, Input, Pointwise, Tensor
from fusion.scheduler.gemm.operands import matrix_element
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import TmaView, paged_view_of, view_of


def matrix_view(buffer: Buffer, offset: Scalar, batch: Axis, head: Axis, rows: Axis, dim: Axis) -> TmaView | None:
    """The view of a [batch, head, rows, dim] tensor whose dim is contiguous, and whose rows are strided or in pages."""
    if len(find("checked", [offset])) == 1:
        view = paged_view_of(buffer, offset, dim, rows, head, batch)
    else:
        view = view_of(buffer, offset, (dim, rows), head, batch)
    if not isinstance(view, TmaView) or view.inner != dim:
        return None
    if any(bounds(each.stride)[1] <= 0 for each in view.dims):  # TMA cannot run backwards, as a flipped bias does.
        return None
    return view if sum(each.axis in (view.inner, view.outer) for each in view.dims) == 2 else None


def attention_operands_in_memory(x: AttentionNode) -> Iterator[Tensor]:
    """The tensors that TMA loads the matrices from, and any page table that is more than arithmetic on an input."""
    for base in map(view_base, x.matrices):
        if not isinstance(base, Gather):
            yield base
            continue
        pool, table = map(view_base, base.tensors)
        is_arithmetic = all(isinstance(each, (Input, Full, Pointwise, *VIEWS)) for each in topological([table]))
        yield from (pool,) if is_arithmetic else (pool, table)


def copy_attention_operands(graph: Graph) -> Graph:
    """Gives each attention node a contiguous copy of any matrix that TMA cannot load where it lies."""
    if not any(isinstance(x, AttentionNode) for x in graph.nodes):
        return graph
    layouts, copies = Layouts(()), dict[Tensor, Tensor]()

    def stored(base: Tensor, index: Index) -> Scalar:
        layout = layouts[base]
        return load(Buffer("", base.dtype, GLOBAL, ONE, layout.misalignment), dot(index, layout.strides))

    def addressable(x: Tensor, *, may_be_paged: bool) -> Tensor:
        layouts.add(list(topological([x], layouts)))
        axes = [Axis(name, extent) for name, extent in zip(("batch", "head", "row", "dim"), x.shape, strict=True)]
        element = matrix_element(x, tuple(axis.index for axis in axes), stored)
        view = matrix_view(element.attr, element.args[0], *axes)
        if view is not None and (may_be_paged or view.pages is None):
            return x
        return copies.setdefault(x, primitives.copy(x, range(x.rank), boundary=True))

    def rule(x: Tensor) -> Tensor:
        if not isinstance(x, AttentionNode):
            return x
        query, key, value, *d_output = x.matrices
        paged = {each: addressable(each, may_be_paged=True) for each in (key, value)}
        fitted = paged | {each: addressable(each, may_be_paged=False) for each in (query, *d_output)}
        return replace(x, operands=tuple(fitted.get(y, y) if isinstance(y, Tensor) else y for y in x.operands))

    return graph.rewritten(rule)
