"""Where the tensor cores leave a tile's sums, and formulas restated at one of a thread's own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter, all_of, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import known_divisor, less, minimum
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index, node, variable
from fusion.lowering.matmul.frame import Frame, extent_of
from fusion.lowering.matmul.vectors import fetched_edges
from fusion.lowering.simt.kernel import Assign, Block, guarded, let
from fusion.scheduler.gemm.config import GROUP_WARPS, SLAB, WARP_ROWS
from fusion.scheduler.schedule.buffers import LOCAL, Buffer, load, read
from fusion.scheduler.schedule.computes import Rewrite, Store
from fusion.scheduler.schedule.intrinsics import intrinsic, is_random
from fusion.scheduler.schedule.nest import Axis

OCTET = 8
LONGEST_RUN = 256


@dataclass(frozen=True)
class Element:
    """Of each eight columns of its warp's 16 rows in a slab, a thread holds a pair in each half of those rows."""

    frame: Frame
    slab: Scalar
    octet: Scalar
    half: Scalar = ZERO
    second: Scalar = ZERO

    @property
    def top(self) -> Scalar:
        """The warp's first row in this slab, among the tile's."""
        return (self.frame.first_slab() + self.slab) * SLAB + self.frame.warp % GROUP_WARPS * WARP_ROWS

    @property
    def corner(self) -> dict[Axis, Scalar]:
        """The warp's first point in this slab and octet."""
        frame, rows, columns = self.frame, self.frame.work.rows, self.frame.work.columns
        column = frame.origin[columns] + self.octet * OCTET
        return {frame.work.contraction.batch: frame.tile_batch, rows: frame.origin[rows] + self.top, columns: column}

    @property
    def position(self) -> dict[Axis, Scalar]:
        rows, columns, lane, corner = self.frame.work.rows, self.frame.work.columns, self.frame.lane, self.corner
        row, column = self.half * 8 + lane // 4, lane % 4 * 2 + self.second
        return corner | {rows: corner[rows] + row, columns: corner[columns] + column}

    def total(self, reduced: Buffer) -> Scalar:
        """The register that has this reduction over the element's run of columns."""
        tiling, blocks = self.frame.tiling, self.frame.work.blocks
        assert blocks is not None
        runs = tiling.width // blocks.columns
        kept = Buffer(f"{reduced.name}_totals", reduced.dtype, LOCAL, as_index(tiling.slabs * runs * 2))
        return load(kept, (self.slab * runs + self.octet * OCTET // blocks.columns) * 2 + self.half)

    def row_sum(self, number: int) -> Scalar:
        """The register that has this sum along K over the element's row. It follows the products', to be split too."""
        frame, slabs = self.frame, self.frame.tiling.slabs
        return load(frame.sums, frame.first_sum(as_index(slabs), 0) + (self.slab + number * slabs) * 2 + self.half)

    def own(self, value: Buffer) -> Scalar:
        """The register that has this element of a value which the tile keeps whole."""
        slabs, in_slab = self.frame.tiling.slabs, self.frame.tiling.width // 2
        return load(replace(value, size=as_index(slabs * in_slab)), self.slab * in_slab + self._in_slab)

    @property
    def _in_slab(self) -> Scalar:
        return self.octet * 4 + self.half * 2 + self.second

    def restate(self, given: Mapping[Scalar, Scalar] | None = None) -> Rewrite:
        """Beyond an edge, values repeat the last, so that no load needs a guard."""
        frame, work = self.frame, self.frame.work
        known = {axis.index: minimum(index, axis.extent - 1) for axis, index in self.position.items()}
        known[work.columns.index] = self._column_inside()
        for number, buffer in enumerate(work.contraction.sums):
            known[read(buffer)] = load(frame.sums, frame.first_sum(self.slab, number) + self._in_slab)
        known |= {read(each.buffer): self.own(each.buffer) for each in work.kept}
        for total in work.blocks.reductions if work.blocks else ():
            known[read(total.buffers[0])] = self.total(total.buffers[0])
        for number, total in enumerate(work.row_sums.totals if work.row_sums else ()):
            known[read(total.buffers[0])] = self.row_sum(number)
        for edge in fetched_edges(frame):
            (x,), axis = edge.vectors.loads, edge.vectors.axis
            in_tile = self.position[axis] - frame.origin[axis]
            known[x] = edge.of_column(self.octet, self.second) if edge.is_by_column else edge.at(in_tile)
        known.pop(ZERO, None)
        return Rewriter({**known, **(given or {})}, _round_in_place)

    def _column_inside(self) -> Scalar:
        """It repeats the last whole run that divides the columns, so that a run's loads differ by constants."""
        columns, position = self.frame.work.columns, self.position[self.frame.work.columns]
        run = math.gcd(known_divisor(columns.extent), self.frame.tiling.width, LONGEST_RUN)
        if run < OCTET:
            inside = self.second if run > 1 else ZERO
            return minimum(position - inside, columns.extent - min(run, 2)) + inside
        start = self.frame.origin[columns] + self.octet // (run // OCTET) * run
        return minimum(start, columns.extent - run) + position - start

    def write(self, store: Store, value: Scalar, test: Scalar = TRUE) -> Block:
        frame, position = self.frame, self.position
        limits = {axis: axis.extent for axis in position} | {frame.work.rows: frame.high}
        is_inside = all_of((test, *(less(at, limits[axis]) for axis, at in position.items())))
        place = load(store.buffer, frame.at_origin(store.offset, position))
        return guarded(is_inside, (Assign((place,), (cast(value, store.buffer.dtype),)),))


def drawn_here(frame: Frame, name: str, values: Iterable[Scalar]) -> tuple[Block, Rewrite]:
    """Statements, and a rewrite of the values, that keep their random numbers from being drawn any earlier.

    They need no sums, so the compiler would draw all of a tile's at once, and run out of registers.
    Each place needs its own `name`, as a loop of one turn makes no scope.
    """
    if not is_random(values):
        return (), Rewriter({})
    tx = variable(f"{name}_tx", extent_of(frame.tx))
    return let(tx, intrinsic("hidden", frame.tx)), Rewriter({frame.tx: tx})


def across_row(reduction: str, x: Scalar) -> Scalar:
    """Joins the values of the four lanes that share a row."""
    return node("warp_reduce", (x,), x.dtype, (reduction, 4, 1))


def unrounded(x: Scalar) -> Scalar:
    """Floats are narrowed as they are moved, two to an instruction."""
    return x.args[0] if x.op == "cast" and x.dtype.is_narrow and x.args[0].dtype is DataType.Float else x


def _round_in_place(x: Scalar) -> Scalar | None:
    if x.op == "cast" and x.dtype is DataType.Float and x.args[0].dtype is DataType.BFloat16:
        wide = unrounded(x.args[0])
        return None if wide is x.args[0] else intrinsic("round_to_bf16", wide)
    return None
