"""Moves the contiguous accesses out of each vectorised loop, as wide moves between memory and registers.

The loop itself is then unrolled over registers. Each operand is judged by itself, so a strided one does not slow down
the others.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter, all_of, conjuncts, in_range, substitute, symbols
from fusion.ir.dtypes import DataType
from fusion.ir.index import bounds, extreme, is_multiple, negative, stride_of
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar, as_index, find
from fusion.lowering.simt.kernel import Assign, Block, Declare, For, Kernel, Move, Statement, guarded
from fusion.scheduler.schedule.buffers import GLOBAL, LOCAL, Buffer, buffers_in, load
from fusion.scheduler.schedule.nest import ParallelType

WIDTHS = (2, 4, 8, 16, 32)


def vectorize(kernel: Kernel) -> Kernel:
    numbers = itertools.count()

    def visit(statement: Statement) -> Block:
        if not isinstance(statement, For) or statement.kind is not ParallelType.vectorize:
            return (statement,)
        width = statement.index.args[0].value
        if width not in WIDTHS or not all(isinstance(each, Assign | Declare) for each in statement.body):
            return (replace(statement, kind=ParallelType.unroll),)
        return _Vectorizer(statement, width, numbers).statements()

    return kernel.rewritten(visit)


class _Vectorizer:
    """Rewrites one loop as vector loads (`before`), an unrolled loop, and vector stores (`after`)."""

    def __init__(self, loop: For, width: int, numbers: Iterator[int]) -> None:
        self.loop, self.lane, self.width, self.numbers = loop, loop.index, width, numbers
        self.before: list[Statement] = []
        self.after: list[Statement] = []
        self.written = {place.attr for each in loop.body if isinstance(each, Assign) for place in each.places}
        self.spans: dict[tuple[Scalar, int, Scalar], Buffer] = {}
        self.preloaded = Rewriter(rule=self._preload)

    def statements(self) -> Block:
        body = tuple(
            new for each in self.loop.body for new in (self._assign(each) if isinstance(each, Assign) else [each])
        )
        return *self.before, *((For(self.lane, ParallelType.unroll, body),) if body else ()), *self.after

    def _assign(self, assign: Assign) -> Iterator[Assign]:
        pairs = [
            pair for each in zip(assign.places, assign.values, strict=True) if (pair := self._remaining_write(*each))
        ]
        if pairs:
            places, values = zip(*pairs, strict=True)
            yield Assign(places, values)

    def _remaining_write(self, place: Scalar, value: Scalar) -> tuple[Scalar, Scalar] | None:
        """What remains in the loop of the write of `value` to `place`, or None if a vector load does it all."""
        target = self._first_lane(place, writes=True)
        if place.attr.memory is LOCAL:
            direct = target is not None and is_multiple(target.args[0], self.width) and value.op == "load"
            if target is not None and direct and (moves := self._load_into(target, value)):
                self.before += moves
                return None
        elif target is not None and (move_width := self._aligned_width(target)) > 1:
            # Floats are narrowed by the move, two to an instruction.
            narrows = value.op == "cast" and value.dtype.is_narrow and value.args[0].dtype is DataType.Float
            value = value.args[0] if narrows else value
            staged = self._registers(place.attr, value.dtype)
            self.after += self._moves(target, load(staged, ZERO), move_width)
            return load(staged, self.lane), self.preloaded(value)
        return load(place.attr, self.preloaded(place.args[0])), self.preloaded(value)

    def _preload(self, x: Scalar) -> Scalar | None:
        """If `x` is a load that vector loads before the loop can do, the register that then holds its value."""
        if x.op != "load":
            return None
        whole, any_lane = self._whole_vector(x)
        if not self._load_into(whole, whole):
            return self._preload_span(x)
        staged = self._registers(x.attr, x.dtype)
        self.before += guarded(any_lane, self._load_into(load(staged, ZERO), whole))
        return load(staged, self.lane, TRUE if whole is x else x.args[1])

    def _preload_span(self, x: Scalar) -> Scalar | None:
        """Preloads a load whose lanes repeat elements, or interleave with other loads', as in a packed format."""
        offset, guard = x.args
        if x.attr.memory is not GLOBAL or self.lane in guard.variables or find("load", x.args):
            return None
        start, length = self._span_around(x)
        first = load(x.attr, start)
        if length not in WIDTHS or (move_width := self._aligned_width(first, length)) == 1:
            return None
        if (staged := self.spans.get((first, length, guard))) is None:
            staged = self.spans[first, length, guard] = self._registers(x.attr, x.dtype, length)
            self.before += guarded(guard, tuple(self._moves(load(staged, ZERO), first, move_width, length)))
        return load(staged, offset - start)

    def _span_around(self, x: Scalar) -> tuple[Scalar, int]:
        """The start and length of the gapless span that `x` and its neighbouring loads read, or a length of 0."""
        offset, guard = x.args
        base = substitute(offset, {self.lane: ZERO})
        per_lane = offset - base
        if per_lane.variables != {self.lane} or symbols(per_lane) or bounds(per_lane)[1] >= WIDTHS[-1]:
            return base, 0
        gaps = (y.args[0] - offset for y in (x, *self._loads()) if y.attr == x.attr and y.args[1] is guard)
        lane_offsets = [substitute(per_lane, {self.lane: as_index(lane)}) for lane in range(self.width)]
        if not all(each.is_constant for each in lane_offsets):
            return base, 0
        places = {gap.value + each.value for gap in gaps if gap.is_constant for each in lane_offsets}
        return base + min(places), len(places) if max(places) - min(places) < len(places) else 0

    def _whole_vector(self, x: Scalar) -> tuple[Scalar, Scalar]:
        """For a load that a pad or a cat masks by lane: a load of all the lanes, and a test that any is wanted."""
        offset, guard = x.args
        inside = in_range(offset, x.attr.size)
        if self.lane not in guard.variables or guard is inside or x.attr.memory is not GLOBAL or find("load", x.args):
            return x, TRUE
        lanes = frozenset([self.lane])
        tests = (
            negative(extreme(each.args[0], False, lanes)) if each.op == "negative" else each
            for each in conjuncts(guard)
        )
        return load(x.attr, offset, inside), all_of(test for test in tests if self.lane not in test.variables)

    def _load_into(self, target: Scalar, x: Scalar) -> Block:
        """Vector moves that do the load `x` for all lanes, into `target`. Empty if that is not possible."""
        offset, guard = x.args
        clipped = self.lane in guard.variables and guard is in_range(offset, x.attr.size)
        guard = TRUE if clipped else guard
        if x.attr.memory is LOCAL or (source := self._first_lane(load(x.attr, offset, guard), writes=False)) is None:
            return ()
        move_width, per_access = self._aligned_width(source), VECTOR_BYTES // x.dtype.itemsize
        if 2 * move_width < per_access <= self.width and x.attr.memory is GLOBAL:
            moves = [replace(move, aligned=False, clipped=True) for move in self._moves(target, source, per_access)]
        else:
            moves = [
                replace(move, clipped=clipped) for move in self._moves(target, source, move_width) if move_width > 1
            ]
        return guarded(guard, tuple(moves)) if moves else ()

    def _first_lane(self, access: Scalar, *, writes: bool) -> Scalar | None:
        """The access of lane 0, if the lanes access adjacent elements and can all do so outside the loop."""
        offset, guard = access.args
        if stride_of(offset, self.lane) is not ONE or self.lane in guard.variables or not access.attr.takes_vectors:
            return None
        if self.written.intersection(buffers_in(access.args)):
            return None
        # Global memory is only ever overwritten by the statement that reads it, so there the order is safe.
        if access.attr.memory not in (GLOBAL, LOCAL) and access.attr in (self._read() if writes else self.written):
            return None
        return load(access.attr, offset - self.lane)

    def _loads(self) -> list[Scalar]:
        return [x for each in self.loop.body if isinstance(each, Assign) for x in find("load", each.values)]

    def _read(self) -> list[Buffer]:
        return [x.attr for x in self._loads()]

    def _aligned_width(self, first: Scalar, length: int | None = None) -> int:
        """The most elements that one aligned move can take, starting at the access `first`."""
        address = first.args[0] + first.attr.misalignment
        move_width = length or self.width
        while not is_multiple(address, min(move_width, VECTOR_BYTES // first.dtype.itemsize)):
            move_width //= 2
        return move_width

    def _moves(self, target: Scalar, source: Scalar, move_width: int, length: int | None = None) -> list[Move]:
        return [
            Move(load(target.attr, target.args[0] + start), load(source.attr, source.args[0] + start), move_width)
            for start in range(0, length or self.width, move_width)
        ]

    def _registers(self, memory: Buffer, dtype: DataType, length: int | None = None) -> Buffer:
        staged = Buffer(f"{memory.name}_vector{next(self.numbers)}", dtype, LOCAL, as_index(length or self.width))
        self.before.append(Declare(staged))
        return staged
