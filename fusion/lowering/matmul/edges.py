"""Has the epilogue's rows and columns of words, such as a bias, come into shared memory with a tile's first step."""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.index import less
from fusion.lowering.matmul.frame import Frame, call
from fusion.lowering.matmul.vectors import fetched_edges
from fusion.lowering.simt.kernel import Block, Declare, Epilogue, Kernel, Pipeline, Statement, guarded


def fetch_edges(kernel: Kernel) -> Kernel:
    frame = Frame.of(kernel)
    if not (edges := list(fetched_edges(frame))):
        return kernel
    held = [edge for edge in edges if edge.is_by_column]
    once = guarded(frame.has_new_columns, tuple(statement for edge in held for statement in edge.copies()))
    others = (statement for edge in edges if edge not in held for statement in edge.copies())
    copies = guarded(less(frame.step, 1), (*once, *others))
    fetches = tuple(fetch for edge in edges for fetch in edge.fetches())
    reads = guarded(frame.has_new_columns, tuple(statement for edge in held for statement in edge.read_columns()))
    finish = call("sync_warp"), call(f"advance_stage<{frame.tiling.stages + 1}>", frame.edge_slot)

    def fill_in(statement: Statement) -> Block:
        if isinstance(statement, Pipeline):
            return (replace(statement, fetches=(*statement.fetches, *fetches), copies=(*statement.copies, *copies)),)
        return (*reads, statement, *finish) if isinstance(statement, Epilogue) else (statement,)

    declared = map(Declare, (frame.edge_slot, *(edge.registers for edge in held)))
    return replace(kernel, body=(*declared, *kernel.rewritten(fill_in).body))
