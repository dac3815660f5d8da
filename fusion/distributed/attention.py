"""How the builder's attention runs across ranks: by batch, by heads, by queries, or by keys.

The strategy of a call gives the sharding of its first result, from which those of the others follow. By keys, each rank
attends over its own keys, and the parts are joined with the weights that their log-sum-exps give. The backward pass is
given the joined output and log-sum-exp, so its parts simply add up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fusion.distributed.packing import narrow_or_pad, reshaped, sizes_of
from fusion.distributed.resharding import LocalTensor
from fusion.distributed.sharding import SUM, LocalSpec, Partial, Placement, Shard, Sharding, Sizes
from fusion.distributed.transforms import reshard_cost
from fusion.ir import primitives
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.extern import sdpfa
from fusion.ir.functions import eq, exp, log, unreduce, where
from fusion.ir.scalar import FALSE, constant
from fusion.ir.tensor import Tensor, with_extent

MAX = Partial("max")
WEIGHT_COLUMNS = 4
"""A part's weight is sent beside its output, repeated to fill one vector so that rows stay aligned."""


def loops(x: Tensor, sizes: Evaluator) -> Iterator[tuple[tuple[int | None, ...], int | Partial]]:
    """Yields the dim of each operand and of the first result, for each loop that can be sharded."""
    shapes, length = [sizes.all(each.shape) for each in x.tensors], x.rank - 2
    query, key = (sizes.all(each.shape) for each in sdpfa.qkv(x)[:2])
    of_keys = sdpfa.key_position(x), sdpfa.key_position(x) + 1

    def along(dim: int) -> list[int | None]:
        """A bias or a mask may broadcast, and a dropout's seed has none of these dims."""
        return [dim if len(each) > 2 and each[dim] == query[dim] else None for each in shapes]

    yield from ((tuple(along(dim)), dim) for dim in reversed(range(length)))
    if sizes(sdpfa.options(x).has_dropout):  # ATen draws by position, and knows of no shard's offset.
        return
    yield tuple(None if at in of_keys else dim for at, dim in enumerate(along(length))), length
    by_keys: list[int | None] = [length if at in of_keys else None for at in range(len(shapes))]
    if sdpfa.masks(x):
        by_keys[3:] = (length + 1 if each[-1] == key[-2] else None for each in shapes[3:])
    yield tuple(by_keys), SUM


def allows(x: Tensor, operands: Sequence[Placement]) -> bool:
    """False if the mask is causal and a rank's queries or keys are not consecutive, so that it has no one diagonal."""
    cuts = (each for each in operands if isinstance(each, Shard) and each.dim == x.rank - 2)
    return sdpfa.options(x).is_causal is FALSE or all(each.blocks == 1 for each in cuts)


def key_axes(x: Tensor, key: Sharding) -> list[int]:
    """The axes of the mesh along which this sharding of the key cuts its length."""
    return [axis for axis, shard in key.shards.items() if shard.dim == x.rank - 2]


def joined_axes(x: Tensor, operands: Sequence[Sharding]) -> list[int]:
    """The axes along which the ranks must join their parts of a forward pass. Any other node has none."""
    if not sdpfa.is_sdpfa(x) or sdpfa.is_backward(x):
        return []
    return [axis for axis in key_axes(x, operands[1]) if operands[1].mesh.shape[axis] > 1]


def gathers_keys(x: Tensor, given: Sequence[Sharding], taken: Sequence[Sharding], sizes: Evaluator) -> bool:
    """True if taking the operands so would give a rank the keys or the values of all the ranks along some axis."""
    pairs = list(zip(given, taken))[sdpfa.key_position(x) :][:2]

    def leaves_whole(placement: Placement) -> bool:
        return not isinstance(placement, Shard) or sizes(sdpfa.qkv(x)[1].shape[placement.dim]) == 1

    return any(
        old.mesh.shape == new.mesh.shape and leaves_whole(new.placements[axis])
        for old, new in pairs
        for axis in key_axes(x, old)
    )


