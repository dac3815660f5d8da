"""Sums a function of A along K, such as the squares for an RMS norm, from the tiles that the MMAs read anyway."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fusion.ir.arithmetic import all_of, substitute
from fusion.ir.index import less
from fusion.ir.scalar import Scalar
from fusion.lowering.programs.gemm.accumulators import Accumulators
from fusion.lowering.simt.kernel import Assign
from fusion.lowering.tile.cta import Cta, RowReduction, across_row
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.fragments import Element, Fragment, RowFragment
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.scheduler.gemm.problem import GemmProblem, RowSums
from fusion.scheduler.schedule.buffers import read


def add_row_sums(cta: Cta, problem: GemmProblem, accumulators: Accumulators, a: SharedTile) -> None:
    """Adds one k-tile of A to the running sums. The mainloop does this while that k-tile's MMAs run."""
    if problem.row_sums is None:
        return
    mma, (a_load,) = accumulators.results[0].mma, problem.contraction.a

    def term(formula: Scalar, fragment: Fragment, element: Element) -> Scalar:
        return substitute(formula, {a_load: fragment[element]})

    for m in cta.unrolled("m", mma.mma_tiles):
        fragment = cta.subtile_fragment("a_fragment", mma, Element(m), a.columns, a.dtype)
        cta.copy(cta.atoms.ldmatrix, a.window(mma.warp_row(m), rows=mma.layout.rows), fragment)
        pairs = zip(problem.row_sums.totals, accumulators.row_sums)
        sums = (RowReduction(total, x.combiner, functools.partial(term, x.values[0], fragment)) for x, total in pairs)
        cta.reduce_rows(fragment, *sums)
    cta.sync_warp()  # All lanes have read the stage before one of them releases it.


def finish_row_sums(output: OutputTile, row_sums: RowSums, totals: Sequence[RowFragment]) -> None:
    """Joins the lanes' sums, and makes the stores that have one element for each row."""
    cta = output.cta
    for x, total in zip(row_sums.totals, totals, strict=True):
        output.provide(read(x.buffers[0]), total.__getitem__)
    # Every lane of a row, in every tile along N, has the same sums. One of them stores.
    is_first = all_of((less(cta.lane % output.mma.layout.lanes_per_row, 1), less(output.tile.column, 1)))
    for element in cta.elements(totals[0]):
        cta.emit(Assign(tuple(x[element] for x in totals), tuple(across_row(x, "sum", element) for x in totals)))
        for store in row_sums.stores:
            output.store(store, element, output.at(element)(store.value), is_first)
