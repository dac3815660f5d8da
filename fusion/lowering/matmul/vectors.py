"""Words that a tile has one of for each row or column, such as scales, as they lie in shared memory.

Contiguous ones come as boxes. Others may have any strides, which TMA could not follow, so a warp copies them one by
one. Each such copy stalls the tensor cores a little, and so does each read, so what one thread needs lies side by side.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from fusion.ir.arithmetic import apply
from fusion.ir.index import less, minimum
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ZERO, Scalar, as_index, variable
from fusion.lowering.matmul.frame import Frame, call, value_of
from fusion.lowering.simt.kernel import Assign, Block, Fetch, Statement, guarded, loops
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.problem import Vectors
from fusion.scheduler.schedule.buffers import LOCAL, SHARED, Buffer, load
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.tma import ROW_BYTES, flat_map


@dataclass(frozen=True)
class Fetched:
    """Positions count a tile's rows or columns, and go on through each further load."""

    frame: Frame
    vectors: Vectors
    memory: Buffer
    start: Scalar
    ahead: Scalar = ZERO
    """How far along K they are from the step's start."""

    @property
    def granule(self) -> int:
        return self.frame.work.granule(self.vectors, self.frame.tiling)

    @property
    def is_by_column(self) -> bool:
        return self.vectors.axis is self.frame.work.columns and self.granule == 1

    @property
    def registers(self) -> Buffer:
        count = self.frame.work.column_registers(self.vectors, self.frame.tiling)
        return Buffer(f"own_{self.memory.name}", self.memory.dtype, LOCAL, as_index(count))

    @property
    def _side(self) -> int:
        return self.frame.work.side(self.vectors, self.frame.tiling)

    @property
    def _in_fours(self) -> bool:
        return len(self.vectors.loads) * self._side % 16 == 0 and not self._boxes

    @property
    def _boxes(self) -> tuple[int, ...]:
        return self.frame.work.boxes(self.vectors, self.frame.tiling)

    @property
    def _pitch(self) -> int:
        """From one load's boxes to the next's."""
        return self.frame.work.words(self.vectors, self.frame.tiling) // len(self.vectors.loads)

    def source(self, number: int, position: Scalar | None = None) -> Scalar:
        """The offset of a load at the tile's origin, or at a position. Beyond an edge, the last value repeats."""
        frame, moved = self.frame, {self.vectors.axis: position, self.frame.work.contraction.depth: self.ahead}
        at = {axis: minimum(frame.origin[axis] + by, axis.extent - 1) for axis, by in moved.items() if by is not None}
        return frame.at_origin(self.vectors.loads[number].args[0], at)

    def _early(self, number: int) -> Scalar:
        """How far before the tile a load's boxes start."""
        return self.source(number) % self.vectors.slack if self.vectors.slack else ZERO

    def fetches(self) -> Iterator[Fetch]:
        """Beyond an edge, they bring whatever follows."""
        for (number, x), (box, length) in itertools.product(enumerate(self.vectors.loads), enumerate(self._boxes)):
            target = load(self.memory, self.start + number * self._pitch + box * length)
            corner = self.source(number) - self._early(number) + box * length
            yield Fetch(target, flat_map(x.attr, length), (corner,), multicast=False)

    def copies(self) -> Iterator[Statement]:
        lap = variable("lap", ceil_div(self._side, WARP * self.granule))
        position = (lap * WARP + self.frame.lane) * self.granule
        for number, x in enumerate(() if self._boxes else self.vectors.loads):
            target = self.at(position + number * self._side).args[0]
            copy = call("cp_async_word", self.memory, target, x.attr, self.source(number, position))
            yield from loops([lap], guarded(less(position, self._side), (copy,)))

    def at(self, position: Scalar) -> Scalar:
        if self._boxes:
            number, early = position // self._side, self._early(0)
            for later in range(1, len(self.vectors.loads)):
                early = apply("where", less(number, later), early, self._early(later))
            place = number * self._pitch + position % self._side + early
        elif self.granule > 1 or not self._in_fours:
            place = position // self.granule
        elif self.vectors.axis is self.frame.work.rows:
            place = position // 16 * 16 + position % 8 * 2 + position // 8 % 2
        else:
            place = position // 16 * 16 + position // 2 % 4 * 4 + position // 8 % 2 * 2 + position % 2
        return load(self.memory, self.start + place)

    def read_columns(self) -> Block:
        """Takes the values of all of a thread's columns into `registers`."""
        count, lane = self.frame.work.count(self.vectors, self.frame.tiling), self.frame.lane % 4
        width = math.gcd(count, 4) if self.granule > 1 else 4 if self._in_fours else 2
        vector, word = variable("vector", count // (width if self.granule > 1 else 4 * width)), variable("word", width)
        first = vector * width if self.granule > 1 else (vector * 4 + lane) * width
        if self._boxes:
            first += vector // (self._side // 8) * (self._pitch - self._side)
        read = Assign((load(self.registers, vector * width + word),), (load(self.memory, self.start + first + word),))
        return loops([vector], loops([word], (read,), ParallelType.vectorize))

    def load_columns(self) -> Iterator[Statement]:
        """The same, from global memory."""
        for at in range(self.frame.work.count(self.vectors, self.frame.tiling)):
            number, position = divmod(at * self.granule, self._side)
            value = load(self.vectors.loads[number].attr, self.source(number, as_index(position)))
            yield Assign((load(self.registers, as_index(at)),), (value,))

    def of_column(self, octet: Scalar, second: Scalar) -> Scalar:
        """The register that `read_columns` has filled."""
        return load(self.registers, octet * 2 + second if self.granule == 1 else octet * 8 // self.granule)


def fetched_edges(frame: Frame) -> Iterator[Fetched]:
    """A tile's room is free again once a later tile has freed a stage, so one tile more than stages will do."""
    for number, vectors in enumerate(frame.edges):
        words = frame.work.words(vectors, frame.tiling)
        memory = room(frame, vectors, f"edge{number}", frame.tiling.stages + 1)
        yield Fetched(frame, vectors, memory, value_of(frame.edge_slot) * words)


def room(frame: Frame, vectors: Vectors, name: str, count: int) -> Buffer:
    """For the values of so many tiles."""
    size = as_index(frame.work.words(vectors, frame.tiling) * count)
    alignment = ROW_BYTES if frame.work.boxes(vectors, frame.tiling) else VECTOR_BYTES
    return Buffer(name, vectors.loads[0].dtype, SHARED, size, alignment=alignment)