def result_sharding(x: Tensor, position: int, operands: Sequence[Sharding], first: Sharding) -> Sharding:
    """The sharding of one result, given those of the operands and of the first result."""
    if not sdpfa.is_backward(x):
        return first if position < 2 else Sharding.whole(first.mesh)
    by_queries = [axis for axis, shard in first.shards.items() if shard.dim == x.rank - 2]
    return operands[sdpfa.key_position(x)].placed(by_queries, SUM) if position else first


def on_shards(x: Tensor, specs: Sequence[LocalSpec]) -> Tensor:
    """The local call, with the diagonal that the positions of its first query and its first key give."""
    if sdpfa.options(x).is_causal is FALSE:
        return x
    queries, keys = (spec.box[-2] for spec in specs[sdpfa.key_position(x) - 1 :][:2])
    return sdpfa.with_diagonal(x, constant(queries.start - keys.start if queries and keys else 0, DataType.Int))


def join_cost(shape: Sizes, axes: Sequence[int], query: Sharding, target: Sharding) -> float:
    """The cost of the collectives of `joined`, for an output of this shape."""
    of_maxima = reshard_cost(query.placed(axes, MAX), query, shape[:-1], 2 * DataType.Float.itemsize)
    return of_maxima + reshard_cost(query.placed(axes, SUM), target, shape, DataType.Float.itemsize)


def as_part(call: Tensor) -> list[Tensor]:
    """The output, the `row_max` and the `log_sum` of a local forward call."""
    dtype = call.source.dtype
    statistic = call.shape[:-1], dtype.compute_type
    return primitives.extern_results(sdpfa.PART, call.operands, (call.shape, dtype), statistic, statistic)


def joined(
    parts: Sequence[LocalTensor],
    axes: Sequence[int],
    target: Sharding,
    reshard: Callable[[LocalTensor, Sharding], LocalTensor],
) -> Iterator[LocalTensor]:
    """Joins the ranks' results of `as_part` in FP32 or wider. Yields the output, and then the log-sum-exp.

    One all-reduce finds each query's largest score. A second collective adds up the weighted outputs and the weights.
    """
    output, row_max, log_sum = parts
    own, (*rows, width) = output.spec.sharding, output.spec.shape
    largest = reshard(replace(row_max, spec=replace(row_max.spec, sharding=own.placed(axes, MAX))), own)
    packed = replace(output.spec, sharding=own.placed(axes, SUM), shape=(*rows, width + WEIGHT_COLUMNS))
    sums = reshard(_computed(packed, _weighted, output, row_max, log_sum, largest), target)

    def total_weight(x: Tensor) -> Tensor:
        return reshaped(narrow_or_pad(x, x.rank - 1, width, 1), sizes_of(x)[:-1])

    def mean(x: Tensor) -> Tensor:
        assert output.value is not None
        weighted, weight = narrow_or_pad(x, x.rank - 1, 0, width), total_weight(x)
        divisor = unreduce(where(eq(weight, 0), 1, weight), weighted.shape, -1)
        return primitives.cast(weighted / divisor, output.value.dtype)

    def logsumexp(x: Tensor, shift: Tensor) -> Tensor:
        return primitives.cast(shift + log(total_weight(x)), DataType.Float)

    yield _computed(replace(output.spec, sharding=target), mean, sums)
    yield _computed(replace(row_max.spec, sharding=target), logsumexp, sums, reshard(largest, target))


def _weighted(output: Tensor, row_max: Tensor, log_sum: Tensor, largest: Tensor) -> Tensor:
    """A part's output times its weight, followed by that weight. It is 0 for a query that sees none of its keys."""
    is_unseeing = eq(row_max, -math.inf)
    weight = where(is_unseeing, 0, exp(row_max - largest + log_sum))
    product = primitives.cast(output, weight.dtype) * unreduce(weight, output.shape, -1)
    terms = where(unreduce(is_unseeing, output.shape, -1), 0, product)
    last = output.rank - 1
    return primitives.cat([terms, unreduce(weight, with_extent(output.shape, last, WEIGHT_COLUMNS), -1)], last)


def _computed(spec: LocalSpec, function: Callable[..., Tensor], *operands: LocalTensor) -> LocalTensor:
    value = function(*(each.value for each in operands)) if spec.is_held else None
    return LocalTensor(spec, value, max(each.ready for each in operands))
