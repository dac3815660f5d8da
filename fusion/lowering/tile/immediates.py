"""Splits the offsets of unrolled instructions into a register that they share, and an immediate for each.

Left alone, the compiler joins the two by an OR wherever their bits are disjoint, and so computes each address again.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fusion.ir.arithmetic import apply
from fusion.ir.index import bounds, known_divisor, polynomial, terms
from fusion.ir.scalar import ZERO, Scalar
from fusion.lowering.simt.kernel import Block, Effect, For, Kernel, Move, Statement, statements, with_blocks
from fusion.scheduler.schedule.buffers import LOCAL, SHARED, Buffer, load
from fusion.scheduler.schedule.intrinsics import intrinsic
from fusion.scheduler.schedule.nest import ParallelType

OPERAND_LOADS = ("load_operand", "load_widened")
ADDRESSING = (*OPERAND_LOADS, "cp_async_vector", "cp_async_prefix", "atomic_add")
"""The functions whose offset after each buffer in memory becomes the address of one instruction."""


def split_immediates(kernel: Kernel) -> Kernel:
    """It changes only kernels that load their MMAs' operands themselves. TMA and `wgmma` need few addresses."""
    if not any(isinstance(x, Effect) and x.function.startswith(OPERAND_LOADS) for x in statements(kernel.body)):
        return kernel
    return replace(kernel, body=_visit(kernel.body, frozenset()))


def _visit(block: Block, unrolled: frozenset[Scalar]) -> Block:
    return tuple(_rewritten(statement, unrolled) for statement in block)


def _rewritten(statement: Statement, unrolled: frozenset[Scalar]) -> Statement:
    match statement:
        case For(index, ParallelType.unroll):
            unrolled |= {index}
        case Move(target) if target.attr.memory is SHARED:
            return replace(statement, target=load(target.attr, _split(target.args[0], unrolled)))
        case Effect(function, arguments) if function.startswith(ADDRESSING):
            follows_memory = (False, *(isinstance(x, Buffer) and x.memory is not LOCAL for x in arguments))
            pairs = zip(arguments, follows_memory)
            split = (_split(x, unrolled) if is_offset and isinstance(x, Scalar) else x for x, is_offset in pairs)
            return replace(statement, arguments=tuple(split))
    return with_blocks(statement, lambda inner: _visit(inner, unrolled))


def _split(offset: Scalar, unrolled: frozenset[Scalar]) -> Scalar:
    immediate = _constant_part(offset, unrolled)
    return intrinsic("split_offset", *_without_flips(offset - immediate, unrolled), immediate)


def _without_flips(offset: Scalar, unrolled: frozenset[Scalar]) -> tuple[Scalar, Scalar]:
    """The rest and the constant flips whose XOR is the offset, if it has a swizzle.

    The addresses along a swizzled row are then one instruction apart, so they need not be kept in registers.
    """
    for atoms, factor in terms(offset).items():
        if len(atoms) == 1 and (swizzle := atoms[0]).op == "bitwise_xor" and factor.bit_count() == 1:
            position, pattern = swizzle.args
            flips, others = _constant_part(position, unrolled), offset - swizzle * factor
            in_row = _bits(position) * factor
            if not _bits(flips) & _bits(position - flips) and not (in_row | _bits(pattern) * factor) & _bits(others):
                return others + apply("bitwise_xor", position - flips, pattern) * factor, flips * factor
    return offset, ZERO


def _bits(x: Scalar) -> int:
    """A mask of the bits that may be set in an index. Where two terms overlap, a carry may set any higher bit."""
    mask = 0
    for atoms, factor in terms(x).items():
        low, high = bounds(term := polynomial({atoms: factor}))
        if low < 0 or math.isinf(high):
            return -1
        own = ((1 << int(high).bit_length()) - 1) & _from_lowest_bit(known_divisor(term))
        mask |= own | _from_lowest_bit(mask & own)
    return mask


def _from_lowest_bit(bits: int) -> int:
    """A mask of the lowest set bit and all above it."""
    return -(bits & -bits)


def _constant_part(x: Scalar, unrolled: frozenset[Scalar]) -> Scalar:
    """The terms of an index that are constants once loops are unrolled."""

    def is_constant(y: Scalar) -> bool:
        is_arithmetic = y.op in ("sum", "product", "//", "%")
        return y.is_constant or y in unrolled or (is_arithmetic and all(map(is_constant, y.args)))

    return polynomial({atoms: factor for atoms, factor in terms(x).items() if all(map(is_constant, atoms))})
