"""A warp's partial sums down the columns of a tile, as for a bias's gradient.

A thread first adds the rows that it holds, over all its MMA tiles. Eight lanes then share each column. They join their
sums by a reduce-scatter, so that each is left with different columns to store.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusion.ir.arithmetic import all_of, apply
from fusion.ir.index import less
from fusion.ir.scalar import ZERO, Scalar, as_index, constant, node
from fusion.lowering.simt.kernel import Assign
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.fragments import Element, Fragment
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import Buffer, load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Axis


class PartialColumnSums:
    """Each of `partials` has a value to add up, and the place of its partial sum along `parts` and the columns."""

    def __init__(self, output: OutputTile, partials: Sequence[Store], parts: Axis, subtile_n: int) -> None:
        self.partials, self._output, self._parts, layout = partials, output, parts, output.mma.layout
        self._count = subtile_n // layout.lanes_per_row
        self._sums = {x: output.cta.declare("column_sums", x.value.dtype, self._count) for x in partials}

    def add(self, values: Mapping[Store, Fragment]) -> None:
        """Adds one subtile. Subtiles go down before they go across, so the last MMA tile's completes its columns."""
        output, cta, each = self._output, self._output.cta, self._output.mma.layout.columns_per_lane
        for partial, sums in self._sums.items():
            fragment, zero = values[partial], constant(0, sums.dtype)
            for element in cta.elements(fragment):
                is_real = less(output.position(element)[output.tile.grid.m], output.tile.row_end)
                total = load(sums, (element.n - fragment.first.n) * each + element.j)
                cta.assign(total, apply("add", total, apply("where", is_real, fragment[element], zero)))
            with cta.when(less(output.mma.mma_tiles - 2, fragment.first.m)):
                self._store(partial, sums, fragment.first)
                for number in cta.unrolled("column", self._count):
                    cta.assign(load(sums, number), zero)

    def _store(self, partial: Store, sums: Buffer, first: Element) -> None:
        output, cta, mma, grid = self._output, self._output.cta, self._output.mma, self._output.tile.grid
        start, count, is_owner = _reduce_scatter(cta, sums, self._count, mma.layout.lanes_per_row)
        warps, each = mma.warpgroups * mma.atom.warps, mma.layout.columns_per_lane
        part = output.tile.origin[grid.m] // grid.tile_m * warps + cta.warp % warps
        for number in cta.unrolled("column", count):
            element = Element(ZERO, first.n + (start + number) // each, ZERO, (start + number) % each)
            position = {self._parts: part, grid.n: output.position(element)[grid.n]}
            with cta.when(all_of((is_owner, *(less(at, axis.extent) for axis, at in position.items())))):
                cta.assign(load(partial.buffer, output.tile.evaluate(partial.offset, position)), load(sums, number))


def _reduce_scatter(cta: Cta, sums: Buffer, count: int, stride: int) -> tuple[Scalar, int, Scalar]:
    """Adds up the `count` sums of the lanes that are multiples of `stride` apart.

    Each lane's first registers end with some consecutive totals. Returns the number of its first total, how many it
    has, and whether it is the one lane that should store them.
    """
    start, owns, distance = ZERO, [], WARP // 2
    while distance >= stride:
        bit = cta.lane // distance % 2
        half, is_split = (count // 2, True) if count % 2 == 0 else (count, False)
        places, totals = [load(sums, as_index(number)) for number in range(half)], []
        for number, low in enumerate(places):
            high = load(sums, as_index(half + number)) if is_split else low
            kept, sent = (apply("where", less(bit, 1), *pair) for pair in ((low, high), (high, low)))
            totals.append(apply("add", kept, node("shuffle", (sent, cta.lane + distance * (1 - 2 * bit)), sums.dtype)))
        cta.emit(Assign(tuple(places), tuple(totals)))
        start, count, distance = start + bit * half * is_split, half, distance // 2
        owns += [] if is_split else [less(bit, 1)]
    return start, count, all_of(owns)
