"""Buffers, and the scalar expressions that access them."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import ONE, TRUE, Scalar, node, walk

MemoryType = enum.Enum("MemoryType", ["local", "shared", "global", "tensor", "symmetric"])
LOCAL, SHARED, GLOBAL = MemoryType.local, MemoryType.shared, MemoryType["global"]


@dataclass(frozen=True, repr=False)
class Buffer:
    """A flat array in registers (`LOCAL`), shared memory or global memory."""

    name: str
    dtype: DataType
    memory: MemoryType = LOCAL
    size: Scalar = field(default=ONE)
    """The number of elements that it spans. Lowering works this out for the buffer of a `Define` or an `Accumulate`."""
    misalignment: int = 0
    """The number of elements between the previous 16-byte boundary and its first element."""
    atomic: str | None = None
    """The row of `REDUCTIONS` by which a store combines atomically with the element. With None, it replaces it."""
    alignment: int = 16
    """The alignment of its address in shared memory, in bytes."""
    overlays: Buffer | None = None
    """Another buffer in shared memory whose space this one reuses, once the other is dead."""
    steady: bool = False
    """Whether no kernel that may still be running writes it, so that it may be loaded before `griddepcontrol_wait`."""

    @property
    def takes_vectors(self) -> bool:
        """False if each store to it is an instruction of its own. Of the atomics, only FP32 sums come in vectors."""
        return self.atomic is None or (self.atomic == "sum" and self.dtype is DataType.Float)

    def __repr__(self) -> str:
        return self.name


def load(buffer: Buffer, offset: Scalar, guard: Scalar = TRUE) -> Scalar:
    """The element at `offset`. Where `guard` is false, memory is not touched and the value is zero."""
    return node("load", (offset, guard), buffer.dtype, buffer)


def read(buffer: Buffer, *point: Scalar) -> Scalar:
    """A value that an earlier stage computed into `buffer`. The indexing pass turns it into a `load`.

    It is the value at the reader's own iteration, unless `point` gives a position on each root axis of the producer.
    """
    return node("read", point, buffer.dtype, buffer)


def buffers_in(roots: Iterable[Scalar]) -> list[Buffer]:
    """The buffers that these expressions read or load."""
    return list(dict.fromkeys(each.attr for each in walk(roots) if each.op in ("read", "load")))
