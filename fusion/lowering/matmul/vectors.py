"""Words that a tile has one of for each row or column, such as scales, as they lie in shared memory.

They may have any strides, which TMA could not follow, so a warp copies them one by one. Reads are slow while the
tensor cores run, so what one thread needs lies side by side.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fusion.ir.index import less, minimum
from fusion.ir.scalar import Scalar, as_index, variable
from fusion.lowering.kernel import Assign, Block, Declare, For, Statement, guarded, loops
from fusion.lowering.matmul.frame import Frame, call, value_of
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import WARP
from fusion.scheduler.matmul.oriented import Vectors
from fusion.scheduler.nest import Axis, ParallelType
from fusion.scheduler.schedule import LOCAL, SHARED, Buffer, load


@dataclass(frozen=True)
class Copied:
    """Positions count a tile's rows or columns, and go on through each further load."""

    frame: Frame
    vectors: Vectors
    memory: Buffer
    start: Scalar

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
        return len(self.vectors.loads) * self._side % 16 == 0

    def copy(self, moved: Mapping[Axis, Scalar] | None = None) -> Iterator[Statement]:
        """`moved` is added to the tile's origin. Beyond an edge, the last value repeats."""
        frame, loads = self.frame, self.vectors.loads
        room = frame.work.words(self.vectors, frame.tiling) * self.granule
        for number, x in enumerate(loads):
            length = self._side if number + 1 < len(loads) else room - number * self._side
            lap = variable("lap", ceil_div(length, WARP * self.granule))
            position = (lap * WARP + frame.lane) * self.granule
            ahead = {self.vectors.axis: position, **(moved or {})}
            at = {axis: minimum(frame.origin[axis] + each, axis.extent - 1) for axis, each in ahead.items()}
            target = self.at(position + number * self._side).args[0]
            copy = call("copy_word", self.memory, target, x.attr, frame.at_origin(x.args[0], at))
            yield from loops([lap], guarded(less(position, length), (copy,)))

    def at(self, position: Scalar) -> Scalar:
        if self.granule > 1 or not self._in_fours:
            place = position // self.granule
        elif self.vectors.axis is self.frame.work.rows:
            place = position // 16 * 16 + position % 8 * 2 + position // 8 % 2
        else:
            place = position // 16 * 16 + position // 2 % 4 * 4 + position // 8 % 2 * 2 + position % 2
        return load(self.memory, self.start + place)

    def read_columns(self) -> Block:
        """Takes the values of all of a thread's columns into registers."""
        width = 4 if self.granule > 1 or self._in_fours else 2
        vector, word = variable("vector", self.registers.size // width), variable("word", width)
        first = vector * width if self.granule > 1 else (vector * 4 + self.frame.lane % 4) * width
        read = Assign((load(self.registers, vector * width + word),), (load(self.memory, self.start + first + word),))
        return Declare(self.registers), *loops([vector], (For(word, ParallelType.vectorize, (read,)),))

    def of_column(self, octet: Scalar, second: Scalar) -> Scalar:
        """The register that `read_columns` has filled."""
        return load(self.registers, octet * 2 + second if self.granule == 1 else octet * 8 // self.granule)


def copied_edges(frame: Frame) -> Iterator[Copied]:
    """A tile's room is free again once a later tile has freed a stage, so one tile more than stages will do."""
    for number, vectors in enumerate(frame.edges):
        words = frame.work.words(vectors, frame.tiling)
        memory = Buffer(f"edge{number}", vectors.loads[0].dtype, SHARED, as_index((frame.tiling.stages + 1) * words))
        yield Copied(frame, vectors, memory, value_of(frame.edge_slot) * words)
