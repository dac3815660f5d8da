"""The mixed_layouts scheduler, for reductions over tensors that are contiguous along different axes.

A row kernel would move the elements of a transposed tensor one at a time, and a whole sector of memory for each. So
the transpose scheduler stages those tensors in workspaces, which lie as the other tensors do.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ONE, Scalar, find
from fusion.scheduler.access import Access, bytes_along, major_accesses, row_count, size_class
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu.transpose import SHORTEST_SIDE
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink, only_candidate

NAME = "mixed_layouts"

LEAST_ELEMENTS = 1 << 20
"""With fewer elements, strided accesses take less time than another kernel."""


@dataclass(frozen=True)
class Params:
    stages: bool
    """True to stage the transposed tensors, and False to access them where they are."""


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.allows_strides or formulas.blockwise or not formulas.row_reductions or not _transposed(formulas):
        return Rejection("it does not reduce tensors of different layouts")
    return None


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    rows, columns = row_count(formulas, sizes), size_class(formulas.columns, sizes)
    return Params(min(rows, columns) >= SHORTEST_SIDE and rows * columns >= LEAST_ELEMENTS)


candidates = only_candidate(choose)
shrink = cannot_shrink


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    transposed, (slow, fast) = _transposed(formulas) if params.stages else (), _axes(formulas)
    offset, size = slow.index * fast.extent + fast.index, slow.extent * fast.extent

    def to_workspace(stem: str, values: list[Scalar]) -> list[Store]:
        return [Store(Buffer(f"{stem}{n}", x.dtype, GLOBAL, size), offset, x) for n, x in enumerate(values)]

    loads = [x for x in formulas.loads if Access(x.attr, x.args[0], writes=False) in transposed]
    stores = [x for x in formulas.stores if Access(x.buffer, x.offset, writes=True) in transposed]
    copies_in, results = to_workspace("staged_in", loads), to_workspace("staged_out", [x.value for x in stores])
    copies_out = [replace(x, value=load(result.buffer, offset)) for x, result in zip(stores, results, strict=True)]
    direct = (x for x in formulas.stores if x not in stores)
    staged = replace(formulas, stores=(*direct, *results), allows_strides=True)
    staged = staged.map(Rewriter({x.value: load(x.buffer, offset) for x in copies_in}))
    before, after = (_copy(x, slow, fast) for x in copies_in), (_copy(x, fast, slow) for x in copies_out)
    return Scheduled(None, (*before, staged, *after))


def _axes(formulas: Formulas) -> tuple[Axis, Axis]:
    """The axis along which the reducing kernel's accesses will be strided, and the one along which they will not."""
    rows, columns = formulas.rows, formulas.columns
    is_outer = not formulas.column_reductions and bytes_along(formulas, rows) > bytes_along(formulas, columns)
    return (columns, rows) if is_outer else (rows, columns)


@functools.lru_cache(maxsize=1024)
def _transposed(formulas: Formulas) -> tuple[Access, ...]:
    """The accesses that are contiguous along the wrong axis. One that waits for a reduction cannot be staged."""
    slow, fast = _axes(formulas)
    waiting = {x.attr for x in formulas.loads if find("read", x.args)}
    return tuple(
        x
        for x in major_accesses(formulas)
        if fast.index in x.offset.variables and x.is_contiguous_along(slow) and not x.is_contiguous_along(fast)
        if x.parts == 1 and x.buffer not in waiting
    )


def _copy(store: Store, slow: Axis, fast: Axis) -> Formulas:
    """The formulas of a kernel that makes one store, which is contiguous along `fast`."""
    flat = Axis("row", slow.extent * fast.extent)
    flattened = Rewriter({slow.index: flat.index // fast.extent, fast.index: flat.index % fast.extent})
    return Formulas(flat, Axis("column", ONE), (store.map(flattened),), row_dims=(slow.extent, fast.extent))
