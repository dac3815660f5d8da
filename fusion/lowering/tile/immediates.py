"""Splits the offsets of unrolled instructions into a register that they share, and an immediate for each.

Left alone, the compiler joins the two by an OR wherever their bits are disjoint, and so computes each address again.
"""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.index import polynomial, terms
from fusion.ir.scalar import Scalar
from fusion.lowering.simt.kernel import Block, Effect, For, Kernel, Move, Statement, statements, with_blocks
from fusion.scheduler.schedule.buffers import LOCAL, SHARED, Buffer, load
from fusion.scheduler.schedule.intrinsics import intrinsic
from fusion.scheduler.schedule.nest import ParallelType

ADDRESSING = ("load_operand", "cp_async_vector", "cp_async_prefix", "atomic_add")
"""The functions whose offset after each buffer in memory becomes the address of one instruction."""


def split_immediates(kernel: Kernel) -> Kernel:
    """It changes only kernels that load their MMAs' operands themselves. TMA and `wgmma` need few addresses."""
    if not any(isinstance(x, Effect) and x.function.startswith("load_operand") for x in statements(kernel.body)):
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
    def is_constant(x: Scalar) -> bool:
        return (
            x.is_constant or x in unrolled or (x.op in ("sum", "product", "//", "%") and all(map(is_constant, x.args)))
        )

    immediate = polynomial({atoms: n for atoms, n in terms(offset).items() if all(map(is_constant, atoms))})
    return intrinsic("split_offset", offset - immediate, immediate)
