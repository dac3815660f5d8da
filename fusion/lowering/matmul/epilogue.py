"""Computes the stores from the sums, where the tensor cores leave them: 16 rows a warp, and column pairs a lane.

Each warp works alone, a piece of 16 rows and a chunk of columns at a time. Tensors that TMA can address pass through a
few buffers of the warp's own, so that their traffic is asynchronous and in whole lines. Threads access the rest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter, all_of, cast, substitute
from fusion.ir.dtypes import DataType
from fusion.ir.index import is_multiple, less, minimum
from fusion.ir.scalar import Scalar, as_index, variable
from fusion.lowering.kernel import (
    Assign,
    Block,
    Declare,
    Effect,
    Epilogue,
    For,
    Kernel,
    Pipeline,
    Statement,
    guarded,
    loops,
)
from fusion.lowering.matmul.frame import SWIZZLE_BYTES, Frame, barriers, by_one_lane, call, initialized
from fusion.scheduler.matmul.boxes import TensorMap
from fusion.scheduler.matmul.tiling import GROUP_WARPS, SLAB, WARP_ROWS
from fusion.scheduler.nest import Axis, ParallelType
from fusion.scheduler.schedule import LOCAL, SHARED, Buffer, Rewrite, Store, intrinsic, load, read


def lower_epilogue(kernel: Kernel) -> Kernel:
    epilogue = _Epilogue(Frame.of(kernel))

    def fill_in(statement: Statement) -> Block:
        if isinstance(statement, Pipeline):
            return *epilogue.first_fetches(), statement
        return epilogue.pieces() if isinstance(statement, Epilogue) else (statement,)

    # Shared memory must outlast the stores that read it.
    drain = (by_one_lane(call("await_stores<0>")),) if epilogue.outputs else ()
    setup = initialized(epilogue.arrived, 1) if epilogue.inputs else ()
    return replace(kernel, body=(*kernel.rewritten(fill_in).body, *drain), setup=(*kernel.setup, *setup))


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
            store: self._fragment(f"result{number}", _unrounded(store.value).dtype)
            for number, store in enumerate(self.work.stores)
        }
        self.inputs: dict[Scalar, _Staged] = {}
        self.outputs: list[_Staged] = []
        for number, (access, tensor_map) in enumerate((staged := self.work.staged(self.tiling)).items()):
            size = as_index(self.tiling.warps * self.tiling.buffers * math.prod(tensor_map.box))
            boxes = Buffer(f"boxes{number}", tensor_map.view.buffer.dtype, SHARED, size, alignment=SWIZZLE_BYTES)
            if isinstance(access, Store):
                self.outputs.append(_Staged(tensor_map, boxes, self.results[access]))
            else:
                self.inputs[access] = _Staged(tensor_map, boxes, self._fragment(f"given{number}", access.dtype))
        self.direct = [store for store in self.work.stores if store not in staged]
        self.arrived = barriers("arrived", self.tiling.warps * self.tiling.buffers)

    def first_fetches(self) -> Block:
        """While the products run, the first pieces of each input come into shared memory, and the rest into L2."""
        if not self.inputs:
            return ()
        ahead = self.tiling.buffers
        early, late = variable("early", ahead), variable("late", self.tiling.pieces - ahead)
        prefetch = tuple(call("prefetch_box", *self._box(each, late + ahead)) for each in self.inputs.values())
        prefetches = loops([late], prefetch) if self.tiling.pieces > ahead else ()
        return (by_one_lane(*loops([early], self._fetch(early)), *prefetches),)

    def pieces(self) -> Block:
        at = self.pair * 2 + self.second
        element = self._at_element()
        results = {load(x, at): element(_unrounded(store.value)) for store, x in self.results.items()}
        compute = self._for_elements((Assign(tuple(results), tuple(results.values())),))
        writes = (statement for store in self.direct for statement in self._write(store))
        body = *self._receive(), *map(Declare, self.results.values()), *compute, *writes, *self._send()
        return loops([self.piece], body)

    def _receive(self) -> Block:
        """Takes this piece of each input into registers, and fetches a later piece into its place."""
        if not self.inputs:
            return ()
        ahead, pieces, lane = self.tiling.buffers, self.tiling.pieces, self.frame.lane
        uses = self.frame.turn * (pieces // ahead) + self.piece // ahead
        body: list[Statement] = [call("await_phase", self.arrived, self._buffer(self.piece), uses % 2)]
        for x in self.inputs.values():
            body += Declare(x.fragment), call(self._mover("get", x), x.fragment, *self._place(x, self.piece), lane)
        refill = guarded(less(self.piece + ahead, pieces), (by_one_lane(*self._fetch(self.piece + ahead)),))
        return *body, call("publish_writes"), call("sync_warp"), *refill

    def _fetch(self, piece: Scalar) -> Block:
        barrier, inputs = (self.arrived, self._buffer(piece)), self.inputs.values()
        count = sum(math.prod(x.tensor_map.box) * x.boxes.dtype.itemsize for x in inputs)
        boxes = (call("load_box", *self._place(x, piece), *barrier, *self._box(x, piece)) for x in inputs)
        return call("arrive_expecting", *barrier, count), *boxes

    def _send(self) -> Block:
        if not self.outputs:
            return ()
        places = [(x, self._place(x, self.piece)) for x in self.outputs]
        stores: list[Effect] = [call("store_box", *place, *self._box(x, self.piece)) for x, place in places]
        return (
            by_one_lane(call(f"await_stores<{self.tiling.buffers - 1}>")),
            call("sync_warp"),
            *(call(self._mover("put", x), *place, x.fragment, self.frame.lane) for x, place in places),
            call("publish_writes"),
            call("sync_warp"),
            by_one_lane(*stores, call("commit_stores")),
        )

    def _at_element(self) -> Rewrite:
        """Restates values at a thread's element. Beyond an edge they repeat the last, so that no load needs a guard."""
        frame, at = self.frame, self.pair * 2 + self.second
        known = {x: load(staged.fragment, at) for x, staged in self.inputs.items()}
        for axis, index in self._position().items():
            in_pairs = axis is self.work.columns and is_multiple(axis.extent, 2)
            last = minimum(index - self.second, axis.extent - 2) + self.second if in_pairs else None
            known[axis.index] = last or minimum(index, axis.extent - 1)
        in_slab = self.piece // self.tiling.slabs * (self.tiling.chunk // 2) + at
        for number, buffer in enumerate(self.work.contraction.sums):
            known[read(buffer)] = load(frame.sums, frame.first_sum(self.piece % self.tiling.slabs, number) + in_slab)
        return Rewriter(known, _round_in_place)

    def _write(self, store: Store) -> Block:
        position = self._position()
        offset = substitute(store.offset, {axis.index: at for axis, at in position.items() if axis.index.variables})
        value = cast(load(self.results[store], self.pair * 2 + self.second), store.buffer.dtype)
        is_inside = all_of(less(at, axis.extent) for axis, at in position.items())
        return self._for_elements(guarded(is_inside, (Assign((load(store.buffer, offset),), (value,)),)))

    def _position(self) -> dict[Axis, Scalar]:
        rows, columns, lane, corner = self.work.rows, self.work.columns, self.frame.lane, self._corner(self.piece)
        row, column = self.pair % 2 * 8 + lane // 4, self.pair // 2 * 8 + lane % 4 * 2 + self.second
        return corner | {rows: corner[rows] + row, columns: corner[columns] + column}

    def _corner(self, piece: Scalar) -> dict[Axis, Scalar]:
        """Pieces go down before they go across, so that what a column needs, such as its bias, is not kept long."""
        frame, rows, columns = self.frame, self.work.rows, self.work.columns
        row = (frame.first_slab() + piece % self.tiling.slabs) * SLAB + frame.warp % GROUP_WARPS * WARP_ROWS
        column = piece // self.tiling.slabs * self.tiling.chunk
        return frame.origin | {rows: frame.origin[rows] + row, columns: frame.origin[columns] + column}

    def _mover(self, verb: str, staged: _Staged) -> str:
        return f"{verb}_fragment<{str(staged.tensor_map.view.inner != self.work.columns).lower()}>"

    def _box(self, staged: _Staged, piece: Scalar) -> tuple[TensorMap | Scalar, ...]:
        return staged.tensor_map, *staged.tensor_map.corner(self._corner(piece))

    def _buffer(self, piece: Scalar) -> Scalar:
        return self.frame.warp * self.tiling.buffers + piece % self.tiling.buffers

    def _place(self, staged: _Staged, piece: Scalar) -> tuple[Buffer, Scalar]:
        return staged.boxes, self._buffer(piece) * math.prod(staged.tensor_map.box)

    def _fragment(self, name: str, dtype: DataType) -> Buffer:
        return Buffer(name, dtype, LOCAL, as_index(self.tiling.chunk // 2))

    def _for_elements(self, body: Block) -> Block:
        return loops([self.pair], (For(self.second, ParallelType.vectorize, body),))


def _round_in_place(x: Scalar) -> Scalar | None:
    if x.op == "cast" and x.dtype is DataType.Float and x.args[0].dtype is DataType.BFloat16:
        wide = _unrounded(x.args[0])
        return None if wide is x.args[0] else intrinsic("round_to_bf16", wide)
    return None


def _unrounded(x: Scalar) -> Scalar:
    """Floats are narrowed as they are moved, two to an instruction."""
    return x.args[0] if x.op == "cast" and x.dtype.is_narrow and x.args[0].dtype is DataType.Float else x
