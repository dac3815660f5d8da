"""Blockwise reductions in an epilogue: reductions over each block of 8 to 128 adjacent columns of a row.

They give the scales of a quantised result, or sums over the heads of attention logits. A row lies in four lanes, so
each lane first reduces its own elements, and shuffles do the rest. They run before the elementwise part of the
epilogue, which may read their totals. If it does not, they may run with it, and share its staged inputs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from fusion.ir.arithmetic import Rewriter, apply
from fusion.ir.index import less
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ZERO, Scalar, as_index, find
from fusion.lowering.simt.kernel import Assign
from fusion.lowering.tile.cta import Cta, RowReduction, shuffle_xor
from fusion.lowering.tile.epilogue.output_tile import Interior, OutputTile
from fusion.lowering.tile.fragments import Element, ElementFunction, Fragment, RowFragment
from fusion.scheduler.formulas import Blockwise
from fusion.scheduler.schedule.buffers import SHARED, buffers_in, load, read
from fusion.scheduler.schedule.computes import Accumulate, Define, Rewrite, Store, expressions
from fusion.scheduler.tma import SWIZZLE_BYTES, TmaView

FENCED_COLUMNS = 32


def prefetch_inputs(output: OutputTile, views: Iterable[TmaView]) -> None:
    """Before the mainloop, starts to bring into L2 the inputs that the reductions load from global memory."""
    cta, mma, grid = output.cta, output.mma, output.tile.grid
    for view in views:
        itemsize = view.buffer.dtype.itemsize
        width = math.gcd(grid.tile_n, SWIZZLE_BYTES // itemsize)
        is_wide = view.inner is grid.n and width * itemsize >= VECTOR_BYTES
        if is_wide and (tensor_map := view.tensor_map(width, mma.layout.rows)):
            with cta.elect_one():
                for m in cta.unrolled("m", mma.mma_tiles):
                    for box in cta.unrolled("box", grid.tile_n // width):
                        corner = output.warp_corner(Element(m, box * (width // mma.layout.block_columns)))
                        cta.call("tma_prefetch", tensor_map, *tensor_map.coordinates(corner))


def reduce_blockwise(
    output: OutputTile,
    accumulator: Fragment,
    blockwise: Blockwise,
    cached: Sequence[Define],
    *,
    are_read: bool,
    interior: Interior | None = None,
) -> None:
    """Computes and stores the reductions. `are_read` says whether the elementwise part reads their totals.

    The `cached` values, which both need, are computed on the way and left in registers, packed if they are narrow.
    With `interior`, the stores get a second copy without guards, for a kernel in which they are much of the work.
    """
    cta, mma, columns, width = output.cta, output.mma, accumulator.columns, blockwise.columns
    cache = {x: cta.fragment(x.buffer.name, mma, columns, x.buffer.dtype) for x in cached}
    totals = _declare_totals(output, blockwise, columns)
    for value, fragment in cache.items():
        output.provide(read(value.buffer), fragment.__getitem__)
    for reduction, total in totals.items():
        output.provide(read(reduction.buffers[0]), total.__getitem__)
    rounds = _rounds(blockwise.reductions)
    all_lanes_need_totals = are_read or len(rounds) > 1
    # Two packed values free no register of the accumulator. Unless it is fenced, ptxas then works ahead, and spills.
    is_tight = sum(x.buffer.dtype.itemsize == 2 for x in cached) > 1
    part_width = min(width, FENCED_COLUMNS) if is_tight else width

    for block in cta.unrolled("block", columns // width):
        for m in cta.unrolled("m", mma.mma_tiles):
            window = m, block * width, width
            delayed = output.delay_random_draws(expressions([*cached, *blockwise.reductions]))

            def at(formula: Scalar, delayed: Rewrite = delayed) -> ElementFunction:
                return lambda element: delayed(output.at(element)(formula))

            for reductions in rounds:
                own = [RowReduction(totals[x].window(*window), x.combiner, at(x.values[0])) for x in reductions]
                for total, combiner, _ in own:
                    cta.fill(total, *combiner.identity([total.dtype]))
                for part in cta.unrolled("part", width // part_width):
                    span = m, block * width + part * part_width, part_width
                    made = cache.items() if reductions is rounds[0] else ()
                    producing = {fragment.window(*span): at(x.value) for x, fragment in made}
                    cta.reduce_rows(accumulator.window(*span), *own, producing=producing, vectorize=True)
                    if part_width < width:
                        cta.call("scheduling_fence")
                if all_lanes_need_totals:
                    for total, combiner, _ in own:
                        cta.all_reduce_rows(total, *combiner.ops)

    unpacked = buffers_in(expressions(blockwise.reductions))
    for x, fragment in cache.items():
        if x.buffer in unpacked and fragment.dtype.itemsize < 4:  # The compiler would keep the floats live instead.
            cta.call("keep_packed", fragment.buffer)
    store = functools.partial(_store_totals, blockwise=blockwise, totals=totals, are_joined=all_lanes_need_totals)
    if blockwise.stores and interior:
        with cta.when(interior.test, otherwise=lambda: store(output)):
            store(output.within(interior))
    elif blockwise.stores:
        store(output)


class SubtileReductions:
    """Blockwise reductions that take each subtile's values as the elementwise part of the epilogue computes them."""

    def __init__(self, output: OutputTile, blockwise: Blockwise) -> None:
        self._output, self._blockwise = output, blockwise
        self._totals = _declare_totals(output, blockwise, output.tile.grid.tile_n)
        self.partials = [Store(x.buffers[0], ZERO, *x.values) for x in blockwise.reductions]
        for reduction, total in self._totals.items():
            output.cta.fill(total, *reduction.combiner.identity([total.dtype]))

    def add(self, values: Mapping[Store, Fragment]) -> None:
        for (reduction, total), partial in zip(self._totals.items(), self.partials, strict=True):
            fragment = values[partial]
            self._output.cta.reduce_rows(fragment, RowReduction(total, reduction.combiner, fragment.__getitem__))

    def store(self) -> None:
        _store_totals(self._output, self._blockwise, self._totals, are_joined=False)


