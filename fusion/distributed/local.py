"""Builds the op that one rank runs on its local shards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusion.distributed import attention
from fusion.distributed.packing import extents, narrow_or_pad, own_chunk, reshaped, sizes_of
from fusion.distributed.rules import is_matmul
from fusion.distributed.sharding import LocalSpec
from fusion.ir import primitives
from fusion.ir import tensor as ir
from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.extern import sdpfa
from fusion.ir.functions import where
from fusion.ir.scalar import ZERO, Scalar, as_index, constant
from fusion.ir.tensor import Tensor


def local_op(
    x: Tensor, values: Sequence[Tensor], specs: Sequence[LocalSpec], result: LocalSpec, sizes: Evaluator
) -> Tensor:
    """`x` on local shards. `values` are those of its tensor operands, and `specs` describe them."""
    given = iter(values)
    operands = tuple(next(given) if isinstance(each, Tensor) else each for each in x.operands)
    local = replace(x, operands=operands, shape=extents(result.sizes))
    adds_constants = result.is_first(result.sharding.partial_axes)
    match local:
        case ir.Iota():
            return _own_part(replace(local, shape=extents(result.shape)), result)
        case ir.Random():
            return _own_part(replace(_with_own_offset(local), shape=extents(result.shape)), result)
        case ir.Slice():
            starts = map(_local_start, x.scalars, sizes.all(x.scalars), specs[0].shape, specs[0].sizes)
            return replace(local, operands=(local.source, *starts))
        case ir.Gather() if specs[0].sizes[local.dim] != specs[0].shape[local.dim]:
            return _gather_from_shard(local, specs[0])
        case ir.Scatter() if specs[0].sizes[local.dim] != specs[0].shape[local.dim]:
            return _scatter_into_shard(local, specs[0])
        case ir.Pointwise(op="add" | "sub") if not adds_constants:
            terms = (each if isinstance(each, Tensor) else constant(0, each.dtype) for each in operands)
            return replace(local, operands=tuple(terms))
        case ir.ExternMatmul() if is_matmul(local) and not adds_constants:
            return replace(local, operands=operands[:2])
    return attention.on_shards(local, specs) if sdpfa.is_sdpfa(local) else local


def _own_part(whole: Tensor, spec: LocalSpec) -> Tensor:
    """This rank's shard of a value that depends only on position. A kernel computes only what is read."""
    for axis, shard in spec.sharding.shards.items():
        whole = own_chunk(whole, shard, spec.sharding.mesh.shape[axis], spec.coordinate(axis))
    return whole


def _with_own_offset(x: ir.Random) -> ir.Random:
    """Folds a draw's number into its offset, as the program advances the generator once, and not in each region."""
    if x.draw is None:
        return x
    seed, offset = x.scalars
    return replace(x, operands=(seed, apply("add", offset, constant(x.draw, offset.dtype))), draw=None)


def _local_start(start: Scalar, value: int, whole: int, own: int) -> Scalar:
    """A slice's start in the local shard. A sharded dim is sliced in whole blocks, so the start shrinks with it."""
    return start if own == whole else as_index(value * own // whole)


def _positions(x: ir.Gather | ir.Scatter, source: LocalSpec, otherwise: int) -> tuple[Tensor, Tensor]:
    """The index relative to this rank's first element, and whether it points into this rank's shard.

    An index into another rank's shard becomes `otherwise`. One that is out of range becomes -1, which is an error on
    every rank.
    """
    own, whole = source.box[x.dim], source.shape[x.dim]
    index = primitives.cast(x.tensors[1], DataType.Int)

    def number(value: int) -> Tensor:
        # As an element of an iota, it is a size and can be a kernel argument.
        element = narrow_or_pad(primitives.iota(as_index(whole + 1)), 0, value, 1)
        return primitives.broadcast(reshaped(element, ()), index.shape, ())

    def within(start: int, stop: int) -> Tensor:
        return (index >= number(start)) & (index < number(stop))

    start = own.start if own else 0
    is_own = within(start, start + len(own))
    others = where(within(0, whole), number(otherwise), -1)
    return where(is_own, index - number(start), others), is_own


def _gather_from_shard(x: ir.Gather, source: LocalSpec) -> Tensor:
    """A gather as a partial sum. Ranks that lack an element give -0.0, which changes no number that it is added to."""
    positions, is_own = _positions(x, source, otherwise=0)
    not_empty = narrow_or_pad(x.source, x.dim, 0, max(sizes_of(x.source)[x.dim], 1))
    return where(is_own, primitives.gather(not_empty, positions, x.dim), constant(-0.0, x.dtype))


def _scatter_into_shard(x: ir.Scatter, source: LocalSpec) -> Tensor:
    """A scatter into a shard. Updates for other ranks go to one extra position, which is then dropped."""
    length = sizes_of(x)[x.dim]
    positions, _ = _positions(x, source, otherwise=length)
    roomy = narrow_or_pad(x.source, x.dim, 0, length + 1)
    updated = primitives.scatter(roomy, positions, x.tensors[2], x.dim, x.op)
    return primitives.narrow(updated, [ZERO] * x.rank, x.shape)
