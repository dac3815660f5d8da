"""Prints kernel IR as C++ for a CPU."""

from __future__ import annotations

from fusion.backends.code import KernelCode
from fusion.backends.statements import StatementPrinter, parameters_of
from fusion.ir.arithmetic import all_of, conjuncts
from fusion.ir.index import ceil_divide, minimum, stride_of
from fusion.ir.scalar import ZERO, Scalar, find
from fusion.lowering.kernel import Assign, Block, For, If, Kernel, guarded, scalars, statements
from fusion.lowering.signature import Signature
from fusion.scheduler.nest import ParallelType

_GRID = (ParallelType.grid_x, ParallelType.grid_y)


def print_kernel(kernel: Kernel, signature: Signature, name: str, comment: str, *, wide_indices: bool) -> KernelCode:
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
        for member in ("Team team", *declared):
            printer.line(f"{member};")
    printer.line("")
    with printer.scope(f"KERNEL void {name}(Call* call)"):
        function = "for_each_block_checked" if find("checked", scalars(kernel.body)) else "for_each_block"
        with printer.scope(f"{function}(call->team, [=](index_t bx, index_t by)", end="});"):
            printer.line(f"run_block({', '.join(['bx', 'by', *(f'call->{each.name}' for each in parameters)])});")
    return KernelCode(name, printer.text, "".join(each.format for each in parameters), (1, 1, 1))


class _Printer(StatementPrinter):
    def __init__(self, lanes: set[Scalar]) -> None:
        super().__init__()
        self.lanes = lanes

    def loop(self, loop: For) -> None:
        end, body = _clipped(loop)
        bound = self.expressions(end)[end]
        if not end.is_constant and not bound.isidentifier():
            bound = self.temporary(end.dtype, bound)
        if loop.index not in self.lanes or not _is_independent(loop.index, body):
            self.counted_loop(loop, bound, body)
            return
        # A check can leave the loop, which SIMD lanes cannot, so those that all lanes share come first.
        checks = [x for x in find("checked", scalars(body)) if x not in self.indices]
        if not checks:
            self.counted_loop(loop, bound, body, "omp simd")
        elif all(isinstance(each, Assign) for each in body) and not any(loop.index in x.variables for x in checks):
            outside = dict(self.indices)
            with self.scope(f"if ({bound} > 0)"):
                for check in checks:
                    self.indices[check] = self.expressions(check)[check]
                self.counted_loop(loop, bound, body, "omp simd")
            self.indices = outside
        else:
            self.counted_loop(loop, bound, body)


def _clipped(loop: For) -> tuple[Scalar, Block]:
    """Where a loop ends and what is left of its body, once each test that only its last turns fail is a bound."""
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
    return not any(isinstance(each, For) for each in statements(body)) and all(x not in (None, ZERO) for x in steps)