def _declare_totals(output: OutputTile, blockwise: Blockwise, columns: int) -> dict[Accumulate, RowFragment]:
    cta, width = output.cta, blockwise.columns
    return {
        x: cta.row_fragment(f"{x.buffers[0].name}_totals", output.mma, x.buffers[0].dtype, columns // width, width)
        for x in blockwise.reductions
    }


def _rounds(reductions: Iterable[Accumulate]) -> list[list[Accumulate]]:
    """Groups the reductions into passes over a block. A new pass starts where one needs a total of the last."""
    rounds: list[list[Accumulate]] = [[]]
    for reduction in reductions:
        needed = buffers_in(reduction.values)
        if any(each.buffers[0] in needed for each in rounds[-1]):
            rounds.append([])
        rounds[-1].append(reduction)
    return rounds


def _store_totals(
    output: OutputTile, blockwise: Blockwise, totals: Mapping[Accumulate, RowFragment], *, are_joined: bool
) -> None:
    """Stores what has one element for each block.

    The four lanes of a row hold the same four totals: of two rows, in two blocks. Each lane stores a different one.
    If they are not joined yet, a reduce-scatter of three shuffles does that, where an all-reduce would take eight.
    """
    cta, mma = output.cta, output.mma
    blocks, n_each = output.tile.grid.tile_n // blockwise.columns, blockwise.columns // mma.layout.block_columns
    at_once, quad_lane = 2 - blocks % 2, cta.lane % mma.layout.lanes_per_row

    def scatter(reduction: Accumulate, even: Scalar, odd: Scalar, distance: int) -> Scalar:
        """Of two lanes this far apart, the first ends with the total of `even`, and the second with that of `odd`."""
        bit = cta.lane // distance % 2
        own, sent = (apply("where", less(bit, 1), *pair) for pair in ((even, odd), (odd, even)))
        received = shuffle_xor(sent, distance)
        return own if are_joined else reduction.combiner.combine((own,), (received,))[0]

    for lap in cta.unrolled("lap", blocks // at_once):
        for m in cta.unrolled("m", mma.mma_tiles):
            lanes = (*map(as_index, range(4)), quad_lane)
            *of_lanes, element = (Element(m, (lap * at_once + x // 2 % at_once) * n_each, x % 2) for x in lanes)
            own = {}
            for x, total in totals.items():
                a, b, c, d = (total[each] for each in of_lanes)
                own[read(x.buffers[0])] = scatter(x, scatter(x, a, b, 1), scatter(x, c, d, 1), 2)
            # All lanes must reach the shuffles, so the values are computed outside the stores' guards.
            values = _after_reads(cta, [*map(output.at(element, own), (store.value for store in blockwise.stores))])
            results = tuple(load(cta.declare("block_result", x.dtype), ZERO) for x in values)
            cta.emit(Assign(results, values))
            for store, result in zip(blockwise.stores, results):
                output.store(store, element, result, less(quad_lane, 2 * at_once))


def _after_reads(cta: Cta, values: Sequence[Scalar]) -> tuple[Scalar, ...]:
    """Reads what the values need of shared memory into registers. A read inside `&&` or `?:` would take a branch."""
    reads = [x for x in find("load", values) if x.attr.memory is SHARED]
    registers = {x: load(cta.declare("vector_value", x.dtype), ZERO) for x in reads}
    for x, register in registers.items():
        cta.assign(register, x)
    return tuple(map(Rewriter(registers), values))
