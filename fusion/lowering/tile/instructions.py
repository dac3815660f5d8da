"""Turns the typed statements of a tile program into kernel IR: unrolled loops, assignments and calls of the prelude."""

from __future__ import annotations

from fusion.ir.dtypes import DataType
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import Scalar, as_index
from fusion.lowering.simt.kernel import (
    Assign,
    Block,
    Declare,
    Effect,
    Kernel,
    Move,
    Statement,
    TileStatement,
    loops,
    statements,
)
from fusion.lowering.tile.fragments import BFragment, Element, Fragment
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.lowering.tile.statements import (
    Box,
    Copy,
    LoadOperand,
    Map,
    Mma,
    Operand,
    ReduceRows,
    TileError,
    accumulates_at,
)
from fusion.scheduler.atoms import ACCUMULATOR
from fusion.scheduler.schedule.buffers import LOCAL, SHARED, Buffer, load
from fusion.scheduler.schedule.intrinsics import intrinsic
from fusion.scheduler.tma import TensorMap


def check_shared_memory(kernel: Kernel) -> Kernel:
    """Refuses a program that reads a shared tile which no warp ever writes. On a GPU, that would go unnoticed."""
    typed = [each for each in statements(kernel.body) if isinstance(each, TileStatement)]
    assigned = (place.attr for each in statements(kernel.body) if isinstance(each, Assign) for place in each.places)
    moved = (each.target.attr for each in statements(kernel.body) if isinstance(each, Move))
    written = {*assigned, *moved, *(buffer for each in typed for buffer in each.writes)}
    for buffer in (buffer for each in typed for buffer in each.reads):
        if buffer.memory is SHARED and buffer not in written:
            raise TileError(f"{buffer} is read, but never written")
    return kernel


def select_instructions(kernel: Kernel) -> Kernel:
    return kernel.rewritten(_instructions)


def _instructions(statement: Statement) -> Block:
    match statement:
        case Copy():
            return (_copy(statement),)
        case LoadOperand():
            return loops([statement.part], (_load_operand(statement),))
        case Mma(b=BFragment()):
            return loops([statement.k_block, statement.n, statement.m], (_warp_mma(statement),))
        case Mma():
            return loops([statement.k_block, statement.m], (_mma(statement),))
        case Map():
            return loops(statement.over.indices, _assign(statement))
        case ReduceRows(totals, combiners, values, over, producer):
            places = [total[over.element] for total in totals]
            adds = (Assign((x,), each.combine((x,), (value,))) for x, each, value in zip(places, combiners, values))
            return loops(over.indices, (*(_assign(producer) if producer else ()), *over.vectorized(tuple(adds))))
    return (statement,)


def _copy(copy: Copy) -> Effect:
    function, source, target = copy.atom.function, copy.source, copy.target
    match source, target:
        case Box(), _:
            assert copy.barrier is not None
            is_shared = copy.multicast.size > 1
            function += f"_multicast<{copy.multicast.mask}>" * is_shared
            first = [copy.multicast.first] * is_shared
            arguments = *_address(target), *_address(copy.barrier), *first, *_address(source)
        case _, Box():
            arguments = *_address(source), *_address(target)
        case (Fragment() as fragment, SharedTile() as tile) | (SharedTile() as tile, Fragment() as fragment):
            function += "<true>" if tile.swizzle_rows else "<false>"
            arguments = *_address(target), *_address(source), fragment.mma.lane
        case Scalar(), _ if copy.count is not None:
            arguments = *_address(target), *_address(source), copy.count
        case Scalar(), _ if copy.atom.fills_zeros:
            arguments = *_address(target), *_address(source), source.args[1]
        case _:
            arguments = *_address(target), *_address(source)
    return Effect(function, arguments, reads=copy.reads, writes=copy.writes)


def _address(operand: Operand) -> tuple[Buffer | Scalar | TensorMap, ...]:
    """The arguments by which the prelude takes an operand."""
    match operand:
        case Box(tensor_map, coordinates, stored_map):
            return intrinsic("tensor_map_at", stored_map) if stored_map else tensor_map, *coordinates
        case SharedTile():
            return operand.buffer, operand.offset
        case Fragment():
            return (operand.buffer,)
    return operand.attr, operand.args[0]


