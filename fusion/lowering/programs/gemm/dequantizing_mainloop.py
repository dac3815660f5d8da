"""The mainloop for a quantised weight, which is the kernel's A: threads compute its fragments from the codes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from fusion.ir.arithmetic import apply, cast, substitute
from fusion.ir.dtypes import DataType
from fusion.ir.index import is_multiple, less, minimum
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index, constant, node
from fusion.lowering.programs.gemm.accumulators import Accumulators
from fusion.lowering.programs.gemm.mainloop import Mainloop
from fusion.lowering.tile.codes import field_as_float, reinterpreted
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element, Fragment, RowFragment, TiledMma
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.gemm.dequantization import CHUNK_K, FLOAT8S, TILE_K, QuantizedWeight
from fusion.scheduler.schedule.buffers import Buffer, load


class DequantizingMainloop(Mainloop):
    """Dequantises half a k-tile into one set of registers, while the tensor cores read the other half from another."""

    def run(self, tile: WorkTile, accumulators: Accumulators) -> None:
        cta, pipeline, read = self._cta, self._pipeline, self._read
        weights = [WeightFragments(cta, self._mma, tile, each) for each in self._problem.quantized]
        cta.fence_operand(accumulators.results[0])
        for k_tile in cta.loop("k_tile", tile.k_tiles):
            for weight in weights:
                weight.advance_scales(k_tile)
            stage = pipeline.wait(read)
            for column in range(0, TILE_K, CHUNK_K):
                a = [each.dequantize(codes[stage], k_tile, column) for each, codes in zip(weights, self._operands.a)]
                b = self._operands.b[stage].window(0, column, rows=accumulators.of_a(0).columns, columns=CHUNK_K)
                with cta.mma_group():
                    for number, fragment in enumerate(a):
                        cta.mma(accumulators.of_a(number), fragment, b, accumulate=TRUE if column else less(0, k_tile))
                cta.mma_wait(pending=1)  # The other half's MMAs have ended, so its registers are free.
                if not column:
                    with cta.when(less(0, k_tile)):
                        pipeline.release(self._previous_stage)
            cta.sync_warp()  # All lanes have read the codes before one of them releases the stage.
            cta.assign(self._previous_stage, stage)
            read.advance()
        cta.mma_wait(pending=0)
        cta.fence_operand(accumulators.results[0])
        pipeline.release(self._previous_stage)


class WeightFragments:
    """One weight's registers for one output tile.

    Threads load the scales of their own rows from global memory, one k-tile ahead. Each load has a variable to itself,
    as packing it into an array would wait for it.
    """

    def __init__(self, cta: Cta, mma: TiledMma, tile: WorkTile, weight: QuantizedWeight) -> None:
        self._cta, self._mma, self._tile, self._weight = cta, mma, tile, weight
        self._halves = [cta.fragment("weights", mma, CHUNK_K, weight.dtype) for _ in range(TILE_K // CHUNK_K)]
        self._scales = {x: cta.row_fragment("scales", mma, x.dtype, TILE_K // n, n) for x, n in weight.scales}
        self._next = {
            (x, element): load(cta.declare("next_scale", x.dtype), ZERO)
            for x, fragment in self._scales.items()
            for element in _first_of_each_group(fragment)
        }
        for (x, element), register in self._next.items():
            cta.assign(register, self._scale(x, element, ZERO))

    def advance_scales(self, k_tile: Scalar) -> None:
        """Takes the scales of this k-tile, and starts to load those of the next."""
        for (x, element), register in self._next.items():
            self._cta.assign(self._scales[x][element], register)
            if self._tile.grid.k.index in x.variables:
                self._cta.assign(register, self._scale(x, element, k_tile + 1))

    def dequantize(self, codes: SharedTile, k_tile: Scalar, column: int) -> Fragment:
        """The half of the k-tile that starts at `column`, as an MMA's operand."""
        cta, mma, fragment = self._cta, self._mma, self._halves[column // CHUNK_K]
        first = column // self._weight.codes_per_element
        for m in cta.unrolled("m", mma.mma_tiles):
            words = cta.declare("codes", DataType.Int32, mma.layout.registers(CHUNK_K) // 2)
            function = f"load_codes<{self._weight.code_bits}, {codes.columns}>"
            cta.call(function, words, codes.buffer, codes.offset, mma.warp_row(m), first, cta.lane)
            cta.map(fragment.window(m), functools.partial(self._value, words, k_tile, column), vectorize=True)
        cta.fence_operand(fragment)
        return fragment

    def _value(self, words: Buffer, k_tile: Scalar, column: int, e: Element) -> Scalar:
        weight, grid, origin = self._weight, self._tile.grid, self._tile.at(k_tile).origin
        in_k_tile = e._replace(n=e.n + column // self._mma.layout.block_columns)
        at = origin | {grid.m: origin[grid.m] + self._mma.row(e), grid.k: origin[grid.k] + self._mma.column(in_k_tile)}
        known = {axis.index: position for axis, position in at.items() if axis.index.variables}
        known |= {x: fragment[in_k_tile] for x, fragment in self._scales.items()}
        wide = substitute(weight.value, known | self._unpacked(words, e))
        if not is_multiple(grid.k.extent, TILE_K):  # TMA pads the codes with zeros, whose values may not be finite.
            wide = apply("where", less(at[grid.k], grid.k.extent), wide, constant(0, wide.dtype))
        return node("cast", (wide,), weight.dtype)  # It is not simplified, so that pairs are rounded together.

    def _unpacked(self, words: Buffer, e: Element) -> dict[Scalar, Scalar]:
        """The load of an element's code, and each of its bit fields, in terms of the words that `load_codes` gave."""
        weight, layout, dtype = self._weight, self._mma.layout, self._weight.codes.dtype
        word = load(words, e.i * (CHUNK_K // layout.block_columns) + e.n)
        if weight.code_bits == 8:
            pair, element = word, _from_byte(word, e.j)
        else:
            pair = _from_byte(word, self._cta.lane % layout.lanes_per_row)
            element = word if dtype is DataType.Int32 else pair
        if dtype in FLOAT8S:
            element = reinterpreted(cast(element, DataType.Byte), dtype)
        floats = {
            x: apply("where", less(e.j, 1), *(field_as_float(pair, each) for each in two)) for x, two in weight.fields
        }
        return {weight.codes: cast(element, dtype), **floats}

    def _scale(self, x: Scalar, element: Element, k_tile: Scalar) -> Scalar:
        """The load `x` for an element's group. Past the last row or the end of K, the last one stands in."""
        tile, grid = self._tile.at(k_tile), self._tile.grid
        offsets = {grid.m: self._mma.row(element), grid.k: element.n * self._mma.layout.block_columns}
        return tile.evaluate(x, {axis: minimum(tile.origin[axis] + n, axis.extent - 1) for axis, n in offsets.items()})


def _first_of_each_group(scales: RowFragment) -> Iterator[Element]:
    layout = scales.layout
    blocks = (column // layout.block_columns for column in range(0, TILE_K, scales.block_width or TILE_K))
    for position in itertools.product(range(scales.mma_tiles), blocks, range(layout.rows_per_lane)):
        yield Element(*map(as_index, position))


def _from_byte(word: Scalar, byte: Scalar) -> Scalar:
    return apply("bitwise_right_shift", word, cast(byte * 8, word.dtype))
