"""Computes the stores from the sums, where the tensor cores leave them: 16 rows a warp, and column pairs a lane.

Each warp works alone, a piece of 16 rows and a chunk of columns at a time. Tensors that TMA can address pass through a
few buffers of the warp's own, so that their traffic is asynchronous and in whole lines. Threads access the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import all_of
from fusion.ir.dtypes import DataType
from fusion.ir.index import less
from fusion.ir.scalar import FALSE, TRUE, Scalar, as_index, variable
from fusion.lowering.matmul.elements import OCTET, Element, drawn_here, unrounded
from fusion.lowering.matmul.frame import (
    SWIZZLE_BYTES,
    Frame,
    barriers,
    by_one_lane,
    call,
    initialized,
    value_of,
)
from fusion.lowering.simt.kernel import (
    Assign,
    Block,
    Declare,
    Epilogue,
    For,
    Kernel,
    Pipeline,
    Statement,
    guarded,
    loops,
)
from fusion.scheduler.gemm.config import WARP_ROWS
from fusion.scheduler.schedule.buffers import LOCAL, SHARED, Buffer, load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.tma import TensorMap


def lower_epilogue(kernel: Kernel) -> Kernel:
    epilogue = _Epilogue(Frame.of(kernel))

    def fill_in(statement: Statement) -> Block:
        if isinstance(statement, Pipeline):
            return *epilogue.first_fetches(), statement
        return epilogue.pieces() if isinstance(statement, Epilogue) else (statement,)

    # Shared memory must outlast the stores that read it.
    drain = (by_one_lane(call("tma_store_wait<0>")),) if epilogue.outputs else ()
    setup = initialized(epilogue.arrived, 1) if epilogue.inputs else ()
    body = *[Declare(epilogue.had)] * bool(epilogue.inputs), *kernel.rewritten(fill_in).body, *drain
    return replace(kernel, body=body, setup=(*kernel.setup, *setup))


@dataclass(frozen=True)
class _Staged:
    tensor_map: TensorMap
    boxes: Buffer
    fragment: Buffer


class _Epilogue:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.work, self.tiling = frame, frame.work, frame.tiling
        self.piece = variable("piece", self.tiling.pieces)
        self.pair, self.second = variable("pair", self.tiling.chunk // 4), variable("second", 2)
        self.results = {
            store: self._fragment(f"result{number}", unrounded(store.value).dtype)
            for number, store in enumerate(self.work.stores)
        }
        self.inputs: dict[Scalar, _Staged] = {}
        self.outputs: dict[Store, _Staged] = {}
        for number, (access, tensor_map) in enumerate(self.work.staged(self.tiling).items()):
            size = as_index(self.tiling.warps * self.tiling.buffers * math.prod(tensor_map.box))
            boxes = Buffer(f"boxes{number}", tensor_map.view.buffer.dtype, SHARED, size, alignment=SWIZZLE_BYTES)
            if isinstance(access, Store):
                self.outputs[access] = _Staged(tensor_map, boxes, self.results[access])
            else:
                self.inputs[access] = _Staged(tensor_map, boxes, self._fragment(f"given{number}", access.dtype))
        self.had = Buffer("had", DataType.Index)
        """How many tiles the warp has finished."""
        self.arrived = barriers("arrived", self.tiling.warps * self.tiling.buffers)

    def first_fetches(self) -> Block:
        """While the products run, the first pieces of each input come into shared memory, and the rest into L2."""
        if not self.inputs:
            return ()
        ahead = self.tiling.buffers
        early, late = variable("early", ahead), variable("late", self.tiling.pieces - ahead)
        prefetch = tuple(call("tma_prefetch", *self._box(each, late + ahead)) for each in self.inputs.values())
        prefetches = loops([late], prefetch) if self.tiling.pieces > ahead else ()
        return (by_one_lane(*loops([early], self._fetch(early)), *prefetches),)

    def pieces(self) -> Block:
        if not self.results:
            return ()
        at = self.pair * 2 + self.second
        element = self._element().restate({x: load(staged.fragment, at) for x, staged in self.inputs.items()})
        results = {load(x, at): element(unrounded(store.value)) for store, x in self.results.items()}
        hiding, hidden = drawn_here(self.frame, "piece", results.values())
        compute = *hiding, *self._for_elements((Assign(tuple(results), tuple(map(hidden, results.values()))),))
        writes = self._write(store for store in self.results if store not in self.outputs)
        body = *self._receive(), *map(Declare, self.results.values()), *compute, *writes, *self._send()
        # Waiting for inputs keeps the pieces in order, too.
        body += (call("scheduling_fence"),) * (len(self.results) > 1 and not self.inputs)
        count = Assign((value_of(self.had),), (value_of(self.had) + 1,))
        return *loops([self.piece], body), *[count] * bool(self.inputs)

    def _receive(self) -> Block:
        """Takes this piece of each input into registers, and fetches a later piece into its place."""
        if not self.inputs:
            return ()
        ahead, pieces, lane = self.tiling.buffers, self.tiling.pieces, self.frame.lane
        uses = value_of(self.had) * (pieces // ahead) + self.piece // ahead
        body: list[Statement] = [call("mbarrier_wait", self.arrived, self._buffer(self.piece), uses % 2)]
        for x in self.inputs.values():
            body += Declare(x.fragment), call(self._mover("load", x), x.fragment, *self._place(x, self.piece), lane)
        refill = guarded(less(self.piece + ahead, pieces), (by_one_lane(*self._fetch(self.piece + ahead)),))
        return *body, call("fence_proxy_async"), call("sync_warp"), *refill

    def _fetch(self, piece: Scalar) -> Block:
        barrier, inputs = (self.arrived, self._buffer(piece)), self.inputs.values()
        count = sum(x.tensor_map.bytes for x in inputs)
        boxes = (call("tma_load", *self._place(x, piece), *barrier, *self._box(x, piece)) for x in inputs)
        return call("mbarrier_arrive_expect_tx", *barrier, count), *boxes

    def _send(self) -> Block:
        if not self.outputs:
            return ()
        places = [(x, self._place(x, self.piece)) for x in self.outputs.values()]
        stores = tuple(call("tma_store", *place, *self._box(x, self.piece)) for x, place in places)
        is_whole, is_cut = self._extent_in_span()
        return (
            by_one_lane(call(f"tma_store_wait<{self.tiling.buffers - 1}>")),
            call("sync_warp"),
            *(call(self._mover("store", x), *place, x.fragment, self.frame.lane) for x, place in places),
            call("fence_proxy_async"),
            call("sync_warp"),
            by_one_lane(*guarded(is_whole, stores), call("tma_store_commit")),
            *guarded(is_cut, self._write(self.outputs)),
        )

    def _extent_in_span(self) -> tuple[Scalar, Scalar]:
        """Whether the piece can be stored as a box, and whether a span ends in it, so that threads must store it."""
        frame, rows = self.frame, self.work.rows
        if frame.groups is None or frame.high is rows.extent:
            return TRUE, FALSE
        top = self._first(self.piece).corner[rows]
        if frame.groups.grouping.run % WARP_ROWS == 0:
            return less(top, frame.high), FALSE
        return less(top + WARP_ROWS - 1, frame.high), all_of((less(top, frame.high), less(frame.high, top + WARP_ROWS)))

    def _element(self) -> Element:
        first = self._first(self.piece)
        return replace(first, octet=first.octet + self.pair // 2, half=self.pair % 2, second=self.second)

    def _first(self, piece: Scalar) -> Element:
        """Pieces go down before they go across, so that what a column needs, such as its bias, is not kept long."""
        return Element(self.frame, piece % self.tiling.slabs, piece // self.tiling.slabs * (self.tiling.chunk // OCTET))

    def _write(self, stores: Iterable[Store]) -> Block:
        element, at = self._element(), self.pair * 2 + self.second
        writes = (self._for_elements(element.write(store, load(self.results[store], at))) for store in stores)
        return tuple(statement for write in writes for statement in write)

    def _mover(self, verb: str, staged: _Staged) -> str:
        return f"{verb}_fragment<{str(staged.tensor_map.view.inner != self.work.columns).lower()}>"

    def _box(self, staged: _Staged, piece: Scalar) -> tuple[TensorMap | Scalar, ...]:
        return staged.tensor_map, *staged.tensor_map.corner(self._first(piece).corner)

    def _buffer(self, piece: Scalar) -> Scalar:
        return self.frame.warp * self.tiling.buffers + piece % self.tiling.buffers

    def _place(self, staged: _Staged, piece: Scalar) -> tuple[Buffer, Scalar]:
        return staged.boxes, self._buffer(piece) * math.prod(staged.tensor_map.box)

    def _fragment(self, name: str, dtype: DataType) -> Buffer:
        return Buffer(name, dtype, LOCAL, as_index(self.tiling.chunk // 2))

    def _for_elements(self, body: Block) -> Block:
        return loops([self.pair], (For(self.second, ParallelType.vectorize, body),))
