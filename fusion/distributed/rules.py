"""Sharding rules: the ways in which each primitive can run along one axis of a mesh with no communication."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusion.distributed import attention
from fusion.distributed.sharding import REPLICATED, SUM, LocalShape, Partial, Placement, Shard, Sizes
from fusion.ir import tensor as ir
from fusion.ir.arithmetic import is_exact_cast
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.evaluate import Evaluator
from fusion.ir.extern import sdpfa
from fusion.ir.tensor import Tensor


class Rule(NamedTuple):
    """If the tensor operands have these placements, running the op on their local shards gives the result's."""

    operands: tuple[Placement, ...]
    result: Placement


class Loop(NamedTuple):
    """One loop of an op, like a letter of an einsum. Sharding any one loop gives a rule."""

    operands: tuple[int | None, ...]
    """The dim of each operand that the loop runs along, or None if the operand does not vary with it."""
    result: int | Partial
    """The dim of the result that it runs along, or, if the loop is reduced, the result's `Partial` placement."""

    def cut_like(self, shard: Shard) -> Rule:
        """The rule that shards this loop with the blocks and the chunk size of `shard`."""
        operands = tuple(REPLICATED if dim is None else replace(shard, dim=dim) for dim in self.operands)
        return Rule(operands, self.result if isinstance(self.result, Partial) else replace(shard, dim=self.result))


