"""Has the epilogue's rows and columns of words, such as a bias, come into shared memory with a tile's first step."""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.index import less
from fusion.lowering.kernel import Block, Declare, Epilogue, Kernel, Pipeline, Statement, guarded
from fusion.lowering.matmul.frame import Frame, call
from fusion.lowering.matmul.vectors import copied_edges


def copy_edges(kernel: Kernel) -> Kernel:
    frame = Frame.of(kernel)
    if not (edges := list(copied_edges(frame))):
        return kernel
    copies = guarded(less(frame.step, 1), tuple(statement for edge in edges for statement in edge.copy()))
    reads = (statement for edge in edges if edge.is_by_column for statement in edge.read_columns())
    finish = call("sync_warp"), call(f"advance<{frame.tiling.stages + 1}>", frame.edge_slot)

    def fill_in(statement: Statement) -> Block:
        if isinstance(statement, Pipeline):
            return (replace(statement, copies=(*statement.copies, *copies)),)
        return (*reads, statement, *finish) if isinstance(statement, Epilogue) else (statement,)

    return replace(kernel, body=(Declare(frame.edge_slot), *kernel.rewritten(fill_in).body))