def _load_operand(statement: LoadOperand) -> Effect:
    """One `ldmatrix` of four matrices. A's go down its rows first, and B's along K first, as `mma.sync` takes them."""
    source, target, lane, part = statement.source, statement.target, statement.lane, statement.part
    low, high, half = lane // 8 % 2, lane // 16, ACCUMULATOR.rows // 2
    if isinstance(target, Fragment):
        m = target.first.m + part
        at, row, column = target.register(target.first._replace(m=m)), target.mma.warp_row(m) + low * half, high
    else:
        first = part * ACCUMULATOR.rows
        at, row, column = target.register(first), first + high * half * (target.rows > half), low
    column *= source.columns // 2
    offset = (
        source.vector_at(row, column + lane % 8) if source.swizzle_rows else source.vector_at(row + lane % 8, column)
    )
    function = "load_operand<true>" if source.swizzle_rows else "load_operand<false>"
    if source.dtype is not target.dtype:
        function = "load_widened<true>" if isinstance(target, Fragment) else "load_widened<false>"
    return Effect(function, (target.buffer, at, source.buffer, offset))


def _warp_mma(mma: Mma) -> Effect:
    """The instruction for one k-block and one block of columns of one MMA tile."""
    accumulator, a, b = mma.accumulator, mma.a, mma.b
    assert isinstance(a, Fragment) and isinstance(b, BFragment)
    block = Element(accumulator.first.m + mma.m, accumulator.first.n + mma.n)
    k, accumulate = mma.k_block * mma.atom.k(b.dtype), accumulates_at(mma.accumulate, mma.k_block)
    a_at = a.register(Element(block.m, a.first.n + k // a.layout.block_columns))
    b_at = b.register(mma.n * accumulator.layout.block_columns, k)
    arguments = accumulator.buffer, accumulator.register(block), a.buffer, a_at, b.buffer, b_at, accumulate
    return Effect(mma.atom.function, arguments)


def _mma(mma: Mma) -> Effect:
    """The instruction for one k-block of one MMA tile."""
    assert isinstance(mma.b, SharedTile)
    accumulator, a, k = mma.accumulator, mma.a, mma.k_block * mma.atom.k(mma.b.dtype)
    first = accumulator.first._replace(m=accumulator.first.m + mma.m)
    b = mma.b.window(column=k)
    if isinstance(a, Fragment):
        a_at = a.register(Element(first.m, a.first.n + k // a.layout.block_columns))
        layouts = _layout(b)
    else:
        a_at = _descriptor_offset(a.window(accumulator.mma.mma_row(first.m), k))
        layouts = f"{_layout(a)}, {_layout(b)}"
    function = f"{mma.atom.function}<{b.rows}, {layouts}>"
    accumulate = accumulates_at(mma.accumulate, mma.k_block)
    operands = a.buffer, a_at, b.buffer, _descriptor_offset(b)
    return Effect(function, (accumulator.buffer, accumulator.register(first), *operands, accumulate))


def _layout(tile: SharedTile) -> str:
    """The type by which the prelude knows the layout of an MMA's operand."""
    if tile.swizzle_rows:
        return f"MNMajor<{tile.swizzle_rows}, {tile.swizzle_columns}>"
    return f"KMajor<{tile.swizzle_columns * tile.dtype.itemsize}>"


def _descriptor_offset(tile: SharedTile) -> Scalar:
    """A matrix descriptor counts in units of 16 bytes."""
    return tile.offset // (VECTOR_BYTES // tile.dtype.itemsize)


def _assign(statement: Map) -> Block:
    """The body of a map's outer loops. Floats that are rounded to 16 bits are converted and packed two at a time."""
    over, values = statement.over, {}
    pairs, packs = [], []
    for target, value in zip(statement.targets, statement.values):
        place, wide = target[over.element], before_rounding(value)
        if target.dtype.itemsize == 2 and wide is not value and over.vector.variables:
            pairs.append(pair := Buffer(f"{target.buffer.name}_pair", wide.dtype, LOCAL, as_index(2)))
            packs.append(Effect("set_pair", (target.buffer, place.args[0] - over.vector, pair)))
            place, value = load(pair, over.vector), wide
        values[place] = value
    return *map(Declare, pairs), *over.vectorized((Assign(tuple(values), tuple(values.values())),)), *packs


def before_rounding(x: Scalar) -> Scalar:
    """The float that `x` rounds to a narrower type, if that is what `x` does, and otherwise `x`."""
    return x.args[0] if x.op == "cast" and x.dtype.is_narrow and x.args[0].dtype is DataType.Float else x