@dataclass(frozen=True)
class OpOnAxis:
    """An op as one mesh axis of `num_ranks` ranks sees it, after the earlier axes have sharded its tensors."""

    x: Tensor
    sizes: Evaluator
    num_ranks: int
    operands: tuple[LocalShape, ...]
    result: LocalShape

    def after(self, rule: Rule, num_ranks: int) -> OpOnAxis:
        """The op as the next axis, of `num_ranks` ranks, sees it if this axis follows `rule`."""
        operands = tuple(each.cut(placement, self.num_ranks) for each, placement in zip(self.operands, rule.operands))
        return OpOnAxis(self.x, self.sizes, num_ranks, operands, self.result.cut(rule.result, self.num_ranks))

    def rules(self, given: Sequence[Placement], wanted: Collection[Placement]) -> list[Rule]:
        """The candidate rules, if the operands have the `given` placements and users want the result as `wanted`."""
        ends = [each for each in wanted if isinstance(each, Shard)]
        if any(isinstance(each, Shard) for each in given):  # A shard that cannot stay may move to any other dim.
            ends += map(Shard, range(len(self.result.sizes)))
        rules = [*self._sharded(given, ends), *_linear(self, given), Rule((REPLICATED,) * len(given), REPLICATED)]
        if sdpfa.is_sdpfa(self.x) and not sdpfa.is_backward(self.x):
            rules = [each for rule in rules for each in self._joined(rule, (given[0], *wanted))]
        return [rule for rule in dict.fromkeys(rules) if self._fits(rule)]

    def _joined(self, rule: Rule, ends: Sequence[Placement]) -> list[Rule]:
        """Attention by keys joins its parts itself, into a result that is whole, or has whole rows as in `ends`."""
        if rule.result != SUM:
            return [rule]
        shards = (each for each in ends if isinstance(each, Shard) and each.dim < self.x.rank - 1)
        return [Rule(rule.operands, REPLICATED), *(Rule(rule.operands, each) for each in shards)]

    def _sharded(self, given: Sequence[Placement], ends: Sequence[Shard]) -> Iterator[Rule]:
        if isinstance(self.x, ir.Reshape):
            for shard in given:
                if isinstance(shard, Shard) and (
                    end := _reshaped(shard, self.operands[0], self.result, self.num_ranks)
                ):
                    yield Rule((shard,), end)
            for end in ends:
                if start := _reshaped(end, self.result, self.operands[0], self.num_ranks):
                    yield Rule((start,), end)
            return
        loops = list(_loops(self.x, self.sizes))
        for position, shard in enumerate(given):
            if isinstance(shard, Shard):
                yield from (loop.cut_like(shard) for loop in loops if loop.operands[position] == shard.dim)
                if isinstance(self.x, ir.Slice):
                    yield from self._whole_blocks(shard)
        for end in ends:
            yield from (loop.cut_like(end) for loop in loops if loop.result == end.dim)

    def _whole_blocks(self, shard: Shard) -> Iterator[Rule]:
        """A slice of whole blocks, such as the gate of a joint projection, is a slice of each rank's chunks."""
        extent, length, start = self.sizes.all(
            x[shard.dim] for x in (self.x.source.shape, self.x.shape, self.x.scalars)
        )
        block = extent // shard.blocks
        if block and length and start % block == length % block == 0 and self.operands[0].sizes[shard.dim] == extent:
            yield Rule((shard,), replace(shard, blocks=length // block))

    def _fits(self, rule: Rule) -> bool:
        """True if the local shapes allow the rule's placements."""
        pairs = zip((*self.operands, self.result), (*rule.operands, rule.result))
        if not all(each.fits(placement, self.num_ranks) for each, placement in pairs):
            return False
        match self.x, *rule.operands:
            case ir.Gather(dim=dim) | ir.Scatter(dim=dim), Shard() as shard, *_ if shard.dim == dim:
                return shard.blocks == 1
            case ir.Matmul(block=int(block)), Shard() as shard, *_ if rule.result == SUM:
                # A block of K that shares a scale must stay on one rank.
                k, is_ragged = self.operands[0].sizes[-1], shard.dim in self.operands[0].ragged
                return not (shard.chunk or is_ragged or k % (shard.blocks * self.num_ranks * block))
        return not sdpfa.is_sdpfa(self.x) or attention.allows(self.x, rule.operands)


def _loops(x: Tensor, sizes: Evaluator) -> Iterator[Loop]:
    """The loops of `x` that can be sharded."""
    shape, shapes = sizes.all(x.shape), [sizes.all(each.shape) for each in x.tensors]
    dims = range(x.rank)

    def along(chosen: Callable[[int], bool]) -> Iterator[Loop]:
        return (Loop((dim,) * len(shapes), dim) for dim in dims if chosen(dim))

    match x:
        case ir.Pointwise() | ir.Copy() | ir.Full() | ir.Iota():
            yield from along(lambda _: True)
        case ir.Random():
            yield from (Loop((None,) * len(shapes), dim) for dim in dims)
        case ir.Broadcast():
            kept = {new: old for old, new in enumerate(x.dims) if shapes[0][old] == shape[new]}
            yield from (Loop((kept.get(dim),), dim) for dim in dims)
        case ir.Permute():
            yield from (Loop((old,), new) for new, old in enumerate(x.dims))
        case ir.Slice() | ir.Pad():
            starts = sizes.all(x.scalars[len(x.scalars) - x.rank :])
            yield from along(lambda dim: starts[dim] == 0 and shapes[0][dim] == shape[dim])
        case ir.Cat() | ir.Scan():
            yield from along(lambda dim: dim != x.dim)
        case ir.Scatter():
            yield from along(lambda dim: dim != x.dim and shapes[0][dim] == shapes[1][dim])
            yield Loop((x.dim, None, None), x.dim)
        case ir.Gather():
            yield from along(lambda dim: dim != x.dim and shapes[0][dim] == shapes[1][dim])
            yield Loop((None, x.dim), x.dim)
            if x.dtype is not DataType.Float8_e8m0fnu:  # It has no zero for the ranks that lack an element.
                yield Loop((x.dim, None), SUM)
        case ir.Reduce():
            left = iter(dims)
            yield from (Loop((dim,), Partial(x.op) if dim in x.dims else next(left)) for dim in range(x.source.rank))
        case _ if is_matmul(x):
            yield from matmul_loops(x, sizes)
        case ir.ExternCall(op="argsort" | "topk"):
            yield from along(lambda dim: dim != sizes(x.scalars[x.op == "topk"]))
        case _ if sdpfa.is_sdpfa(x):
            yield from (Loop(*each) for each in attention.loops(x, sizes))


def is_matmul(x: Tensor) -> bool:
    return isinstance(x, ir.Matmul) or (isinstance(x, ir.ExternMatmul) and x.op in ("matmul", "linear"))


def matmul_loops(x: Tensor, sizes: Evaluator) -> Iterator[Loop]:
    """The batch, N, M and K loops of a matmul that can be sharded."""
    shape, (a, b, *others) = sizes.all(x.shape), [sizes.all(each.shape) for each in x.tensors]
    last = x.rank - 1

    def loop(left: int | None, right: int | None, result: int | Partial) -> Loop:
        """Scales have the dims of their matrices, a bias runs along N, and group bounds run along no loop."""
        if isinstance(x, ir.Matmul):
            return Loop((left, right, *(left, right)[: len(x.scales)], *(None for _ in x.bounds)), result)
        biases = (0 if result == last and bias == shape[-1:] else None for bias in others)
        return Loop((left, right, *biases), result)

    if isinstance(x, ir.Matmul) and x.grouping is not None:
        if not x.grouping.packed:
            yield loop(None, len(b) - 1, last)
    elif isinstance(x, ir.ExternMatmul) and x.op == "linear":
        yield from (loop(None, 0, last), loop(len(a) - 1, 1, SUM), *(loop(dim, None, dim) for dim in range(last)))
    else:
        batch = max(len(a), len(b), 2) - 2
        for dim in range(batch):
            own = ((each, dim - batch + len(each) - 2) for each in (a, b))
            left, right = (at if at >= 0 and each[at] == shape[dim] else None for each, at in own)
            yield loop(left, right, dim)
        if len(b) > 1:
            yield loop(None, len(b) - 1, last)
        if len(a) > 1:
            yield loop(len(a) - 2, None, batch)
        yield loop(len(a) - 1, max(len(b) - 2, 0), SUM)


def _linear(op: OpOnAxis, given: Sequence[Placement]) -> Iterator[Rule]:
    """The rules that keep an operand partial. The op must be linear in it, and must not make it larger."""
    x = op.x
    if any(isinstance(each, Shard) for each in given):
        return  # That operand would have to be gathered, and the result would still have to be reduced.
    for position, partial in enumerate(given):
        if not isinstance(partial, Partial) or math.prod(op.result.sizes) > math.prod(op.operands[position].sizes):
            continue
        alone = Rule(tuple(partial if each == position else REPLICATED for each in range(len(given))), partial)
        match x:
            case ir.Broadcast() | ir.Permute() | ir.Reshape() | ir.Slice() | ir.Copy():
                yield alone
            case ir.Reduce() | ir.Scan() if x.op == partial.op:
                yield alone
            case _ if partial != SUM or x.dtype.kind is Kind.BOOL:
                pass
            case ir.Pointwise(op="add" | "sub"):
                yield Rule((SUM,) * len(given), SUM)
            case ir.Pointwise(op="neg" | "mul"):
                yield alone
            case ir.Pointwise(op="div") if x.dtype.kind is Kind.FLOAT and x.operands[0] is x.source and position == 0:
                yield alone
            case ir.Pointwise(op="cast") if x.dtype.kind is Kind.FLOAT and is_exact_cast(x.source.dtype, x.dtype):
                yield alone
            case ir.Gather() if position == 0:
                yield alone
            case _ if is_matmul(x) and position < 2:
                yield alone


def _reshaped(shard: Shard, old: LocalShape, new: LocalShape, num_ranks: int) -> Shard | None:
    """The placement that gives each rank the same elements of the new shape as `shard` does of the old, if any."""
    if not old.fits(shard, num_ranks):
        return None
    before, after = _as_if_not_empty(old.sizes, num_ranks), _as_if_not_empty(new.sizes, num_ranks)
    if math.prod(before) != math.prod(after):
        return None
    inner = math.prod(before[shard.dim + 1 :])
    blocks = math.prod(before[: shard.dim]) * shard.blocks
    block, chunk = before[shard.dim] // shard.blocks * inner, shard.chunk_size(before[shard.dim], num_ranks) * inner
    # If one rank holds everything, several dims fit. The innermost of them has the fewest blocks.
    for dim in sorted(range(len(after)), key=lambda dim: (True, dim) if after[dim] == 1 else (False, -dim)):
        outer, inner = math.prod(after[:dim]), math.prod(after[dim + 1 :])
        if blocks % outer or block % inner or chunk % inner:
            continue
        found = Shard(dim, blocks // outer)
        if found.chunk_size(after[dim], num_ranks) != chunk // inner:
            found = replace(found, chunk=chunk // inner)
        is_unchanged = found == Shard(dim) and shard == Shard(shard.dim) and after[dim] == before[shard.dim]
        if is_unchanged or not (shard.dim in old.ragged or dim in new.ragged):
            return found
    return None


def _as_if_not_empty(sizes: Sizes, num_ranks: int) -> Sizes:
    """The sizes with each 0 replaced, so that an empty batch is sharded as any other is."""
    return tuple(size or num_ranks for size in sizes)
