"""Reduces runs of a tile's columns, as for the scales of a quantised result, before the rest of the epilogue.

A run lies in four lanes. What the later stores need too is kept for them, packed if it is narrow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusion.ir.arithmetic import apply
from fusion.ir.index import less
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import Scalar, as_index, node, variable
from fusion.lowering.matmul.elements import OCTET, Element, across_row, drawn_here, unrounded
from fusion.lowering.matmul.frame import Frame, by_one_lane, call, value_of
from fusion.lowering.simt.kernel import Assign, Block, Declare, Epilogue, For, Kernel, Pipeline, Statement, loops
from fusion.scheduler.formulas import Blockwise
from fusion.scheduler.gemm.config import WARP_ROWS
from fusion.scheduler.schedule.buffers import LOCAL, Buffer, buffers_in, load, read
from fusion.scheduler.schedule.computes import Accumulate, Rewrite, expressions
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.tma import ROW_BYTES


def reduce_runs(kernel: Kernel) -> Kernel:
    frame = Frame.of(kernel)
    if (blocks := frame.work.blocks) is None:
        return kernel
    slab, run = variable("slab", frame.tiling.slabs), variable("run", frame.tiling.width // blocks.columns)
    octet, half, second = variable("octet", blocks.columns // OCTET), variable("half", 2), variable("second", 2)
    first = Element(frame, slab, run * (blocks.columns // OCTET), half)
    element = replace(first, octet=first.octet + octet, second=second)
    body, hidden = drawn_here(frame, "run", expressions([*frame.work.kept, *blocks.reductions]))

    def restate(x: Scalar) -> Scalar:
        return hidden(element.restate()(x))

    for number, totals in enumerate(_rounds(blocks)):
        places = [first.total(each.buffers[0]) for each in totals]
        starts, adds, joins = [], [], []
        for each, total in zip(totals, places):
            starts.append(Assign((total,), each.combiner.identity([total.dtype])))
            adds.append(Assign((total,), each.combiner.combine((total,), tuple(map(restate, each.values)))))
            joins.append(Assign((total,), (across_row(each.combiner.ops[0], total),)))
        add = (For(second, ParallelType.vectorize, tuple(adds)),) if number else _keeping(element, restate, adds)
        body += (
            *loops([half], tuple(starts)),
            *loops([octet, half], add),
            *(loops([half], tuple(joins)) if _are_shared(frame, blocks) else ()),
        )
    kept = [element.own(each.buffer).attr for each in frame.work.kept]
    declared = map(Declare, (*kept, *(first.total(each.buffers[0]).attr for each in blocks.reductions)))
    packed = (call("keep_packed", each) for each in kept if each.dtype.itemsize < 4)
    reduction = *declared, *loops([run, slab], body), *packed, *_stores(frame, blocks)
    before = {Pipeline: tuple(_prefetches(frame)), Epilogue: reduction}
    return kernel.rewritten(lambda each: (*before.get(type(each), ()), each))


def _rounds(blocks: Blockwise) -> list[list[Accumulate]]:
    """Totals share a pass over the run, until one needs another of that pass."""
    rounds: list[list[Accumulate]] = [[]]
    for total in blocks.reductions:
        needed = buffers_in(total.values)
        if any(each.buffers[0] in needed for each in rounds[-1]):
            rounds.append([])
        rounds[-1].append(total)
    return rounds


def _keeping(element: Element, restate: Rewrite, adds: Sequence[Assign]) -> Block:
    """For one pair of columns: computes the values that are kept, and then adds to the totals."""
    second, kept = element.second, element.frame.work.kept
    values: dict[Scalar, Scalar] = {}
    pairs, packs = [], []
    for each in kept:
        place = element.own(each.buffer)
        if each.buffer.dtype.itemsize == 2 and (wide := unrounded(each.value)) is not each.value:
            pairs.append(pair := Buffer(f"{each.buffer.name}_pair", wide.dtype, LOCAL, as_index(2)))
            packs.append(call("set_pair", place.attr, place.args[0] - second, pair))
            values[load(pair, second)] = restate(wide)
        else:
            values[place] = restate(each.value)
    compute = [For(second, ParallelType.vectorize, (Assign(tuple(values), tuple(values.values())),))] if kept else []
    return *map(Declare, pairs), *compute, *packs, For(second, ParallelType.vectorize, tuple(adds))


def _prefetches(frame: Frame) -> Iterator[Statement]:
    work, tiling = frame.work, frame.tiling
    for view in work.prefetched:
        width = math.gcd(tiling.width, ROW_BYTES // view.buffer.dtype.itemsize)
        if (
            view.inner is work.columns
            and width * view.buffer.dtype.itemsize >= VECTOR_BYTES
            and (boxes := view.mapped(width, WARP_ROWS))
        ):
            slab, box = variable("slab", tiling.slabs), variable("box", tiling.width // width)
            corner = boxes.corner(Element(frame, slab, box * (width // OCTET)).corner)
            yield by_one_lane(*loops([slab, box], (call("tma_prefetch", boxes, *corner),)))


def _are_shared(frame: Frame, blocks: Blockwise) -> bool:
    """Whether all the lanes of a row need its totals."""
    totals = {each.buffers[0] for each in blocks.reductions}
    terms = [value for each in blocks.reductions for value in each.values]
    return bool(frame.work.stores) or not totals.isdisjoint(buffers_in(terms))


def _stores(frame: Frame, blocks: Blockwise) -> Block:
    """Each lane of a row stores other totals: for either half, and for either of two runs."""
    runs, octets, lane = frame.tiling.width // blocks.columns, blocks.columns // OCTET, frame.lane % 4
    together = 2 - runs % 2
    slab, lap = variable("slab", frame.tiling.slabs), variable("lap", runs // together)

    def of_lane(lane: Scalar) -> Element:
        return Element(frame, slab, (lap * together + lane // 2 % together) * octets, lane % 2)

    def halve(total: Accumulate, even: Scalar, odd: Scalar, distance: int) -> Scalar:
        """Of two lanes this far apart, each keeps one of the values, and gets the other's part of it."""
        bit = frame.lane // distance % 2
        kept, given = (apply("where", less(bit, 1), *pair) for pair in ((even, odd), (odd, even)))
        received = node("shuffle", (given, frame.lane + distance - 2 * distance * bit), given.dtype)
        return kept if _are_shared(frame, blocks) else total.combiner.combine((kept,), (received,))[0]

    def own(total: Accumulate) -> Scalar:
        parts = [of_lane(as_index(each)).total(total.buffers[0]) for each in range(4)]
        return halve(total, halve(total, parts[0], parts[1], 1), halve(total, parts[2], parts[3], 1), 2)

    element = of_lane(lane)
    restate = element.restate({read(each.buffers[0]): own(each) for each in blocks.reductions})
    results = [Buffer(f"run_result{number}", store.value.dtype) for number, store in enumerate(blocks.stores)]
    values = tuple(restate(store.value) for store in blocks.stores)
    body: Block = *map(Declare, results), Assign(tuple(map(value_of, results)), values)
    for store, result in zip(blocks.stores, results):
        body += element.write(store, value_of(result), less(lane, 2 * together))
    return loops([lap, slab], body) if results else ()
