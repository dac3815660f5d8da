"""What a lowered kernel needs from its launch: its parameters, its grid, and wide enough indices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ZERO, Scalar, find, walk
from fusion.lowering.simt.kernel import Assign, Block, Effect, Kernel, Move, scalars, statements, with_blocks
from fusion.scheduler.access import round_up
from fusion.scheduler.schedule.buffers import GLOBAL, SHARED, Buffer, buffers_in, load
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.tma import TensorMap


@dataclass(frozen=True)
class Signature:
    """The parameters are `tensors`, then `values`, then `sizes`, then `maps`."""

    tensors: tuple[Buffer, ...]
    values: tuple[Scalar, ...]
    sizes: tuple[Scalar, ...]
    maps: tuple[TensorMap, ...]
    read: frozenset[Buffer]
    written: frozenset[Buffer]
    shared: Mapping[Buffer, int]
    """The byte at which each buffer in shared memory starts."""
    shared_bytes: int
    grid: tuple[Scalar, Scalar, Scalar]
    indices: tuple[Scalar, ...]
    """Every index expression in the kernel, arguments first."""

    def needs_wide_indices(self, *ends: Evaluator) -> bool:
        """True if any index, or any partial sum of one, could leave 32 bits at these sizes, or between two sets."""
        largest: dict[Scalar, int] = {}
        for x in self.indices:
            largest[x] = _magnitude(x, largest, ends)
        return max(largest.values(), default=0) >= 2**31


def signature_of(kernel: Kernel) -> Signature:
    nodes = list(walk([*scalars(kernel.body)]))
    buffers = sorted({x.attr for x in nodes if x.op == "load"}, key=lambda buffer: (len(buffer.name), buffer.name))
    symbols = sorted((x for x in nodes if x.op == "symbol"), key=lambda symbol: symbol.name)
    read, written = _global_accesses(kernel.body)
    blocks = kernel.extent(ParallelType.grid_x) * kernel.extent(ParallelType.cluster)
    arguments = (x for each in statements(kernel.body) if isinstance(each, Effect) for x in each.arguments)
    maps = tuple(dict.fromkeys(x for x in arguments if isinstance(x, TensorMap)))
    starts, shared_bytes = _lay_out([buffer for buffer in buffers if buffer.memory is SHARED])
    return Signature(
        tensors=tuple(sorted((buffer for buffer in buffers if buffer.memory is GLOBAL), key=written.__contains__)),
        values=tuple(symbol for symbol in symbols if symbol.dtype is not DataType.Index),
        sizes=tuple(symbol for symbol in symbols if symbol.dtype is DataType.Index),
        maps=maps,
        read=read,
        written=written,
        shared=starts,
        shared_bytes=shared_bytes,
        grid=(blocks, kernel.extent(ParallelType.grid_y), kernel.extent(ParallelType.grid_z)),
        indices=tuple(x for x in nodes if x.dtype is DataType.Index),
    )


def _global_accesses(body: Block) -> tuple[frozenset[Buffer], frozenset[Buffer]]:
    """The buffers in global memory that the statements read, and those that they write."""
    inputs: list[Scalar] = []
    written: list[Buffer] = []
    for statement in statements(body):
        if isinstance(statement, Assign | Move):
            places = (statement.target,) if isinstance(statement, Move) else statement.places
            values = (statement.source,) if isinstance(statement, Move) else statement.values
            inputs += (*values, *(place.args[0] for place in places))
            written += (place.attr for place in places)
        elif isinstance(statement, Effect):
            inputs += (x for x in statement.arguments if isinstance(x, Scalar) and x.attr not in statement.writes)
            inputs += (load(buffer, ZERO) for buffer in statement.reads)
            written += statement.writes
        else:
            inputs += scalars((with_blocks(statement, lambda _: ()),))
    read, changed = (frozenset(x for x in each if x.memory is GLOBAL) for each in (buffers_in(inputs), written))
    return read, changed


def _lay_out(buffers: list[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Where each buffer starts in shared memory, and the bytes that all of them take."""
    used, starts = 0, dict[Buffer, int]()
    for buffer in sorted(buffers, key=lambda buffer: -buffer.alignment):
        starts[buffer] = starts[buffer.overlays] if buffer.overlays else round_up(used, buffer.alignment)
        if buffer.overlays is None:
            used = starts[buffer] + round_up(buffer.size.value * buffer.dtype.itemsize, VECTOR_BYTES)
    return starts, used


def _magnitude(x: Scalar, largest: dict[Scalar, int], ends: Sequence[Evaluator]) -> int:
    """A bound on the absolute value of an index, given the bounds in `largest` on its arguments."""
    match x.op:
        case "const" | "symbol":
            return max(abs(int(sizes(x))) for sizes in ends)
        case "variable" if x.args[0].variables or find("load", x.args):
            for part in walk(x.args):
                largest[part] = _magnitude(part, largest, ends)
            return largest[x.args[0]]
        case "variable":
            return max(int(sizes(x.args[0])) for sizes in ends)
        case "sum":
            return sum(largest[arg] * abs(int(factor)) for arg, factor in zip(x.args, x.attr, strict=True))
        case "product":
            return math.prod(largest[arg] for arg in x.args)
        case "//" if not x.args[1].variables and not find("load", x.args[1:]):
            return largest[x.args[0]] // max(min(int(sizes(x.args[1])) for sizes in ends), 1) + 1
        case "%" | "checked" | "bounded":
            return largest[x.args[1]]
    return max(largest.get(arg, 0) for arg in x.args)
