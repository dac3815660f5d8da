"""Says which work may be timed on scratch data, and may then run with whichever candidate wins."""

from __future__ import annotations

from collections.abc import Iterable

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, walk
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, buffers_in
from fusion.scheduler.schedule.computes import Store, expressions
from fusion.scheduler.schedule.intrinsics import TRAPPING_OPS
from fusion.scheduler.target import Work


def why_not_tuned(work: Work, *, is_deterministic: bool) -> str | None:
    """The reason why the work must keep its scheduler's choice, if there is one."""
    if _reads_data(x for x in walk(_expressions(work)) if x.op in TRAPPING_OPS):
        return "it checks data, which scratch data could fail"
    if _is_steered_by_data(work):
        return "data decides what it accesses, so scratch data would tell nothing"
    if (is_deterministic or work.batch_invariant) and _order_matters(work):
        return "a timing must not decide the order of its sums"
    return None


def tensors_of(work: Work) -> list[Buffer]:
    """The tensors that the work reads or writes. Whatever else its kernels access is a workspace."""
    buffers = [*buffers_in(_expressions(work)), *(each.buffer for each in _stores(work))]
    return [each for each in dict.fromkeys(buffers) if each.memory is GLOBAL]


def _is_steered_by_data(work: Work) -> bool:
    """Whether an address or a loop's length depends on a tensor's contents, or on a scalar argument."""
    if isinstance(work, Formulas):
        if work.span or (work.contraction and work.contraction.groups):
            return True
    elif work.summary is not None:
        return True
    steering = [part for x in walk(_expressions(work)) if x.op == "load" for part in x.args]
    steering += [*(each.offset for each in _stores(work)), *(() if isinstance(work, Formulas) else work.band)]
    return _reads_data(steering)


def _reads_data(roots: Iterable[Scalar]) -> bool:
    nodes = walk([*roots])
    return any(x.op in ("load", "read") or (x.op == "symbol" and x.dtype is not DataType.Index) for x in nodes)


def _order_matters(work: Work) -> bool:
    """Whether two candidates may give different bits. A batch-invariant GEMM takes its k-tiles in one order."""
    if not isinstance(work, Formulas):
        return True
    has_free_matmul = work.contraction is not None and (work.streams or not work.batch_invariant)
    return has_free_matmul or not all(isinstance(each, Store) for each in work.computes)


def _stores(work: Work) -> list[Store]:
    if isinstance(work, Formulas):
        return [each for each in work.computes if isinstance(each, Store)]
    return [*work.stores, *(work.gradients.captured if work.gradients else ())]


def _expressions(work: Work) -> list[Scalar]:
    found: list[Scalar] = []

    def note(x: Scalar) -> Scalar:
        found.append(x)
        return x

    if not isinstance(work, Formulas):
        work.map(note)
        return found
    if work.contraction:
        work.contraction.map(note)
    return [*found, *expressions(work.computes)]
