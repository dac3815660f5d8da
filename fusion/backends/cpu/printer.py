"""Prints kernel IR as C++ for a CPU."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from fusion.backends.code import KernelCode
from fusion.backends.statements import StatementPrinter, parameters_of
from fusion.ir.arithmetic import all_of, conjuncts
from fusion.ir.index import ceil_divide, minimum, stride_of
from fusion.ir.scalar import ZERO, Scalar, find, find_outermost, walk
from fusion.lowering.simt.kernel import (
    Assign,
    Block,
    Declare,
    Effect,
    For,
    If,
    Kernel,
    Statement,
    guarded,
    scalars,
    statements,
)
from fusion.lowering.simt.signature import Signature
from fusion.scheduler.schedule.intrinsics import TRAPPING_OPS, can_trap
from fusion.scheduler.schedule.nest import ParallelType


def print_kernel(
    kernel: Kernel, signature: Signature, name: str, comment: str, *, wide_indices: bool, capacity: int | None = None
) -> KernelCode:
    assert capacity is None, "a launch on a CPU is only a call, so its jobs are never batched"
    lanes = {axis.index for stage in kernel.schedule.stages for axis in stage.nest.bound_to(ParallelType.vectorize)}
    printer, index_type = _Printer(lanes), "i64" if wide_indices else "i32"
    parameters = list(parameters_of(signature, index_type))
    printer.indices = {index: index.name for index in kernel.launch.values()}

    printer.comment(comment)
    printer.lines += ['#include "cpu.h"', f"using index_t = {index_type};", ""]
    declared = [f"{each.type} {each.name}" for each in parameters]
    with printer.scope(f"BLOCK void run_block({', '.join(['index_t bx', 'index_t by', *declared])})"):
        printer.body(kernel.body)
    printer.line("")
    with printer.scope("struct Call", end="};"):
        for member in ("WorkQueue queue", *declared):
            printer.line(f"{member};")
    printer.line("")
    with printer.scope(f"KERNEL void {name}(Call* call)"):
        function = "for_each_block_checked" if can_trap(scalars(kernel.body)) else "for_each_block"
        with printer.scope(f"{function}(call->queue, [=](index_t bx, index_t by)", end="});"):
            printer.line(f"run_block({', '.join(['bx', 'by', *(f'call->{each.name}' for each in parameters)])});")
    return KernelCode(
        name, printer.text, "".join(each.format for each in parameters), (1, 1, 1), grain=kernel.schedule.grain
    )


class _Printer(StatementPrinter):
    """Prints loops so that the C++ compiler vectorises them. `lanes` are the indices of the `vectorize` loops."""

    def __init__(self, lanes: set[Scalar]) -> None:
        super().__init__()
        self.lanes = lanes

    def loop(self, loop: For) -> None:
        if loop.index in self.lanes and len(loop.body) > 1 and _is_independent(loop.index, loop.body):
            for statement in loop.body:  # By itself, a guarded one may need only a bound.
                self.loop(replace(loop, body=(statement,)))
            return
        end, body = _clipped(loop)
        bound = self.expressions(end)[end]
        if not end.is_constant and not bound.isidentifier():
            bound = self.temporary(end.dtype, bound)
        if _needs_masks(loop.index, body):
            self.counted_loop(loop, bound, (Effect("keep_scalar"), *body))
        elif loop.index in self.lanes and _is_independent(loop.index, body):
            self._simd_loop(loop, bound, body)
        else:
            self.counted_loop(loop, bound, body)

    def _simd_loop(self, loop: For, bound: str, body: Block) -> None:
        """Hoists what is the same in all lanes. That matters for a check: it can leave the loop, and a lane cannot."""
        shared = _shared_by_lanes(loop.index, body, self.indices)
        is_simd = not any(
            x.op in TRAPPING_OPS and x not in self.indices for x in walk(scalars(body), shared) if x not in shared
        )
        if not shared:
            self.counted_loop(loop, bound, body, "omp simd" if is_simd else None)
            return
        outside = self.indices
        with self.scope("" if bound.isdigit() else f"if ({bound} > 0)"):
            for x in shared:
                text = self.expressions(x)[x]
                self.remember(x, text if text.isidentifier() else self.temporary(x.dtype, text))
            self.counted_loop(loop, bound, body, "omp simd" if is_simd else None)
        self.indices = outside

    def other(self, statement: Statement) -> None:
        assert isinstance(statement, Effect), f"{statement} was not lowered"
        self.line(f"{statement.function}();")


def _shared_by_lanes(lane: Scalar, body: Block, named: Container[Scalar]) -> list[Scalar]:
    """The largest expressions that read memory and are the same in every lane, if all lanes compute them."""
    if not all(isinstance(each, Assign) for each in body):
        return []
    written = {place.attr for each in body if isinstance(each, Assign) for place in each.places}

    def is_shared(x: Scalar) -> bool:
        loads = [] if lane in x.variables else find("load", [x])
        return bool(loads) and written.isdisjoint(each.attr for each in loads)

    return [x for x in find_outermost(scalars(body), is_shared) if x not in named]


def _needs_masks(index: Scalar, body: Block) -> bool:
    """True if an innermost loop accesses memory in only some iterations. GCC 12 miscompiles some such loops."""
    inside = list(statements(body))
    tests = [*(each.test for each in inside if isinstance(each, If)), *(x.args[1] for x in find("load", scalars(body)))]
    return not any(isinstance(each, For) for each in inside) and any(index in test.variables for test in tests)


def _clipped(loop: For) -> tuple[Scalar, Block]:
    """Folds each test that only the last iterations fail into the loop's bound. Gives the bound and the body."""
    end = loop.index.args[0]
    match loop.body:
        case [If(test, body, ())]:
            others = []
            for each in conjuncts(test):
                step = stride_of(each.args[0], loop.index) if each.op == "negative" else None
                if step is not None and step.is_constant and step.value > 0 and not find("load", [each]):
                    end = minimum(end, ceil_divide(loop.index * step - each.args[0], step))
                else:
                    others.append(each)
            return end, guarded(all_of(others), body)
    return end, loop.body


def _is_independent(lane: Scalar, body: Block) -> bool:
    """Whether each lane writes elements of its own."""
    places = [place for each in statements(body) if isinstance(each, Assign) for place in each.places]
    steps = (stride_of(place.args[0], lane) for place in places)
    return not any(isinstance(each, For | Declare) for each in statements(body)) and all(
        x not in (None, ZERO) for x in steps
    )
